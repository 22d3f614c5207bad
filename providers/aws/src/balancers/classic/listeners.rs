//! Decides on the listeners of a classic load balancer, and on their policies.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Impact};

use super::{Classic, Policy, Step};
use crate::balancers::plan::Facts;
use crate::balancers::spec::{Listener, Spec};
use crate::balancers::steps::{Plan, Stage, Step::Classic as Do, listed};

const PROXY_POLICY: &str = "k8s-proxyprotocol-enabled";

fn fields(change: Change, old: Option<&Listener>, new: &Listener) -> Change {
    let values = |listener: &Listener| {
        let Listener { protocol, node_protocol, node_port, certificate, .. } = listener.clone();
        [protocol, node_protocol, node_port.to_string(), certificate.unwrap_or_default()]
    };
    let names = ["Protocol", "InstanceProtocol", "InstancePort", "SSLCertificateId"];
    let values = old.map(values).unwrap_or_default().into_iter().zip(values(new));
    names
        .into_iter()
        .zip(values)
        .fold(change, |change, (name, (old, new))| change.field(name, old, new))
}

pub(super) fn creation(facts: &Facts, listener: &Listener) -> Change {
    fields(facts.listener_change(Action::Create, listener.port), None, listener)
}

fn same(a: &Listener, b: &Listener) -> bool {
    let folded = |listener: &Listener| Listener {
        certificate: listener.certificate.as_deref().map(str::to_lowercase),
        ..listener.clone()
    };
    folded(a) == folded(b)
}

/// A listener cannot be edited, so one that changes is deleted just before it is made again.
pub(super) fn plan(facts: &Facts, spec: &Spec, lb: &Classic, plan: &mut Plan) {
    let new: Vec<_> = spec
        .listeners
        .iter()
        .filter(|a| !lb.listeners.iter().any(|b| same(a, b)))
        .cloned()
        .collect();
    let old = lb.listeners.iter().filter(|a| !spec.listeners.iter().any(|b| same(a, b)));
    let (in_the_way, spare): (Vec<_>, Vec<_>) = old.partition(|old| {
        let clashes = |new: &Listener| {
            new.port == old.port
                || (new.node_port == old.node_port && new.node_protocol != old.node_protocol)
        };
        new.iter().any(clashes)
    });
    for (stage, going) in [(Stage::Vacate, in_the_way), (Stage::Leave, spare)] {
        let ports: Vec<_> = going.iter().map(|listener| listener.port).collect();
        let for_good = ports.iter().filter(|&&port| new.iter().all(|new| new.port != port));
        let changes: Vec<_> = for_good.map(|&p| facts.listener_change(Action::Delete, p)).collect();
        if !ports.is_empty() {
            plan.add(stage, Do(Step::Unlisten(ports)), changes);
        }
    }
    tls_policy(facts, spec, lb, &new, plan);
    proxy_policy(facts, spec, lb, plan);
    let change = |new: &Listener| match lb.listeners.iter().find(|old| old.port == new.port) {
        Some(old) => fields(facts.listener_change(Action::Update, new.port), Some(old), new)
            .impact(Impact::InterruptsTraffic),
        None => creation(facts, new),
    };
    if !new.is_empty() {
        let changes: Vec<_> = new.iter().map(change).collect();
        plan.add(Stage::Listen, Do(Step::Listen(new)), changes);
    }
}

fn create(lb: &Classic, policy: Policy, plan: &mut Plan) {
    if !lb.policies.contains(&policy.name) {
        let change = Change::new(Action::Create, "load balancer policy", &policy.name);
        plan.add(Stage::Configure, Do(Step::CreatePolicy(policy)), [change]);
    }
}

fn tls_policy(facts: &Facts, spec: &Spec, lb: &Classic, new: &[Listener], plan: &mut Plan) {
    let Some(reference) = &spec.tls_policy else { return };
    let name = format!("k8s-SSLNegotiationPolicy-{reference}");
    let mut needed = false;
    for listener in spec.listeners.iter().filter(|listener| listener.certificate.is_some()) {
        let kept = lb.listener_policies.get(&listener.port).filter(|_| !new.contains(listener));
        let old = kept.cloned().unwrap_or_default();
        if !old.contains(&name) {
            needed = true;
            let sticky = old.iter().filter(|policy| !lb.policies.contains(policy));
            let names: Vec<_> = sticky.chain([&name]).cloned().collect();
            let change = facts.listener_change(Action::Update, listener.port);
            let change = change.field("PolicyNames", listed(old), listed(&names));
            plan.add(Stage::Bind, Do(Step::SetListenerPolicies(listener.port, names)), [change]);
        }
    }
    if needed {
        let attribute = ("Reference-Security-Policy", reference.clone());
        create(lb, Policy { name, kind: "SSLNegotiationPolicyType", attribute }, plan);
    }
}

fn proxy_policy(facts: &Facts, spec: &Spec, lb: &Classic, plan: &mut Plan) {
    let used: BTreeSet<_> = spec.listeners.iter().map(|listener| listener.node_port).collect();
    for port in used.iter().chain(lb.backend_policies.keys()).collect::<BTreeSet<_>>() {
        let old = lb.backend_policies.get(port).cloned().unwrap_or_default();
        let wanted = spec.proxy_protocol && used.contains(port);
        if old.iter().any(|name| name == PROXY_POLICY) != wanted {
            let mut names = old.clone();
            names.retain(|name| name != PROXY_POLICY);
            names.extend(wanted.then(|| PROXY_POLICY.to_owned()));
            let change =
                Change::new(Action::Update, "backend port", format!("{port} of {}", facts.name));
            let change = change.field("PolicyNames", listed(old), listed(&names));
            // A port that is given up keeps its header for as long as it has a listener.
            let stage = if used.contains(port) { Stage::Bind } else { Stage::Detach };
            plan.add(stage, Do(Step::SetBackendPolicies(*port, names)), [change]);
        }
    }
    if spec.proxy_protocol {
        let (name, attribute) = (PROXY_POLICY.into(), ("ProxyProtocol", "true".into()));
        create(lb, Policy { name, kind: "ProxyProtocolPolicyType", attribute }, plan);
    }
}
