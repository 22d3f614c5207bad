//! What a driver does with the cluster.

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::User;
use cloud_mocks::process::until;
use cloud_mocks::world::{has_taint, node_path};
use serde_json::json;

use super::*;

const STORAGE: &str = "/apis/storage.k8s.io/v1";
const DRIVER: &str = "disk.csi.azure.com";
const NOT_READY: &str = "disk.csi.azure.com/agent-not-ready";

#[tokio::test]
async fn a_node_is_untainted_once_registered_avoids_recorded_luns_and_outlasts_its_attachments() {
    let world = crate::on_azure().await;
    let (machine, kubeconfig) = (world.cloud.launch(), world.cluster.kubeconfig(User::Admin));
    let name = &machine.node_name;
    world
        .register_as(
            &machine,
            json!({"spec": {"taints": [{"key": NOT_READY, "effect": "NoExecute"}]}}),
        )
        .await;
    let driver = Driver::start(BINARY, &world.cloud, Some(&machine), |command| {
        _ = command.arg("--kubeconfig").arg(&kubeconfig)
    })
    .await;
    let is_tainted = async || has_taint(&world.node(&machine).await.unwrap(), NOT_READY);

    driver.node().node_get_info(Empty {}).await.unwrap();
    world.quiet().await;
    assert!(is_tainted().await);
    let registration = json!({"metadata": {"name": name}, "spec": {"drivers": [{"name": DRIVER, "nodeID": name}]}});
    world.cluster.create(&format!("{STORAGE}/csinodes"), &registration).await;
    until("the taint is lifted", async || !is_tainted().await).await;

    // This attachment's disk was taken off the machine by hand.
    let spec =
        json!({"attacher": DRIVER, "nodeName": name, "source": {"persistentVolumeName": "old"}});
    world
        .cluster
        .create(
            &format!("{STORAGE}/volumeattachments"),
            &json!({"metadata": {"name": "old"}, "spec": spec}),
        )
        .await;
    let old = format!("{STORAGE}/volumeattachments/old");
    world
        .cluster
        .patch(
            &format!("{old}/status"),
            &json!({"status": {"attached": true, "attachmentMetadata": {"LUN": "0"}}}),
        )
        .await;
    let volume = driver.create(claim("pvc-1", &machine)).await;
    assert_eq!(driver.attach(&volume, name.clone()).await.unwrap()["LUN"], "1");

    let hook = || {
        let mut command = Command::new(crate::BINARY);
        command.env_clear().args([
            "csi",
            "--cloud-provider=azure",
            "--mode=pre-stop",
            "--node-name",
            name,
            "--kubeconfig",
        ]);
        Process::spawn(command.arg(&kubeconfig))
    };
    assert!(hook().exited().await.success());
    let taint =
        |key| json!({"unschedulable": null, "taints": [{"key": key, "effect": "NoSchedule"}]});
    let mut hooks = Vec::new();
    for spec in [
        json!({"unschedulable": true}),
        taint("node.kubernetes.io/unschedulable"),
        taint("ToBeDeletedByClusterAutoscaler"),
        taint("aws-node-termination-handler/spot-itn"),
    ] {
        world.cluster.patch(&node_path(&machine), &json!({"spec": spec})).await;
        let mut waiting = hook();
        waiting.logged("waiting for the volumes").await;
        world.quiet().await;
        assert!(waiting.is_running());
        hooks.push(waiting);
    }
    world.cluster.delete(&old).await;
    for mut waiting in hooks {
        assert!(waiting.exited().await.success());
    }
}

#[tokio::test]
async fn a_disk_is_attached_to_a_machine_that_its_node_places_in_another_resource_group() {
    let world = crate::on_azure().await;
    let (machine, kubeconfig) = (world.cloud.launch(), world.cluster.kubeconfig(User::Admin));
    let here = machine.provider_id.trim_start_matches("azure://");
    let (there, resource) = (here.replace("prod-rg", "other-rg"), world.cloud.get(here));
    world.cloud.terminate(&machine);
    world.cloud.put(&there, resource);
    world.register_as(&machine, json!({"spec": {"providerID": format!("azure://{there}")}})).await;
    let driver = Driver::start(BINARY, &world.cloud, None, |command| {
        _ = command.arg("--kubeconfig").arg(&kubeconfig)
    })
    .await;
    let volume = driver.create(claim("pvc-1", &machine)).await;

    driver.attach(&volume, machine.node_name.clone()).await.unwrap();

    let disks = &world.cloud.get(&there)["properties"]["storageProfile"]["dataDisks"];
    assert_eq!(disks[0]["name"], "pvc-1");
}
