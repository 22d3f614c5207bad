//! Health probes: their names, and when an observed one differs.

use cloud_api::{Change, Protocol};
use serde_json::{Value, json};

use super::children::{Children, differ_in_any_case};
use super::names;
use crate::arm::Json;
use crate::load_balancers::spec::{Listener, Probe, ProbeRole, Spec, Stack};

pub(super) const KIND: &str = "probe";

pub(super) fn wanted(
    prefix: &str,
    spec: &Spec,
    stack: &Stack,
    listener: &Listener,
    observed: &Children,
) -> Option<Value> {
    let Probe { role, protocol, port, path, interval, count } = listener.probe.as_ref()?;
    let of_rule = names::rule(prefix, spec, stack, listener.port.protocol, listener.port.port);
    // Older Go releases name this probe after its rule, and cannot take back a renamed one.
    let older = observed.get(&of_rule).is_some_and(|probe| probe.at("properties/port") == *port);
    let name = match role {
        ProbeRole::Rule => of_rule,
        ProbeRole::Service if older => of_rule,
        ProbeRole::Service => names::rule(prefix, spec, stack, Protocol::Tcp, *port),
        ProbeRole::Cluster => names::SHARED_PROBE.to_owned(),
    };
    let mut properties = json!({ "protocol": protocol, "port": port, "intervalInSeconds": interval, "probeThreshold": count });
    if let Some(path) = path {
        properties.set("requestPath", path.as_str());
    }
    Some(json!({ "name": name, "properties": properties }))
}

pub(super) fn settle(probes: &mut Children, wanted: &Value) -> Option<Change> {
    probes.settle(KIND, wanted, &["requestPath"], |change, old, new| {
        // A web server tells `/Ready` from `/ready`, so the path is compared exactly.
        let exact = ["port", "requestPath", "intervalInSeconds", "probeThreshold"];
        let change = differ_in_any_case(change, "protocol", old, new);
        exact
            .iter()
            .fold(change, |change, field| change.field(field, old.shown(field), new.shown(field)))
    })
}
