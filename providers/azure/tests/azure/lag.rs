//! Edits that are undone, or follow each other, while list calls are stale and out of order.

use std::time::Duration;

use cloud_api::{Lookup, Mode, Purpose, Tags, Uid, Want};
use cloud_mocks::azure::{Kind, resource_id};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    NO_FLOATING_IP, Rig, add_nodes, annotated, follow_to_the_end, plain, reached, restricted, rig,
    sources,
};

const LAG: Duration = Duration::from_secs(300);

/// Runs `test` several times, with different random lags of the list calls.
async fn with_lag(test: impl AsyncFn(&mut Rig)) {
    for seed in 0..4 {
        let mut rig = rig().await;
        rig.make_harsh(Harshness { read_lag: LAG, seed, ..Harshness::REAL_TIME }).await;
        test(&mut rig).await;
        tokio::time::resume();
    }
}

#[tokio::test]
async fn nodes_that_are_excluded_and_at_once_included_again_are_all_in_the_pool() {
    for kind in [Kind::Plain, Kind::Uniform] {
        with_lag(async |rig| {
            let machines = add_nodes(rig, kind, 5);
            rig.apply(&plain("web")).await;
            follow_to_the_end(rig).await;

            for backend in [false, true] {
                machines[1..]
                    .iter()
                    .for_each(|it| rig.edit_node(it, |node| node.backend = backend));
                follow_to_the_end(rig).await;
                assert_eq!(reached(rig, &plain("web")).len(), if backend { 5 } else { 1 });
            }
        })
        .await;
    }
}

#[tokio::test]
async fn source_ranges_that_are_dropped_and_put_back_are_all_that_is_admitted() {
    with_lag(async |rig| {
        rig.add_node();
        let web = restricted("web", "203.0.113.0/24");
        for service in [&web, &plain("web"), &web] {
            rig.apply(service).await;
        }
        assert_eq!(sources(rig, &web, 80), ["203.0.113.0/24"]);
    })
    .await;
}

#[tokio::test]
async fn a_service_that_is_deleted_as_soon_as_it_has_its_address_leaves_nothing() {
    with_lag(async |rig| {
        rig.add_node();
        let prefix = resource_id("Microsoft.Network/publicIPPrefixes/range");
        rig.cloud.put(&prefix, json!({}));
        let link = [("azure-pip-prefix-id", &*prefix), NO_FLOATING_IP, crate::LINK];
        rig.apply(&annotated("web", &[80], &link)).await;

        // Without the Service's annotations, the names of its resources cannot be derived.
        rig.delete(&plain("web")).await;

        assert_eq!(rig.cloud.leftovers(), [""; 0]);
    })
    .await;
}

#[tokio::test]
async fn a_new_process_does_not_open_the_address_that_a_listing_still_shows() {
    let mut rig = rig().await;
    rig.add_node();
    let web = |tags| annotated("web", &[80], &[("azure-pip-ip-tags", tags)]);
    let due: Vec<_> = (0..5).map(|n| rig.put(&plain(&format!("other-{n}")))).collect();
    rig.settle(&due).await;
    rig.apply(&web("")).await;
    rig.cloud.set_list_lag(LAG);
    rig.setup.read_lag = LAG;
    rig.restart().await;
    rig.apply(&web("RoutingPreference=Internet")).await;

    rig.assert_settled().await;
}

#[tokio::test]
async fn a_node_port_that_one_service_gives_up_and_another_takes_at_once_is_admitted() {
    let rig = rig().await;
    let node = rig.add_node();
    let mut blue = annotated("blue", &[80], &[NO_FLOATING_IP]);
    let mut green = annotated("green", &[80], &[NO_FLOATING_IP]);
    rig.apply(&blue).await;
    std::mem::swap(&mut blue.ports, &mut green.ports);

    let (_, taken) = tokio::join!(rig.apply(&blue), rig.try_apply(&green));
    if taken.state.is_err() {
        rig.apply(&green).await;
    }

    assert_eq!([reached(&rig, &blue), reached(&rig, &green)], [[&*node.node_name]; 2]);
}

#[tokio::test]
async fn a_service_that_is_made_again_beside_its_former_self_keeps_its_public_ip() {
    for former_goes_first in [true, false] {
        let rig = rig().await;
        let (mut former, mut new) = (plain("web"), plain("web"));
        rig.apply(&former).await;
        former.want = Want::Absent;
        rig.put(&former);
        new.uid = Uid::new("11111111-0000-4000-8000-000000000000");
        rig.apply(&new).await;
        let ip = rig.cloud.get(&format!("publicIPAddresses/prod-{}", new.uid.cloud_name()));

        if former_goes_first {
            rig.delete(&former).await;
            assert_eq!(rig.cloud.get(ip["id"].as_str().unwrap())["tags"], ip["tags"]);
            rig.delete(&new).await;
        } else {
            rig.delete(&new).await;
            rig.delete(&former).await;
        }

        assert_eq!(rig.cloud.leftovers(), [""; 0]);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_users_tags_cannot_give_the_public_ip_to_another_cluster() {
    let rig = rig().await;
    let web =
        annotated("web", &[80], &[("azure-pip-tags", "K8s-Azure-Cluster-Name=other,service=a/b")]);
    rig.apply(&web).await;

    rig.delete(&web).await;

    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_machine_that_runs_again_is_not_shut_down_on_the_word_of_a_listing() {
    let rig = rig().await;
    let machines = add_nodes(&rig, Kind::Uniform, 4);
    rig.cloud.set_stopped(&machines[0], true);
    rig.cloud.set_list_lag(LAG);
    rig.cloud.set_stopped(&machines[0], false);

    let instances = rig.provider.instances().unwrap();
    let answers = instances.look_up(&rig.cluster().nodes, Purpose::Liveness).await;

    assert!(matches!(&answers[0], Ok(Lookup::Found(instance)) if !instance.shut_down));
}

#[tokio::test]
async fn an_instance_of_a_scale_set_that_no_listing_shows_yet_is_found_by_name() {
    let rig = rig().await;
    rig.cloud.set_list_lag(LAG);
    let node = cloud_api::Node::new(rig.cloud.launch_as(Kind::Uniform).node_name);

    let answers =
        rig.provider.instances().unwrap().look_up(&[node.into()], Purpose::Initialise).await;

    assert!(matches!(answers[0], Ok(Lookup::Found(_))), "{answers:?}");
}

#[tokio::test]
async fn tags_that_are_added_and_at_once_removed_are_gone() {
    let rig = rig().await;
    let machines = add_nodes(&rig, Kind::Plain, 4);
    rig.cloud.set_list_lag(LAG);
    sleep(LAG).await;
    let (nodes, tagger) = (rig.cluster().nodes.clone(), rig.provider.instance_tags().unwrap());
    let tags = Tags::from([("team".into(), "web".into())]);

    tagger.add(&nodes, &tags, Mode::Apply).await;
    tagger.remove(&nodes, &tags, Mode::Apply).await;

    assert!(machines.iter().all(|it| !rig.cloud.instance_tags(it).contains_key("team")));
}
