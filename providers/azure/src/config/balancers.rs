//! `multipleStandardLoadBalancerConfigurations`: the cluster's load balancers, if it has several.

use cloud_api::Result;
use serde_json::Value;

use super::document::{Document, field, scalar};
use super::keys::MULTIPLE_BALANCERS;
use super::selector::Selector;
use crate::resource::Name;
use crate::resource::id::is_name;

/// One entry of the list. It describes a public load balancer and its internal counterpart, which
/// have the same Nodes.
#[derive(Debug)]
pub(crate) struct Entry {
    pub name: Name,
    /// Whether new Services may be placed on it.
    pub allows_placement: bool,
    /// The VMSS or availability set whose Nodes always belong to it.
    pub primary_vm_set: Name,
    pub service_selector: Option<Selector>,
    pub namespace_selector: Option<Selector>,
    /// As in Go, an empty one counts as none.
    pub node_selector: Option<Selector>,
}

pub(super) fn read(document: &Document, cluster: &str) -> Result<Vec<Entry>> {
    let list = document.value(&MULTIPLE_BALANCERS).filter(|_| document.is_set(&MULTIPLE_BALANCERS));
    let Some(list) = list else { return Ok(Vec::new()) };
    parse(list, cluster).map_err(|problem| document.error(&MULTIPLE_BALANCERS, problem))
}

fn parse(list: &Value, cluster: &str) -> Result<Vec<Entry>, String> {
    let mut entries = Vec::<Entry>::new();
    for (index, json) in list.as_array().ok_or("is not a list")?.iter().enumerate() {
        let entry = Entry::parse(json).map_err(|it| format!("entry {}: {it}", index + 1))?;
        if entries.iter().any(|other| other.name == entry.name) {
            return Err(format!("two entries have the name {}", entry.name));
        }
        if entries.iter().any(|other| other.primary_vm_set == entry.primary_vm_set) {
            return Err(format!("two entries have the primaryVMSet {}", entry.primary_vm_set));
        }
        entries.push(entry);
    }
    let is_twin = |a: &Entry, b: &Entry| a.name.is(&format!("{}-internal", b.name));
    if let Some(entry) = entries.iter().find(|a| entries.iter().any(|b| is_twin(a, b))) {
        return Err(format!(
            "{} is the name of another entry's internal load balancer",
            entry.name
        ));
    }
    if !entries.iter().any(|entry| entry.name.is(cluster)) {
        return Err(format!("one entry must be named {cluster}, as the cluster is"));
    }
    Ok(entries)
}

impl Entry {
    fn parse(json: &Value) -> Result<Self, String> {
        let name = |key: &str| match field(json, key).and_then(scalar) {
            Some(text) if is_name(&text) => Ok(Name::from(text)),
            Some(text) => Err(format!("{key}: {text:?} is not an Azure resource name")),
            None => Err(format!("{key} is missing")),
        };
        let selector = |key: &str| {
            let parsed = field(json, key).map(Selector::parse).transpose();
            parsed.map_err(|problem| format!("{key}: {problem}"))
        };
        let allows_placement = match field(json, "allowServicePlacement") {
            None => Some(true),
            Some(value) => scalar(value).and_then(|text| text.to_lowercase().parse().ok()),
        };
        Ok(Self {
            name: name("name")?,
            allows_placement: allows_placement
                .ok_or("allowServicePlacement is not true or false")?,
            primary_vm_set: name("primaryVMSet")?,
            service_selector: selector("serviceLabelSelector")?,
            namespace_selector: selector("serviceNamespaceSelector")?,
            node_selector: selector("nodeSelector")?.filter(|selector| !selector.is_empty()),
        })
    }

    pub(crate) fn selects_services(&self) -> bool {
        self.service_selector.is_some() || self.namespace_selector.is_some()
    }
}
