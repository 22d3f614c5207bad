//! Health probes: their names, and when an observed one differs.

use cloud_api::{Action, Change, Part, Protocol};

use super::names;
use crate::load_balancers::spec::{Listener, ProbeRole, Spec, Stack};
use crate::resource::load_balancer::Probe;
use crate::resource::{Children, Resource};

pub(super) const KIND: &str = "probe";

pub(super) fn wanted(
    prefix: &str,
    spec: &Spec,
    stack: &Stack,
    listener: &Listener,
    observed: &Children<Probe>,
) -> Option<Resource<Probe>> {
    let asked = listener.probe.as_ref()?;
    let of_rule = names::rule(prefix, spec, stack, listener.port.protocol, listener.port.port);
    // Older Go releases name this probe after its rule, and a rollback would fail on a renamed one.
    let older = observed.get(&of_rule).is_some_and(|probe| probe.port == asked.port);
    let name = match asked.role {
        ProbeRole::Rule => of_rule,
        ProbeRole::Service if older => of_rule,
        ProbeRole::Service => names::rule(prefix, spec, stack, Protocol::Tcp, asked.port),
        ProbeRole::Cluster => names::SHARED_PROBE.into(),
    };
    let probe = Probe {
        protocol: asked.protocol.into(),
        port: asked.port,
        request_path: asked.path.clone().unwrap_or_default(),
        interval_in_seconds: asked.interval.into(),
        probe_threshold: asked.count.into(),
        ..Probe::default()
    };
    Some(Resource::new(name, probe))
}

/// The path is compared case-sensitively, as a web server does.
pub(super) fn differs(old: &Probe, new: &Probe) -> bool {
    old.protocol != new.protocol
        || old.port != new.port
        || old.request_path != new.request_path
        || old.interval_in_seconds != new.interval_in_seconds
        || old.probe_threshold != new.probe_threshold
}

pub(super) fn describe(old: Option<&Resource<Probe>>, new: &Resource<Probe>) -> Change {
    let action = if old.is_some() { Action::Update } else { Action::Create };
    let number = |value: Option<u32>| value.map(|value| value.to_string()).unwrap_or_default();
    let protocol =
        old.map(|old| if old.protocol == new.protocol { &new.protocol } else { &old.protocol });
    Change::new(action, KIND, new.name.clone())
        .part(Part::Probe)
        .field("protocol", protocol.cloned().unwrap_or_default(), &new.protocol)
        .field("port", number(old.map(|old| old.port.into())), new.port)
        .field("requestPath", old.map_or("", |old| &old.request_path), &new.request_path)
        .field(
            "intervalInSeconds",
            number(old.map(|it| it.interval_in_seconds)),
            new.interval_in_seconds,
        )
        .field("probeThreshold", number(old.map(|it| it.probe_threshold)), new.probe_threshold)
}
