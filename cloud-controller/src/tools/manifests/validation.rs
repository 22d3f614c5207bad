//! The API server's rules for a Service. A server-side dry run would need the right to write.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;

use cloud_api::IpNet;
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use crate::tools::names::{
    is_dns_label, is_dns_subdomain, is_label_value, is_port_name, is_qualified_name,
};

const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const MAX_AFFINITY_SECONDS: i32 = 86_400;
const DNS_LABEL: &str = "1 to 63 lower-case letters, digits and inner dashes";
const QUALIFIED_NAME: &str = "a name such as `name` or `example.com/name`";

/// What the cluster already has.
pub(super) struct Existing<'a> {
    /// The Service of the same name.
    pub old: Option<&'a Service>,
    /// The `namespace/name` of the Service that holds each node port.
    pub node_ports: &'a BTreeMap<i32, String>,
}

/// Decodes strictly, as `kubectl apply` has the server do. Each error starts with its field.
pub(super) fn decode(object: &Value) -> Result<Service, Vec<String>> {
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path| {
        unknown.push(format!("{}: unknown field", field_of(&path).trim_start_matches('.')));
    };
    let strict = serde_ignored::Deserializer::new(object, &mut note);
    match serde_path_to_error::deserialize(strict) {
        Ok(service) if unknown.is_empty() => Ok(service),
        Ok(_) => Err(unknown),
        Err(error) => Err(vec![error.to_string()]),
    }
}

fn field_of(path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", field_of(parent)),
        Path::Map { parent, key } => format!("{}.{key}", field_of(parent)),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => field_of(parent),
    }
}

/// The node ports that a Service names. 0 asks the API server to choose.
pub(super) fn node_ports(service: &Service) -> impl Iterator<Item = i32> {
    let of_spec = |spec: &ServiceSpec| {
        let ports = spec.ports.iter().flatten().map(|port| port.node_port);
        ports.chain([spec.health_check_node_port]).collect::<Vec<_>>()
    };
    service.spec.iter().flat_map(of_spec).flatten().filter(|&port| port != 0)
}

/// Why the API server would refuse the Service, which is called `name`.
pub(super) fn validate(name: &str, service: &Service, existing: &Existing) -> Vec<String> {
    let empty = ServiceSpec::default();
    let spec = service.spec.as_ref().unwrap_or(&empty);
    let old = existing.old.and_then(|old| old.spec.as_ref());
    let kind = filled(&spec.type_).unwrap_or("ClusterIP");
    let mut check = Check { spec, old: old.unwrap_or(&empty), kind, errors: Vec::new() };
    check.metadata(service, old.is_none());
    check.enums();
    check.ports();
    check.fields_of_other_types();
    check.addresses(service);
    check.immutable_fields();
    for port in node_ports(service) {
        if let Some(holder) = existing.node_ports.get(&port).filter(|holder| *holder != name) {
            check.fail("spec", format!("the node port {port} is already allocated to {holder}"));
        }
    }
    check.errors
}

fn filled(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

struct Check<'a> {
    spec: &'a ServiceSpec,
    /// Empty for a new Service.
    old: &'a ServiceSpec,
    /// `spec.type`.
    kind: &'a str,
    errors: Vec<String>,
}

impl Check<'_> {
    fn fail(&mut self, field: &str, problem: impl Display) {
        self.errors.push(format!("{field}: {problem}"));
    }

    fn require(&mut self, holds: bool, field: &str, problem: &str) {
        if !holds {
            self.fail(field, problem);
        }
    }

    fn form(&mut self, field: &str, text: &str, is_valid: impl Fn(&str) -> bool, wanted: &str) {
        if !is_valid(text) {
            self.fail(field, format!("{text:?} is not {wanted}"));
        }
    }

    fn one_of(&mut self, field: &str, text: Option<&str>, allowed: &[&str]) {
        if let Some(text) = text.filter(|text| !allowed.contains(text)) {
            self.fail(field, format!("{text:?} is not supported; use {}", allowed.join(", ")));
        }
    }

    fn port_number(&mut self, field: &str, number: i32) {
        if !(1..=65535).contains(&number) {
            self.fail(field, format!("{number} is not a port number (1 to 65535)"));
        }
    }

    fn labels(&mut self, field: &str, labels: Option<&BTreeMap<String, String>>) {
        for (key, value) in labels.into_iter().flatten() {
            self.form(field, key, is_qualified_name, QUALIFIED_NAME);
            let wanted = "a label value: up to 63 letters, digits and inner `-`, `_` or `.`";
            self.form(field, value, is_label_value, wanted);
        }
    }

    fn metadata(&mut self, service: &Service, is_new: bool) {
        let metadata = &service.metadata;
        if is_new {
            let name = metadata.name.as_deref().unwrap_or_default();
            let is_valid = |name: &str| is_dns_label(name) && name.starts_with(char::is_alphabetic);
            self.form(
                "metadata.name",
                name,
                is_valid,
                &format!("{DNS_LABEL}, with a letter first"),
            );
        }
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        self.form("metadata.namespace", namespace, is_dns_label, DNS_LABEL);
        self.labels("metadata.labels", metadata.labels.as_ref());
        self.labels("spec.selector", self.spec.selector.as_ref());
        let mut bytes = 0;
        for (key, value) in metadata.annotations.iter().flatten() {
            let is_valid = |key: &str| is_qualified_name(&key.to_lowercase());
            self.form("metadata.annotations", key, is_valid, QUALIFIED_NAME);
            bytes += key.len() + value.len();
        }
        self.require(bytes <= MAX_ANNOTATION_BYTES, "metadata.annotations", "larger than 256 KiB");
    }

    fn enums(&mut self) {
        let spec = self.spec;
        let types = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];
        self.one_of("spec.type", Some(self.kind), &types);
        self.one_of("spec.sessionAffinity", filled(&spec.session_affinity), &["None", "ClientIP"]);
        let policies = ["Cluster", "Local"];
        self.one_of("spec.externalTrafficPolicy", filled(&spec.external_traffic_policy), &policies);
        let internal = spec.internal_traffic_policy.as_deref();
        self.one_of("spec.internalTrafficPolicy", internal, &policies);
        let policies = ["SingleStack", "PreferDualStack", "RequireDualStack"];
        self.one_of("spec.ipFamilyPolicy", spec.ip_family_policy.as_deref(), &policies);
        let distributions = ["PreferClose", "PreferSameZone", "PreferSameNode"];
        self.one_of(
            "spec.trafficDistribution",
            spec.traffic_distribution.as_deref(),
            &distributions,
        );

        let families = spec.ip_families.as_deref().unwrap_or_default();
        for family in families {
            self.one_of("spec.ipFamilies", Some(family), &["IPv4", "IPv6"]);
        }
        let distinct = families.iter().collect::<BTreeSet<_>>().len();
        self.require(distinct == families.len(), "spec.ipFamilies", "a family is listed twice");
        let policy = spec.ip_family_policy.as_ref().or(self.old.ip_family_policy.as_ref());
        let allows_two = policy.is_some_and(|policy| policy != "SingleStack")
            || spec.ip_families == self.old.ip_families
            || (spec.cluster_ip.as_deref() == Some("None") && spec.selector.is_none());
        let problem = "two families need PreferDualStack or RequireDualStack";
        self.require(distinct < 2 || allows_two, "spec.ipFamilyPolicy", problem);

        let config = spec.session_affinity_config.as_ref();
        let timeout = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
        let is_valid = timeout.is_none_or(|seconds| (1..=MAX_AFFINITY_SECONDS).contains(&seconds));
        self.require(
            is_valid || filled(&spec.session_affinity) != Some("ClientIP"),
            "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
            "must be 1 to 86400",
        );
    }

    fn ports(&mut self) {
        let ports = self.spec.ports.as_deref().unwrap_or_default();
        let needs_none =
            self.kind == "ExternalName" || filled(&self.spec.cluster_ip) == Some("None");
        self.require(needs_none || !ports.is_empty(), "spec.ports", "at least one is required");
        let mut names = BTreeSet::new();
        let mut numbers = BTreeSet::new();
        let mut node_ports = BTreeSet::new();
        for (index, port) in ports.iter().enumerate() {
            let at = |field: &str| format!("spec.ports[{index}].{field}");
            match filled(&port.name) {
                Some(name) => {
                    self.form(&at("name"), name, is_dns_label, DNS_LABEL);
                    self.require(names.insert(name), &at("name"), "an earlier port has this name");
                }
                None => self.require(ports.len() == 1, &at("name"), "required with several ports"),
            }
            let protocol = filled(&port.protocol).unwrap_or("TCP");
            self.one_of(&at("protocol"), Some(protocol), &["TCP", "UDP", "SCTP"]);
            self.port_number(&at("port"), port.port);
            let repeated = "an earlier port has this number and protocol";
            self.require(numbers.insert((protocol, port.port)), &at("port"), repeated);
            match &port.target_port {
                Some(IntOrString::Int(number)) if *number != 0 => {
                    self.port_number(&at("targetPort"), *number);
                }
                Some(IntOrString::String(name)) if !name.is_empty() => {
                    let wanted = "a port name such as `http`; write a number without quotes";
                    self.form(&at("targetPort"), name, is_port_name, wanted);
                }
                _ => {}
            }
            if let Some(name) = &port.app_protocol {
                self.form(&at("appProtocol"), name, is_qualified_name, QUALIFIED_NAME);
            }
            if let Some(number) = port.node_port.filter(|&number| number != 0) {
                self.port_number(&at("nodePort"), number);
                self.require(node_ports.insert((protocol, number)), &at("nodePort"), repeated);
                let is_old = self.old.ports.iter().flatten().any(|it| it.node_port == Some(number));
                let problem = "not allowed with type ClusterIP";
                self.require(self.kind != "ClusterIP" || is_old, &at("nodePort"), problem);
                let is_distinct = self.spec.health_check_node_port != Some(number);
                self.require(is_distinct, &at("nodePort"), "healthCheckNodePort has this number");
            }
        }
    }

    /// When the type changes, the API server drops most such fields if they are unchanged.
    fn fields_of_other_types(&mut self) {
        let Self { spec, old, kind, .. } = *self;
        let is_balancer = kind == "LoadBalancer";
        let only_balancers = "allowed only with type LoadBalancer";
        let class = &spec.load_balancer_class;
        let is_allowed = is_balancer || class.is_none() || *class == old.load_balancer_class;
        self.require(is_allowed, "spec.loadBalancerClass", only_balancers);
        if let Some(class) = class {
            self.form("spec.loadBalancerClass", class, is_qualified_name, QUALIFIED_NAME);
        }
        let allocates = spec.allocate_load_balancer_node_ports;
        let is_allowed = is_balancer
            || allocates.is_none()
            || allocates == old.allocate_load_balancer_node_ports;
        self.require(is_allowed, "spec.allocateLoadBalancerNodePorts", only_balancers);

        let policy = filled(&spec.external_traffic_policy);
        let is_external = is_balancer
            || kind == "NodePort"
            || (kind == "ClusterIP" && spec.external_ips.as_ref().is_some_and(|it| !it.is_empty()));
        let is_allowed =
            is_external || policy.is_none() || policy == filled(&old.external_traffic_policy);
        let problem = "allowed only with type LoadBalancer or NodePort, or with externalIPs";
        self.require(is_allowed, "spec.externalTrafficPolicy", problem);
        if let Some(port) = spec.health_check_node_port.filter(|&port| port != 0) {
            self.port_number("spec.healthCheckNodePort", port);
            let is_allowed = (is_balancer && policy == Some("Local"))
                || old.health_check_node_port == Some(port);
            let problem = "allowed only with type LoadBalancer and externalTrafficPolicy Local";
            self.require(is_allowed, "spec.healthCheckNodePort", problem);
        }
        if kind == "ExternalName" {
            let name = spec.external_name.as_deref().unwrap_or_default();
            let name = name.strip_suffix('.').unwrap_or(name);
            self.form("spec.externalName", name, is_dns_subdomain, "a DNS name");
        }
    }

    fn addresses(&mut self, service: &Service) {
        let spec = self.spec;
        match filled(&spec.cluster_ip) {
            Some("None") => {
                let is_allowed = !["LoadBalancer", "NodePort"].contains(&self.kind);
                let problem = "None is not allowed with type LoadBalancer or NodePort";
                self.require(is_allowed, "spec.clusterIP", problem);
            }
            Some(ip) => {
                self.form("spec.clusterIP", ip, |it| it.parse::<IpAddr>().is_ok(), "an IP address");
            }
            None => {}
        }
        for ip in spec.external_ips.iter().flatten() {
            self.form("spec.externalIPs", ip, is_routable, "a routable IP address");
        }

        let annotation = service.metadata.annotations.as_ref().and_then(|it| it.get(SOURCE_RANGES));
        let listed = spec.load_balancer_source_ranges.as_deref().unwrap_or_default();
        let (field, ranges): (_, Vec<_>) = match annotation {
            _ if !listed.is_empty() => {
                ("spec.loadBalancerSourceRanges", listed.iter().map(String::as_str).collect())
            }
            Some(text) if text.trim().is_empty() => (SOURCE_RANGES, Vec::new()),
            Some(text) => (SOURCE_RANGES, text.split(',').collect()),
            None => return,
        };
        self.require(self.kind == "LoadBalancer", field, "allowed only with type LoadBalancer");
        for range in ranges {
            let is_valid = |range: &str| range.trim().parse::<IpNet>().is_ok();
            self.form(field, range, is_valid, "a CIDR range such as 203.0.113.0/24");
        }
    }

    fn immutable_fields(&mut self) {
        let Self { spec, old, kind, .. } = *self;
        let problem = "cannot be changed; delete the Service and create it again";
        if kind == "LoadBalancer" && filled(&old.type_) == Some(kind) {
            // An apply that leaves a field out may keep it, so only a given value is compared.
            let class = &spec.load_balancer_class;
            let is_same = class.is_none() || *class == old.load_balancer_class;
            self.require(is_same, "spec.loadBalancerClass", problem);
            let ports = spec.health_check_node_port.zip(old.health_check_node_port);
            let is_same = ports.is_none_or(|(new, old)| new == 0 || new == old);
            self.require(is_same, "spec.healthCheckNodePort", problem);
        }
        if kind != "ExternalName" {
            let ips = filled(&spec.cluster_ip).zip(filled(&old.cluster_ip));
            self.require(ips.is_none_or(|(new, old)| new == old), "spec.clusterIP", problem);
            let [new, old_family] = [spec, old].map(|it| it.ip_families.iter().flatten().next());
            let is_same = new.zip(old_family).is_none_or(|(new, old)| new == old);
            let is_headless = filled(&old.cluster_ip) == Some("None");
            self.require(is_same || is_headless, "spec.ipFamilies[0]", problem);
        }
    }
}

fn is_routable(text: &str) -> bool {
    text.parse::<IpAddr>().is_ok_and(|ip| {
        let is_link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        !ip.is_unspecified() && !ip.is_loopback() && !is_link_local
    })
}
