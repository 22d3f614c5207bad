//! The instance details that Nodes get, and the routes to the instances.

use cloud_api::{Instance, Lookup, Node, Purpose};
use cloud_mocks::aws::Interface;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};

use crate::scene::*;

const TOPOLOGY: &str = "DescribeInstanceTopology";

fn addresses(instance: &Instance) -> String {
    let all = instance.addresses.iter().map(|a| format!("{}={}", a.kind.as_str(), a.value));
    Vec::from_iter(all).join(" ")
}

#[tokio::test]
async fn addresses_come_family_by_family_and_from_the_primary_interface_first() {
    let (mut rig, machine) = scene("").await;
    rig.cloud.equip(&machine, |hardware| {
        hardware.public_ip = Some("192.0.2.1");
        hardware.interfaces = vec![
            Interface::new(1, &["10.0.0.3", "fd00::3"]),
            Interface { status: "detaching", ..Interface::new(2, &["10.0.0.4", "fd00::4"]) },
            Interface::new(0, &["10.0.0.1", "10.0.0.2", "fd00::1", "fd00::2"]),
        ];
    });
    let name = &machine.node_name;
    let v4 = format!(
        "InternalIP=10.0.0.1 InternalIP=10.0.0.2 InternalIP=10.0.0.3 ExternalIP=192.0.2.1 \
         InternalDNS={name} Hostname={name} ExternalDNS=ec2-192-0-2-1.compute-1.amazonaws.com"
    );
    let v6 = "InternalIP=fd00::1 InternalIP=fd00::3";
    for (keys, expected) in [
        ("", v4.clone()),
        ("NodeIPFamilies = ipv6", v6.into()),
        ("NodeIPFamilies = ipv6\nNodeIPFamilies = ipv4", format!("{v6} {v4}")),
    ] {
        configure(&mut rig, keys).await;
        assert_eq!(addresses(&found(&rig, name).await), expected);
    }
}

#[tokio::test]
async fn a_node_gets_its_zone_id_and_its_network_nodes() {
    let (rig, machine) = scene("").await;
    rig.cloud.equip(&machine, |hardware| hardware.network_nodes = vec!["nn-top", "nn-rack"]);
    let labels = found(&rig, &format!("{}.ec2.internal", id(&machine))).await.labels;
    assert_eq!(
        Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))),
        [
            "topology.k8s.aws/network-node-layer-1=nn-top",
            "topology.k8s.aws/network-node-layer-2=nn-rack",
            "topology.k8s.aws/zone-id=use1-az1",
        ]
    );
}

#[tokio::test]
async fn a_type_without_topology_is_asked_about_once() {
    let (rig, first) = scene("").await;
    for machine in [first, rig.add_node()] {
        assert_eq!(found(&rig, &machine.node_name).await.labels.iter().count(), 1);
    }
    assert_eq!(
        [TOPOLOGY, "DescribeAvailabilityZones"].map(|call| rig.cloud.tap().count(call)),
        [1, 1]
    );
}

#[tokio::test]
async fn a_failing_topology_holds_back_only_the_types_that_match_the_pattern() {
    let (mut rig, machine) = scene("").await;
    rig.cloud.tap().fail(TOPOLOGY, 99, Fault::Refuse(Refusal::Internal));
    let pattern = "SupportedTopologyInstanceTypePattern = ^m5";
    for (keys, kind, held) in
        [("", "m5.large", false), ("", "p5.48xlarge", true), (pattern, "m5.large", true)]
    {
        configure(&mut rig, keys).await;
        rig.cloud.equip(&machine, |hardware| hardware.instance_type = kind);
        let answer = look_up(&rig, Node::new(&machine.node_name), Purpose::Initialise).await;
        assert_eq!(answer.is_err(), held, "{kind}");
    }
}

#[tokio::test]
async fn a_denied_topology_holds_nothing_back_and_is_not_asked_again() {
    let (rig, first) = scene("").await;
    rig.cloud.tap().fail(TOPOLOGY, 99, Fault::Refuse(Refusal::Denied));
    for machine in [first, rig.add_node()] {
        rig.cloud.equip(&machine, |hardware| hardware.instance_type = "p5.48xlarge");
        found(&rig, &machine.node_name).await;
    }
    assert_eq!(rig.cloud.tap().count(TOPOLOGY), 1);
}

#[tokio::test]
async fn a_fargate_node_is_running_for_as_long_as_its_interface_is_attached() {
    let (rig, _) = scene("NodeIPFamilies = ipv4\nNodeIPFamilies = ipv6").await;
    rig.cloud.set_task("10.0.0.7", true);
    let mut node = Node::new("fargate-ip-10-0-0-7.ec2.internal");
    let task = found(&rig, &node.name).await;
    assert_eq!(addresses(&task), "InternalIP=10.0.0.7 InternalDNS=ip-10-0-0-7.ec2.internal");
    assert_eq!((task.shut_down, task.instance_type), (false, None));
    node.provider_id = Some(task.provider_id);
    rig.cloud.set_task("10.0.0.7", false);
    assert_eq!(look_up(&rig, node, Purpose::Liveness).await, Ok(Lookup::Gone));
}

#[tokio::test]
async fn a_dead_node_without_a_provider_id_is_gone_only_if_ec2_named_it() {
    let (rig, machine) = scene("").await;
    rig.cloud.terminate(&machine);
    for name in [&machine.node_name, id(&machine)] {
        assert_eq!(look_up(&rig, Node::new(name), Purpose::Liveness).await, Ok(Lookup::Gone));
    }
    for name in ["worker-1", "i-am-a-pet", "ip-10-0-0-1.example.org"] {
        look_up(&rig, Node::new(name), Purpose::Liveness).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_route_to_a_vanished_or_foreign_instance_stops_no_other() {
    let (rig, dead) = scene("").await;
    let (stranger, new) = (rig.add_node(), rig.add_node());
    give_pods(&rig, &dead, &["10.244.0.0/24"]);
    give_pods(&rig, &stranger, &["10.244.1.0/24", "192.168.0.0/24"]);
    route(&rig).await.unwrap();
    rig.cloud.terminate(&dead);
    rig.remove_node(&stranger);
    give_pods(&rig, &new, &["10.244.2.0/24", "fd00:244:0:2::/64"]);

    let report = route(&rig).await.unwrap();

    assert_eq!((&report.nodes[&new.node_name], report.errors), (&Ok(()), vec![]));
    assert_eq!(
        rig.cloud.destinations("rtb-private"),
        ["10.244.2.0/24", "192.168.0.0/24", "fd00:244:0:2::/64"]
    );
    assert_eq!(route(&rig).await.unwrap().changes, []);
}

#[tokio::test]
async fn the_configured_route_table_wins_over_the_tagged_ones() {
    let (rig, machine) = scene("RouteTableID = rtb-public").await;
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    route(&rig).await.unwrap();
    assert_eq!(["rtb-public", "rtb-private"].map(|id| rig.cloud.destinations(id).len()), [1, 0]);
}

#[tokio::test]
async fn a_missing_route_table_blocks_nothing_else() {
    let (mut rig, machine) = scene("").await;
    rig.cloud.set_tags("rtb-private", &[]);
    for keys in ["", "RouteTableID = rtb-none"] {
        configure(&mut rig, keys).await;
        assert!(route(&rig).await.unwrap_err().to_string().contains("RouteTableID"));
        assert_eq!(found(&rig, &machine.node_name).await.provider_id, machine.provider_id);
        rig.apply(&web(&[])).await;
    }
}

#[tokio::test]
async fn an_instance_with_two_interfaces_gets_its_route_by_the_primary_one() {
    let (rig, machine) = scene("").await;
    rig.cloud.equip(&machine, |hardware| {
        hardware.interfaces.insert(0, Interface::new(1, &["10.0.0.3"]))
    });
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    assert_eq!(route(&rig).await.unwrap().nodes[&machine.node_name], Ok(()));
    assert_eq!(rig.cloud.routes()["10.244.0.0/24"], machine.node_name);
}

#[tokio::test]
async fn a_provider_id_that_ec2_could_not_have_given_is_never_gone() {
    let (rig, _) = scene("").await;
    let mut node = Node::new("kwok-1");
    node.provider_id = Some("aws:///us-east-1a/i-kwok1".into());
    look_up(&rig, node, Purpose::Liveness).await.unwrap_err();
}
