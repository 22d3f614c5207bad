//! The fault search, on classic load balancers, on NLBs with and without security groups, and on
//! the NLBs of external Services.

use cloud_api::{Impact, Port, Protocol, Service};
use cloud_conformance::search::scenarios::{deletion, edit};
use cloud_conformance::search::{Scenario, Target, histories};
use cloud_conformance::{sabotage, search};
use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::inspect::Tampering;

use crate::scene::{EXTERNAL, IP, PREFIX, PUBLIC, SERVE_EXTERNAL, annotated, configure, web};

const CERTIFICATE: (&str, &str) = ("ssl-cert", "arn:aws:acm:us-east-1:123456789012:certificate/1");

fn annotate(service: &mut Service, pair: (&str, &str)) {
    *service = annotated(service.clone(), &[pair]);
}

/// A classic listener cannot be changed, only deleted and made again.
fn replaces_a_listener(old: &Service, new: &Service) -> Impact {
    let moved = old.ports.iter().any(|old| {
        new.ports.iter().any(|new| new.port == old.port && new.node_port != old.node_port)
    });
    let secure = |service: &Service| service.annotations.keys().any(|k| k.ends_with(CERTIFICATE.0));
    if moved || secure(old) != secure(new) { Impact::InterruptsTraffic } else { Impact::None }
}

fn classic() -> Target<MockAws> {
    let (launch, impact) = (MockAws::launch, replaces_a_listener);
    Target { rig: || Box::pin(crate::rig()), launch, add_annotations: |_| {}, impact }
}

fn network() -> Target<MockAws> {
    let add_annotations = |service: &mut Service| annotate(service, ("type", "nlb"));
    Target { add_annotations, impact: |_, _| Impact::None, ..classic() }
}

fn network_with_groups() -> Target<MockAws> {
    async fn rig() -> cloud_conformance::Rig<MockAws> {
        let mut rig = crate::rig().await;
        configure(&mut rig, "NLBSecurityGroupMode = Managed").await;
        rig
    }
    Target { rig: || Box::pin(rig()), ..network() }
}

/// `web` is classic, and the others are network load balancers.
fn flavour(service: &mut Service, bits: u8) {
    let kind = if service.name == "web" { "" } else { "nlb" };
    annotate(service, ("type", kind));
    annotate(service, ("cross-zone-load-balancing-enabled", &(bits & 1 == 1).to_string()));
    service.ports[0].node_port = service.ports[0].node_port.map(|port| port - u16::from(bits & 2));
}

fn mixed(target: Target<MockAws>) -> Target<MockAws> {
    let impact = |old: &Service, new: &Service| match &old.name[..] {
        "web" => replaces_a_listener(old, new),
        _ => Impact::None,
    };
    Target { add_annotations: |_| {}, impact, ..target }
}

#[test]
fn random_histories_break_no_invariant() {
    histories(mixed(network()), flavour, 20);
}

#[test]
fn random_histories_with_managed_groups_under_gos_policy_break_no_invariant() {
    async fn rig() -> cloud_conformance::Rig<MockAws> {
        let rig = (network_with_groups().rig)().await;
        rig.cloud.enforce_published_policy();
        rig
    }
    histories(mixed(Target { rig: || Box::pin(rig()), ..network() }), flavour, 12);
}

fn external() -> Target<MockAws> {
    async fn rig() -> cloud_conformance::Rig<MockAws> {
        let mut rig = crate::rig().await;
        configure(&mut rig, &format!("{SERVE_EXTERNAL}\nNLBSecurityGroupMode = Managed")).await;
        rig
    }
    let add_annotations =
        |service: &mut Service| *service = annotated(service.clone(), &[EXTERNAL, PUBLIC]);
    Target { rig: || Box::pin(rig()), add_annotations, impact: gives_up_traffic, ..network() }
}

fn to_pods() -> Target<MockAws> {
    let add_annotations =
        |service: &mut Service| *service = annotated(service.clone(), &[EXTERNAL, PUBLIC, IP]);
    Target { add_annotations, ..external() }
}

/// These edits interrupt traffic by design: the target type changes, or IPv6 is turned off.
fn gives_up_traffic(old: &Service, new: &Service) -> Impact {
    let value = |service: &Service, name: &str| {
        service.annotations.get(&format!("{PREFIX}{name}")).cloned()
    };
    let is_dual = |service| value(service, "ip-address-type").is_some_and(|it| it == "dualstack");
    let gives_up = value(old, IP.0) != value(new, IP.0) || (is_dual(old) && !is_dual(new));
    if gives_up { Impact::InterruptsTraffic } else { Impact::None }
}

/// `web` has the type `nlb`. The others are external, and `api` can change its type of target.
fn external_flavour(service: &mut Service, bits: u8) {
    let bit = |n: u8| bits >> n & 1 == 1;
    let either = |is_set, [yes, no]: [&'static str; 2]| if is_set { yes } else { no };
    let is_external = service.name != "web";
    for port in &mut service.ports {
        port.name = format!("tcp-{}", port.port);
        port.node_port = port.node_port.map(|it| it - u16::from(bit(0)));
        port.target_port = (!bit(0)).then_some(8000 + port.port);
    }
    annotate(service, ("type", either(is_external, ["external", "nlb"])));
    annotate(service, ("scheme", either(service.name == "db", ["internal", "internet-facing"])));
    annotate(service, ("alpn-policy", either(bit(1), ["HTTP2Preferred", "None"])));
    let is_dual = bit(2) && bit(3);
    annotate(service, ("ip-address-type", either(is_dual, ["dualstack", "ipv4"])));
    if is_external {
        let has_pods = service.name == "db" || bit(4) || bit(5);
        annotate(service, (IP.0, either(has_pods, ["ip", "instance"])));
        annotate(service, ("proxy-protocol", either(bit(1), ["*", ""])));
    }
    if bit(6) {
        annotate(service, ("ssl-cert", either(bit(7), ["arn:a,arn:b", "arn:b,arn:c"])));
    } else if bit(7) && !is_dual && is_external {
        let mut twin: Port = service.ports[0].clone();
        twin.name = format!("udp-{}", twin.port);
        twin.protocol = Protocol::Udp;
        service.ports.push(twin);
    }
}

#[test]
fn random_histories_with_external_services_break_no_invariant() {
    histories(Target { add_annotations: |_| {}, ..external() }, external_flavour, 16);
}

mod external {
    use super::*;

    search!(scenarios on external:
        creating changing_ports_and_sources changing_the_node_port replacing_every_node
        deleting_the_last deleting_in_mid_create
    );
}

mod to_pods {
    use super::*;

    search!(scenarios on to_pods: creating deleting_the_last);

    #[test]
    fn replacing_a_pod() {
        Scenario::on(to_pods()).given(|w| w.put(web(&[]))).when(|w| w.roll("web")).search();
    }
}

mod harness {
    super::sabotage!(super::classic);
}

mod classic {
    use super::*;

    search!(scenarios on classic:
        creating changing_ports_and_sources changing_the_node_port changing_the_traffic_policy
        undoing_a_half_made_change replacing_every_node deleting deleting_in_mid_create
        syncing_from_an_empty_node_cache adding_and_deleting_routes tagging_instances
        untagging_instances looking_up_instances_that_have_just_started
    );

    #[test]
    fn adding_tls_the_proxy_protocol_attributes_and_tags() {
        let new = web(&[
            CERTIFICATE,
            ("ssl-negotiation-policy", "ELBSecurityPolicy-TLS-1-2-2017-01"),
            ("proxy-protocol", "*"),
            ("connection-idle-timeout", "120"),
            ("additional-resource-tags", "team=web"),
        ]);
        edit(classic(), web(&[]), new).alone().search();
    }

    #[test]
    fn deleting_after_the_type_annotation_changed() {
        let changed = deletion(classic(), web(&[])).alone().when(|w| {
            w.put(web(&[("type", "nlb")]));
            w.delete("web");
        });
        changed.search();
    }

    #[test]
    fn attaching_a_users_group_and_deleting() {
        let moved = deletion(classic(), web(&[])).alone().beside(|cloud| {
            cloud.add_group("sg-mine", &[]);
        });
        let moved = moved.when(|w| {
            w.put(web(&[("extra-security-groups", "sg-mine")]));
        });
        moved.meanwhile(|w| w.delete("web")).search();
    }
}

mod network {
    use super::*;

    search!(scenarios on network:
        creating changing_ports_and_sources changing_the_traffic_policy undoing_a_half_made_change
        replacing_every_node deleting deleting_in_mid_create syncing_from_an_empty_node_cache
        opening_to_all
    );

    #[test]
    fn deleting_after_the_type_annotation_was_removed() {
        let changed = deletion(network(), web(&[])).alone().when(|w| {
            w.put_as_it_is(web(&[]));
            w.delete("web");
        });
        changed.search();
    }

    #[test]
    fn deleting_after_somebody_removed_its_client_rules() {
        let mut restricted = web(&[]);
        restricted.source_ranges = vec!["203.0.113.0/24".into()];
        let scenario = deletion(network(), restricted).alone();
        scenario.given(|w| w.tamper("web", Tampering::Close)).search();
    }

    #[test]
    fn replacing_a_target_group_keeps_its_attributes() {
        let proxied = web(&[("target-group-attributes", "proxy_protocol_v2.enabled=true")]);
        let scenario = Scenario::on(network()).alone().given(move |w| w.put(proxied.clone()));
        let scenario = scenario.when(|w| {
            let mut moved = web(&[]);
            moved.ports[0].node_port = Some(32767);
            let uid = moved.uid.clone();
            w.require("the listener sends the PROXY header", move |cloud| {
                cloud.target_attributes(uid.as_str())[0]["proxy_protocol_v2.enabled"] == "true"
            });
            w.put(moved);
        });
        scenario.search();
    }
}

mod network_with_groups {
    super::search!(scenarios on super::network_with_groups:
        creating changing_sources changing_the_node_port deleting_the_last deleting_in_mid_create
    );
}
