//! The guarantees of `Disks`, for drivers of block devices.

#![allow(missing_docs, reason = "each name is the sentence that it checks")]

use std::sync::Arc;

use cloud_api::{
    Attachment, Content, DiskRequest, Disks, DriverOptions, ErrorKind, Result, Size, Values,
};
use cloud_mocks::cloud::Machine;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::tap::{Fault, Refusal};

use crate::Rig;

/// Declares one test for each guarantee of `Disks`.
#[macro_export]
macro_rules! disk_suite {
    ($rig:path) => {
        $crate::suite!(@tests $rig, disks:
            a_retry_finds_the_same_disk_and_another_size_conflicts
            a_disk_is_on_one_node_at_a_time_and_is_not_deleted_there
            what_is_unknown_is_not_found_and_a_failing_cloud_never_is
            a_disk_grows_and_never_shrinks
            snapshots_are_restored_and_disks_are_cloned
            an_unknown_parameter_is_refused_by_name_before_any_write
            attachments_to_one_node_at_once_get_their_own_slots
        );
    };
}

/// A new instance of the provider's block storage driver, with no in-memory state.
pub async fn connect(rig: &Rig<impl MockStorage>) -> Arc<dyn Disks> {
    rig.driver("disk").disks(&rig.setup, &DriverOptions::default()).await.unwrap()
}

/// A request for a disk in the machine's zone.
pub fn request(name: &str, gib: u64, machine: &Machine) -> DiskRequest {
    let mut request = DiskRequest::new(name);
    request.size = Size::at_least(gib);
    request.places = vec![values(&[("topology.kubernetes.io/zone", &machine.zone)])];
    request
}

pub fn values(pairs: &[(&str, &str)]) -> Values {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

/// The error kind of a call that must have failed.
pub fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// Two machines in one zone.
pub fn neighbours(cloud: &impl MockStorage) -> [Machine; 2] {
    let first = cloud.launch();
    let second = std::iter::repeat_with(|| cloud.launch()).find(|other| other.zone == first.zone);
    [first, second.unwrap()]
}

pub async fn a_retry_finds_the_same_disk_and_another_size_conflicts(rig: Rig<impl MockStorage>) {
    let machine = rig.cloud.launch();
    let disk = connect(&rig).await.create(&request("pvc-1", 5, &machine)).await.unwrap();
    assert!(disk.gib == 5 && disk.places[0].values().eq([&machine.zone]), "{disk:?}");
    rig.cloud.tap().forget();

    let restarted = connect(&rig).await;

    assert_eq!(restarted.create(&request("pvc-1", 5, &machine)).await, Ok(disk));
    assert_eq!(
        kind(restarted.create(&request("pvc-1", 9, &machine)).await),
        ErrorKind::AlreadyExists
    );
    assert_eq!((rig.cloud.tap().writes(), rig.cloud.disks().len()), (vec![], 1));
}

pub async fn a_disk_is_on_one_node_at_a_time_and_is_not_deleted_there(rig: Rig<impl MockStorage>) {
    let (machines, disks) = (neighbours(&*rig.cloud), connect(&rig).await);
    let id = disks.create(&request("pvc-1", 1, &machines[0])).await.unwrap().id;
    let [here, there] =
        machines.each_ref().map(|machine| Attachment::new(&id, rig.cloud.node_id(machine)));

    let slot = disks.attach(&here).await.unwrap();

    assert_eq!(connect(&rig).await.attach(&here).await, Ok(slot));
    assert_eq!(kind(disks.attach(&there).await), ErrorKind::InUse);
    assert_eq!(kind(disks.delete(&id).await), ErrorKind::InUse);
    disks.detach(&id, &there.node).await.unwrap();
    assert_eq!(rig.cloud.disks()[0].attached[0].0, machines[0].node_name);

    for _ in 0..2 {
        disks.detach(&id, &here.node).await.unwrap();
    }
    disks.attach(&there).await.unwrap();
    disks.detach(&id, &there.node).await.unwrap();
    for _ in 0..2 {
        disks.delete(&id).await.unwrap();
    }
    assert_eq!(rig.cloud.disks(), []);
}

pub async fn what_is_unknown_is_not_found_and_a_failing_cloud_never_is(rig: Rig<impl MockStorage>) {
    let (machine, dead, disks) = (rig.cloud.launch(), rig.cloud.launch(), connect(&rig).await);
    let (node, dead_node) = (rig.cloud.node_id(&machine), rig.cloud.node_id(&dead));
    let id = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    let deleted = disks.create(&request("pvc-2", 1, &machine)).await.unwrap().id;
    disks.delete(&deleted).await.unwrap();
    rig.cloud.terminate(&dead);
    rig.cloud.tap().forget();

    for unknown in [&deleted, "*", "../x?y", &format!("{id}/..")] {
        assert_eq!(
            kind(disks.attach(&Attachment::new(unknown, &node)).await),
            ErrorKind::NotFound,
            "{unknown}"
        );
        assert_eq!(kind(disks.grow(unknown, Size::at_least(2)).await), ErrorKind::NotFound);
        assert_eq!(disks.detach(unknown, &node).await, Ok(()));
        assert_eq!(disks.snapshots(Some(unknown)).await, Ok(vec![]));
    }
    for unknown in [&dead_node, "*"] {
        assert_eq!(kind(disks.attach(&Attachment::new(&id, unknown)).await), ErrorKind::NotFound);
        assert_eq!(disks.detach(&id, unknown).await, Ok(()));
    }
    // Reads may be stale, so a driver may send a needless detach or delete. The cloud rejects it.
    assert!(rig.cloud.tap().writes().iter().all(crate::search::exemptions::is_refused_removal));

    rig.cloud.tap().inject(|_| Some(Fault::Refuse(Refusal::Denied)));
    assert_eq!(kind(disks.attach(&Attachment::new(&id, &node)).await), ErrorKind::Denied);
    assert_eq!(kind(disks.detach(&id, &node).await), ErrorKind::Denied);
    assert_eq!(kind(disks.delete(&id).await), ErrorKind::Denied);
}

pub async fn a_disk_grows_and_never_shrinks(rig: Rig<impl MockStorage>) {
    let disks = connect(&rig).await;
    let id = disks.create(&request("pvc-1", 4, &rig.cloud.launch())).await.unwrap().id;

    assert_eq!(disks.grow(&id, Size::at_least(8)).await, Ok(8));

    rig.cloud.tap().forget();
    assert_eq!(disks.grow(&id, Size::at_least(6)).await, Ok(8));
    assert_eq!(kind(disks.grow(&id, Size::at_least(1 << 20)).await), ErrorKind::OutOfRange);
    assert_eq!((rig.cloud.tap().writes(), rig.cloud.disks()[0].gib), (vec![], 8));
}

pub async fn snapshots_are_restored_and_disks_are_cloned(rig: Rig<impl MockStorage>) {
    let (machine, elsewhere, disks) = (rig.cloud.launch(), rig.cloud.launch(), connect(&rig).await);
    let (id, none) =
        (disks.create(&request("pvc-1", 4, &machine)).await.unwrap().id, Values::new());
    let from = |name, content, machine| {
        let mut request = request(name, 6, machine);
        request.content = content;
        request
    };

    let snapshot = disks.snapshot("snapshot-1", &id, &none).await.unwrap();
    let restored = disks
        .create(&from("pvc-2", Content::Restored(snapshot.id.clone()), &elsewhere))
        .await
        .unwrap();
    let clone = disks.create(&from("pvc-3", Content::Cloned(id.clone()), &machine)).await.unwrap();

    assert_eq!((&snapshot.source, snapshot.gib, snapshot.ready), (&id, 4, true));
    assert_eq!(
        connect(&rig).await.snapshot("snapshot-1", &id, &none).await.as_ref(),
        Ok(&snapshot)
    );
    assert_eq!(disks.snapshots(None).await, Ok(vec![snapshot.clone()]));
    assert_eq!(
        kind(disks.snapshot("snapshot-1", &clone.id, &none).await),
        ErrorKind::AlreadyExists
    );
    for (disk, source) in [(restored, &snapshot.id), (clone, &id)] {
        let stored = rig
            .cloud
            .disks()
            .into_iter()
            .find(|stored| stored.id == disk.id.to_lowercase())
            .unwrap();
        assert_eq!((stored.source, stored.gib), (Some(source.to_lowercase()), 6));
    }
    assert_eq!(
        kind(disks.create(&from("pvc-4", Content::Cloned(id), &elsewhere)).await),
        ErrorKind::Exhausted
    );

    for _ in 0..2 {
        disks.delete_snapshot(&snapshot.id).await.unwrap();
    }
    assert_eq!(
        kind(disks.create(&from("pvc-5", Content::Restored(snapshot.id), &machine)).await),
        ErrorKind::NotFound
    );
}

pub async fn an_unknown_parameter_is_refused_by_name_before_any_write(rig: Rig<impl MockStorage>) {
    let (disks, mut request) = (connect(&rig).await, request("pvc-1", 1, &rig.cloud.launch()));
    request.parameters = values(&[("colour", "blue")]);

    let error = disks.create(&request).await.unwrap_err();

    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("colour"), "{error}");
    assert_eq!(rig.cloud.tap().writes(), []);
}

pub async fn attachments_to_one_node_at_once_get_their_own_slots(rig: Rig<impl MockStorage>) {
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let attach = async |n| {
        let id = disks.create(&request(&format!("pvc-{n}"), 1, &machine)).await?.id;
        disks.attach(&Attachment::new(id, rig.cloud.node_id(&machine))).await
    };

    let results = futures::future::join_all((0..30).map(attach)).await;

    let (slots, failures): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    let distinct: std::collections::BTreeSet<_> = slots.iter().flatten().collect();
    let attached = rig.cloud.disks().iter().filter(|disk| !disk.attached.is_empty()).count();
    assert!(attached >= 8 && !failures.is_empty(), "{attached} were attached");
    assert_eq!((distinct.len(), slots.len()), (attached, attached));
    assert!(failures.into_iter().all(|failure| kind(failure) == ErrorKind::Exhausted));
}
