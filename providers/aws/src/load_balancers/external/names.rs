//! The names and tags that aws-load-balancer-controller uses. Its `--cluster-name` is our cluster
//! ID.

use cloud_api::{Service, Tags};
use sha2::{Digest, Sha256};

use crate::account::Site;
use crate::load_balancers::names::hashed;
use crate::load_balancers::network::TargetGroup;
use crate::load_balancers::plan::scheme;
use crate::load_balancers::spec::Spec;

const CLUSTER: &str = "elbv2.k8s.aws/cluster";
const STACK: &str = "service.k8s.aws/stack";
const RESOURCE: &str = "service.k8s.aws/resource";
const BACKEND: (&str, &str) = ("elbv2.k8s.aws/resource", "backend-sg");
const LONGEST_CLUSTER_NAME: usize = 232;

pub(in crate::load_balancers) fn tags(
    site: &Site,
    service: &Service,
    resource: &str,
    user_tags: &Tags,
) -> Tags {
    let ours = [(CLUSTER, &*site.cluster.id), (STACK, &service.to_string()), (RESOURCE, resource)];
    user_tags
        .clone()
        .into_iter()
        .chain(ours.map(|(key, value)| (key.into(), value.into())))
        .collect()
}

/// The `namespace/name` of the Service of this cluster that a resource was made for.
pub(in crate::load_balancers) fn stack_of<'a>(site: &Site, tags: &'a Tags) -> Option<&'a String> {
    tags.get(STACK).filter(|_| tags.get(CLUSTER) == Some(&site.cluster.id))
}

/// The port of that Service that a target group was made for.
pub(super) fn service_port(tags: &Tags) -> Option<i32> {
    tags.get(RESOURCE)?.strip_prefix(tags.get(STACK)?)?.strip_prefix(':')?.parse().ok()
}

pub(in crate::load_balancers) fn balancer_name(
    site: &Site,
    service: &Service,
    spec: &Spec,
) -> String {
    let asked = spec.external.as_ref().and_then(|external| external.name.clone());
    let input = format!("{}{}{}", site.cluster.id, service.uid, scheme(spec.exposure.internal));
    asked.unwrap_or_else(|| hashed(service, &Sha256::digest(input)))
}

/// A network load balancer's DNS name starts with its own name, a dash and an ID.
pub(in crate::load_balancers) fn name_in_hostname(hostname: &str) -> Option<&str> {
    Some(hostname.split('.').next()?.rsplit_once('-')?.0)
}

pub(in crate::load_balancers) fn target_group_name(
    site: &Site,
    service: &Service,
    group: &TargetGroup,
) -> String {
    let TargetGroup { port, protocol, probe, .. } = group;
    let cluster = &site.cluster.id;
    let uid = &service.uid;
    let kind = if group.has_ip_targets { "ip" } else { "instance" };
    let service_port = group.service_port.unwrap_or_default();
    let probe = format!("{}{}", probe.protocol, probe.interval);
    let input = format!("{cluster}{uid}{port}{service_port}{kind}{protocol}{probe}");
    hashed(service, &Sha256::digest(input))
}

pub(super) fn own_group(site: &Site, service: &Service) -> String {
    let Service { namespace, name, uid, .. } = service;
    hashed(service, &Sha256::digest(format!("{}{name}{namespace}{uid}", site.cluster.id)))
}

pub(super) fn backend_group(site: &Site) -> (String, Tags) {
    let id = &site.cluster.id;
    let plain: String =
        id.chars().filter(char::is_ascii_alphanumeric).take(LONGEST_CLUSTER_NAME).collect();
    let name = format!("k8s-traffic-{plain}-{:.10}", hex::encode(Sha256::digest(id)));
    (name, [(CLUSTER, &**id), BACKEND].map(|(key, value)| (key.into(), value.into())).into())
}

pub(super) fn is_backend_group(site: &Site, tags: &Tags) -> bool {
    tags.get(BACKEND.0).is_some_and(|value| value == BACKEND.1)
        && tags.get(CLUSTER) == Some(&site.cluster.id)
}
