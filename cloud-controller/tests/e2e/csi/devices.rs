//! The node service, on loop devices.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::devices::Devices;
use cloud_mocks::process::run;
use tonic::Code;

use super::*;

async fn on(cloud: &impl MockStorage, devices: &Devices, machine: &Machine) -> Driver {
    Driver::start(BINARY, cloud, Some(machine), |command| {
        _ = command.arg("--device-root").arg(devices.root(machine))
    })
    .await
}

async fn total_bytes(driver: &Driver, volume: &Volume, pod: &str) -> i64 {
    driver.node().node_get_volume_stats(driver.at(volume, pod)).await.unwrap().into_inner().usage[0]
        .total
}

async fn grow(driver: &Driver, volume: &Volume, pod: &str, size: i64) {
    let volume_id = volume.volume_id.clone();
    let request = GrowRequest {
        volume_id: volume_id.clone(),
        capacity_range: gib(size),
        ..GrowRequest::default()
    };
    assert!(
        driver
            .controller()
            .controller_expand_volume(request)
            .await
            .unwrap()
            .into_inner()
            .node_expansion_required
    );
    let request = NodeGrowRequest {
        volume_id,
        volume_path: driver.at(volume, pod).path,
        capacity_range: gib(size),
    };
    assert_eq!(
        driver.node().node_expand_volume(request).await.unwrap().into_inner().capacity_bytes,
        size * GIB
    );
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn the_whole_life_of_an_ebs_volume() {
    the_whole_life(MockAws::start().await).await;
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn the_whole_life_of_an_azure_disk() {
    the_whole_life(MockAzure::start().await).await;
}

/// On XFS, since a mounted ext4 grows only for a process with CAP_SYS_RESOURCE.
async fn the_whole_life(cloud: impl MockStorage) {
    let (cloud, fs_type) = (Arc::new(cloud), "xfs");
    let (devices, usage) = (Devices::follow(&cloud), filesystem(fs_type, Mode::SingleNodeWriter));
    // Zones are assigned round-robin, so the fourth machine is in the same zone as the first.
    let [first, _, _, second] = [(); 4].map(|()| cloud.launch());
    let driver = on(&*cloud, &devices, &first).await;
    let info = driver.node().node_get_info(Empty {}).await.unwrap().into_inner();
    assert_eq!(
        (&info.node_id, &info.accessible_topology.unwrap().segments["topology.kubernetes.io/zone"]),
        (&cloud.node_id(&first), &first.zone)
    );

    let volume = driver.create(claim("pvc-1", &first)).await;
    let slot = driver.attach(&volume, info.node_id.clone()).await.unwrap();
    assert_eq!(
        code(driver.publish(&volume, &slot, &usage, "pod", false).await),
        Code::FailedPrecondition
    );
    for _ in 0..2 {
        driver.stage(&volume, &slot, &usage).await.unwrap();
        driver.publish(&volume, &slot, &usage, "pod", false).await.unwrap();
    }
    let mut file = fs::File::create(driver.path("pod").join("data")).unwrap();
    file.write_all(b"precious").and_then(|()| file.sync_all()).unwrap();
    drop(file);

    let reader = driver.publish(&volume, &slot, &usage, "reader", true).await.unwrap();
    assert_eq!(
        fs::write(reader.join("data"), "x").unwrap_err().kind(),
        std::io::ErrorKind::ReadOnlyFilesystem
    );
    assert_eq!(
        code(driver.publish(&volume, &slot, &usage, "reader", false).await),
        Code::AlreadyExists
    );
    let alone = filesystem(fs_type, Mode::SingleNodeSingleWriter);
    assert_eq!(
        code(driver.publish(&volume, &slot, &alone, "rival", false).await),
        Code::FailedPrecondition
    );

    assert!(total_bytes(&driver, &volume, "pod").await <= GIB);
    grow(&driver, &volume, "pod", 2).await;
    assert!(total_bytes(&driver, &volume, "pod").await > GIB * 3 / 2);
    driver.unmount(&volume, &["pod", "reader"]).await;
    let request = CreateSnapshotRequest {
        source_volume_id: volume.volume_id.clone(),
        name: "snap".into(),
        parameters: Values::new(),
        secrets: Values::new(),
    };
    let snapshot =
        driver.controller().create_snapshot(request).await.unwrap().into_inner().snapshot.unwrap();
    driver.detach(&volume, info.node_id).await;

    // Another machine, and so another process, gets the volume and a larger copy of it.
    let driver = on(&*cloud, &devices, &second).await;
    let source = content_source::Type::Snapshot(SourceId { id: snapshot.snapshot_id.clone() });
    let volume_content_source = Some(ContentSource { r#type: Some(source) });
    let copy = driver
        .create(CreateVolumeRequest {
            capacity_range: gib(4),
            volume_content_source,
            ..claim("pvc-2", &second)
        })
        .await;
    for (volume, pod) in [(&volume, "original"), (&copy, "copy")] {
        let slot = driver.attach(volume, cloud.node_id(&second)).await.unwrap();
        driver.stage(volume, &slot, &usage).await.unwrap();
        let folder = driver.publish(volume, &slot, &usage, pod, false).await.unwrap();
        assert_eq!(fs::read(folder.join("data")).unwrap(), b"precious");
    }
    assert!(total_bytes(&driver, &copy, "copy").await > GIB * 3);
    for (volume, pod) in [(&volume, "original"), (&copy, "copy")] {
        driver.unmount(volume, &[pod]).await;
        driver.detach(volume, cloud.node_id(&second)).await;
        driver.delete(volume).await.unwrap();
    }
    driver
        .controller()
        .delete_snapshot(DeleteRequest { id: snapshot.snapshot_id, secrets: Values::new() })
        .await
        .unwrap();
    assert_eq!(cloud.disks(), []);
}

/// An attached EBS volume, and its device.
struct Attached {
    driver: Driver,
    volume: Volume,
    slot: Values,
    device: PathBuf,
    _devices: Devices,
    _cloud: Arc<MockAws>,
}

async fn attached() -> Attached {
    let cloud = Arc::new(MockAws::start().await);
    let (devices, machine) = (Devices::follow(&cloud), cloud.launch());
    let driver = on(&*cloud, &devices, &machine).await;
    let volume = driver.create(claim("pvc-1", &machine)).await;
    let slot = driver.attach(&volume, cloud.node_id(&machine)).await.unwrap();
    Attached {
        device: devices.device(&volume.volume_id, &machine),
        driver,
        volume,
        slot,
        _devices: devices,
        _cloud: cloud,
    }
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn a_raw_device_is_published_unformatted_and_its_data_is_never_formatted_away() {
    let Attached { driver, volume, slot, device, .. } = &attached().await;
    let ext4 = filesystem("ext4", Mode::SingleNodeWriter);
    assert_eq!(
        code(driver.stage(volume, slot, &filesystem("", Mode::SingleNodeReaderOnly)).await),
        Code::FailedPrecondition
    );
    driver.stage(volume, slot, &raw()).await.unwrap();
    for _ in 0..2 {
        driver.publish(volume, slot, &raw(), "pod", false).await.unwrap();
    }
    fs::write(driver.path("pod"), "a database's own format").unwrap();
    grow(driver, volume, "pod", 2).await;
    assert_eq!(total_bytes(driver, volume, "pod").await, 2 * GIB);
    driver.unmount(volume, &["pod"]).await;

    let refusal = driver.stage(volume, slot, &ext4).await.unwrap_err();

    assert!(refusal.message().contains("holds data at byte 0"), "{refusal}");
    let mut start = [0; 10];
    fs::File::open(device).unwrap().read_exact_at(&mut start, 0).unwrap();
    assert_eq!(&start, b"a database");

    run(Command::new("mkfs.xfs").arg("-f").arg(device));
    assert!(
        driver
            .stage(volume, slot, &ext4)
            .await
            .unwrap_err()
            .message()
            .contains("holds xfs, not ext4")
    );
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn a_device_that_cannot_be_read_is_not_formatted() {
    let Attached { driver, volume, slot, device, .. } = &attached().await;
    // The device now has no readable bytes, and blkid reports the same as for a blank one.
    let image =
        run(Command::new("losetup").args(["--noheadings", "--output", "BACK-FILE"]).arg(device));
    fs::File::create(image.trim()).unwrap();
    run(Command::new("losetup").arg("--set-capacity").arg(device));

    let refusal =
        driver.stage(volume, slot, &filesystem("ext4", Mode::SingleNodeWriter)).await.unwrap_err();

    assert!(!driver.process.log().contains("running mkfs"), "{refusal}");
    assert_eq!(fs::metadata(image.trim()).unwrap().len(), 0);
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn what_another_driver_staged_is_adopted_and_unmounted_even_when_it_answers_eio() {
    let Attached { driver, volume, slot, device, .. } = &attached().await;
    let (staging, usage) = (driver.staging(volume), filesystem("xfs", Mode::SingleNodeWriter));
    fs::create_dir_all(&staging).unwrap();
    run(Command::new("mkfs.xfs").arg("-f").arg(device));
    run(Command::new("mount").args(["-o", "nouuid"]).arg(device).arg(&staging));
    let mut in_tree = volume.clone();
    in_tree.volume_context =
        [("partition".into(), "0".into()), ("somethingnew".into(), "1".into())].into();

    driver.stage(&in_tree, slot, &usage).await.unwrap();
    let folder = driver.publish(&in_tree, slot, &usage, "pod", false).await.unwrap();
    grow(driver, volume, "pod", 2).await;

    run(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(&folder));
    assert_eq!(fs::metadata(&folder).unwrap_err().raw_os_error(), Some(5));
    driver.unmount(volume, &["pod"]).await;
    assert_eq!(fs::read_dir(staging).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs root, for loop devices: `make test` runs it as root"]
async fn ext4_is_the_default_takes_its_format_options_and_is_never_formatted_twice() {
    let Attached { driver, volume, slot, device, .. } = &attached().await;
    let volume =
        &Volume { volume_context: [("inodesize".into(), "512".into())].into(), ..volume.clone() };
    let (writer, reader) =
        (filesystem("", Mode::SingleNodeWriter), filesystem("", Mode::SingleNodeReaderOnly));
    driver.stage(volume, slot, &writer).await.unwrap();
    let folder = driver.publish(volume, slot, &writer, "pod", false).await.unwrap();
    fs::write(folder.join("data"), "precious").unwrap();
    assert_eq!(code(driver.stage(volume, slot, &reader).await), Code::AlreadyExists);
    driver.unmount(volume, &["pod"]).await;
    let superblock = run(Command::new("dumpe2fs").arg("-h").arg(device));
    assert!(
        superblock.lines().any(|line| line.starts_with("Inode size:") && line.ends_with("512"))
    );

    for usage in [&writer, &reader] {
        driver.stage(volume, slot, usage).await.unwrap();
        let folder = driver.publish(volume, slot, usage, "pod", false).await.unwrap();
        assert_eq!(fs::read(folder.join("data")).unwrap(), b"precious");
        assert_eq!(fs::write(folder.join("more"), "").is_ok(), *usage == writer);
        driver.unmount(volume, &["pod"]).await;
    }

    // Without its first superblock, blkid reports the device as blank.
    fs::OpenOptions::new().write(true).open(device).unwrap().write_all(&[0; 4096]).unwrap();
    assert_eq!(code(driver.stage(volume, slot, &writer).await), Code::FailedPrecondition);
    assert_eq!(driver.process.log().matches("running mkfs").count(), 1);
}
