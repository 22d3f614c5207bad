//! The StorageClass parameters that existing clusters use with EBS.

use std::time::Duration;

use cloud_api::{Attachment, Content, ErrorKind, Values};
use cloud_conformance::disks::{connect, kind, request, values};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::tap::{Fault, Refusal};
use tokio::time::Instant;

use crate::ebs::{of_class, rig};

#[tokio::test]
async fn tag_templates_have_the_go_drivers_functions() {
    let rig = rig().await;
    let disks = connect(&rig).await;
    let cases = [
        (r#"{{ .PVCNamespace | contains "prod" }}"#, Some("true")),
        (r#"{{ contains "|}}" .PVCNamespace }}"#, Some("false")),
        (r#"{{ .PVCNamespace | field "-" 2 | toUpper }}!"#, Some("EU!")),
        (r#"{{.PVCNamespace|substring 0 4}}/{{ "A b" | toLower }}"#, Some("shop/a b")),
        (r#"{{ .PVCNamespace | substring 5 -1 }}"#, Some("prod-eu")),
        (r#"{{ .PVCNamespace | index "-" }} {{ .PVCNamespace | lastIndex "-" }}"#, Some("4 9")),
        (r#"{{ .PVCNamespace | field "-" 3 }}"#, None),
        ("{{ .PVCNamespace | substring 20 2 }}", None),
        ("{{ .Colour }}", None),
        ("{{ .PVCNamespace }", None),
    ];
    for (n, (template, filled)) in cases.into_iter().enumerate() {
        let tag = format!("key={template}");
        let class =
            [("tagSpecification_1", &*tag), ("csi.storage.k8s.io/pvc/namespace", "shop-prod-eu")];

        let made = disks.create(&of_class(&format!("pvc-{n}"), 1, &class)).await;

        let value = made.map(|disk| rig.cloud.volume(&disk.id).1["key"].clone());
        assert_eq!(
            value.as_deref().map_err(|e| e.kind()),
            filled.ok_or(ErrorKind::Invalid),
            "{template}"
        );
    }
}

#[tokio::test]
async fn iops_reach_ec2_for_new_types_and_without_a_dry_run() {
    let rig = rig().await;
    let disks = connect(&rig).await;
    let iops = |id: &str| rig.cloud.volume(id).0["Iops"].clone();
    let new_type = disks
        .create(&of_class("pvc-1", 100, &[("type", "gp3a"), ("iops", "4000")]))
        .await
        .unwrap()
        .id;
    assert_eq!(iops(&new_type), "4000");
    disks.modify(&new_type, &values(&[("iops", "5000")])).await.unwrap();
    assert_eq!(iops(&new_type), "5000");

    rig.cloud.tap().fail("CreateVolume", 1, Fault::Refuse(Refusal::Denied));
    let fast = disks.create(&of_class("pvc-2", 100, &[("iops", "40000")])).await.unwrap().id;
    assert_eq!(iops(&fast), "40000");

    let fixed = disks.create(&of_class("pvc-3", 100, &[("type", "gp2")])).await.unwrap().id;
    assert_eq!(kind(disks.modify(&fixed, &values(&[("iops", "5000")])).await), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_snapshot_is_locked_restored_fast_or_kept_on_an_outpost() {
    let rig = rig().await;
    let disks = connect(&rig).await;
    let id = disks.create(&of_class("pvc-1", 1, &[])).await.unwrap().id;
    let outpost = "arn:aws:outposts:us-east-1:123456789012:outpost/op-1";
    let compliance = [
        ("lockMode", "compliance"),
        ("lockExpirationDate", "2031-01-01T00:00:00Z"),
        ("lockCoolOffPeriod", "2"),
    ];
    for (class, key, value) in [
        (
            &[("fastSnapshotRestoreAvailabilityZones", "us-east-1a, us-east-1c")][..],
            "AvailabilityZone.2",
            "us-east-1c",
        ),
        (&[("lockMode", "governance"), ("lockDuration", "3")], "LockDuration", "3"),
        (&compliance, "ExpirationDate", "2031-01-01T00:00:00Z"),
        (&[("outpostarn", outpost)], "OutpostArn", outpost),
    ] {
        let snapshot = disks.snapshot(key, &id, &values(class)).await.unwrap();
        assert_eq!(rig.cloud.snapshot_settings(&snapshot.id)[key], value);
    }
    let endless = values(&[("lockMode", "governance")]);
    assert_eq!(kind(disks.snapshot("endless", &id, &endless).await), ErrorKind::Invalid);
    let nowhere = values(&[("fastSnapshotRestoreAvailabilityZones", "mars-1a")]);
    let error = disks.snapshot("nowhere", &id, &nowhere).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Transient && error.to_string().contains("mars-1a"),
        "{error}"
    );
}

#[tokio::test]
async fn a_class_can_hold_an_attach_back_until_the_volume_is_filled() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let original = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    let snapshot = disks.snapshot("snapshot-1", &original, &Values::new()).await.unwrap();
    let mut wanted = request("pvc-2", 1, &machine);
    wanted.content = Content::Restored(snapshot.id);
    wanted.parameters = values(&[("blockAttachUntilInitialized", "true")]);
    let (filling, began) = (Duration::from_secs(90), Instant::now());
    rig.cloud.set_slow_states(filling);
    let disk = disks.create(&wanted).await.unwrap();
    let mut attachment = Attachment::new(disk.id, rig.cloud.node_id(&machine));
    attachment.context = disk.context;

    disks.attach(&attachment).await.unwrap();

    assert_eq!(attachment.context, values(&[("blockattachuntilinitialized", "true")]));
    assert!(began.elapsed() > filling);
}

#[tokio::test]
async fn a_volume_is_found_with_its_nodes_and_its_condition() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let (id, node) = (
        disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id,
        rig.cloud.node_id(&machine),
    );
    disks.attach(&Attachment::new(&id, &node)).await.unwrap();

    let healthy = disks.find(&id).await.unwrap();
    rig.cloud.impair_volume(&id);

    assert_eq!((healthy.nodes, healthy.problem), (vec![node], None));
    assert!(disks.find(&id).await.unwrap().problem.unwrap().contains("impaired"));
}

#[tokio::test]
async fn the_largest_instances_take_127_volumes_on_both_of_their_cards() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    rig.cloud.equip(&machine, |hardware| hardware.instance_type = "g7.48xlarge");
    let (sender, cards) = std::sync::mpsc::channel();
    rig.cloud.tap().overhear(move |request| {
        if let Some((_, rest)) = String::from_utf8_lossy(request.body()).split_once("EbsCardIndex=")
        {
            sender.send(rest.starts_with('1')).unwrap();
        }
    });
    let attach = async |n| {
        let id = disks.create(&request(&format!("pvc-{n}"), 1, &machine)).await?.id;
        disks.attach(&Attachment::new(id, rig.cloud.node_id(&machine))).await
    };

    futures::future::try_join_all((0..127).map(attach)).await.unwrap();

    let (second, first): (Vec<bool>, Vec<_>) = cards.try_iter().partition(|&is_second| is_second);
    assert_eq!((first.len(), second.len()), (64, 63));
}
