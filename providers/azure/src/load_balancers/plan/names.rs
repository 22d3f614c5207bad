//! The names of a Service's resources, and who owns a name.

use cloud_api::{IpFamily, Protocol, Service};

use crate::config::Config;
use crate::load_balancers::spec::{Spec, Stack};
use crate::resource::id::name_of;
use crate::resource::load_balancer::BackendPool;
use crate::resource::{Name, Resource};

/// Azure's limit of 80 characters, minus room for `-IPv6`.
const LONGEST: usize = 75;
pub(crate) const LONGEST_POOL: usize = 80;
pub(super) const SHARED_PROBE: &str = "cluster-service-shared-health-probe";

/// The prefix of the Service that a frontend, rule or probe would belong to.
pub(crate) fn owner(name: &str) -> Name {
    name.split('-').next().unwrap_or(name).into()
}

/// Whether the name was generated for a Service, perhaps a deleted one.
pub(crate) fn is_of_a_service(name: &str) -> bool {
    cloud_api::Uid::is_cloud_name(owner(name).key())
}

pub(super) fn cut(text: &str, length: usize) -> String {
    text.chars().take(length).collect()
}

pub(crate) fn pool(cluster: &str, family: IpFamily) -> Name {
    if family == IpFamily::V6 { format!("{cluster}-IPv6").into() } else { cluster.into() }
}

pub(crate) fn is_shared_pool(cluster: &str, name: &str) -> bool {
    name.split_at_checked(cluster.len()).is_some_and(|(head, tail)| {
        head.eq_ignore_ascii_case(cluster)
            && (tail.is_empty() || tail.eq_ignore_ascii_case("-IPv6"))
    })
}

/// The name of a `Local` Service's own backend pool, when there are several load balancers.
pub(crate) fn local_pool(service: &Service, family: IpFamily) -> Name {
    let suffix = if family == IpFamily::V6 { "-ipv6" } else { "" };
    format!("{}-{}{suffix}", service.namespace, service.name).to_lowercase().into()
}

pub(crate) fn local_pools(service: &Service) -> [Name; 2] {
    [IpFamily::V4, IpFamily::V6].map(|family| local_pool(service, family))
}

/// Whether the pool looks like that of some `Local` Service, perhaps a deleted one.
pub(crate) fn may_be_local_pool(config: &Config, pool: &Resource<BackendPool>) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    config.has_several_balancers()
        && pool.name.contains('-')
        && pool.name.chars().all(is_allowed)
        && pool.ip_configurations.is_empty()
        && !is_shared_pool(&config.cluster, &pool.name)
}

pub(super) fn frontend(prefix: &str, subnet: Option<&str>) -> String {
    let name = subnet.map_or_else(|| prefix.to_owned(), |subnet| format!("{prefix}-{subnet}"));
    let mut short = cut(&name, LONGEST);
    if short != name && !short.ends_with(char::is_alphabetic) {
        short.pop();
        short.push('_');
    }
    short
}

pub(super) fn rule(
    prefix: &str,
    spec: &Spec,
    stack: &Stack,
    protocol: Protocol,
    port: u16,
) -> Name {
    let tail = format!("-{protocol}-{port}");
    let room = LONGEST.saturating_sub(prefix.len() + tail.len() + 1);
    let subnet = spec.subnet.as_ref().map(|subnet| format!("-{}", cut(subnet, room)));
    format!("{prefix}{}{tail}{}", subnet.unwrap_or_default(), stack.suffix).into()
}

pub(crate) fn public_ip(cluster: &str, prefix: &str, prefix_id: Option<&str>) -> String {
    let tail = prefix_id.map(|id| format!("-{}", name_of(id))).unwrap_or_default();
    cut(&format!("{cluster}-{prefix}{tail}"), LONGEST)
}

/// The names that a resource for one IP family may have, the usual one first. The others occur
/// after a Service gains or loses a family, which must not change its address.
pub(super) fn variants(base: &str, stack: &Stack) -> [Name; 3] {
    [format!("{base}{}", stack.suffix), base.to_owned(), format!("{base}-{}", stack.family)]
        .map(Name::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_frontend_name_is_cut_and_ends_in_a_letter_or_an_underscore() {
        let prefix = "a".repeat(32);
        let name = frontend(&prefix, Some(&"1".repeat(60)));
        assert_eq!(name, format!("{prefix}-{}_", "1".repeat(41)));
        assert_eq!(frontend(&prefix, Some("s1")), format!("{prefix}-s1"));
    }
}
