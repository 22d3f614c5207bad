//! The node plugin of the managed disk driver.

use std::fs;
use std::path::Path;

use cloud_api::{ConfigFile, DriverOptions, ErrorKind, Parameters, Result, Source, Volume};
use cloud_conformance::disks::{connect, kind, values};
use cloud_mocks::azure::{Kind, Role};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::storage::device_tree;
use serde_json::json;

use crate::Rig;
use crate::disk_machines::attached;
use crate::disks::rig;

pub fn flags(given: &[(&str, &str)]) -> DriverOptions {
    let mut options = DriverOptions::default();
    options.options = Parameters::lenient(&values(given), &[]);
    options
}

fn write(root: &Path, path: &str, text: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), text).unwrap();
}

/// What the device at LUN 0 holds, on a node that tunes devices.
async fn read(rig: &Rig, root: &Path, id: &str, context: &[(&str, &str)]) -> Result<String> {
    let mut options = flags(&[("enable-perf-optimization", "true")]);
    options.root = root.into();
    let mut volume = Volume::new(id);
    volume.attachment = values(&[("LUN", "0")]);
    volume.context = values(context);
    let host = rig.driver("disk").host(&rig.setup, &options).await?;
    let Some(Source::Device(device)) = host.locate(&volume).await? else { panic!("no device") };
    Ok(fs::read_to_string(device.path).unwrap())
}

#[tokio::test]
async fn a_disk_that_the_metadata_service_does_not_list_is_known_by_other_evidence() {
    let mut rig = rig().await;
    let machine = rig.cloud.launch();
    let id = attached(&*connect(&rig).await, "pvc-1", &machine).await.to_lowercase();
    rig.make_harsh(Harshness::SEARCH).await;
    let (tree, other) = (device_tree(&*rig.cloud, &machine), id.replace("pvc-1", "pvc-2"));
    let root = tree.path();
    write(root, "sys/block/disk0/size", "2097152\n");

    assert_eq!(read(&rig, root, &id, &[]).await.as_ref(), Ok(&id));
    assert_eq!(kind(read(&rig, root, &other, &[]).await), ErrorKind::InUse);

    rig.setup.config = None;
    assert_eq!(read(&rig, root, &id, &[("requestedsizegib", "1")]).await.as_ref(), Ok(&id));
    assert_eq!(
        kind(read(&rig, root, &other, &[("requestedsizegib", "2")]).await),
        ErrorKind::InUse
    );
}

#[tokio::test]
async fn an_nvme_disk_is_found_by_its_namespace_and_is_tuned() {
    let (rig, folder) = (rig().await, tempfile::tempdir().unwrap());
    let (root, machine) = (folder.path(), rig.cloud.launch());
    let id = attached(&*connect(&rig).await, "pvc-1", &machine).await;
    for (name, model, namespace) in [
        ("nvme0n1", "MSFT NVMe Accelerator v1.0", "1"),
        ("nvme0n5", "MSFT NVMe Accelerator v1.0", "2"),
        ("nvme1n2", "Microsoft NVMe Direct Disk v2", "2"),
    ] {
        write(root, &format!("sys/block/{name}/device/model"), model);
        write(root, &format!("sys/block/{name}/nsid"), namespace);
        write(root, &format!("dev/{name}"), name);
    }
    let files =
        ["scheduler", "iosched/fifo_batch"].map(|file| format!("sys/block/nvme0n5/queue/{file}"));
    files.iter().for_each(|file| write(root, file, "old"));
    let advanced = [
        ("perfProfile", "Advanced"),
        ("device-setting/queue/scheduler", "none"),
        ("device-setting/iosched/fifo_batch", "1"),
    ];

    for (context, settings) in [
        (&[][..], ["old", "old"]),
        (&[("perfprofile", "Basic")], ["mq-deadline", "old"]),
        (&advanced, ["none", "1"]),
    ] {
        assert_eq!(read(&rig, root, &id, context).await.unwrap(), "nvme0n5");
        assert_eq!(
            files.each_ref().map(|file| fs::read_to_string(root.join(file)).unwrap()),
            settings
        );
    }
    for key in ["device-setting/../sda/queue/scheduler", "device-setting/device/delete"] {
        let error = rig.driver("disk").check(&values(&[("perfProfile", "advanced"), (key, "1")]));
        assert!(error.unwrap_err().to_string().contains(key));
    }
}

#[tokio::test]
async fn a_size_has_its_limit_without_the_right_to_list_sizes() {
    let rig = rig().await;
    let limit = async |size: &str| {
        let mut options = flags(&[("get-node-info-from-labels", "true")]);
        options.node.labels = [("node.kubernetes.io/instance-type", size)].into();
        let host = rig.driver("disk").host(&rig.setup, &options).await.unwrap();
        host.describe().await.unwrap().max_volumes.unwrap()
    };
    assert_eq!(limit("Standard_Z2_v9").await, 12);
    rig.cloud.state().role = Some(Role::storage());

    for (size, disks) in [
        ("Standard_DS2_v2", 8),
        ("Standard_D4s_v6", 12),
        ("Standard_E8-4s_v5", 16),
        ("Standard_M128s", 64),
        ("Standard_Z2_v9", 1),
    ] {
        assert_eq!(limit(size).await, disks, "{size}");
    }
}

#[tokio::test]
async fn a_node_starts_without_a_config_or_credentials_and_follows_its_flags() {
    let mut rig = rig().await;
    let machine = rig.cloud.launch_as(Kind::Uniform);
    let bare = rig.cloud.config_with(json!({ "aadClientId": null, "aadClientSecret": null }));
    let describe = async |rig: &Rig, given: &[(&str, &str)]| {
        let mut options = flags(given);
        options.name = Some("other.example.com".into());
        options.node_id = Some("given".into());
        options.node.labels = [
            ("node.kubernetes.io/instance-type", "Standard_D2s_v5"),
            ("topology.kubernetes.io/zone", "westeurope-3"),
        ]
        .into();
        let host = rig.driver("disk").host(&rig.setup, &options).await.unwrap();
        let host = host.describe().await.unwrap();
        (
            host.node_id,
            host.place["topology.other.example.com/zone"].clone(),
            host.max_volumes.unwrap(),
        )
    };
    for config in [Some(&*bare), Some("{}"), None] {
        rig.setup.config = config.map(|text| ConfigFile::new("azure.json", text));
        assert_eq!(describe(&rig, &[]).await, ("given".into(), machine.zone.clone(), 8));
    }
    assert_eq!(describe(&rig, &[("support-zone", "false")]).await.1, "");
    assert_eq!(describe(&rig, &[("get-nodeid-from-imds", "true")]).await.0, machine.node_name);
    let labelled = describe(&rig, &[("get-node-info-from-labels", "true")]).await;
    assert_eq!(labelled, ("given".into(), "westeurope-3".into(), 4));
}
