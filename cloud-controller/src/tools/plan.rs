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
/// How long `--dry-run` lets changes gather before it plans again.
const GATHER: Duration = Duration::from_secs(2);

/// What would happen to one Service or Node.
#[derive(Default, PartialEq)]
pub(super) struct Outlook {
    pub changes: Vec<Change>,
    pub warnings: Vec<Warning>,
    pub errors: Vec<Error>,
}

/// By kind and name.
#[derive(Default, PartialEq)]
pub(super) struct Plan(pub BTreeMap<(&'static str, String), Outlook>);

impl Plan {
    fn of(&mut self, kind: &'static str, name: impl ToString) -> &mut Outlook {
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
        self.0.values().flat_map(|outlook| &outlook.changes)
    }

    fn errors(&self) -> usize {
        self.0.values().map(|outlook| outlook.errors.len()).sum()
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for ((kind, name), outlook) in &self.0 {
            let _ = writeln!(text, "{}", format!("{kind} {name}").trim_end());
            for change in &outlook.changes {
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
            text.extend(outlook.warnings.iter().map(|w| {
                format!("  {} {}\n", paint("warning:", AnsiColor::Yellow), plain(&w.message))
            }));
            text.extend(
                outlook.errors.iter().map(|error| {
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
                "fields": Vec::from_iter(fields), "impact": impact(change),
            })
        };
        let subjects = self.0.iter().map(|((kind, name), outlook)| {
            json!({
                "kind": kind, "name": name, "changes": Vec::from_iter(outlook.changes.iter().map(change)),
                "warnings": Vec::from_iter(outlook.warnings.iter().map(|warning| &warning.message)),
                "errors": Vec::from_iter(outlook.errors.iter().map(ToString::to_string)),
            })
        });
        json!({"subjects": Vec::from_iter(subjects)})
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
    /// The work of every controller that is on, or only that on the Services in `preview`.
    pub(super) async fn plan(&self, preview: Option<Vec<Arc<ServiceView>>>) -> Plan {
        let mut plan = if preview.is_none() { self.plan_machines().await } else { Plan::default() };
        let views = preview.unwrap_or_else(|| self.services.list());
        for view in views.iter().filter(|view| view.service.paused && self.balancers().is_some()) {
            let warning = Warning::new("LoadBalancerPaused", "it is paused, and so left out");
            plan.of("Service", &view.service).warnings.push(warning);
        }
        let mut reports = self.dry_run(&views).await;
        for service in views.iter().map(|view| &view.service) {
            if let Some(Report { state, changes, warnings, .. }) = reports.remove(&service.uid) {
                let errors = state.err().into_iter().collect();
                *plan.of("Service", service) = Outlook { changes, warnings, errors };
            }
        }
        plan.0.retain(|_, outlook| *outlook != Outlook::default());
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
        let (Some(instances), all) = (self.provider.instances(), self.nodes.list()) else { return };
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
    let reader = Reader::open(&flags.tool.manager, factory).await?;
    let preview = (!flags.filename.is_empty()).then(|| {
        manifests::read(&flags.filename, &reader.services.list(), reader.other_controller())
    });
    let plan = reader.plan(preview.transpose()?).await;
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
    let reader = Reader::open(flags, factory).await?;
    let (mut services, mut nodes, mut last) =
        (reader.services.subscribe(), reader.nodes.subscribe(), None);
    loop {
        while services.try_recv().is_ok() || nodes.try_recv().is_ok() {}
        let plan = reader.plan(None).await;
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
        tokio::time::sleep(GATHER).await;
    }
}
