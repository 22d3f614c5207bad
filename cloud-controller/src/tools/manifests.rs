//! Services from a file, completed as the API server would complete them.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cloud_api::{OtherController, Service, TrafficPolicy, Want};
use serde_json::{Value, json};

use crate::kubernetes::{ServiceView, parse_service};

const MAX_BYTES: u64 = 32 << 20;
/// Where the stand-ins for node ports start. The API server chooses the real ones.
const FIRST_NODE_PORT: u16 = 30000;

/// The Services in the files that concern us. One that exists keeps its UID and node ports.
pub(super) fn read(
    paths: &[String],
    present: &[Arc<ServiceView>],
    other: Option<OtherController>,
) -> Result<Vec<Arc<ServiceView>>> {
    let taken = |port: &u16| {
        present.iter().flat_map(|view| &view.service.ports).any(|p| p.node_port == Some(*port))
    };
    let mut free_ports = (FIRST_NODE_PORT..u16::MAX).filter(|port| !taken(port));
    let mut views = Vec::new();
    for path in paths {
        let documents = documents(path).with_context(|| format!("cannot read {path}"))?;
        let items = documents.into_iter().flat_map(|document| match document["items"].as_array() {
            Some(items) => items.clone(),
            None => vec![document],
        });
        let services: Vec<_> =
            items.filter(|item| item["kind"] == "Service" && item["apiVersion"] == "v1").collect();
        ensure!(!services.is_empty(), "{path} holds no Service");
        for service in services {
            let name = service["metadata"]["name"].clone();
            let view = complete(service, present, other, &mut free_ports);
            views.extend(view.with_context(|| format!("{path}: Service {name}"))?.map(Arc::new));
        }
    }
    Ok(views)
}

fn documents(path: &str) -> Result<Vec<Value>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let text = std::io::read_to_string(source.take(MAX_BYTES + 1))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than the limit of 32 MiB");
    // The parser's message goes on to quote the file, which may hold Secrets too.
    serde_saphyr::from_multiple(text.trim_start_matches('\u{feff}')).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        anyhow::anyhow!("{}", message.lines().next().unwrap_or_default())
    })
}

fn complete(
    mut object: Value,
    present: &[Arc<ServiceView>],
    other: Option<OtherController>,
    free_ports: &mut impl Iterator<Item = u16>,
) -> Result<Option<ServiceView>> {
    ensure!(
        object["metadata"]["name"].is_string() && object["spec"].is_object(),
        "it needs metadata.name and a spec"
    );
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default").to_owned();
    let is_same = |view: &&Arc<ServiceView>| {
        view.service.namespace == namespace && object["metadata"]["name"] == view.service.name
    };
    let old = present.iter().find(is_same).map(|view| &**view);
    let uid =
        old.map_or_else(|| uuid::Uuid::new_v4().to_string(), |old| old.service.uid.to_string());
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    let (has_families, allocates) =
        (spec["ipFamilies"].is_array(), spec["allocateLoadBalancerNodePorts"] != false);
    let is_dual = spec["ipFamilyPolicy"] == "RequireDualStack";
    object["metadata"] = json!({
        "name": metadata["name"], "namespace": namespace, "uid": uid,
        "labels": metadata["labels"], "annotations": metadata["annotations"],
    });
    object["status"] = json!({});
    if object["spec"]["healthCheckNodePort"].is_null() {
        object["spec"]["healthCheckNodePort"] =
            json!(match old.map(|old| old.service.traffic_policy) {
                Some(TrafficPolicy::Local { health_check_port }) => Some(health_check_port),
                _ => free_ports.next(),
            });
    }

    let Some(mut view) = parse_service(object, other)? else {
        // It is no load balancer of ours any more.
        return Ok(old.cloned().map(|mut old| {
            Arc::make_mut(&mut old.service).want = Want::Absent;
            old
        }));
    };
    let (service, old): (&mut Service, _) =
        (Arc::make_mut(&mut view.service), old.map(|old| &*old.service));
    for port in service.ports.iter_mut().filter(|port| port.node_port.is_none()) {
        let kept =
            old.and_then(|old| old.ports.iter().find(|other| other.name == port.name)?.node_port);
        port.node_port = kept.or_else(|| free_ports.next().filter(|_| allocates));
    }
    match old {
        _ if has_families => {}
        _ if is_dual => service.ip_families.push(cloud_api::IpFamily::V6),
        Some(old) => service.ip_families.clone_from(&old.ip_families),
        None => {}
    }
    service.ingress = old.map(|old| old.ingress.clone()).unwrap_or_default();
    Ok(Some(view))
}
