//! The `orphans` script, run with `aws`.

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cloud_cli::Shell;
use cloud_mocks::rbac;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{Exposed, World};
use serde_json::{Value, json};

use super::{REUSED_CIDR, Scene, service, uncommented};

const TYPE: &str = "aws-load-balancer-type";

fn nlb() -> Value {
    let ports = json!([{"port": 80, "nodePort": 30080}]);
    service(&[(TYPE, "nlb")], json!({"ports": ports}))
}

fn external() -> Value {
    service(&[(TYPE, "external"), ("aws-load-balancer-nlb-target-type", "instance")], json!({}))
}

/// Leaks one of everything, beside a Service that stays.
async fn leaky() -> (Scene<MockAws>, Exposed) {
    let world = World::new(crate::BINARY, MockAws::start().await).await;
    rbac::allow_external_services(&world.cluster).await;
    let config = world.cloud.cloud_config() + "\n[Global]\nServeExternalLoadBalancers = true";
    let scene = Scene { shell: Shell::aws(&world.cloud).await, config, world };
    let world = &scene.world;
    let controller = scene.start();
    let [stays, goes] = [(); 2].map(|()| world.cloud.launch());
    scene.join(&stays, "10.244.1.0/24").await;
    scene.join(&goes, REUSED_CIDR).await;
    let live = world.expose("live", json!({})).await;
    let dead = [
        world.expose("classic", json!({})).await,
        world.expose("nlb", nlb()).await,
        world.expose("external", external()).await,
    ];
    scene.stop(controller).await;
    scene.leak(&dead, &goes).await;
    scene.leak_disk(&stays).await;
    (scene, live)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn aws_accepts_every_command_and_no_orphan_is_left() {
    let (scene, _) = leaky().await;
    let kinds = "classic load balancer, network load balancer, target group, security group rule, \
                 security group, route, volume";
    scene.assert_kinds(kinds).await;
    // The CLI must apply each check to all pages together.
    scene.world.cloud.set_page_size(1);
    let script = scene.orphans(&[]).await;

    let ran = scene.shell.run(&script).await;

    assert_eq!((ran.status, &*ran.log), (0, ""), "{script}");
    assert_eq!(scene.world.cloud.disks().len(), 1);
    let rest = scene.orphans(&[]).await;
    assert!(!rest.lines().any(|line| line.starts_with("aws ")), "{rest}");
    scene.stop(scene.start()).await;
    scene.run_in_full(&uncommented(&rest)).await;
    assert_eq!(scene.orphans(&[]).await, "# No orphans.\n");
    assert!(scene.world.cloud.disks().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn an_old_script_spares_what_new_services_and_nodes_reuse() {
    let (scene, live) = leaky().await;
    let world = &scene.world;
    let script = scene.orphans(&[]).await;
    let evidence = script.lines().zip(script.lines().skip(1));
    let mut groups = evidence.filter(|(_, why)| why.contains("its name k8s-elb-"));
    let group = groups.next().unwrap().0.strip_prefix("# security group ").unwrap();
    // Somebody deletes the NLB alone, so that its target group is free for a new one.
    let delete = script.lines().find(|line| line.starts_with("aws elbv2 delete-load-balancer"));
    assert_eq!(scene.shell.run(delete.unwrap()).await.log, "");

    let controller = scene.start();
    scene.join(&world.cloud.launch(), REUSED_CIDR).await;
    let with_group = service(&[("aws-load-balancer-security-groups", group)], json!({}));
    let services =
        [live, world.expose("nlb", nlb()).await, world.expose("with-group", with_group).await];
    // This Service adopts the old NLB, which the fake cannot find by the new UID. The check with
    // `plan` covers it.
    world.expose("external", external()).await;
    scene.stop(controller).await;

    let reasons = [
        "a load balancer uses it",
        "a target group uses its port",
        "a load balancer has sg-",
        "it leads to an instance",
    ];
    scene.run_too_late(&script, &services, &reasons).await;
}
