//! The annotations of a Service, declared once.

use cloud_api::{Annotations, Result, Setting, Tags};

use crate::config::settings;

pub(super) const PREFIX: &str = "service.beta.kubernetes.io/aws-load-balancer-";

const BOOLEAN: &str = "true or false";
const ON_OFF: &str = "on or off";
const PAIRS: &str = "a list of key=value";
const GROUP_IDS: &str = "a list of security group IDs";
const THRESHOLD: &str = "a number of health checks (2 to 10)";

settings! { ANNOTATIONS, "service.beta.kubernetes.io/aws-load-balancer-":
    TYPE = "type", "nlb, external or nlb-ip", "a classic load balancer",
        "`nlb` asks for a network load balancer. The other two make the Service external: it is \
         written for aws-load-balancer-controller. The kind cannot be changed later.";
    SCHEME = "scheme", "internal or internet-facing", "internet-facing; internal if external",
        "Who can reach the load balancer. Read at creation.";
    INTERNAL = "internal", BOOLEAN, "false",
        "The older form of the scheme. Any value but `false` means internal. Read at creation.";
    SUBNETS = "subnets", "a list of subnet IDs or Name tags", "discovered",
        "The load balancer's subnets. With the type `nlb` they are read at creation.";
    PREFIX_LISTS = "security-group-prefix-lists", "a list of prefix list IDs", "",
        "Allows traffic from these prefix lists. Without source ranges, nothing else is allowed.";
    TAGS = "additional-resource-tags", PAIRS, "",
        "Tags for the load balancer and its related resources. They are added and updated, never removed.";
    NODE_LABELS = "target-node-labels", PAIRS, "all Nodes",
        "Only Nodes with all of these labels get traffic. A key alone matches any value.";
    CERTIFICATE = "ssl-cert", "a list of certificate ARNs; only one if classic", "",
        "Terminates TLS at the load balancer. The first is the default, and SNI selects the others.";
    TLS_PORTS = "ssl-ports", "* or a list of port numbers and names", "*",
        "The ports that use the certificate.";
    TLS_POLICY = "ssl-negotiation-policy", "the name of a TLS policy", "that of AWS",
        "The protocols and ciphers of TLS listeners.";
    ALPN = "alpn-policy", "HTTP1Only, HTTP2Only, HTTP2Optional, HTTP2Preferred or None", "",
        "Network only. The ALPN policy of TLS listeners. Set `None` to take it off.";
    BACKEND = "backend-protocol", "http, https, ssl or tcp", "tcp", "The protocol from the load balancer to the Pods.";
    GROUPS = "security-groups", "a list of security group IDs or, if external, Name tags",
        "a group of our own",
        "Groups to attach in place of ours. They are never edited, so put the source ranges there. \
         A network load balancer that was made without groups cannot get any.";
    EXTRA_GROUPS = "extra-security-groups", GROUP_IDS, "", "Classic only. More groups to attach.";
    PROXY = "proxy-protocol", "*", "off", "Classic and external. Sends the PROXY header to every port.";
    CROSS_ZONE = "cross-zone-load-balancing-enabled", BOOLEAN, "false",
        "Spreads traffic over the Nodes of all zones.";
    LOG = "access-log-enabled", BOOLEAN, "false", "Writes access logs to S3.";
    LOG_BUCKET = "access-log-s3-bucket-name", "the name of an S3 bucket", "",
        "Where access logs go.";
    LOG_PREFIX = "access-log-s3-bucket-prefix", "text", "", "The key prefix of the access logs in the bucket.";
    LOG_INTERVAL = "access-log-emit-interval", "5 or 60", "60",
        "Classic only. Minutes between access log files.";
    DRAINING = "connection-draining-enabled", BOOLEAN, "false",
        "Classic only. Lets connections to a leaving Node finish.";
    DRAINING_TIMEOUT = "connection-draining-timeout", "a number of seconds (1 to 3600)", "300",
        "Classic only. How long connection draining may take.";
    IDLE_TIMEOUT = "connection-idle-timeout", "a number of seconds (1 to 4000)", "60",
        "Classic only. When an idle connection is closed.";
    PROBE_PROTOCOL = "healthcheck-protocol", "TCP, HTTP, HTTPS or, if classic, SSL",
        "TCP; HTTP with the `Local` traffic policy", "The protocol of the health check.";
    PROBE_PATH = "healthcheck-path", "a path that starts with /",
        "/; /healthz with the `Local` traffic policy", "The path of an HTTP or HTTPS health check.";
    PROBE_PORT = "healthcheck-port", "a port number, traffic-port or, if external, a port's name",
        "traffic-port; `healthCheckNodePort` with the `Local` traffic policy",
        "The port of the health check.";
    PROBE_INTERVAL = "healthcheck-interval", "a number of seconds (5 to 300)",
        "10; 30 with the type `nlb` and the `Cluster` traffic policy", "The time between health checks.";
    PROBE_TIMEOUT = "healthcheck-timeout",
        "a number of seconds (2 to 120; if classic, up to 60 and below the interval)",
        "5; that of AWS with the type `nlb`; if external 10, or 6 with the `Local` traffic policy", "How long a health check may take.";
    HEALTHY = "healthcheck-healthy-threshold", THRESHOLD,
        "2; 3 if network with the `Cluster` traffic policy", "How many successful health checks mark a target as healthy.";
    UNHEALTHY = "healthcheck-unhealthy-threshold", THRESHOLD,
        "6; if network 3, or 2 with the `Local` traffic policy", "How many failed health checks mark a target as unhealthy.";
    EIPS = "eip-allocations", "a list of Elastic IP allocation IDs, one for each subnet", "",
        "Network only. Public addresses, in the order of the subnets. Read at creation.";
    PRIVATE_IPS = "private-ipv4-addresses", "a list of IPv4 addresses, one for each subnet", "",
        "Network only. Private addresses, in the order of the subnets. Read at creation.";
    ADDRESS_TYPE = "ip-address-type", "ipv4 or dualstack", "ipv4; an existing load balancer keeps its own",
        "Network only. `dualstack` also serves IPv6 clients.";
    IPV6_ADDRESSES = "ipv6-addresses", "a list of IPv6 addresses, one for each subnet", "",
        "Dual-stack only. The load balancer's IPv6 addresses. Read at creation.";
    SOURCE_NAT = "enable-prefix-for-ipv6-source-nat", ON_OFF, "off",
        "Dual-stack only. UDP ports need `on`.";
    SOURCE_NAT_PREFIXES = "source-nat-ipv6-prefixes",
        "a list of /80 prefixes or auto_assigned, one for each subnet", "auto_assigned",
        "The prefixes for that source NAT, in the order of the subnets. Read when it is turned on.";
    TCP_UDP = "enable-tcp-udp-listener", BOOLEAN, "",
        "Not needed: a TCP and a UDP port of one number always share a `TCP_UDP` listener.";
    TARGET_ATTRIBUTES = "target-group-attributes",
        "a list that sets preserve_client_ip.enabled or proxy_protocol_v2.enabled to true or false",
        "", "Network only. If external, any attribute of a target group may be set. Removing one \
         from the list leaves its value as it is.";
    PORT_ATTRIBUTES = "target-group-attributes.PORT", PAIRS, "",
        "External only. The same for one port of the Service.";
    TARGET_TYPE = "nlb-target-type", "instance or ip", "instance; ip with the type `nlb-ip`",
        "External only. `ip` sends traffic straight to the Pods.";
    NAME = "name", "a name of up to 32 letters, digits and inner dashes", "k8s-NAMESPACE-NAME-HASH",
        "External only. The load balancer's name. Read at creation.";
    ATTRIBUTES = "attributes", PAIRS, "",
        "External only. The load balancer's attributes. Removing one leaves its value as it is.";
    LISTENER_ATTRIBUTES = "listener-attributes.PROTOCOL-PORT", PAIRS, "",
        "External only. The attributes of one listener, such as `TCP-80`.";
    PROXY_PORTS = "proxy-protocol-per-target-group", "a list of port numbers", "",
        "External only. Sends the PROXY header to these ports.";
    PROBE_CODES = "healthcheck-success-codes", "HTTP status codes, such as 200,202 or 200-299",
        "200-399", "External only. The status codes that pass an HTTP or HTTPS health check.";
    MANAGE_RULES = "manage-backend-security-group-rules", BOOLEAN, "true; false with your own groups",
        "External only. Whether the Nodes' security groups get a rule that allows the load balancer.";
    PRIVATE_LINK = "inbound-sg-rules-on-private-link-traffic", ON_OFF, "that of AWS",
        "External only. Whether the security groups filter traffic from PrivateLink.";
    PATH_MTU = "enable-icmp-for-path-mtu-discovery", ON_OFF, "off",
        "External only. Allows ICMP for path MTU discovery, which the other types always do.";
    NO_GROUPS = "disable-nlb-sg", BOOLEAN, "false",
        "External only. `true` is refused, unless the load balancer exists and has no group.";
    MULTI_CLUSTER = "multi-cluster-target-group", BOOLEAN, "false", "Not supported: `true` is refused.";
    QUIC = "quic-enabled-ports", "a list of ports", "", "Not supported, and refused.";
    CAPACITY = "minimum-load-balancer-capacity", PAIRS, "", "Not supported, and refused.";
}

/// The annotations that an NLB ignores.
pub(super) const CLASSIC_ONLY: &[Setting] =
    &[LOG_INTERVAL, DRAINING, DRAINING_TIMEOUT, IDLE_TIMEOUT];

/// The annotations that a CLB ignores.
pub(super) const NETWORK_ONLY: &[Setting] = &[
    EIPS,
    PRIVATE_IPS,
    ALPN,
    ADDRESS_TYPE,
    IPV6_ADDRESSES,
    SOURCE_NAT,
    SOURCE_NAT_PREFIXES,
    TCP_UDP,
];

/// The annotations that only the Services of aws-load-balancer-controller use.
pub(super) const EXTERNAL_ONLY: &[Setting] = &[
    TARGET_TYPE,
    NAME,
    ATTRIBUTES,
    PROXY_PORTS,
    PROBE_CODES,
    MANAGE_RULES,
    PRIVATE_LINK,
    PATH_MTU,
    NO_GROUPS,
    MULTI_CLUSTER,
    QUIC,
    CAPACITY,
];

/// A boolean in the forms that Go reads; false if absent.
pub(super) fn flag(annotations: Annotations, setting: &Setting) -> Result<bool> {
    let value = annotations.parse(setting, |text| match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    });
    value.map(Option::unwrap_or_default)
}

/// `None` if it is absent.
pub(super) fn optional_flag(annotations: Annotations, setting: &Setting) -> Result<Option<bool>> {
    annotations.text(setting).map(|_| flag(annotations, setting)).transpose()
}

/// `true` for the first of two words, and `false` for the second.
pub(super) fn either(
    annotations: Annotations,
    setting: &Setting,
    [yes, no]: [&str; 2],
) -> Result<Option<bool>> {
    annotations.parse(setting, |text| (text == yes || text == no).then_some(text == yes))
}

pub(super) fn strings(annotations: Annotations, setting: &Setting) -> Vec<String> {
    annotations.list(setting).into_iter().map(str::to_owned).collect()
}

/// The name of a setting without the placeholder after its last dot.
pub(super) fn stem(setting: &Setting) -> &'static str {
    setting.name.trim_end_matches(|c| c != '.')
}

pub(super) fn number(
    annotations: Annotations,
    setting: &Setting,
    range: std::ops::RangeInclusive<i32>,
) -> Result<Option<i32>> {
    annotations.parse(setting, |text| text.parse().ok().filter(|number| range.contains(number)))
}

/// A list of `key=value`, `key=` and `key`.
pub(super) fn pairs(annotations: Annotations, setting: &Setting) -> Tags {
    split_pairs(annotations.raw(setting).unwrap_or_default())
}

pub(super) fn split_pairs(list: &str) -> Tags {
    let split = list.split(',').map(str::trim).map(|it| it.split_once('=').unwrap_or((it, "")));
    let named = split.filter(|(key, _)| !key.is_empty());
    named.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
}
