//! The managed disk driver, under the storage role.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use cloud_api::{Attachment, DriverOptions, ErrorKind, Records, Source, Volume};
use cloud_conformance::disks::{connect, kind, neighbours, request, values};
use cloud_mocks::azure::{Kind, Role, resource_id};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::storage::MockStorage;
use serde_json::json;

use crate::Rig;

cloud_conformance::disk_suite!(rig);

pub async fn rig() -> Rig {
    let rig = crate::rig().await;
    rig.cloud.state().role = Some(Role::storage().on_subscription());
    rig
}

#[tokio::test]
async fn a_disk_gets_the_go_drivers_name_tags_defaults_and_context() {
    let rig = rig().await;
    let mut wanted = request("pvc-1", 3, &rig.cloud.launch());
    let class = [
        ("KIND", "Managed"),
        ("tags", "a=b, owner=${pvc.metadata.name}"),
        ("csi.storage.k8s.io/pvc/name", "data"),
    ];
    wanted.parameters = values(&class);

    let disk = connect(&rig).await.create(&wanted).await.unwrap();

    assert_eq!(disk.id, resource_id("Microsoft.Compute/disks/pvc-1"));
    assert_eq!(disk.context, values(&[&class[..], &[("requestedsizegib", "3")]].concat()));
    assert_eq!(disk.places, [values(&[("topology.disk.csi.azure.com/zone", "westeurope-1")])]);
    let stored = rig.cloud.get(&disk.id);
    let tags = json!({
        "a": "b", "owner": "data", "k8s-azure-created-by": "kubernetes-azure-dd",
        "kubernetes.io-created-for-pvc-name": "data",
    });
    assert_eq!((&stored["tags"], &stored["sku"]["name"]), (&tags, &json!("StandardSSD_LRS")));
    assert_eq!(
        ["networkAccessPolicy", "publicNetworkAccess"].map(|key| &stored["properties"][key]),
        ["DenyAll", "Disabled"]
    );
}

#[tokio::test]
async fn every_sku_is_made_attached_and_modified() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let skus = [
        "Standard_LRS",
        "StandardSSD_LRS",
        "StandardSSD_ZRS",
        "Premium_LRS",
        "Premium_ZRS",
        "PremiumV2_LRS",
        "UltraSSD_LRS",
    ];
    let mut id = String::new();
    for sku in skus {
        let mut wanted = request(sku, 4, &machine);
        wanted.parameters = values(&[("storageaccounttype", sku)]);
        let disk = disks.create(&wanted).await.unwrap();
        assert_eq!(disk.places.len(), if sku.ends_with("ZRS") { 5 } else { 1 });
        disks.attach(&Attachment::new(&disk.id, &machine.node_name)).await.unwrap();
        id = disk.id;
    }
    let speed = || {
        ["diskIOPSReadWrite", "diskMBpsReadWrite"]
            .map(|key| rig.cloud.get(&id)["properties"][key].clone())
    };
    assert_eq!(speed(), [500, 100]);

    disks.modify(&id, &values(&[("DiskIOPSReadWrite", "1000")])).await.unwrap();

    assert_eq!(speed(), [1000, 100]);
    for (class, named) in [
        (&[("kind", "shared")][..], "retired unmanaged VHD disks"),
        (&[("kind", "dedicated")], "retired unmanaged VHD disks"),
        (&[("DiskIOPSReadWrite", "1000")], "DiskIOPSReadWrite"),
        (&[("skuName", "UltraSSD_LRS"), ("cachingMode", "ReadOnly")], "cachingMode"),
        (&[("resourceGroup", "../other")], "resourceGroup"),
        (&[("perfProfile", "fastest")], "perfProfile"),
        (&[("networkAccessPolicy", "AllowPrivate")], "diskAccessID"),
    ] {
        let mut wanted = request("refused", 1, &machine);
        wanted.parameters = values(class);
        let error = disks.create(&wanted).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(named), "{error}");
    }
}

#[tokio::test]
async fn a_name_that_azure_would_refuse_leaks_no_disk_on_retry() {
    let rig = rig().await;
    let wanted = request("not/a name?", 1, &rig.cloud.launch());

    let ids = [
        connect(&rig).await.create(&wanted).await.unwrap().id,
        connect(&rig).await.create(&wanted).await.unwrap().id,
    ];

    assert_eq!((&ids[0], rig.cloud.disks().len()), (&ids[1], 1));
}

#[tokio::test]
async fn two_claims_never_get_one_disk() {
    let rig = rig().await;
    let (disks, machine) = (connect(&rig).await, rig.cloud.launch());
    let create = async |name| {
        let mut wanted = request(name, 1, &machine);
        wanted.parameters = values(&[("diskName", "data"), ("csi.storage.k8s.io/pv/name", name)]);
        disks.create(&wanted).await
    };

    assert_eq!(create("pvc-1").await.unwrap().id, create("pvc-1").await.unwrap().id);
    assert_eq!(kind(create("pvc-2").await), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_local_clone_of_a_zone_redundant_disk_goes_to_the_zone_that_is_asked_for() {
    let rig = rig().await;
    let (disks, machine) = (connect(&rig).await, rig.cloud.launch());
    let (mut original, mut clone) = (request("pvc-1", 1, &machine), request("pvc-2", 1, &machine));
    original.parameters = values(&[("skuName", "Premium_ZRS")]);
    clone.content = cloud_api::Content::Cloned(disks.create(&original).await.unwrap().id);

    let places = disks.create(&clone).await.unwrap().places;

    assert_eq!(places, [values(&[("topology.disk.csi.azure.com/zone", "westeurope-1")])]);
}

#[tokio::test]
async fn a_disk_is_detached_from_a_machine_in_another_resource_group() {
    let rig = rig().await;
    let (disks, machine) = (connect(&rig).await, rig.cloud.launch_as(Kind::Plain));
    let disk = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    let here = machine.provider_id.trim_start_matches("azure://");
    let mut moved = rig.cloud.get(here);
    let (before, after) = here.split_once("/providers/").unwrap();
    let there = format!("{before}-other/providers/{after}");
    rig.cloud.terminate(&machine);
    moved["properties"]["storageProfile"]["dataDisks"] =
        json!([{"lun": 0, "createOption": "Attach", "managedDisk": {"id": disk}}]);
    rig.cloud.put(&there, moved);
    let attached = || rig.cloud.get(&there)["properties"]["storageProfile"]["dataDisks"].clone();

    disks.detach(&disk, "another-node").await.unwrap();
    assert_ne!(attached(), json!([]));
    disks.detach(&disk, &machine.node_name).await.unwrap();
    assert_eq!(attached(), json!([]));
}

#[tokio::test]
async fn attachments_to_one_machine_of_any_kind_are_merged_into_one_write() {
    for kind in [Kind::Plain, Kind::Uniform, Kind::Flexible] {
        let rig = rig().await;
        let (machine, disks) = (rig.cloud.launch_as(kind), connect(&rig).await);
        let mut attachments = Vec::new();
        for n in 0..5 {
            let id = disks.create(&request(&format!("pvc-{n}"), 1, &machine)).await.unwrap().id;
            attachments.push(Attachment::new(id.to_uppercase(), &machine.node_name));
        }
        rig.cloud.tap().forget();

        let slots = futures::future::try_join_all(attachments.iter().map(|one| disks.attach(one)))
            .await
            .unwrap();

        assert_eq!(
            Vec::from_iter(slots.iter().map(|slot| &slot["LUN"])),
            ["0", "1", "2", "3", "4"]
        );
        assert_eq!(rig.cloud.tap().writes().len(), 1, "{kind:?}");
        disks.detach(&attachments[1].disk, &machine.node_name).await.unwrap();
        assert_eq!(rig.cloud.disks().iter().filter(|disk| !disk.attached.is_empty()).count(), 4);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_disk_that_cannot_be_attached_holds_up_no_other() {
    let rig = rig().await;
    let (machine, elsewhere, disks) = (rig.cloud.launch(), rig.cloud.launch(), connect(&rig).await);
    let attach = async |name, zone_of| {
        let id = disks.create(&request(name, 1, zone_of)).await.unwrap().id;
        disks.attach(&Attachment::new(id, &machine.node_name)).await
    };

    let (good, bad) = tokio::join!(attach("good", &machine), attach("bad", &elsewhere));

    assert!(good.is_ok() && bad.unwrap_err().to_string().contains("another zone"));
}

#[tokio::test]
async fn kubernetes_records_reserve_luns_and_decide_whether_a_disk_was_left_behind() {
    let rig = rig().await;
    let ([old, new], disks) = (neighbours(&*rig.cloud), connect(&rig).await);
    let id = disks.create(&request("pvc-1", 1, &old)).await.unwrap().id;
    let attach = async |to: &str, on_old: Option<Records>| {
        let mut attachment = Attachment::new(&id, to);
        attachment.records =
            Some(BTreeMap::from_iter(on_old.map(|records| (old.node_name.clone(), records))));
        disks.attach(&attachment).await.map(|slot| slot["LUN"].clone())
    };
    let records = |holds_this_disk, lun| {
        let mut records = Records::default();
        (records.holds_this_disk, records.others) =
            (holds_this_disk, [values(&[("LUN", lun)])].into());
        Some(records)
    };

    assert_eq!(attach(&old.node_name, records(true, "0")).await.unwrap(), "1");

    // The disk is in use if the old Node still has its VolumeAttachment, has one under another id
    // at the same LUN, or is outside the cluster.
    for on_old in [records(true, "0"), records(false, "1"), None] {
        assert_eq!(kind(attach(&new.node_name, on_old).await), ErrorKind::InUse);
    }
    assert_eq!(attach(&new.node_name, records(false, "0")).await.unwrap(), "0");
    assert_eq!(rig.cloud.disks()[0].attached, [(new.node_name.clone(), "0".to_owned())]);
}

#[tokio::test]
async fn a_node_takes_the_device_at_a_lun_only_if_it_is_the_right_disk() {
    let (rig, root) = (rig().await, tempfile::tempdir().unwrap());
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let id = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    disks.attach(&Attachment::new(&id, &machine.node_name)).await.unwrap();
    // The OS disk is at the same LUN, on another controller.
    fs::create_dir_all(root.path().join("sys/bus/scsi/devices")).unwrap();
    fs::create_dir_all(root.path().join("dev")).unwrap();
    for (controller, address, name) in
        [("f8b3781a-1e82", "0:0:0:0", "sda"), ("f8b3781b-1e82", "1:0:0:0", "sdc")]
    {
        let device = root.path().join("sys/devices").join(controller).join(address);
        fs::create_dir_all(device.join("block").join(name)).unwrap();
        fs::write(device.join("vendor"), "Msft    \n").unwrap();
        fs::write(device.join("model"), "Virtual Disk    \n").unwrap();
        fs::write(root.path().join("dev").join(name), "").unwrap();
        symlink(device, root.path().join("sys/bus/scsi/devices").join(address)).unwrap();
    }
    let mut options = DriverOptions::default();
    (options.root, options.node_id) = (root.path().into(), Some(machine.node_name.clone()));
    let host = rig.driver("disk").host(&rig.setup, &options).await.unwrap();
    let locate = async |id: &str, lun| {
        let mut volume = Volume::new(id);
        volume.attachment = values(&[("LUN", lun)]);
        volume.context = values(&[("kind", "Managed"), ("fstype", "xfs"), ("somethingnew", "1")]);
        host.locate(&volume).await
    };

    let Ok(Some(Source::Device(device))) = locate(&id.to_lowercase(), "0").await else {
        panic!("no device")
    };

    assert!(
        device.path.ends_with("dev/sdc") && device.fs_type.as_deref() == Some("xfs"),
        "{device:?}"
    );
    assert_eq!(kind(locate(&id.replace("pvc-1", "pvc-2"), "0").await), ErrorKind::InUse);
    assert!(locate(&id, "1").await.unwrap().is_none());
    let described = host.describe().await.unwrap();
    assert_eq!(
        (described.max_volumes, &described.place["topology.kubernetes.io/zone"]),
        (Some(8), &machine.zone)
    );
}

#[test]
fn no_crash_or_failure_in_any_verb_leaks_or_harms_a_disk() {
    cloud_conformance::disk_search::search(async || {
        let rig = rig().await;
        rig.cloud.set_list_lag(cloud_conformance::search::LAG);
        rig
    });
}
