//! One rule says whether an instance, a subnet, a security group or a route table is ours.

use cloud_api::{Node, Purpose};
use cloud_mocks::cloud::MockCloud;

use crate::scene::*;

const THEIRS: (&str, &str) = ("kubernetes.io/cluster/staging", "owned");
const THEIR_LEGACY: (&str, &str) = ("KubernetesCluster", "staging");

const CASES: &[(Pairs, bool)] = &[
    (&[(OURS, "owned"), THEIR_LEGACY], true),
    (&[THEIR_LEGACY, (OURS, "owned")], true),
    (&[(OURS, "shared"), THEIRS, THEIR_LEGACY], true),
    (&[THEIR_LEGACY, THEIRS, (OURS, "shared")], true),
    (&[THEIRS, ("KubernetesCluster", "prod")], true),
    (&[THEIRS, THEIR_LEGACY], false),
    (&[("kubernetes.io/cluster/production", "owned")], false),
];

#[tokio::test]
async fn an_instance_is_found_by_name_and_gets_traffic_only_if_it_is_ours() {
    let (mut rig, machine) = scene("").await;
    for &(tags, ours) in CASES {
        rig.cloud.set_tags(id(&machine), tags);
        rig.restart().await;
        rig.apply(&web(&[])).await;
        let found = look_up(&rig, Node::new(&machine.node_name), Purpose::Liveness).await;
        assert_eq!(found.is_ok(), ours, "{tags:?}");
        assert_eq!(
            rig.balancer(&web(&[])).listeners[&80].members.len(),
            usize::from(ours),
            "{tags:?}"
        );
    }
}

#[tokio::test]
async fn a_subnet_is_used_only_if_it_is_ours() {
    let (rig, _) = scene("").await;
    for &(tags, ours) in CASES {
        rig.cloud.set_tags("subnet-0002", tags);
        rig.apply(&web(&[])).await;
        assert_eq!(count(&rig, "subnet subnet-0002") == 1, ours, "{tags:?}");
    }
}

#[tokio::test]
async fn one_of_several_node_groups_gets_rules_only_if_it_is_ours() {
    let (rig, machine) = scene("").await;
    rig.cloud.add_group("sg-a", &[]);
    rig.cloud.set_groups(&machine, &["sg-a", NODES]);
    for &(tags, ours) in CASES {
        rig.cloud.set_tags(NODES, tags);
        rig.apply(&web(&[])).await;
        assert_eq!(rig.cloud.rules(NODES).len(), usize::from(ours), "{tags:?}");
        rig.delete(&web(&[])).await;
    }
}

#[tokio::test]
async fn a_route_table_gets_routes_only_if_it_is_ours() {
    let (rig, machine) = scene("").await;
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    for &(tags, ours) in CASES {
        rig.cloud.add_route_table("rtb-second", tags);
        route(&rig).await.unwrap();
        assert_eq!(rig.cloud.destinations("rtb-second").len(), usize::from(ours), "{tags:?}");
        assert_eq!(rig.cloud.destinations("rtb-private"), ["10.244.0.0/24"]);
    }
}

#[tokio::test]
async fn a_group_with_our_name_is_deleted_if_it_is_owned_and_kept_if_it_is_shared() {
    let (rig, _) = scene("").await;
    for (value, left) in [("owned", 0), ("shared", 1)] {
        rig.apply(&web(&[])).await;
        let rule = rig.cloud.rules(NODES).remove(0);
        rig.cloud.set_tags(rule.strip_prefix("all from ").unwrap(), &[THEIR_LEGACY, (OURS, value)]);
        rig.delete(&web(&[])).await;
        let groups = rig.cloud.leftovers().into_iter().filter(|l| l.starts_with("security group"));
        assert_eq!((groups.count(), rig.cloud.rules(NODES).len()), (left, 0), "{value}");
    }
}

#[tokio::test]
async fn new_resources_get_the_legacy_tag_only_in_legacy_mode_and_ours_beat_the_users() {
    let (mut rig, _) = scene("").await;
    let tagged = web(&[("additional-resource-tags", "kubernetes.io/cluster/prod=shared")]);
    for (keys, legacy) in [("", 0), ("KubernetesClusterTag = prod", 2)] {
        configure(&mut rig, keys).await;
        rig.apply(&tagged).await;
        assert_eq!(
            (count(&rig, "tag KubernetesCluster=prod"), count(&rig, "prod=shared")),
            (legacy, 0)
        );
        assert_eq!(rig.cloud.tap().count("CreateTags") + rig.cloud.tap().count("AddTags"), 0);
        rig.delete(&tagged).await;
    }
}
