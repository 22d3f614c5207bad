//! Which of several load balancers a Service's annotation, labels and namespace allow it on.

use cloud_api::{Error, Result};

use super::reader::Reader;
use crate::config::{Config, Entry};
use crate::load_balancers::annotations::CONFIGURATIONS;

#[derive(Debug)]
pub(crate) struct Candidate {
    /// The index in [`Config::balancers`].
    pub entry: usize,
    /// False if the entry selects by namespace, and the Namespace's labels are not known.
    pub is_sure: bool,
}

/// Empty only if the cluster has one load balancer.
pub(super) fn read(reader: &Reader, config: &Config, pins_address: bool) -> Result<Vec<Candidate>> {
    if !config.has_several_balancers() {
        reader.warn_ignored(&[CONFIGURATIONS], "with one Standard load balancer");
        return Ok(Vec::new());
    }
    let names = named(reader, config)?;
    if pins_address && !names.is_empty() {
        return Err(Error::invalid(format!(
            "{} cannot be combined with a requested address or public IP, since that decides the \
             load balancer; remove one of them",
            CONFIGURATIONS.name
        )));
    }
    let service = reader.service;
    let mut candidates = Vec::new();
    let mut refusals = Vec::new();
    for (index, entry) in config.balancers.iter().enumerate() {
        if !names.is_empty() && !names.iter().any(|name| entry.name.is(name)) {
            continue;
        }
        let fits_namespace = match (&entry.namespace_selector, &service.namespace_labels) {
            (Some(selector), Some(labels)) => Some(selector.matches(labels)),
            (Some(_), None) => None,
            (None, _) => Some(true),
        };
        if entry.service_selector.as_ref().is_some_and(|it| !it.matches(&service.labels)) {
            refusals.push(format!("the serviceLabelSelector of {}", entry.name));
        } else if fits_namespace == Some(false) {
            refusals.push(format!("the serviceNamespaceSelector of {}", entry.name));
        } else {
            candidates.push(Candidate { entry: index, is_sure: fits_namespace.is_some() });
        }
    }
    if candidates.is_empty() {
        return Err(Error::invalid(format!(
            "no load balancer takes this Service: it does not match {}",
            refusals.join(" or ")
        )));
    }
    Ok(candidates)
}

/// The names in the annotation that the config has.
fn named(reader: &Reader, config: &Config) -> Result<Vec<String>> {
    let is_known = |name: &String| config.balancers.iter().any(|entry| entry.name.is(name));
    let names = reader.list(CONFIGURATIONS, |name| Some(name.to_owned()))?;
    let (known, unknown): (Vec<_>, Vec<_>) = names.into_iter().partition(is_known);
    if let Some(name) = unknown.first() {
        let all: Vec<_> = config.balancers.iter().map(|entry: &Entry| &*entry.name).collect();
        let message = format!("{}; these are {}", CONFIGURATIONS.refuse(name), all.join(", "));
        if known.is_empty() {
            return Err(Error::invalid(message));
        }
        reader.warn("InvalidAnnotation", message);
    }
    Ok(known)
}
