//! The annotations that only external Services have, or that mean something else there.

use std::collections::BTreeMap;

use cloud_api::{Annotations, Error, Result, Service, Warning};

use crate::load_balancers::annotations::{
    self as a, either, flag, optional_flag, pairs, split_pairs, stem,
};
use crate::load_balancers::attributes::{Attributes, PROXY_V2, differing, proxies_all_ports};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::Listener;

/// The prefix of the annotations that forward a listener to several target groups.
const ACTIONS: &str = "service.beta.kubernetes.io/actions.";
const PROTECTION: &str = "deletion_protection.enabled";
const LONGEST_NAME: usize = 32;

#[derive(Clone, Debug)]
pub(in crate::load_balancers) struct External {
    pub ip_targets: bool,
    pub name: Option<String>,
    /// By the listener's port.
    pub listener_attributes: BTreeMap<i32, Attributes>,
    pub manages_rules: Option<bool>,
    pub exempts_private_link: Option<bool>,
    pub path_mtu: bool,
    pub wants_no_groups: bool,
}

impl External {
    pub fn of(
        service: &Service,
        listeners: &[Listener],
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let annotations = Annotations::new(&service.annotations);
        let capacity = annotations.text(&a::CAPACITY).map(|_| a::CAPACITY.name);
        if let Some(name) = sharing_annotation(service).or(capacity) {
            return Err(Error::invalid(format!(
                "{name} is not supported; remove it, or keep aws-load-balancer-controller"
            )));
        }
        either(annotations, &a::TARGET_TYPE, ["ip", "instance"])?;
        let is_name = |name: &&str| {
            name.len() <= LONGEST_NAME
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
                && name.trim_matches('-') == *name
        };
        let name = annotations.parse(&a::NAME, |name| Some(name).filter(is_name))?;
        Ok(Self {
            ip_targets: super::has_ip_targets(service),
            name: name.map(str::to_owned),
            listener_attributes: listener_attributes(service, listeners, warnings),
            manages_rules: optional_flag(annotations, &a::MANAGE_RULES)?,
            exempts_private_link: either(annotations, &a::PRIVATE_LINK, ["off", "on"])?,
            path_mtu: either(annotations, &a::PATH_MTU, ["on", "off"])?.unwrap_or_default(),
            wants_no_groups: flag(annotations, &a::NO_GROUPS)?,
        })
    }
}

/// An unsupported annotation with which a target group has members that we do not know of.
fn sharing_annotation(service: &Service) -> Option<&str> {
    let annotations = Annotations::new(&service.annotations);
    let is_multi_cluster = flag(annotations, &a::MULTI_CLUSTER).unwrap_or(true);
    let actions = service.annotations.keys().find(|name| name.starts_with(ACTIONS));
    let quic = annotations.text(&a::QUIC).map(|_| a::QUIC.name);
    is_multi_cluster.then_some(a::MULTI_CLUSTER.name).or(quic).or(actions.map(String::as_str))
}

/// Whether its target groups may have others' targets, so that even the members must not change.
pub(in crate::load_balancers) fn shares_its_targets(service: &Service) -> bool {
    sharing_annotation(service).is_some()
}

/// Also warns of the annotations for ports that the Service lacks.
fn listener_attributes(
    service: &Service,
    listeners: &[Listener],
    warnings: &mut Vec<Warning>,
) -> BTreeMap<i32, Attributes> {
    let mut all = BTreeMap::new();
    for (name, value) in &service.annotations {
        let listener = if let Some(suffix) = name.strip_prefix(stem(&a::LISTENER_ATTRIBUTES)) {
            let listener =
                listeners.iter().find(|it| suffix == format!("{}-{}", it.protocol, it.port));
            all.extend(listener.map(|listener| (listener.port, split_pairs(value))));
            listener
        } else if let Some(port) = name.strip_prefix(stem(&a::PORT_ATTRIBUTES)) {
            listeners.iter().find(|listener| port == listener.port.to_string())
        } else {
            continue;
        };
        if listener.is_none() {
            let why = format!("{name} has no effect: the load balancer has no such listener");
            warnings.push(Warning::new("IgnoredAnnotation", why));
        }
    }
    all
}

/// Only attributes that an annotation names are set. `single` has those of the older single-purpose
/// annotations, which take precedence.
pub(in crate::load_balancers) fn attributes(
    annotations: Annotations,
    mut single: Attributes,
) -> Attributes {
    let logs = flag(annotations, &a::LOG).is_ok_and(|on| on);
    single.retain(|key, value| {
        if key.starts_with("access_logs.") {
            logs && !value.is_empty()
        } else {
            annotations.text(&a::CROSS_ZONE).is_some()
        }
    });
    pairs(annotations, &a::ATTRIBUTES).into_iter().chain(single).collect()
}

/// Adds the attributes for this one port, and the PROXY protocol, which is off by default.
pub(in crate::load_balancers) fn complete_target_attributes(
    service: &Service,
    port: i32,
    attributes: &mut Attributes,
) -> Result<()> {
    let annotations = Annotations::new(&service.annotations);
    let own = service.annotations.get(&format!("{}{port}", stem(&a::PORT_ATTRIBUTES)));
    let own = own.map(|list| split_pairs(list)).unwrap_or_default();
    attributes.extend(own.into_iter().filter(|(_, value)| !value.is_empty()));
    let ports = annotations.parse(&a::PROXY_PORTS, |_| {
        let ports = annotations.list(&a::PROXY_PORTS).into_iter().map(|port| port.parse().ok());
        ports.collect::<Option<Vec<i32>>>()
    })?;
    let asked =
        proxies_all_ports(annotations)?.then_some(true).or(ports.map(|it| it.contains(&port)));
    let proxy = attributes.entry(PROXY_V2.into()).or_insert_with(|| false.to_string());
    if let Some(asked) = asked {
        *proxy = asked.to_string();
    }
    Ok(())
}

/// The attribute to set before a deletion, if the Service has turned deletion protection off.
pub(in crate::load_balancers) fn disabled_protection(input: &PlanInput) -> Option<Attributes> {
    let mut lifted = pairs(Annotations::new(&input.service.annotations), &a::ATTRIBUTES);
    lifted.retain(|key, value| key == PROTECTION && value == "false");
    let lifted = differing(&lifted, &input.observed.attributes.clone().unwrap_or_default());
    (!lifted.is_empty()).then_some(lifted)
}
