//! The managed disk controller with existing clusters' StorageClasses and the Go driver's flags.

use cloud_api::{Attachment, Content, ErrorKind};
use cloud_conformance::disks::{connect, kind, request, values};
use cloud_mocks::azure::Kind;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::storage::MockStorage;
use tokio::time::sleep;

use crate::disk_machines::vm_id;
use crate::disk_nodes::flags;
use crate::disks::rig;

#[tokio::test]
async fn each_class_gives_a_disk_that_is_attached_with_its_cache() {
    let rig = rig().await;
    let options = flags(&[("convert-rw-caching-mode-for-intree-pv", "true")]);
    let disks = rig.driver("disk").disks(&rig.setup, &options).await.unwrap();
    let classes = [
        (&[("skuname", "Premium_LRS"), ("perfProfile", "Basic")][..], "ReadOnly"),
        (&[("perfProfile", "Advanced"), ("device-setting/device/queue_depth", "17")], "ReadOnly"),
        (
            &[("attachDiskInitialDelay", "10"), ("userAgent", "x"), ("enableAsyncAttach", "true")],
            "ReadOnly",
        ),
        (&[("skuName", "Premium_ZRS"), ("maxShares", "3")], "None"),
        (&[("cachingmode", "ReadWrite")], "ReadWrite"),
        (&[("cachingmode", "ReadWrite"), ("kind", "Managed")], "ReadOnly"),
    ];
    for (n, (class, caching)) in classes.into_iter().enumerate() {
        let machine = rig.cloud.launch();
        let mut wanted = request(&format!("pvc-{n}"), 1, &machine);
        wanted.parameters = values(class);
        let disk = disks.create(&wanted).await.unwrap();
        let mut attachment = Attachment::new(disk.id, &machine.node_name);
        attachment.context = disk.context;

        disks.attach(&attachment).await.unwrap();

        let vm = rig.cloud.get(vm_id(&machine));
        assert_eq!(
            vm["properties"]["storageProfile"]["dataDisks"][0]["caching"], caching,
            "{class:?}"
        );
    }
}

#[tokio::test]
async fn the_controller_follows_its_name_vm_type_and_user_agent() {
    let rig = rig().await;
    let machine = rig.cloud.launch_as(Kind::Uniform);
    let mut options = flags(&[
        ("vm-type", "standard"),
        ("custom-user-agent", "mine"),
        ("user-agent-suffix", "OSS-helm"),
    ]);
    options.name = Some("other.example.com".into());
    let disks = rig.driver("disk").disks(&rig.setup, &options).await.unwrap();
    rig.cloud.tap().overhear(|request| {
        if request.uri().path().starts_with("/subscriptions/") {
            assert!(request.headers()["user-agent"].to_str().unwrap().ends_with(" mine OSS-helm"));
        }
    });
    let mut wanted = request("pvc-1", 1, &machine);
    wanted.places = vec![values(&[("topology.other.example.com/zone", &machine.zone)])];

    let disk = disks.create(&wanted).await.unwrap();

    assert_eq!(disk.places, wanted.places);
    let attachment = Attachment::new(disk.id, &machine.node_name);
    assert_eq!(kind(disks.attach(&attachment).await), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_snapshot_goes_to_another_region_and_leaves_nothing_in_its_own() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let id = disks.create(&request("pvc-1", 2, &machine)).await.unwrap().id;
    rig.cloud.make_harsh(Harshness::SEARCH);
    let class = values(&[("location", "North Europe")]);
    let snapshots = || rig.cloud.disks().iter().filter(|disk| disk.is_snapshot).count();

    let abandoned = disks.snapshot("abandoned", &id, &class).await.unwrap();
    assert_eq!((abandoned.ready, snapshots()), (false, 2));
    disks.delete_snapshot(&abandoned.id).await.unwrap();
    assert_eq!(snapshots(), 0);

    let begun = disks.snapshot("snapshot-1", &id, &class).await.unwrap();
    sleep(Harshness::SEARCH.slow_states).await;
    for _ in 0..2 {
        let copy = connect(&rig).await.snapshot("snapshot-1", &id, &class).await.unwrap();
        assert_eq!((&copy.id, &copy.source, copy.ready, snapshots()), (&begun.id, &id, true, 1));
        assert_eq!(disks.snapshots(Some(&copy.id)).await, Ok(vec![copy]));
    }
    let mut restored = request("pvc-2", 2, &machine);
    restored.places.clear();
    restored.parameters = class;
    restored.content = Content::Restored(begun.id);
    assert_eq!(
        rig.cloud.get(&disks.create(&restored).await.unwrap().id)["location"],
        "northeurope"
    );

    let whole = values(&[("location", "northeurope"), ("incremental", "false")]);
    assert_eq!(kind(disks.snapshot("snapshot-2", &id, &whole).await), ErrorKind::Invalid);
    let instant = values(&[("instantAccessDurationMinutes", "90")]);
    let stored = rig.cloud.get(&disks.snapshot("snapshot-3", &id, &instant).await.unwrap().id);
    assert_eq!(stored["properties"]["creationData"]["instantAccessDurationMinutes"], 90);
}

#[tokio::test]
async fn a_vhd_is_refused_by_name() {
    let rig = rig().await;
    let vhd =
        Attachment::new("https://account.blob.example/vhds/a.vhd", rig.cloud.launch().node_name);

    let error = connect(&rig).await.attach(&vhd).await.unwrap_err();

    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("VHD"), "{error}");
}
