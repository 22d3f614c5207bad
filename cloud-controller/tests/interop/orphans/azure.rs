//! The `orphans` script, run with `az`.

use cloud_mocks::azure::{Kind, MockAzure};
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::cloud_cli::Shell;
use cloud_mocks::rbac;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{Exposed, World};
use serde_json::{Value, json};

use super::{REUSED_CIDR, Scene, service, uncommented};

const LINK: &str = "privateLinkServices/link";

fn launch(cloud: &MockAzure) -> Machine {
    cloud.launch_in(Kind::Uniform, "pool")
}

fn local() -> Value {
    service(&[], json!({"externalTrafficPolicy": "Local"}))
}

/// A Service with a fixed private IP, its own NSG rules and a private link service.
fn internal() -> Value {
    let annotations = [
        ("azure-load-balancer-internal", "true"),
        ("azure-load-balancer-ipv4", "10.224.9.9"),
        ("azure-pls-create", "true"),
        ("azure-pls-name", "link"),
    ];
    service(&annotations, json!({"loadBalancerSourceRanges": ["10.1.0.0/16"]}))
}

/// Leaks one of everything, beside a Service that stays and shares an NSG rule with two leaked
/// ones. Also returns a leaked public IP address.
async fn leaky(config: Value) -> (Scene<MockAzure>, Exposed, String) {
    let world = World::new(crate::BINARY, MockAzure::start().await).await;
    rbac::allow_endpoint_slices(&world.cluster).await;
    let config = world.cloud.config_with(config);
    let scene = Scene { shell: Shell::az(&world.cloud).await, config, world };
    let world = &scene.world;
    let controller = scene.start();
    let [stays, goes] = [(); 2].map(|()| launch(&world.cloud));
    scene.join(&stays, "10.244.1.0/24").await;
    scene.join(&goes, REUSED_CIDR).await;
    let plain = world.expose("plain", json!({})).await;
    let address = world.address(&plain).await;
    let live = world.expose("live", json!({})).await;
    let dead =
        [plain, world.expose("local", local()).await, world.expose("internal", internal()).await];
    scene.stop(controller).await;
    world.cloud.force(LINK, |link| {
        let id = format!("{}/privateEndpointConnections/client", link["id"].as_str().unwrap());
        let connection = json!({"id": id, "name": "client", "properties": {}});
        link["properties"]["privateEndpointConnections"] = json!([connection]);
    });
    scene.leak(&dead, &goes).await;
    scene.leak_disk(&stays).await;
    (scene, live, address)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn az_accepts_every_command_and_a_second_run_spares_new_resources_of_the_same_names() {
    // A `Local` Service gets its own backend pool only when several load balancers are configured.
    let config = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "prod", "primaryVMSet": "pool"}],
    });
    let (scene, live, _) = leaky(config).await;
    let world = &scene.world;
    let kinds = "rule, probe, frontend, backend pool, private endpoint connection, private link \
                 service, load balancer, part of a security rule, security rule, public IP, route, disk";
    scene.assert_kinds(kinds).await;
    let script = scene.orphans(&[]).await;

    let ran = scene.shell.run(&script).await;

    assert_eq!(ran.status, 0, "{}\n{script}", ran.log);
    assert!(!world.cloud.balancer(&live.uid).unwrap().listeners[&80].reachable.is_empty());
    scene.assert_kinds("disk").await;
    let controller = scene.start();
    scene.join(&launch(&world.cloud), REUSED_CIDR).await;
    let services =
        [live, world.expose("local", local()).await, world.expose("internal", internal()).await];
    scene.stop(controller).await;
    scene.run_in_full(&uncommented(&scene.orphans(&[]).await)).await;
    assert!(world.cloud.disks().is_empty());

    let reasons =
        ["a rule uses it", "on another frontend", "a new frontend", "10.224.9.9 is in use"];
    scene.run_too_late(&script, &services, &reasons).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn an_old_script_spares_a_shared_nsg_rule_and_addresses_that_new_services_took() {
    let (scene, live, address) = leaky(json!({})).await;
    let world = &scene.world;
    let script = scene.orphans(&[]).await;

    let controller = scene.start();
    scene.join(&launch(&world.cloud), REUSED_CIDR).await;
    let ports = json!([{"port": 81}]);
    let mut sharing = internal();
    sharing["spec"]["ports"] = ports.clone();
    let services = [
        live,
        world.expose("new", json!({})).await,
        world
            .expose("heir", service(&[], json!({"loadBalancerIP": address, "ports": ports})))
            .await,
        world.expose("sharing", sharing).await,
    ];
    scene.stop(controller).await;

    scene
        .run_too_late(&script, &services, &["a rule uses the frontend", "10.224.9.9 is in use"])
        .await;
    assert!(world.cloud.get(LINK).is_object());
    assert!(!scene.kinds().await.contains("rule"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn the_tools_use_the_token_of_a_real_az_login() {
    let world = World::new(crate::BINARY, MockAzure::start().await).await;
    world.register_initialised(&world.cloud.launch()).await;
    let shell = Shell::az(&world.cloud).await;
    let config = world.cloud.config_with(json!({"aadClientId": null, "aadClientSecret": null}));
    let mut command = world.command_with_config(&config);
    command.envs(shell.env());

    let (status, output, log) = world.tool("orphans", command, &[]).await;

    assert_eq!((status, &*output), (0, "# No orphans.\n"), "{log}");
}
