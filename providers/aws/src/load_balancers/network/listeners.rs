//! Plans an NLB's listeners, their certificates and their attributes.

use cloud_api::{Action, Change, Impact};

use super::model::{Listener, Network, TargetGroup, Write};
use super::target_groups;
use crate::load_balancers::attributes;
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{self, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};

/// ELB's default policy, which must be given explicitly when a listener changes to TLS.
const DEFAULT_TLS_POLICY: &str = "ELBSecurityPolicy-2016-08";
const NO_ALPN: &str = "None";

/// Go supports only one certificate, so its users have added others by hand. Those are left alone
/// until the Service lists several.
pub(super) fn manages_certificates(spec: &Spec) -> bool {
    spec.external.is_some() || !spec.tls.extra_certificates.is_empty()
}

/// Plans the listeners with their target groups. Returns the names of the groups that stay, and
/// those of them that stay only until their replacements are healthy.
pub(super) fn ensure<'a>(
    input: &PlanInput<'a>,
    spec: &Spec,
    lb: &Network,
    plan: &mut Plan,
) -> (Vec<String>, Vec<&'a TargetGroup>) {
    let mut kept = Vec::new();
    let mut held = Vec::new();
    for wanted in &spec.listeners {
        let existing = lb.listeners.iter().find(|listener| listener.port == wanted.port);
        let old = existing.cloned().unwrap_or_default();
        let current = input.observed.target_groups.iter().find(|group| group.name == old.target);
        let group = target_groups::ensure(input, spec, wanted, current, plan);
        kept.push(group.name.clone());
        let mut new = settings(spec, wanted, existing, &group);
        let describe = |action| compare(input.listener_change(action, wanted.port), &old, &new);
        let replaced = current.filter(|current| current.name != group.name);
        if let Some(old) = replaced.filter(|old| target_groups::is_warming_up(input, old, &group)) {
            target_groups::plan_members(input, old, plan);
            plan.holds_listener = true;
            kept.push(old.name.clone());
            held.push(old);
            continue;
        }
        add_extras(input, spec, &old, &new, plan);
        if existing.is_none() {
            let change = describe(Action::Create);
            let tags = input.tags(spec, &wanted.port.to_string(), &spec.user_tags);
            plan.add(Stage::Listen, Do(Write::Listen(new, tags)), [change]);
        } else if old != new {
            // Connections to the old targets end, and AWS may start checking the new ones only now.
            let impact = if replaced.is_some() { Impact::InterruptsTraffic } else { Impact::None };
            let change = describe(Action::Update).impact(impact);
            if new.certificate.is_some() && old.alpn.is_some() {
                new.alpn.get_or_insert(NO_ALPN.into());
            }
            let write = Write::ModifyListener { new, old_target: old.target };
            plan.add(Stage::Listen, Do(write), [change]);
        }
    }
    for old in &lb.listeners {
        if spec.listeners.iter().all(|wanted| wanted.port != old.port) {
            let change = input.listener_change(Action::Delete, old.port);
            plan.add(Stage::Deregister, Do(Write::Unlisten(old.clone())), [change]);
        }
    }
    (kept, held)
}

/// The listener after one CreateListener or ModifyListener call.
fn settings(
    spec: &Spec,
    wanted: &spec::Listener,
    existing: Option<&Listener>,
    group: &TargetGroup,
) -> Listener {
    let old = existing.cloned().unwrap_or_default();
    let mut new = Listener {
        arn: old.arn,
        port: wanted.port,
        protocol: wanted.protocol.clone(),
        certificate: wanted.certificate.clone(),
        target: group.name.clone(),
        attributes: old.attributes,
        ..Listener::default()
    };
    if new.certificate.is_some() {
        let names_default =
            spec.external.is_some() || (existing.is_some() && old.certificate.is_none());
        let default = names_default.then(|| DEFAULT_TLS_POLICY.into());
        new.tls_policy = spec.tls.policy.clone().or(old.tls_policy).or(default);
        new.alpn = spec.tls.alpn.clone().or(old.alpn).filter(|policy| policy != NO_ALPN);
        new.extra_certificates = old.extra_certificates;
    }
    new
}

/// Plans extra certificates and attributes, which need separate calls. A certificate that stops
/// being the default is added as an extra first.
fn add_extras(input: &PlanInput, spec: &Spec, old: &Listener, new: &Listener, plan: &mut Plan) {
    let change =
        || Change::new(Action::Update, "listener", format!("{} of {}", new.port, input.name));
    if let Some(default) = new.certificate.as_ref().filter(|_| manages_certificates(spec)) {
        let wanted = &spec.tls.extra_certificates;
        let actual = &new.extra_certificates;
        let stage = if old.certificate.is_some() { Stage::Register } else { Stage::SetPolicies };
        for arn in wanted.difference(actual) {
            let write = Write::Certificate(new.clone(), arn.clone(), true);
            plan.add(stage, Do(write), [change().field("Certificates", "", arn)]);
        }
        for arn in actual.difference(wanted).filter(|arn| *arn != default) {
            let write = Write::Certificate(new.clone(), arn.clone(), false);
            let change = change().field("Certificates", arn, "").impact(Impact::InterruptsTraffic);
            plan.add(Stage::Detach, Do(write), [change]);
        }
    }
    let asked = spec.external.as_ref().and_then(|it| it.listener_attributes.get(&new.port));
    let changed = asked.map(|asked| attributes::differing(asked, &new.attributes));
    if let Some(changed) = changed.filter(|changed| !changed.is_empty()) {
        let change = attributes::describe(change(), &new.attributes, &changed);
        plan.add(
            Stage::SetPolicies,
            Do(Write::SetListenerAttributes(new.clone(), changed)),
            [change],
        );
    }
}

fn compare(change: Change, old: &Listener, new: &Listener) -> Change {
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    change
        .field("Protocol", &old.protocol, &new.protocol)
        .field("TargetGroup", &old.target, &new.target)
        .field("Certificate", text(&old.certificate), text(&new.certificate))
        .field("SslPolicy", text(&old.tls_policy), text(&new.tls_policy))
        .field("AlpnPolicy", text(&old.alpn), text(&new.alpn))
}
