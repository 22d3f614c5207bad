//! Each annotation takes effect, is rejected with an error that names it, or is ignored with a
//! warning.

use std::collections::BTreeSet;

use cloud_api::{
    Affinity, ErrorKind, Port, Protocol, ProviderFactory, Service, State, TrafficPolicy,
};
use cloud_controller_aws::Aws;
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const LOG: (&str, &str) = ("access-log-enabled", "True");
const BUCKET: (&str, &str) = ("access-log-s3-bucket-name", "logs");
const FOLDER: (&str, &str) = ("access-log-s3-bucket-prefix", "a b");
const POLICY: (&str, &str) = ("ssl-negotiation-policy", "Strict");
const TWO_SUBNETS: (&str, &str) = ("subnets", "subnet-0003, subnet-0001");
const DUAL: (&str, &str) = ("ip-address-type", "dualstack");
const SOURCE_NAT: (&str, &str) = ("enable-prefix-for-ipv6-source-nat", "on");
const PROBE: Pairs = &[
    ("healthcheck-protocol", "https"),
    ("healthcheck-path", "/ready"),
    ("healthcheck-port", "8443"),
    ("healthcheck-interval", "20"),
    ("healthcheck-timeout", "7"),
    ("healthcheck-healthy-threshold", "4"),
    ("healthcheck-unhealthy-threshold", "5"),
];

/// Annotations, and the lines that they put in the cloud's snapshot.
type Effect = (Pairs<'static>, &'static [&'static str]);

const BOTH: &[Effect] = &[
    (&[("additional-resource-tags", "team=web, alone")], &["tag team=web", "tag alone="]),
    (&[("security-group-prefix-lists", "pl-1")], &["from pl-1"]),
    (&[("target-node-labels", "pool=edge,gpu")], &["member i-00000000000000001"]),
];

const CLASSIC: &[Effect] = &[
    (&[CERTIFICATE], &["80 Protocol=SSL", "80 InstanceProtocol=TCP", "certificate/1"]),
    (&[CERTIFICATE, ("backend-protocol", "ssl")], &["InstanceProtocol=SSL", "Target=SSL:30080"]),
    (&[CERTIFICATE, ("backend-protocol", "http")], &["80 Protocol=HTTPS", "InstanceProtocol=HTTP"]),
    (
        &[CERTIFICATE, ("backend-protocol", "https"), POLICY],
        &["InstanceProtocol=HTTPS", "80 policy k8s-SSLNegotiationPolicy-Strict"],
    ),
    (&[CERTIFICATE, ("ssl-ports", "443"), ("backend-protocol", "http")], &["80 Protocol=HTTP"]),
    (&[("proxy-protocol", "*")], &["backend 30080 policy k8s-proxyprotocol-enabled"]),
    (&[("cross-zone-load-balancing-enabled", "1")], &["CrossZoneLoadBalancing.Enabled=true"]),
    (
        &[LOG, BUCKET, FOLDER, ("access-log-emit-interval", "5")],
        &["AccessLog.Enabled=true", "S3BucketName=logs", "S3BucketPrefix=a b", "EmitInterval=5"],
    ),
    (
        &[("connection-draining-enabled", "true"), ("connection-draining-timeout", "30")],
        &["Draining.Enabled=true", "Draining.Timeout=30"],
    ),
    (&[("connection-idle-timeout", " 120 ")], &["IdleTimeout=120"]),
    (
        PROBE,
        &[
            "Target=HTTPS:8443/ready",
            "Interval=20",
            "Timeout=7",
            " HealthyThreshold=4",
            "UnhealthyThreshold=5",
        ],
    ),
    (&[("subnets", "private")], &["subnet subnet-0004"]),
    (&[("extra-security-groups", "sg-user")], &["group named-sg-user", "tcp 80 from 0.0.0.0/0"]),
    (&[("security-groups", "sg-other")], &["group named-sg-other", "nodes: all from sg-other"]),
];

const NETWORK: &[Effect] = &[
    (&[CERTIFICATE, POLICY], &["80 Protocol=TLS", "SslPolicy=Strict", "setting Protocol=TCP"]),
    (&[CERTIFICATE, ("backend-protocol", "ssl")], &["setting Protocol=TLS", "certificate/1"]),
    (&[CERTIFICATE, ("ssl-ports", "https")], &["80 Protocol=TCP"]),
    (&[CERTIFICATE, ("alpn-policy", "HTTP2Only")], &["AlpnPolicy.member.1=HTTP2Only"]),
    (&[DUAL, SOURCE_NAT], &["IpAddressType=dualstack", "EnablePrefixForIpv6SourceNat=on"]),
    (&[("cross-zone-load-balancing-enabled", "true")], &["cross_zone.enabled=true"]),
    (&[LOG, BUCKET, FOLDER], &["s3.enabled=true", "s3.bucket=logs", "s3.prefix=a b"]),
    (
        PROBE,
        &[
            "Protocol=HTTPS",
            "Path=/ready",
            "Port=8443",
            "IntervalSeconds=20",
            "TimeoutSeconds=7",
            " HealthyThresholdCount=4",
            "UnhealthyThresholdCount=5",
        ],
    ),
    (
        &[(
            "target-group-attributes",
            "preserve_client_ip.enabled=false, proxy_protocol_v2.enabled=true",
        )],
        &["preserve_client_ip.enabled=false", "proxy_protocol_v2.enabled=true"],
    ),
];

const OF_EXTERNAL: &[Effect] = &[
    (&[IP], &["TargetType=ip"]),
    (&[("attributes", "load_balancing.cross_zone.enabled=true")], &["cross_zone.enabled=true"]),
    (&[("proxy-protocol-per-target-group", "80")], &["proxy_protocol_v2.enabled=true"]),
    (&[("target-group-attributes.80", "stickiness.enabled=true")], &["stickiness.enabled=true"]),
    (&[("listener-attributes.TCP-80", "tcp.idle_timeout.seconds=400")], &["timeout.seconds=400"]),
    (&[("healthcheck-protocol", "HTTP"), ("healthcheck-success-codes", "204")], &["HttpCode=204"]),
    (&[("inbound-sg-rules-on-private-link-traffic", "off")], &["OnPrivateLinkTraffic=off"]),
    (&[("enable-icmp-for-path-mtu-discovery", "on")], &["icmp 3 from 0.0.0.0/0"]),
    (
        &[("security-groups", "sg-user"), ("manage-backend-security-group-rules", "true")],
        &["group named-sg-user", "nodes: all from sg-"],
    ),
];

/// Other tests show that the first changes nothing, and that the rest are refused.
const WITHOUT_EFFECT: [&str; 5] = [
    "enable-tcp-udp-listener",
    "disable-nlb-sg",
    "multi-cluster-target-group",
    "quic-enabled-ports",
    "minimum-load-balancer-capacity",
];

/// These are read at creation only.
const CREATION: &[Effect] = &[
    (&[("scheme", "internal")], &["scheme internal"]),
    (&[EXTERNAL, ("name", "shop")], &["network shop: "]),
    (
        &[
            NLB,
            DUAL,
            SOURCE_NAT,
            TWO_SUBNETS,
            ("ipv6-addresses", "2001:db8:0:2::9, 2001:db8:0:4::9"),
            ("source-nat-ipv6-prefixes", "2001:db8:0:4:1::/80, auto_assigned"),
        ],
        &[
            "subnet-0003 IPv6Address=2001:db8:0:4::9",
            "subnet-0001 SourceNatIpv6Prefix=auto_assigned",
        ],
    ),
    (&[("internal", "0.0.0.0/0")], &["scheme internal", "subnet subnet-0004"]),
    (
        &[
            NLB,
            ("internal", "true"),
            TWO_SUBNETS,
            ("private-ipv4-addresses", "10.0.48.9, 10.0.16.9"),
        ],
        &["scheme internal", "subnet-0003 PrivateIPv4Address=10.0.48.9"],
    ),
    (
        &[NLB, TWO_SUBNETS, ("eip-allocations", "eipalloc-c, eipalloc-a")],
        &["subnet-0003 AllocationId=eipalloc-c", "subnet-0001 AllocationId=eipalloc-a"],
    ),
];

#[tokio::test]
async fn every_annotation_takes_effect_on_a_new_and_on_a_live_load_balancer() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    rig.edit_node(&machine, |n| n.labels = [("pool", "edge"), ("gpu", "1")].into());
    rig.cloud
        .set_tags("subnet-0004", &[("Name", "private"), ("kubernetes.io/role/internal-elb", "")]);
    rig.cloud.add_group("sg-user", &[]);
    rig.cloud.add_group("sg-other", &[]);
    set_pods(&rig, &web(&[]), &[]);
    let mut tried = BTreeSet::from(WITHOUT_EFFECT.map(|name| format!("{PREFIX}{name}")));
    let groups = [
        (&[][..], CLASSIC),
        (&[], BOTH),
        (&[NLB], NETWORK),
        (&[NLB], BOTH),
        (&[EXTERNAL], NETWORK),
        (&[EXTERNAL], BOTH),
        (&[EXTERNAL], OF_EXTERNAL),
        (&[], CREATION),
    ];
    for (kind, effects) in groups {
        for (pairs, lines) in effects {
            let wanted = annotated(web(kind), pairs);
            let general =
                |name: &String| name.replace(".TCP-80", ".PROTOCOL-PORT").replace(".80", ".PORT");
            tried.extend(wanted.annotations.keys().map(general));
            for live in [false, true].into_iter().filter(|&live| !live || effects != CREATION) {
                if live {
                    rig.apply(&web(kind)).await;
                }
                assert_eq!(rig.apply(&wanted).await.warnings, []);
                let snapshot = Vec::from_iter(rig.cloud.snapshot()).join("\n");
                assert!(lines.iter().all(|l| snapshot.contains(l)), "{lines:?} in:\n{snapshot}");
                rig.assert_settled().await;
                rig.delete(&wanted).await;
                assert_eq!(rig.cloud.leftovers(), NOTHING, "after {pairs:?}");
            }
        }
    }
    let known = Aws::default().reference().annotations;
    assert_eq!(tried, known.iter().map(|setting| setting.name.into()).collect());
}

#[tokio::test]
async fn removing_annotations_restores_the_defaults() {
    let (rig, _) = scene("").await;
    let tuned =
        [CERTIFICATE, LOG, BUCKET, ("proxy-protocol", "*"), ("connection-idle-timeout", "9")];
    rig.apply(&annotated(web(&tuned), PROBE)).await;
    rig.apply(&web(&[])).await;
    assert_has(
        &rig,
        &["80 Protocol=TCP", "AccessLog.Enabled=false", "IdleTimeout=60", "Target=TCP:30080"],
    );
    assert_eq!(count(&rig, "k8s-proxyprotocol-enabled"), 0);
}

#[tokio::test]
async fn a_wrong_value_is_refused_by_name_and_changes_nothing() {
    let (rig, _) = scene("").await;
    let classic: Pairs = &[
        ("proxy-protocol", "80"),
        ("backend-protocol", "grpc"),
        ("connection-idle-timeout", "soon"),
        ("connection-draining-enabled", "yes"),
        ("connection-draining-timeout", "0"),
        ("access-log-emit-interval", "often"),
        ("healthcheck-timeout", "10"),
        ("target-group-attributes", "proxy_protocol_v2.enabled=true"),
        NLB,
    ];
    let network: Pairs = &[
        ("healthcheck-protocol", "SSL"),
        ("private-ipv4-addresses", "10.0.0"),
        ("target-group-attributes", "stickiness.enabled=true"),
        ("extra-security-groups", NODES),
        ("type", ""),
    ];
    let both: Pairs = &[
        ("subnets", " "),
        ("cross-zone-load-balancing-enabled", "on"),
        ("access-log-enabled", "maybe"),
        ("healthcheck-port", "70000"),
        ("healthcheck-path", "ready"),
        ("healthcheck-interval", "1"),
        ("healthcheck-healthy-threshold", "11"),
        ("healthcheck-unhealthy-threshold", "2.5"),
    ];
    for (kind, wrong) in [(&[][..], classic), (&[NLB], network)] {
        let good = annotated(web(kind), &[CERTIFICATE, ("healthcheck-protocol", "http")]);
        rig.apply(&good).await;
        rig.cloud.tap().forget();
        for &(name, value) in wrong.iter().chain(both) {
            let error =
                rig.try_apply(&annotated(good.clone(), &[(name, value)])).await.state.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
            assert!(error.to_string().starts_with(&format!("{PREFIX}{name}")), "{error}");
        }
        assert_eq!(rig.cloud.tap().writes(), []);
        rig.delete(&good).await;
    }
}

#[tokio::test]
async fn what_aws_cannot_serve_is_refused_with_the_reason() {
    let (rig, _) = scene("").await;
    let edited = |edit: fn(&mut Service)| {
        let mut service = web(&[]);
        edit(&mut service);
        service
    };
    for (service, why) in [
        (edited(|s| s.affinity = Affinity::ClientIp), "sessionAffinity"),
        (edited(|s| s.load_balancer_ip = Some("192.0.2.1".into())), "loadBalancerIP"),
        (edited(|s| s.ports[0].protocol = Protocol::Sctp), "SCTP"),
        (edited(|s| s.ports[0].protocol = Protocol::Udp), "does not carry UDP"),
        (edited(|s| s.ports.push(Port::new(Protocol::Udp, 53, Some(30053)))), "does not carry UDP"),
        (edited(|s| s.ports[0].node_port = None), "node port"),
        (web(&[("subnets", "nowhere")]), "\"nowhere\" must match one subnet"),
        (web(&[("security-groups", "sg-none")]), "no security group \"sg-none\""),
        (web(&[NLB, ("eip-allocations", "eipalloc-a")]), "one for each subnet"),
    ] {
        let error = rig.try_apply(&service).await.state.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    assert_eq!(rig.cloud.tap().writes(), []);
}

#[tokio::test]
async fn an_annotation_of_the_other_kind_or_of_no_kind_is_inert_with_a_warning() {
    let (rig, _) = scene("").await;
    let classic: Pairs =
        &[("eip-allocations", "x"), ("private-ipv4-addresses", "x"), ("colour", "x")];
    let network: Pairs = &[
        ("proxy-protocol", "x"),
        ("access-log-emit-interval", "x"),
        ("connection-draining-enabled", "x"),
        ("connection-draining-timeout", "x"),
        ("connection-idle-timeout", "x"),
        ("connection-idle-timeout", "3600"),
        ("nlb-target-type", "ip"),
        ("listener-attributes.TCP-80", "x"),
    ];
    for (kind, idle) in [(&[][..], classic), (&[NLB], network)] {
        rig.apply(&web(kind)).await;
        for &(name, value) in idle {
            let report = rig.apply(&annotated(web(kind), &[(name, value)])).await;
            assert_eq!((report.changes.len(), report.warnings.len()), (0, 1), "{report:?}");
            assert!(report.warnings[0].message.starts_with(&format!("{PREFIX}{name} ")));
        }
        rig.delete(&web(kind)).await;
    }
}

#[tokio::test]
async fn the_usual_service_of_ingress_nginx_is_served() {
    let (rig, _) = scene("").await;
    let pairs = [
        NLB,
        ("backend-protocol", "tcp"),
        ("cross-zone-load-balancing-enabled", "true"),
        ("connection-idle-timeout", "60"),
    ];
    let mut nginx = annotated(cloud_conformance::service("nginx", &[80, 443]), &pairs);
    nginx.traffic_policy = TrafficPolicy::Local { health_check_port: 32000 };
    assert_eq!(reasons(&rig.apply(&nginx).await), NOTHING);
    assert_eq!(
        Vec::from_iter(rig.balancer(&nginx).listeners.values().map(|l| l.reachable.len())),
        [1, 1]
    );
}

#[tokio::test]
async fn only_nodes_with_all_the_target_labels_are_members() {
    let (rig, edge) = scene("").await;
    let inner = rig.add_node();
    rig.add_node();
    for (machine, pool) in [(&edge, "edge"), (&inner, "inner")] {
        rig.edit_node(machine, |node| node.labels = [("pool", pool)].into());
    }
    for (labels, members) in [("pool=edge", 1), ("pool", 2), ("pool,gpu", 0)] {
        rig.apply(&web(&[("target-node-labels", labels)])).await;
        assert_eq!(rig.balancer(&web(&[])).listeners[&80].members.len(), members, "{labels}");
    }
}

#[tokio::test]
async fn services_of_the_load_balancer_controller_are_left_alone() {
    let (rig, _) = scene("").await;
    for kind in ["external", "nlb-ip"] {
        let theirs = web(&[("type", kind), ("nlb-target-type", "ip")]);
        rig.cloud.tap().forget();
        let report = rig.try_apply(&theirs).await;
        assert_eq!((report.state, report.warnings), (Ok(State::Elsewhere), vec![]));
        assert_eq!(rig.cloud.tap().calls(), []);
        rig.delete(&theirs).await;
        assert_eq!(rig.cloud.tap().writes(), []);
        // The second round has no permission at all.
        rig.cloud.allow_only([]);
    }
}
