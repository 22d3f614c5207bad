//! Plans the listeners of a classic load balancer, and their policies.

use std::collections::BTreeSet;

use cloud_api::{Action, Change};

use super::model::{Classic, Policy, Write};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{Listener, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Classic as Do, listed};

const PROXY_POLICY: &str = "k8s-proxyprotocol-enabled";

pub(super) fn creation(input: &PlanInput, listener: &Listener) -> Change {
    input
        .listener_change(Action::Create, listener.port)
        .field("Protocol", "", &listener.protocol)
        .field("InstanceProtocol", "", &listener.node_protocol)
        .field("InstancePort", "", listener.node_port)
        .field("SSLCertificateId", "", listener.certificate.as_deref().unwrap_or_default())
}

fn same(a: &Listener, b: &Listener) -> bool {
    let folded = |listener: &Listener| Listener {
        certificate: listener.certificate.as_deref().map(str::to_lowercase),
        ..listener.clone()
    };
    folded(a) == folded(b)
}

/// A listener cannot be edited, so one that changes is deleted just before it is recreated.
pub(super) fn plan(input: &PlanInput, spec: &Spec, lb: &Classic, plan: &mut Plan) {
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
    for (stage, going) in [(Stage::RemoveConflicting, in_the_way), (Stage::Deregister, spare)] {
        let ports: Vec<_> = going.iter().map(|listener| listener.port).collect();
        let changes: Vec<_> =
            ports.iter().map(|&p| input.listener_change(Action::Delete, p)).collect();
        if !ports.is_empty() {
            plan.add(stage, Do(Write::Unlisten(ports)), changes);
        }
    }
    tls_policy(input, spec, lb, &new, plan);
    proxy_policy(input, spec, lb, plan);
    if !new.is_empty() {
        let changes: Vec<_> = new.iter().map(|new| creation(input, new)).collect();
        plan.add(Stage::Listen, Do(Write::Listen(new)), changes);
    }
}

fn create(lb: &Classic, policy: Policy, plan: &mut Plan) {
    if !lb.policies.contains(&policy.name) {
        let change = Change::new(Action::Create, "load balancer policy", &policy.name);
        plan.add(Stage::Configure, Do(Write::CreatePolicy(policy)), [change]);
    }
}

fn tls_policy(input: &PlanInput, spec: &Spec, lb: &Classic, new: &[Listener], plan: &mut Plan) {
    let Some(reference) = &spec.tls.policy else { return };
    let name = format!("k8s-SSLNegotiationPolicy-{reference}");
    let mut needed = false;
    for listener in spec.listeners.iter().filter(|listener| listener.certificate.is_some()) {
        let kept = lb.listener_policies.get(&listener.port).filter(|_| !new.contains(listener));
        let old = kept.cloned().unwrap_or_default();
        if !old.contains(&name) {
            needed = true;
            let sticky = old.iter().filter(|policy| !lb.policies.contains(policy));
            let names: Vec<_> = sticky.chain([&name]).cloned().collect();
            let change = input.listener_change(Action::Update, listener.port);
            let change = change.field("PolicyNames", listed(old), listed(&names));
            plan.add(
                Stage::SetPolicies,
                Do(Write::SetListenerPolicies(listener.port, names)),
                [change],
            );
        }
    }
    if needed {
        let attribute = ("Reference-Security-Policy", reference.clone());
        create(lb, Policy { name, kind: "SSLNegotiationPolicyType", attribute }, plan);
    }
}

fn proxy_policy(input: &PlanInput, spec: &Spec, lb: &Classic, plan: &mut Plan) {
    let used: BTreeSet<_> = spec.listeners.iter().map(|listener| listener.node_port).collect();
    for port in used.iter().chain(lb.backend_policies.keys()).collect::<BTreeSet<_>>() {
        let old = lb.backend_policies.get(port).cloned().unwrap_or_default();
        let wanted = spec.proxy_protocol && used.contains(port);
        if old.iter().any(|name| name == PROXY_POLICY) != wanted {
            let mut names = old.clone();
            names.retain(|name| name != PROXY_POLICY);
            names.extend(wanted.then(|| PROXY_POLICY.to_owned()));
            let change =
                Change::new(Action::Update, "backend port", format!("{port} of {}", input.name));
            let change = change.field("PolicyNames", listed(old), listed(&names));
            // A port that is being removed keeps its PROXY header for as long as it has a listener.
            let stage = match lb.listeners.iter().any(|listener| listener.node_port == *port) {
                _ if !used.contains(port) => Stage::Detach,
                true => Stage::Prepare,
                false => Stage::SetPolicies,
            };
            plan.add(stage, Do(Write::SetBackendPolicies(*port, names)), [change]);
        }
    }
    if spec.proxy_protocol {
        let name = PROXY_POLICY.into();
        let attribute = ("ProxyProtocol", "true".into());
        create(lb, Policy { name, kind: "ProxyProtocolPolicyType", attribute }, plan);
    }
}
