//! The names of the resources that we create. They are found again by name, so these must not
//! change.

use cloud_api::{Service, Tags};
use sha1::{Digest, Sha1};
use sha2::Sha256;

use crate::account::Site;

const HASH_BYTES: usize = 5;
pub(super) const SERVICE_TAG: &str = "kubernetes.io/service-name";
pub(super) const CLASSIC_GROUP: &str = "k8s-elb-";
pub(super) const NETWORK_GROUP_DESCRIPTION: &str = "[k8s] Managed SecurityGroup for LoadBalancer";

/// The tags of a load balancer, its target groups and its listeners.
pub(super) fn tags(site: &Site, service: &Service, user_tags: &Tags) -> Tags {
    let mut tags = site.cluster.stamp(user_tags.clone());
    tags.insert(SERVICE_TAG.into(), service.to_string());
    tags
}

pub(super) fn classic_group(service: &Service) -> String {
    format!("{CLASSIC_GROUP}{}", service.uid.cloud_name())
}

pub(super) fn network_group(site: &Site, service: &Service) -> String {
    let Service { namespace, name, uid, .. } = service;
    hashed(service, &Sha256::digest(format!("{}{name}{namespace}{uid}", site.cluster_name)))
}

/// The prefix of the names of a Service's target groups. Other Services may share it.
pub(super) fn prefix(service: &Service) -> String {
    let short = |text: &str| -> String {
        text.chars().filter(char::is_ascii_alphanumeric).take(8).collect()
    };
    format!("k8s-{}-{}-", short(&service.namespace), short(&service.name))
}

pub(super) fn hashed(service: &Service, digest: &[u8]) -> String {
    prefix(service) + &hex::encode(digest.get(..HASH_BYTES).unwrap_or_default())
}

/// Whether `name` has the form of a generated target group or NLB security group name.
pub(super) fn is_hashed(name: &str) -> bool {
    let ["k8s", _, _, hash] = name.split('-').collect::<Vec<_>>()[..] else { return false };
    hex::decode(hash).is_ok_and(|hash| hash.len() == HASH_BYTES)
}

/// The settings that are hashed into a target group's name. The group keeps its name when its
/// health check changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NameInputs {
    pub node_port: i32,
    pub protocol: String,
    pub probe_protocol: String,
    pub probe_interval: i32,
}

impl NameInputs {
    fn hasher(&self, site: &Site, service: &Service) -> impl Fn(i32) -> sha1::digest::Output<Sha1> {
        let Self { node_port, protocol, probe_protocol, probe_interval } = self;
        let head = format!("{}{}{}", site.cluster.id, service.namespace, service.name);
        let tail = format!("{node_port}{protocol}instance{probe_protocol}{probe_interval}");
        let head = Sha1::new_with_prefix(head);
        move |port| head.clone().chain_update(port.to_string()).chain_update(&tail).finalize()
    }

    fn with_probe(&self, protocol: &str, interval: i32) -> Self {
        Self { probe_protocol: protocol.into(), probe_interval: interval, ..self.clone() }
    }

    /// Itself, and its variants with the default health check of each traffic policy.
    pub fn with_usual_probes(&self) -> impl Iterator<Item = Self> {
        let usual = [self.with_probe("TCP", 30), self.with_probe("HTTP", 10)];
        [self.clone()]
            .into_iter()
            .chain(usual.into_iter().filter(move |name_inputs| name_inputs != self))
    }

    /// Its variants with every possible health check, the likely ones first.
    pub fn with_any_probe(&self) -> impl Iterator<Item = Self> {
        let all = ["TCP", "HTTP", "HTTPS"].into_iter().flat_map(move |protocol| {
            (5..=300).map(move |interval| self.with_probe(protocol, interval))
        });
        self.with_usual_probes().chain(all)
    }

    /// The name of the target group for the Service's `port`.
    pub fn name(&self, site: &Site, service: &Service, port: i32) -> String {
        hashed(service, &self.hasher(site, service)(port))
    }

    /// Whether one of `ports` hashes to `name`. The Service's port is the only input of the hash
    /// that a target group does not show, so trying them all identifies its owner without reading
    /// its tags, which existing IAM roles may not allow.
    pub fn hashes_to(
        &self,
        name: &str,
        site: &Site,
        service: &Service,
        mut ports: impl Iterator<Item = i32>,
    ) -> bool {
        let hash = name.strip_prefix(&prefix(service)).and_then(|hash| hex::decode(hash).ok());
        hash.filter(|hash| hash.len() == HASH_BYTES).is_some_and(|hash| {
            let digest = self.hasher(site, service);
            ports.any(|port| digest(port).starts_with(&hash))
        })
    }
}

#[cfg(test)]
mod tests {
    use cloud_api::Uid;

    use super::*;

    #[test]
    fn hashed_names_are_those_that_existing_clusters_have() {
        let mut site = Site { cluster_name: "kubernetes".into(), ..Site::default() };
        site.cluster.id = "prod".into();
        let uid = Uid::new("0a1b2c3d-1111-2222-3333-444455556666");
        let service = Service::new(uid, "default", "my-web");
        let protocol = "TCP".into();
        let probe_protocol = "TCP".into();
        let name_inputs =
            NameInputs { node_port: 30080, protocol, probe_protocol, probe_interval: 30 };

        assert_eq!(name_inputs.name(&site, &service, 80), "k8s-default-myweb-6f4ef2e45f");
        assert_eq!(network_group(&site, &service), "k8s-default-myweb-0e3935bc2f");
        assert!(name_inputs.hashes_to("k8s-default-myweb-6f4ef2e45f", &site, &service, 1..100));
        site.cluster.id = "other".into();
        assert!(!name_inputs.hashes_to("k8s-default-myweb-6f4ef2e45f", &site, &service, 1..100));
    }
}
