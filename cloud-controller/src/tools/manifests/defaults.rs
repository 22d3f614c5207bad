//! Fills in what the API server would: the UID, node ports and IP families.

use std::sync::Arc;

use anyhow::Result;
use cloud_api::{IpFamily, OtherController, TrafficPolicy, Want};
use serde_json::{Value, json};

use crate::kubernetes::{ServiceView, parse_service};

/// The valid Service `object` once it is applied over `old`; `None` if it does not concern us.
/// What `old` has no value for gets a placeholder.
pub(super) fn apply(
    mut object: Value,
    old: Option<&ServiceView>,
    other: Option<OtherController>,
    free_ports: &mut impl Iterator<Item = u16>,
) -> Result<Option<ServiceView>> {
    let old_service = old.map(|old| &*old.service);
    let uid = old_service.map_or_else(|| uuid::Uuid::new_v4().to_string(), |it| it.uid.to_string());
    let spec = &object["spec"];
    let has_families = spec["ipFamilies"].is_array();
    let allocates_ports = spec["allocateLoadBalancerNodePorts"] != false;
    let is_dual_stack = spec["ipFamilyPolicy"] == "RequireDualStack";
    let needs_health_port = spec["externalTrafficPolicy"] == "Local"
        && spec["healthCheckNodePort"].as_u64().unwrap_or(0) == 0;

    let metadata = &object["metadata"];
    object["metadata"] = json!({
        "name": metadata["name"], "namespace": metadata["namespace"], "uid": uid,
        "labels": metadata["labels"], "annotations": metadata["annotations"],
    });
    object["status"] = json!({});
    if needs_health_port {
        let port = match old_service.map(|old| old.traffic_policy) {
            Some(TrafficPolicy::Local { health_check_port }) => Some(health_check_port),
            _ => free_ports.next(),
        };
        object["spec"]["healthCheckNodePort"] = json!(port);
    }

    let Some(mut view) = parse_service(object, other)? else {
        // It no longer asks for a load balancer of ours.
        return Ok(old.cloned().map(|mut old| {
            Arc::make_mut(&mut old.service).want = Want::Absent;
            old
        }));
    };
    let service = Arc::make_mut(&mut view.service);
    for port in service.ports.iter_mut().filter(|port| port.node_port.is_none()) {
        let same = old_service.and_then(|old| old.ports.iter().find(|it| it.name == port.name));
        port.node_port = same.and_then(|it| it.node_port);
        if port.node_port.is_none() && allocates_ports {
            port.node_port = free_ports.next();
        }
    }
    match old_service {
        _ if has_families => {}
        _ if is_dual_stack => service.ip_families.push(IpFamily::V6),
        Some(old) => service.ip_families.clone_from(&old.ip_families),
        None => {}
    }
    service.ingress = old_service.map(|old| old.ingress.clone()).unwrap_or_default();
    Ok(Some(view))
}
