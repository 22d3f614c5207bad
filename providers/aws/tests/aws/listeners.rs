//! What every NLB can have: TCP beside UDP, several certificates, ALPN and IPv6.

use cloud_api::{IpFamily, Port, Protocol, Service};
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const DUAL: (&str, &str) = ("ip-address-type", "dualstack");

fn with_udp(mut service: Service, port: u16, node_port: u16) -> Service {
    service.ports.push(Port::new(Protocol::Udp, port, Some(node_port)));
    service
}

#[tokio::test]
async fn tcp_and_udp_share_a_listener_where_they_share_a_port() {
    let (mut rig, _) = scene("").await;
    rig.apply(&web(&[NLB])).await;
    let service =
        with_udp(with_udp(web(&[NLB, ("enable-tcp-udp-listener", "false")]), 80, 30080), 53, 30053);

    rig.apply(&service).await;

    assert_has(&rig, &["listener 80 Protocol=TCP_UDP", "listener 53 Protocol=UDP"]);
    assert_eq!(
        [count(&rig, "setting Protocol=TCP_UDP"), count(&rig, "setting Protocol=TCP")],
        [1, 0]
    );
    let mut open = rig.cloud.rules(NODES);
    open.retain(|rule| rule.ends_with("0.0.0.0/0") && !rule.starts_with("icmp"));
    assert_eq!(
        open,
        ["tcp 30080", "udp 30053", "udp 30080"].map(|it| format!("{it} from 0.0.0.0/0"))
    );
    rig.assert_settled().await;
    assert_refused(&rig, &with_udp(web(&[NLB]), 80, 30081), "the same nodePort").await;
    assert_refused(&rig, &with_udp(web(&[NLB, CERTIFICATE]), 80, 30080), "cannot end TLS").await;
    rig.delete(&service).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn the_first_certificate_is_the_default_and_the_others_are_added() {
    let (mut rig, _) = scene(SERVE_EXTERNAL).await;
    for kind in [NLB, EXTERNAL] {
        rig.apply(&web(&[kind, ("ssl-cert", "arn:a, arn:b,arn:c")])).await;
        assert_has(&rig, &["CertificateArn=arn:a", "also has arn:b", "also has arn:c"]);
        take_writes(&rig);

        rig.apply(&web(&[kind, ("ssl-cert", "arn:b, arn:a")])).await;
        assert_has(&rig, &["CertificateArn=arn:b", "also has arn:a"]);
        assert_eq!(
            take_writes(&rig),
            ["AddListenerCertificates", "ModifyListener", "RemoveListenerCertificates"]
        );
        assert_eq!(count(&rig, "also has arn:c"), 0);
        rig.assert_settled().await;
        rig.delete(&web(&[kind])).await;
    }
    assert_refused(&rig, &web(&[("ssl-cert", "arn:a, arn:b")]), "takes one certificate").await;
}

#[tokio::test]
async fn with_one_certificate_an_nlb_keeps_the_others_and_needs_no_new_permission() {
    let (mut rig, _) = scene("").await;
    rig.apply(&web(&[NLB, ("ssl-cert", "arn:a,arn:b")])).await;
    rig.cloud.enforce_published_policy();

    rig.put(&web(&[NLB, ("ssl-cert", "arn:a")]));

    rig.assert_settled().await;
    rig.apply(&web(&[NLB, ("ssl-cert", "arn:a")])).await;
    assert_has(&rig, &["also has arn:b"]);
}

#[tokio::test]
async fn the_alpn_policy_is_set_kept_and_taken_off() {
    let (mut rig, _) = scene("").await;
    let policy = "AlpnPolicy.member.1=HTTP2Preferred";
    for (asked, expected) in [("HTTP2Preferred", 1), ("", 1), ("None", 0)] {
        rig.apply(&web(&[NLB, CERTIFICATE, ("alpn-policy", asked)])).await;
        assert_eq!(count(&rig, policy), expected, "{asked:?}");
        rig.assert_settled().await;
    }
    assert_refused(&rig, &web(&[NLB, CERTIFICATE, ("alpn-policy", "h2")]), "is not HTTP1Only")
        .await;
}

#[tokio::test]
async fn a_dual_stack_nlb_admits_ipv6_ranges_and_its_nodes_admit_the_translated_clients() {
    let (mut rig, _) = scene("").await;
    let service = web(&[NLB, DUAL]);
    rig.apply(&service).await;
    assert_has(&rig, &["setting IpAddressType=dualstack", "icmpv6 2 from ::/0"]);
    assert_eq!(sources(&rig, &service), ["0.0.0.0/0", "::/0"]);

    let mut restricted = from(&service, &["2001:db8:ffff::/48"]);
    restricted.traffic_policy = cloud_api::TrafficPolicy::Local { health_check_port: 30099 };
    assert_eq!(reasons(&rig.apply(&restricted).await), NOTHING);
    assert_eq!(sources(&rig, &service), ["2001:db8:ffff::/48"]);
    assert!(rig.cloud.rules(NODES).contains(&"tcp 30080 from 10.0.16.0/20".into()));
    rig.assert_settled().await;

    rig.apply(&web(&[NLB, ("ip-address-type", "ipv4")])).await;
    assert_eq!(count(&rig, "dualstack"), 0);
    rig.delete(&service).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn dual_stack_udp_needs_source_nat_and_ipv6_targets() {
    let (mut rig, _) = scene("").await;
    let nat = ("enable-prefix-for-ipv6-source-nat", "on");
    assert_refused(&rig, &with_udp(web(&[NLB, DUAL]), 53, 30053), nat.0).await;
    let mut service = with_udp(web(&[NLB, DUAL, nat]), 53, 30053);
    assert_refused(&rig, &service, "spec.ipFamilies").await;

    service.ip_families.push(IpFamily::V6);
    rig.apply(&service).await;

    assert_has(&rig, &["setting EnablePrefixForIpv6SourceNat=on", "setting IpAddressType=ipv6"]);
    assert!(rig.cloud.rules(NODES).contains(&"udp 30053 from ::/0".into()));
    rig.assert_settled().await;

    // The UDP listener must be removed before source NAT can be turned off.
    service.ports.pop();
    rig.apply(&annotated(service, &[(nat.0, "off")])).await;
    assert_eq!(count(&rig, "SourceNat=on"), 0);
}

#[tokio::test]
async fn one_edit_can_trade_udp_for_ipv6_and_back() {
    let (rig, _) = scene("NLBSecurityGroupMode = Managed").await;
    let nat = ("enable-prefix-for-ipv6-source-nat", "on");
    let udp = with_udp(web(&[NLB, ("ip-address-type", "ipv4")]), 53, 30053);
    for (service, dual_stack) in [(&udp, 0), (&web(&[NLB, DUAL, nat]), 1), (&udp, 0)] {
        rig.apply(service).await;
        assert_eq!(count(&rig, "dualstack"), dual_stack);
    }

    let mut both = annotated(udp, &[DUAL, nat]);
    both.ip_families.push(IpFamily::V6);
    assert_refused(&rig, &both, "its target groups are of IPv4").await;
}

#[tokio::test]
async fn a_classic_probe_that_speaks_tls_goes_to_a_port_that_does() {
    let (rig, _) = scene("").await;
    let https = ("backend-protocol", "https");
    for pairs in [&[https, CERTIFICATE, ("ssl-ports", "443")][..], &[https]] {
        let mut service = web(pairs);
        service.ports.push(Port::new(Protocol::Tcp, 443, Some(30443)));
        rig.apply(&service).await;
        assert_has(&rig, &["probe Target=SSL:30443"]);
    }
}

#[tokio::test]
async fn dual_stack_in_a_subnet_without_ipv6_holds_up_no_other_change() {
    let (rig, _) = scene("").await;
    rig.cloud.remove_ipv6("subnet-0001");
    rig.apply(&web(&[NLB])).await;

    let report = rig.apply(&web(&[NLB, DUAL, CERTIFICATE])).await;

    assert_eq!((reasons(&report), count(&rig, "dualstack")), (vec!["IPv6NotServed"], 0));
    assert_has(&rig, &["listener 80 Protocol=TLS"]);
}

#[tokio::test]
async fn one_edit_can_move_an_nlb_to_subnets_with_ipv6_and_turn_it_dual_stack() {
    let (rig, _) = scene(SERVE_EXTERNAL).await;
    rig.cloud.remove_ipv6("subnet-0001");
    rig.apply(&web(&[EXTERNAL, PUBLIC, ("subnets", "subnet-0001")])).await;
    let nat = ("enable-prefix-for-ipv6-source-nat", "on");

    rig.apply(&web(&[EXTERNAL, PUBLIC, ("subnets", "subnet-0002"), DUAL, nat])).await;

    assert_has(&rig, &["IpAddressType=dualstack", "SourceNat=on", "subnet subnet-0002"]);
}
