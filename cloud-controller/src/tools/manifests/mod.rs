//! The Services of `plan -f`, as the API server would store or refuse them.

mod defaults;
mod files;
mod validation;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, ResourceExt};
use serde_json::Value;

use self::validation::Existing;
use super::Reader;
use crate::cli::PlanFlags;
use crate::kubernetes::{ServiceView, explain};

/// Where the placeholders for node ports start. The API server chooses the real ones.
const FIRST_NODE_PORT: u16 = 30000;
/// The end of the default range, which a cluster may have changed.
const LAST_NODE_PORT: u16 = 32767;

#[derive(Default)]
pub(super) struct Preview {
    /// The valid Services that concern us.
    pub services: Vec<Arc<ServiceView>>,
    /// Why the API server would refuse the others, by `namespace/name`.
    pub refused: BTreeMap<String, Vec<String>>,
}

struct Manifest {
    file: String,
    object: Value,
}

pub(super) async fn preview(flags: &PlanFlags, reader: &Reader<'_>) -> Result<Preview> {
    let manifests = read(flags, &reader.default_namespace)?;
    let stored = Api::<Service>::all(reader.client.clone()).list(&Default::default()).await;
    let name_of =
        |it: &Service| format!("{}/{}", it.namespace().unwrap_or_default(), it.name_any());
    let stored: BTreeMap<_, _> =
        stored.map_err(explain)?.into_iter().map(|it| (name_of(&it), it)).collect();
    let mut node_ports = BTreeMap::new();
    for (name, service) in &stored {
        node_ports.extend(validation::node_ports(service).map(|port| (port, name.clone())));
    }

    let mut preview = Preview::default();
    let mut valid = BTreeMap::new();
    for (name, Manifest { file, object }) in manifests {
        let existing = Existing { old: stored.get(&name), node_ports: &node_ports };
        match check(&name, &object, &existing) {
            Ok(service) => {
                // A port that it gives up is free for the Services after it.
                if validation::node_ports(&service).next().is_some() {
                    node_ports.retain(|_, holder| *holder != name);
                }
                for port in validation::node_ports(&service) {
                    warn_if_unusual(&name, port);
                    node_ports.insert(port, name.clone());
                }
                valid.insert(name, object);
            }
            Err(errors) => {
                let errors = errors.iter().map(|error| format!("{file}: {error}"));
                preview.refused.entry(name).or_default().extend(errors);
            }
        }
    }

    let ours = reader.services.list().into_iter();
    let ours: BTreeMap<_, _> = ours.map(|view| (view.service.to_string(), view)).collect();
    let mut free_ports =
        (FIRST_NODE_PORT..u16::MAX).filter(|&port| !node_ports.contains_key(&port.into()));
    for (name, object) in valid {
        let old = ours.get(&name).map(|view| &**view);
        let view = defaults::apply(object, old, reader.other_controller(), &mut free_ports);
        preview.services.extend(view.with_context(|| format!("Service {name}"))?.map(Arc::new));
    }
    Ok(preview)
}

fn check(name: &str, object: &Value, existing: &Existing) -> Result<Service, Vec<String>> {
    let service = validation::decode(object)?;
    let errors = validation::validate(name, &service, existing);
    if errors.is_empty() { Ok(service) } else { Err(errors) }
}

fn warn_if_unusual(name: &str, port: i32) {
    if !(FIRST_NODE_PORT.into()..=LAST_NODE_PORT.into()).contains(&port) {
        tracing::warn!(
            "Service {name}: the API server refuses the node port {port}, unless its \
             --service-node-port-range is not the default {FIRST_NODE_PORT}-{LAST_NODE_PORT}"
        );
    }
}

/// The Services in the files with their `namespace/name`, in the order that kubectl applies them.
fn read(flags: &PlanFlags, context_namespace: &str) -> Result<Vec<(String, Manifest)>> {
    let flag = flags.tool.namespace.as_deref();
    let mut manifests = Vec::new();
    for path in &flags.filename {
        for path in files::list(path, flags.recursive)? {
            let file = path.display().to_string();
            let objects = files::objects(&path).with_context(|| format!("cannot read {file}"))?;
            for mut object in objects.into_iter().filter(is_meant_as_service) {
                let name = object["metadata"]["name"].as_str().map(str::to_owned);
                let name =
                    name.with_context(|| format!("{file}: a Service has no metadata.name"))?;
                let slot = &mut object["metadata"]["namespace"];
                if slot.is_null() || *slot == "" {
                    *slot = flag.unwrap_or(context_namespace).into();
                }
                let namespace = slot.as_str().map_or_else(|| slot.to_string(), str::to_owned);
                ensure!(
                    flag.is_none_or(|flag| flag == namespace),
                    "{file}: Service {name} is in the namespace {namespace}, not in that of \
                     --namespace"
                );
                fill_null_values(&mut object);
                make_whole_numbers_integers(&mut object);
                manifests
                    .push((format!("{namespace}/{name}"), Manifest { file: file.clone(), object }));
            }
        }
    }
    let paths: Vec<_> = flags.filename.iter().map(|path| path.display().to_string()).collect();
    let has_directory = flags.filename.iter().any(|path| path.is_dir());
    let hint = if has_directory && !flags.recursive { "; -R reads subdirectories too" } else { "" };
    ensure!(!manifests.is_empty(), "{} holds no Service{hint}", paths.join(" and "));
    Ok(manifests)
}

/// A misspelt kind or version is to be refused, not skipped. Other API groups have Services too.
fn is_meant_as_service(object: &Value) -> bool {
    let text = |key: &str| object[key].as_str().unwrap_or_default();
    let group = text("apiVersion").split_once('/').map_or("", |(group, _)| group);
    text("kind").eq_ignore_ascii_case("Service") && !group.contains('.')
}

/// kubectl sends `80.0` as `80`.
fn make_whole_numbers_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) => {
            let text = number.to_string();
            if let Some(whole) = text.strip_suffix(".0").and_then(|it| it.parse::<i64>().ok()) {
                *value = whole.into();
            }
        }
        _ => {}
    }
}

/// Go reads a null in a map of strings as the empty string.
fn fill_null_values(object: &mut Value) {
    for pointer in ["/metadata/annotations", "/metadata/labels", "/spec/selector"] {
        let map = object.pointer_mut(pointer).and_then(Value::as_object_mut);
        for value in map.into_iter().flat_map(|map| map.values_mut()).filter(|it| it.is_null()) {
            *value = "".into();
        }
    }
}
