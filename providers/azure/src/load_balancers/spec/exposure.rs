//! Rejects a Service that asks for a restriction which would have no effect.
//!
//! A Warning is not enough, since the Service would already be exposed when someone reads it.

use cloud_api::{Annotations, Error, IpFamily, Result, Setting};

use super::Spec;
use super::reader::{Key, Reader};
use crate::load_balancers::annotations as known;

/// The annotations that can narrow who reaches a Service.
const RESTRICTIONS: [Setting; 7] = [
    known::INTERNAL,
    known::SUBNET,
    known::SERVICE_TAGS,
    known::ALLOWED_RANGES,
    known::SOURCE_RANGES,
    known::DENY_OTHERS,
    known::NO_SECURITY_RULES,
];
/// The annotations that request an internal load balancer on other clouds.
const INTERNAL_ELSEWHERE: [(&str, &[&str]); 4] = [
    ("service.beta.kubernetes.io/aws-load-balancer-scheme", &["internal"]),
    ("service.beta.kubernetes.io/aws-load-balancer-internal", &["true", "0.0.0.0/0"]),
    ("networking.gke.io/load-balancer-type", &["internal"]),
    ("cloud.google.com/load-balancer-type", &["internal"]),
];

pub(super) fn check(reader: &Reader, spec: &Spec) -> Result<()> {
    check_spelling(reader)?;
    check_public(reader)?;
    check_without_security_rules(reader, spec)?;
    check_ha_ports(reader, spec)?;
    check_denial(reader, spec)
}

fn check_spelling(reader: &Reader) -> Result<()> {
    let of_ports = reader.service.ports.iter().map(|port| Key(known::PORT_NO_RULE, port.port));
    let all = RESTRICTIONS.map(Key::from).into_iter().chain(of_ports);
    let absent = all.filter(|key| reader.raw(*key).is_none()).map(|key| key.name());
    let restricts = |name: &str, value: &str| {
        !matches!(value.trim().to_lowercase().as_str(), "" | "false") && !Reader::is_known(name)
    };
    match Annotations::new(&reader.service.annotations).misspelt_restriction(absent, restricts) {
        Some(message) => Err(Error::invalid(message)),
        None => Ok(()),
    }
}

/// A Service that does not say whether it is internal is public.
fn check_public(reader: &Reader) -> Result<()> {
    if reader.text(known::INTERNAL).is_some() {
        return Ok(());
    }
    let asks = |(name, values): &(&str, &[&str])| {
        let value = reader.service.annotations.get(*name);
        value.is_some_and(|value| values.contains(&value.trim().to_lowercase().as_str()))
    };
    let foreign = INTERNAL_ELSEWHERE.into_iter().find(asks).map(|(name, _)| name);
    match reader.text(known::SUBNET).map(|_| known::SUBNET.name).or(foreign) {
        None => Ok(()),
        Some(name) => Err(Error::invalid(format!(
            "{name} asks for an internal load balancer, and the Service would get a public one; \
             set {} to true, or to false if it is meant to be public",
            known::INTERNAL.name
        ))),
    }
}

fn check_without_security_rules(reader: &Reader, spec: &Spec) -> Result<()> {
    if !reader.strict_switch(known::NO_SECURITY_RULES)? {
        return Ok(());
    }
    let lists = [known::SERVICE_TAGS, known::ALLOWED_RANGES, known::SOURCE_RANGES];
    let list = lists.into_iter().find(|setting| reader.text(*setting).is_some());
    let denial = reader.strict_switch(known::DENY_OTHERS)?.then_some(known::DENY_OTHERS);
    // kube-proxy enforces the field, on packets that keep the frontend's address.
    let needs_nsg = !reader.service.source_ranges.is_empty() && !spec.floating_ip;
    let field = needs_nsg.then_some("spec.loadBalancerSourceRanges without floating IP");
    match list.or(denial).map(|setting| setting.name).or(field) {
        None => Ok(()),
        Some(name) => Err(Error::invalid(format!(
            "{name} needs security rules, which {} turns off; remove one of them",
            known::NO_SECURITY_RULES.name
        ))),
    }
}

fn check_ha_ports(reader: &Reader, spec: &Spec) -> Result<()> {
    for port in reader.service.ports.iter().filter(|_| spec.ha_ports) {
        let key = Key(known::PORT_NO_RULE, port.port);
        if reader.strict_switch(key)? {
            return Err(Error::invalid(format!(
                "{} cannot close a port, since {} opens them all; remove one of them",
                key.name(),
                known::HA_PORTS.name
            )));
        }
    }
    Ok(())
}

/// The deny rule has the frontend as destination if floating IP is on, and otherwise the node
/// ports. Rejects the cases in which packets have another destination.
fn check_denial(reader: &Reader, spec: &Spec) -> Result<()> {
    let has_ipv6 = reader.service.ip_families.contains(&IpFamily::V6);
    let ha_ports = known::HA_PORTS.name;
    let no_floating_ip = known::NO_FLOATING_IP.name;
    let problem = if !spec.access.deny_others || !spec.internal {
        return Ok(());
    } else if spec.ha_ports && (has_ipv6 || !spec.floating_ip) {
        format!("{ha_ports} needs IPv4 and floating IP for that")
    } else if has_ipv6 && spec.floating_ip {
        format!("an internal IPv6 frontend has no floating IP; set {no_floating_ip} to true")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("{} would not take effect: {problem}", known::DENY_OTHERS.name)))
}
