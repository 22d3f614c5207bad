//! `plan` and `--dry-run`: what the controller would do right now.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::styling::AnsiColor;
use cloud_api::{
    Action, Batch, Change, Error, Impact, Live, LoadBalancers, Lookup, Mode, ProviderFactory,
    Purpose, Report, Result, Uid, Warning,
};
use futures::StreamExt;
use serde_json::{Value, json};

use super::output::{paint, plain, print};
use super::{Reader, manifests};
use crate::cli::{Controller, ManagerFlags, PlanFlags};
use crate::controllers::{answered, lifecycle, node};
use crate::kubernetes::{NodeView, ServiceView, UNINITIALIZED};
use crate::logging;

const HAS_CHANGES: u8 = 2;
/// How long `--dry-run` waits for more changes before it plans again.
const DEBOUNCE: Duration = Duration::from_secs(2);

/// What would happen to one Service or Node.
#[derive(Default, PartialEq)]
pub(super) struct Outcome {
    pub changes: Vec<Change>,
    pub warnings: Vec<Warning>,
    pub errors: Vec<Error>,
}

/// By kind and name.
#[derive(Default, PartialEq)]
pub(super) struct Plan(pub BTreeMap<(&'static str, String), Outcome>);

impl Plan {
    fn of(&mut self, kind: &'static str, name: impl ToString) -> &mut Outcome {
        self.0.entry((kind, name.to_string())).or_default()
    }

    fn note(
        &mut self,
        kind: &'static str,
        name: &str,
        changes: Result<impl IntoIterator<Item = Change>>,
    ) {
        match changes {
            Ok(changes) => self.of(kind, name).changes.extend(changes),
            Err(error) => self.of(kind, name).errors.push(error),
        }
    }

    fn changes(&self) -> impl Iterator<Item = &Change> {
        self.0.values().flat_map(|outcome| &outcome.changes)
    }

    fn errors(&self) -> usize {
        self.0.values().map(|outcome| outcome.errors.len()).sum()
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for ((kind, name), outcome) in &self.0 {
            let _ = writeln!(text, "{}", plain(format_args!("{kind} {name}")).trim_end());
            for change in &outcome.changes {
                let (sign, colour) = match change.action {
                    Action::Create => ('+', AnsiColor::Green),
                    Action::Delete => ('-', AnsiColor::Red),
                    _ => ('~', AnsiColor::Yellow),
                };
                let impact = impact(change)
                    .map(|impact| paint(format!("  !! {impact}"), AnsiColor::BrightRed))
                    .unwrap_or_default();
                let action = paint(format!("{sign} {}", change.action), colour);
                let _ =
                    writeln!(text, "  {action} {} {}{impact}", change.kind, plain(&change.name));
                text.extend(change.fields.iter().map(|field| format!("      {}\n", plain(field))));
            }
            text.extend(outcome.warnings.iter().map(|w| {
                format!("  {} {}\n", paint("warning:", AnsiColor::Yellow), plain(&w.message))
            }));
            text.extend(
                outcome.errors.iter().map(|error| {
                    format!("  {} {}\n", paint("error:", AnsiColor::Red), plain(error))
                }),
            );
            text.push('\n');
        }
        let count = |action| self.changes().filter(|change| change.action == action).count();
        text += &match (self.changes().count(), self.errors()) {
            (0, 0) => "No changes.".into(),
            (_, errors) => {
                let [create, update, delete] =
                    [Action::Create, Action::Update, Action::Delete].map(count);
                let errors = if errors == 0 {
                    String::new()
                } else {
                    format!(", and {errors} that cannot be planned")
                };
                format!("{create} to create, {update} to update, {delete} to delete{errors}.")
            }
        };
        text + "\n"
    }

    fn json(&self) -> Value {
        let change = |change: &Change| {
            let fields =
                change.fields.iter().map(|f| json!({"name": f.name, "old": f.old, "new": f.new}));
            json!({
                "action": change.action.to_string(), "kind": change.kind, "name": change.name,
                "fields": fields.collect::<Value>(), "impact": impact(change),
            })
        };
        let subjects = self.0.iter().map(|((kind, name), outcome)| {
            json!({
                "kind": kind, "name": name, "changes": outcome.changes.iter().map(change).collect::<Value>(),
                "warnings": outcome.warnings.iter().map(|it| &*it.message).collect::<Value>(),
                "errors": outcome.errors.iter().map(ToString::to_string).collect::<Value>(),
            })
        });
        json!({"subjects": subjects.collect::<Value>()})
    }
}

fn impact(change: &Change) -> Option<&'static str> {
    match change.impact {
        Impact::InterruptsTraffic => Some("interrupts traffic"),
        Impact::ChangesAddress => Some("changes the address"),
        _ => None,
    }
}

impl Reader<'_> {
    /// The work of every controller that is on. With `--namespace`, only that on its Services.
    async fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        if self.only_namespace.is_none() {
            plan = self.plan_machines().await;
        }
        self.plan_services(plan, &self.selected_services()).await
    }

    async fn plan_files(&self, flags: &PlanFlags) -> anyhow::Result<Plan> {
        let preview = manifests::preview(flags, self).await?;
        let mut plan = self.plan_services(Plan::default(), &preview.services).await;
        for (name, errors) in preview.refused {
            plan.of("Service", name).errors.extend(errors.into_iter().map(Error::invalid));
        }
        Ok(plan)
    }

    async fn plan_services(&self, mut plan: Plan, views: &[Arc<ServiceView>]) -> Plan {
        for view in views.iter().filter(|view| view.service.paused && self.balancers().is_some()) {
            let warning = Warning::new("LoadBalancerPaused", "it is paused, so it is not planned");
            plan.of("Service", &view.service).warnings.push(warning);
        }
        let mut reports = self.dry_run(views).await;
        for service in views.iter().map(|view| &view.service) {
            if let Some(Report { state, changes, warnings, .. }) = reports.remove(&service.uid) {
                let errors = state.err().into_iter().collect();
                *plan.of("Service", service) = Outcome { changes, warnings, errors };
            }
        }
        plan.0.retain(|_, outcome| *outcome != Outcome::default());
        plan
    }

    /// The work on Nodes, routes and tags.
    pub(super) async fn plan_machines(&self) -> Plan {
        let mut plan = Plan::default();
        self.plan_nodes(&mut plan).await;
        self.plan_routes(&mut plan).await;
        self.plan_tags(&mut plan).await;
        plan
    }

    /// `None` if the service controller is off.
    pub(super) fn balancers(&self) -> Option<Arc<dyn LoadBalancers>> {
        self.provider.load_balancers().filter(|_| self.flags.wants(Controller::Service))
    }

    /// The reports on those of the Services that are not paused.
    pub(super) async fn dry_run(&self, views: &[Arc<ServiceView>]) -> BTreeMap<Uid, Report> {
        let mut all = BTreeMap::new();
        let Some(balancers) = self.balancers() else { return all };
        let mut cluster = self.cluster();
        let views: Vec<_> = views.iter().map(|view| self.namespaces.label(view.clone())).collect();
        let services = views.iter().map(|view| &view.service);
        cluster.services.extend(services.clone().map(|it| (it.uid.clone(), it.clone())));
        let due: Vec<_> = services.filter(|it| !it.paused).map(|it| it.uid.clone()).collect();
        let count = due.len();
        let mut batch = Batch::new(due, Live::fixed(cluster));
        batch.mode = Mode::DryRun;
        let mut reports = balancers.sync(batch);
        while let Some((uid, report)) = reports.next().await {
            all.insert(uid, report);
            if all.len() % 25 == 0 {
                tracing::info!("planned {} of {count} Services", all.len());
            }
        }
        all
    }

    async fn plan_nodes(&self, plan: &mut Plan) {
        let Some(instances) = self.provider.instances() else { return };
        let all = self.nodes.list();
        if self.flags.wants(Controller::Node) {
            let (new, old): (Vec<_>, Vec<_>) =
                all.iter().cloned().partition(|view| view.has_taint(UNINITIALIZED));
            for (views, purpose) in [(new, Purpose::Initialise), (old, Purpose::Addresses)] {
                for (view, answer) in node::look_up(&*instances, views, purpose).await {
                    plan.note("Node", view.name(), node::describe(&view, answer));
                }
            }
        }
        if self.flags.wants(Controller::Lifecycle) {
            let judge =
                lifecycle::Judge::new(instances, self.flags.nodes.node_deletion_grace_period);
            for (view, verdict) in judge.verdicts(all).await {
                plan.note(
                    "Node",
                    view.name(),
                    verdict.map(|verdict| judge.describe(&view, verdict)),
                );
            }
        }
    }

    async fn plan_routes(&self, plan: &mut Plan) {
        let Some(routes) = self.provider.routes().filter(|_| self.options.routes.is_some()) else {
            return;
        };
        let mut request = self.survey().route_request();
        request.mode = Mode::DryRun;
        let report = match routes.sync(&request).await {
            Ok(report) => report,
            Err(error) => return plan.of("Routes", "").errors.push(error),
        };
        plan.of("Routes", "").errors.extend(report.errors);
        for (name, routed) in report.nodes {
            plan.of("Node", name).errors.extend(routed.err());
        }
        for (name, change) in report.changes {
            plan.of(if name.is_some() { "Node" } else { "Routes" }, name.unwrap_or_default())
                .changes
                .push(change);
        }
    }

    async fn plan_tags(&self, plan: &mut Plan) {
        let Some((tagger, options)) =
            self.provider.instance_tags().zip(self.options.tagging.as_ref())
        else {
            return;
        };
        let views: Vec<_> =
            self.nodes.list().into_iter().filter(|view| options.is_due(view)).collect();
        let answers = tagger.add(&NodeView::nodes(&views), &options.tags, Mode::DryRun).await;
        for (view, answer) in answered(views, answers) {
            plan.note(
                "Node",
                view.name(),
                answer.map(
                    |found| if let Lookup::Found(changes) = found { changes } else { Vec::new() },
                ),
            );
        }
    }
}

pub(crate) async fn run(
    flags: &PlanFlags,
    factory: &dyn ProviderFactory,
) -> anyhow::Result<ExitCode> {
    logging::start(&flags.tool.manager.log);
    let reader = Reader::for_tool(&flags.tool, factory).await?;
    let plan = if flags.filename.is_empty() {
        if flags.tool.skips_routes && flags.tool.namespace.is_none() {
            tracing::warn!(
                "routes are not planned: pass --cluster-cidr if the cloud routes pod CIDRs"
            );
        }
        reader.plan().await
    } else {
        reader.plan_files(flags).await?
    };
    print(flags.tool.output, &plan.json(), &plan.text());
    Ok(match (plan.errors(), plan.changes().count()) {
        (0, 0) => ExitCode::SUCCESS,
        (0, _) => HAS_CHANGES.into(),
        _ => ExitCode::FAILURE,
    })
}

/// Logs the plan whenever it changes. It takes no Lease, so it can run beside the leader.
pub(crate) async fn follow(
    flags: &ManagerFlags,
    factory: &dyn ProviderFactory,
) -> anyhow::Result<()> {
    let reader = Reader::open(flags, None, factory).await?;
    let mut services = reader.services.subscribe();
    let mut nodes = reader.nodes.subscribe();
    let mut last = None;
    loop {
        while services.try_recv().is_ok() || nodes.try_recv().is_ok() {}
        let plan = reader.plan().await;
        if last.as_ref() != Some(&plan) {
            plan.text()
                .lines()
                .filter(|line| !line.is_empty())
                .for_each(|line| tracing::info!("dry run: {line}"));
        }
        last = Some(plan);
        tokio::select! {
            _ = services.recv() => {}
            _ = nodes.recv() => {}
            () = tokio::time::sleep(flags.resync_period), if !flags.resync_period.is_zero() => {}
        }
        tokio::time::sleep(DEBOUNCE).await;
    }
}
