//! Random histories of managed disks, on standalone VMs and in scale sets.

use std::time::Duration;

use cloud_conformance::search::volumes::{Flaw, VolumeTarget, is_caught, volume_histories};
use cloud_mocks::azure::{Kind, MockAzure};

use crate::disks::rig;

const TARGET: VolumeTarget<MockAzure> = VolumeTarget {
    launch: |cloud, kind| {
        cloud.launch_as([Kind::Plain, Kind::Uniform, Kind::Flexible][usize::from(kind % 3)])
    },
    disturb: |cloud, machine, kind| {
        let id = machine.provider_id.trim_start_matches("azure://");
        match kind % 3 {
            0 => cloud.break_machine(machine),
            1 => cloud.hold(id, Duration::from_secs(24 * 3600)),
            _ => cloud.set_failed(id),
        }
        kind.is_multiple_of(3)
    },
    kinds: ("skuName", ["StandardSSD_LRS", "Premium_LRS"]),
};

#[test]
fn volume_histories_break_no_invariant() {
    volume_histories(rig, &TARGET, 30);
}

#[test]
fn the_judge_of_volumes_catches_each_flaw() {
    use Flaw::*;
    for (flaw, invariant) in [
        (MixesUpDevices, 1),
        (SkipsDetaches, 2),
        (GivesUp, 2),
        (DeletesByForce, 3),
        (CreatesTwice, 4),
    ] {
        assert!(is_caught(rig, &TARGET, flaw, invariant), "{flaw:?}");
    }
}
