//! Generates the random events of one history.

use std::time::Duration;

use cloud_mocks::tap::{Call, Fault, Refusal};
use fastrand::Rng;

use crate::search::process::Stop;

pub(super) const MACHINES: usize = 3;
pub(super) const LATENCY: Duration = Duration::from_millis(50);
/// Faults and deadlines stop after this time, so that every step can be expected to finish.
pub(super) const STORM: Duration = Duration::from_secs(40 * 60);
/// Each volume has its own range of sizes, so a disk's size identifies its volume.
pub(super) const SIZES: u64 = 100;
/// From this offset in that range on, a disk is the volume's copy.
pub(super) const COPY: u64 = 50;

/// What the sidecars and the kubelet do next for a volume. Each is retried until it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Create,
    Attach(usize),
    /// The Pod is deleted after one attach attempt, whatever its result.
    AttachOnce(usize),
    /// A delete comes this long after the attach has begun.
    AttachAndDelete(usize, Duration),
    AttachAndGrow(usize, u64),
    Stage(usize),
    Detach(usize),
    Grow(u64),
    Modify(usize),
    Snapshot,
    Restore,
    Clone,
    DeleteCopy,
    DeleteSnapshot,
    Delete,
    Wait(Duration),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Trouble {
    End,
    OfTheCloud(u8),
}

pub(super) struct History {
    pub volumes: Vec<Vec<Step>>,
    /// What goes wrong with the machines: when, and on which one, in time order.
    pub troubles: Vec<(Duration, usize, Trouble)>,
    /// At which of its calls each process is killed.
    pub kills: Vec<(usize, Stop)>,
    pub fault_percent: u8,
    pub deadline_percent: u8,
    /// Whether the driver is told of VolumeAttachments.
    pub has_records: bool,
}

impl History {
    pub fn random(rng: &mut Rng) -> Self {
        let trouble = |rng: &mut Rng| {
            let kind =
                if rng.u8(..5) == 0 { Trouble::End } else { Trouble::OfTheCloud(rng.u8(..)) };
            (Duration::from_secs(60) + span(rng, 900), rng.usize(..MACHINES), kind)
        };
        let mut troubles: Vec<_> = (0..rng.u8(..4)).map(|_| trouble(rng)).collect();
        troubles.sort_by_key(|(at, ..)| *at);
        let kill = |rng: &mut Rng| {
            let latest = if rng.bool() { 30 } else { 200 };
            (rng.usize(1..latest), if rng.bool() { Stop::Before } else { Stop::After })
        };
        Self {
            volumes: (1..=rng.u64(2..=4)).map(|number| life(rng, number * SIZES)).collect(),
            troubles,
            kills: (0..rng.u8(..8)).map(|_| kill(rng)).collect(),
            fault_percent: [0, 3, 15][rng.usize(..3)],
            deadline_percent: [0, 10, 40][rng.usize(..3)],
            has_records: rng.bool(),
        }
    }
}

/// A random duration of up to `seconds`, with each order of magnitude equally likely.
pub(super) fn span(rng: &mut Rng, seconds: u32) -> Duration {
    Duration::from_millis((f64::from(seconds) * 1000.0).powf(0.3 + 0.7 * rng.f64()) as u64)
}

fn life(rng: &mut Rng, mut gib: u64) -> Vec<Step> {
    use Step::*;
    let (mut steps, mut has_copied) = (vec![Create], false);
    for _ in 0..rng.u8(2..7) {
        // Volumes favour the first machine, so that they contend for its attachment slots.
        let machine = if rng.bool() { 0 } else { rng.usize(..MACHINES) };
        let wait = Wait(span(rng, 600));
        gib += 1;
        steps.extend(match rng.u8(..12) {
            0..=2 => vec![Attach(machine), Stage(machine), wait, Stage(machine), Detach(machine)],
            3 => vec![
                Attach(machine),
                Detach(machine),
                Attach(machine),
                Stage(machine),
                Detach(machine),
            ],
            4 => vec![AttachOnce(machine), Detach(machine)],
            5 => vec![AttachAndDelete(machine, span(rng, 5)), Stage(machine), Detach(machine)],
            6 => vec![AttachAndGrow(machine, gib), Stage(machine), Detach(machine)],
            7 => vec![Grow(gib)],
            8 => vec![Modify(1), Modify(0), Modify(rng.usize(..2))],
            9 | 10 if !std::mem::replace(&mut has_copied, true) => {
                let copy = if rng.bool() { Restore } else { Clone };
                vec![Snapshot, copy, DeleteCopy, DeleteSnapshot]
            }
            _ => vec![wait],
        });
    }
    steps.push(Delete);
    // A sidecar that fails to store a response repeats the call.
    steps.into_iter().flat_map(|step| vec![step; if rng.u8(..4) == 0 { 2 } else { 1 }]).collect()
}

pub(super) fn fault(rng: &mut Rng, call: &Call) -> Fault {
    match rng.u8(..10) {
        _ if call.api == "imds" => Fault::Refuse(Refusal::Internal),
        0 => Fault::Refuse(Refusal::Throttled),
        1 => Fault::Refuse(Refusal::Denied),
        2 if call.write => Fault::Refuse(Refusal::Quota),
        3 if call.write => Fault::Refuse(Refusal::OperationFails),
        4 => Fault::Hang,
        5 => Fault::Slow(span(rng, 60)),
        6 | 7 => Fault::LoseReply,
        _ => Fault::Refuse(Refusal::Internal),
    }
}

pub(super) fn is_final(fault: Fault) -> bool {
    matches!(fault, Fault::Refuse(Refusal::Denied | Refusal::Quota))
}
