//! The Services in the AWS instructions of popular ingress controllers are served with no Warning.

use cloud_api::{Port, Protocol, TrafficPolicy};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const TCP: (&str, &str) = ("backend-protocol", "tcp");
const CROSS_ZONE: (&str, &str) = ("cross-zone-load-balancing-enabled", "true");

/// How a Service differs from the default, beside its annotations.
#[derive(Clone, Copy, PartialEq)]
enum Spec {
    Plain,
    Local,
    /// aws-load-balancer-controller's webhook sets its `loadBalancerClass` on every new Service.
    Classed,
}

const RECIPES: [(&str, Spec, Pairs); 13] = [
    ("ingress-nginx: the manifest", Spec::Local, &[NLB, TCP, CROSS_ZONE]),
    (
        "ingress-nginx: TLS at the NLB",
        Spec::Local,
        &[NLB, CROSS_ZONE, CERTIFICATE, ("ssl-ports", "https"), ("connection-idle-timeout", "60")],
    ),
    (
        "ingress-nginx: values for Helm",
        Spec::Classed,
        &[
            NLB,
            IP,
            PUBLIC,
            TCP,
            CROSS_ZONE,
            ("target-group-attributes", "deregistration_delay.timeout_seconds=270"),
            ("healthcheck-path", "/healthz"),
            ("healthcheck-port", "10254"),
            ("healthcheck-protocol", "http"),
            ("healthcheck-success-codes", "200-299"),
            ("manage-backend-security-group-rules", "true"),
            ("security-groups", "sg-one sg-two"),
            ("access-log-enabled", "true"),
            ("access-log-s3-bucket-name", "logs"),
            ("access-log-s3-bucket-prefix", "ingress-nginx"),
            ("access-log-emit-interval", "5"),
        ],
    ),
    (
        "Istio: the EKS blueprint that its manual links to",
        Spec::Plain,
        &[EXTERNAL, IP, PUBLIC, ("attributes", "load_balancing.cross_zone.enabled=true")],
    ),
    ("Traefik: an NLB", Spec::Plain, &[NLB]),
    ("Traefik: aws-load-balancer-controller", Spec::Plain, &[("type", "nlb-ip")]),
    // Envoy Gateway's docs have no page on AWS. These are its default Service, and the usual
    // annotations for it.
    ("Envoy Gateway: the default", Spec::Local, &[]),
    ("Envoy Gateway: instances", Spec::Local, &[EXTERNAL, PUBLIC, ("nlb-target-type", "instance")]),
    ("Envoy Gateway: Pods", Spec::Local, &[EXTERNAL, PUBLIC, IP, ("proxy-protocol", "*")]),
    ("Contour: the manifest", Spec::Local, &[TCP]),
    ("Contour: the PROXY protocol", Spec::Local, &[TCP, ("proxy-protocol", "*")]),
    ("Contour: an NLB", Spec::Local, &[NLB]),
    (
        "Contour: TLS at the NLB",
        Spec::Local,
        &[EXTERNAL, IP, PUBLIC, CERTIFICATE, ("ssl-ports", "443")],
    ),
];

#[tokio::test]
async fn each_is_served_with_no_warning_and_reaches_its_backend_on_both_ports() {
    let (mut rig, machine) = scene(SERVE_EXTERNAL).await;
    ["sg-one", "sg-two"].iter().for_each(|id| rig.cloud.add_group(id, &[]));
    for (recipe, spec, pairs) in RECIPES {
        let mut service = annotated(service("ingress", &[]), pairs);
        for (name, port) in [("http", 80), ("https", 443)] {
            let mut port = Port::new(Protocol::Tcp, port, Some(30000 + port));
            port.name = name.into();
            service.ports.push(port);
        }
        service.class = (spec == Spec::Classed).then(|| "service.k8s.aws/nlb".into());
        if spec == Spec::Local {
            service.traffic_policy = TrafficPolicy::Local { health_check_port: 30099 };
        }
        set_pods(&rig, &service, &[pod("10.0.16.5", &machine, &[("http", 80), ("https", 443)])]);

        assert_eq!(rig.apply(&service).await.warnings, [], "{recipe}");

        let listeners = rig.balancer(&service).listeners;
        assert_eq!([80, 443].map(|port| listeners[&port].reachable.len()), [1, 1], "{recipe}");
        rig.assert_settled().await;
        rig.delete(&service).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING, "{recipe}");
    }
}
