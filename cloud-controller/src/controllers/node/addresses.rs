//! The addresses that a Node should have, given its instance's and the kubelet's `--node-ip`.

use std::collections::HashSet;
use std::net::IpAddr;

use cloud_api::{Address, AddressKind, Error, Result};

use crate::kubernetes::NodeView;

/// The Node's new addresses, unless it has them already or the cloud returned none.
pub(super) fn changed(view: &NodeView, cloud: &[Address]) -> Result<Option<Vec<Address>>> {
    if cloud.is_empty() {
        return Ok(None);
    }
    let wanted = wanted(&view.node.addresses, cloud, view.provided_ip.as_deref())?;
    Ok(Some(wanted).filter(|wanted| *wanted != view.node.addresses))
}

fn wanted(present: &[Address], cloud: &[Address], provided: Option<&str>) -> Result<Vec<Address>> {
    let mut addresses = cloud.to_vec();
    let is_hostname = |address: &&Address| address.kind == AddressKind::Hostname;
    if !cloud.iter().any(|address| is_hostname(&address)) {
        addresses.extend(present.iter().filter(is_hostname).cloned());
    }

    let mut first = Vec::new();
    for text in provided.into_iter().flat_map(|list| list.split(',')).map(str::trim) {
        let ip = text.parse::<IpAddr>().ok();
        let before = first.len();
        first.extend(
            addresses.iter().filter(|a| ip.is_some() && a.value.parse().ok() == ip).cloned(),
        );
        if first.len() == before && !text.is_empty() {
            let message =
                format!("the kubelet's --node-ip {text:?} is not an address of the instance");
            return Err(Error::unready(message));
        }
    }
    addresses.retain(|address| first.iter().all(|chosen| chosen.kind != address.kind));

    // The API server refuses duplicates.
    let mut seen = HashSet::new();
    Ok(first.into_iter().chain(addresses).filter(|address| seen.insert(address.clone())).collect())
}

#[cfg(test)]
mod tests {
    use AddressKind::{ExternalIp, Hostname, InternalIp};

    use super::*;

    fn list(pairs: &[(AddressKind, &str)]) -> Vec<Address> {
        pairs.iter().map(|&(kind, value)| Address::new(kind, value)).collect()
    }

    fn cloud() -> Vec<Address> {
        list(&[
            (InternalIp, "10.0.0.1"),
            (InternalIp, "10.0.0.2"),
            (InternalIp, "fd00::1"),
            (ExternalIp, "203.0.113.1"),
        ])
    }

    #[test]
    fn several_internal_addresses_do_not_look_changed() {
        assert_eq!(wanted(&cloud(), &cloud(), None), Ok(cloud()));
    }

    #[test]
    fn provided_addresses_go_first_and_displace_others_of_their_type() {
        let expected =
            [(InternalIp, "fd00::1"), (InternalIp, "10.0.0.2"), (ExternalIp, "203.0.113.1")];
        assert_eq!(wanted(&[], &cloud(), Some("fd00:0::1, 10.0.0.2")), Ok(list(&expected)));
    }

    #[test]
    fn a_provided_address_that_the_instance_lacks_is_an_error() {
        assert!(wanted(&[], &cloud(), Some("10.0.0.1,fd00::9")).is_err());
        assert!(wanted(&[], &cloud(), Some("nonsense")).is_err());
    }

    #[test]
    fn the_old_host_name_stays_if_the_cloud_has_none() {
        let addresses = wanted(&list(&[(Hostname, "n1")]), &cloud(), None).unwrap();
        assert_eq!(addresses.last(), Some(&Address::new(Hostname, "n1")));
    }
}
