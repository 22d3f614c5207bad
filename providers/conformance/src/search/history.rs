//! Random histories of Services, Nodes, outside edits and faults. An edit arrives whether or not
//! the writes for the last one have ended or are visible.

use std::collections::BTreeMap;
use std::time::Duration;

use cloud_api::{Service, TrafficPolicy};
use cloud_controller_core::drift::Resync;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::inspect::{Inspect, Paging, Tampering};
use cloud_mocks::tap::{Fault, Refusal, Tap};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use tokio::time::sleep;

use super::crash::pass_once_more;
use super::process::{Process, Stop};
use super::{Layout, Scenario, Trial, Violation, World, exemptions};
use crate::service;

const NAMES: &[&str] = &["web", "api", "db"];
const INVALID: &[&str] = &["everyone"];
const RANGES: &[&[&str]] =
    &[&[], &[], &["203.0.113.0/24"], &["203.0.113.0/25", "192.0.2.0/24"], INVALID];
/// In milliseconds: within a call, within an operation, within the read lag, and after it.
const WAITS: &[u64] = &[30, 120, 300, 700, 1500, 4000, 15_000, 100_000, 400_000];
const LATENCY: Duration = Duration::from_millis(50);
const RESYNC_PERIOD: Duration = Duration::from_secs(600);

/// Sets cloud-specific options on a Service, chosen by the bits of a number. Each option must be
/// reversible.
pub type Flavour = fn(&mut Service, u8);

#[derive(Clone, Debug)]
enum Edit {
    Put {
        name: &'static str,
        ports: Vec<u16>,
        ranges: &'static [&'static str],
        local: bool,
        flavour: u8,
    },
    Delete(&'static str),
    /// Reverts the last edit of a Service, or the last exclusion of a Node.
    Undo,
    AddNode,
    /// This and `EndNode` index the machines from the oldest, and never remove the last backend.
    Exclude(usize),
    EndNode(usize),
    Tamper(&'static str, Tampering),
    /// Replaces a Pod of the Service.
    Roll(&'static str),
}

/// Some edits, and the time until the next.
#[derive(Clone, Debug)]
pub(super) struct Step {
    edits: Vec<Edit>,
    /// Whether the Node cache is empty during the wait.
    blind: bool,
    /// Each entry is the first call that gets a fault, how many calls get it, and the fault.
    faults: Vec<(usize, usize, Fault)>,
    /// The call at which the process is killed, which ends the wait.
    kill: Option<(usize, Stop)>,
    /// Whether the next process starts only after the next edits.
    stays_down: bool,
    wait: Duration,
}

/// The seed for the fake's stale reads, its pagination, and the steps.
pub(super) type History = (u64, Paging, Vec<Step>);

pub(super) fn histories() -> impl Strategy<Value = History> {
    let pagings = select(&[Paging::Usual, Paging::Single, Paging::EmptyFirst]);
    // The seed also says which Services replace a Pod in each step.
    (any::<u64>().no_shrink(), pagings, vec(steps(), 1..=8)).prop_map(
        |(seed, paging, mut steps)| {
            for (step, bits) in steps.iter_mut().zip(seed.to_le_bytes()) {
                let rolling = NAMES.iter().enumerate().filter(|(n, _)| bits >> n & 1 == 1);
                step.edits.extend(rolling.map(|(_, name)| Edit::Roll(name)));
            }
            (seed, paging, steps)
        },
    )
}

fn edits() -> impl Strategy<Value = Edit> {
    use Tampering::{Close, DropListeners, DropMembers, DropRoutes, Open};
    let name = || select(NAMES);
    let spec = (name(), subsequence(&[80, 443, 8080], 1..=2), select(RANGES), any::<(bool, u8)>());
    let tamperings = select(&[DropListeners, DropMembers, Close, Open, DropRoutes]);
    prop_oneof![
        16 => spec.prop_map(|(name, ports, ranges, (local, flavour))| {
            Edit::Put { name, ports, ranges, local, flavour }
        }),
        5 => name().prop_map(Edit::Delete),
        5 => Just(Edit::Undo),
        3 => Just(Edit::AddNode),
        3 => (0..3usize).prop_map(Edit::Exclude),
        2 => (0..3usize).prop_map(Edit::EndNode),
        2 => (name(), tamperings).prop_map(|(name, how)| Edit::Tamper(name, how)),
    ]
}

fn steps() -> impl Strategy<Value = Step> {
    use Refusal::{Conflict, Internal, OperationFails, Stale, Throttled};
    let refusals = [Internal, Throttled, Conflict, Stale, OperationFails].map(Fault::Refuse);
    let others = [Fault::LoseReply, Fault::Slow(Duration::from_secs(5)), Fault::Hang];
    let fault = (0..25usize, select(&[1, 5]), select([&refusals[..], &others].concat()));
    let kill = proptest::option::weighted(0.3, (0..25usize, select(&[Stop::Before, Stop::After])));
    let wait = select(WAITS).prop_map(Duration::from_millis);
    let blind = proptest::bool::weighted(0.1);
    (vec(edits(), 1..=3), blind, vec(fault, 0..=3), kill, any::<bool>(), wait).prop_map(
        |(edits, blind, faults, kill, stays_down, wait)| Step {
            edits,
            blind,
            faults,
            kill,
            stays_down,
            wait,
        },
    )
}

/// What [`Edit::Undo`] goes back to.
enum Earlier {
    Service(&'static str, Option<Box<Service>>),
    Backend(String),
}

/// Makes the edits of one history. Its actions depend only on those edits, not on the controllers.
struct User {
    flavour: Flavour,
    services: BTreeMap<&'static str, Service>,
    earlier: Option<Earlier>,
}

impl User {
    fn new(flavour: Flavour) -> Self {
        Self { flavour, services: BTreeMap::new(), earlier: None }
    }

    fn apply(&mut self, world: &mut World<impl Inspect>, edit: &Edit) {
        let (cluster, machines) = (world.rig.cluster(), world.machines());
        let spare = |n: usize| {
            let machine = machines.get(n)?;
            let others = cluster.backends()?.iter().any(|node| node.name != machine.node_name);
            others.then_some(machine)
        };
        match *edit {
            Edit::Put { name, ref ports, ranges, local, flavour } => {
                let mut service = service(name, ports);
                service.source_ranges = ranges.iter().map(ToString::to_string).collect();
                if local {
                    let health_check_port = 32760 + name.bytes().next().map_or(0, u16::from) % 8;
                    service.traffic_policy = TrafficPolicy::Local { health_check_port };
                }
                (self.flavour)(&mut service, flavour);
                self.set(world, name, Some(service));
            }
            Edit::Delete(name) => self.set(world, name, None),
            Edit::Undo => match self.earlier.take() {
                Some(Earlier::Service(name, service)) => {
                    self.set(world, name, service.map(|it| *it))
                }
                Some(Earlier::Backend(name)) => {
                    let machine = machines.iter().find(|machine| machine.node_name == name);
                    machine.iter().for_each(|machine| world.set_backend(machine, true));
                }
                None => {}
            },
            Edit::AddNode => world.add_node(),
            Edit::Exclude(n) => {
                if let Some(machine) = spare(n) {
                    world.set_backend(machine, false);
                    self.earlier = Some(Earlier::Backend(machine.node_name.clone()));
                }
            }
            Edit::EndNode(n) => spare(n).iter().for_each(|machine| world.end_node(machine)),
            Edit::Tamper(name, how) => world.tamper(name, how),
            Edit::Roll(name) => world.roll(name),
        }
    }

    fn set(&mut self, world: &mut World<impl Inspect>, name: &'static str, new: Option<Service>) {
        self.earlier = Some(Earlier::Service(name, self.services.remove(name).map(Box::new)));
        match new {
            Some(service) => {
                world.put(service.clone());
                self.services.insert(name, service);
            }
            None => world.delete(name),
        }
    }

    /// See [`Layout::decide`].
    fn decide(&mut self, world: &mut World<impl Inspect>, layout: Option<Layout>) {
        let Some(layout) = layout else { return };
        for service in self.services.values_mut() {
            (layout.decide)(service);
            world.put(service.clone());
        }
    }

    /// An invalid Service's resources depend on its past, so a history ends with valid Services.
    fn correct_mistakes(self, world: &mut World<impl Inspect>) {
        for mut service in self.services.into_values().filter(|s| s.source_ranges == INVALID) {
            service.source_ranges = vec!["198.18.0.0/15".into()];
            world.put(service);
        }
    }
}

fn inject(tap: &Tap, (first, mut times, fault): (usize, usize, Fault)) {
    let only_writes = matches!(fault, Fault::Refuse(Refusal::Conflict | Refusal::Stale));
    let mut numbers = 0..;
    tap.inject(move |call| {
        let strikes = numbers.next() >= Some(first) && times > 0 && (call.write || !only_writes);
        times -= usize::from(strikes);
        strikes.then_some(fault)
    });
}

/// The history must end in the same state as a cluster that had the final Services and Nodes from
/// the start, on a cloud without read lag.
pub(super) fn check<C: Inspect>(
    start: &Scenario<C>,
    flavour: Flavour,
    (seed, paging, steps): &History,
) -> Result<(), Violation> {
    let edits = || steps.iter().flat_map(|step| &step.edits);
    let is_outside = |edit: &Edit| matches!(edit, Edit::Tamper(..));
    let (process, mut plain) = Process::start(start.world(None, Paging::Usual));
    let expected = process.run(async {
        let mut user = User::new(flavour);
        edits().filter(|edit| !is_outside(edit)).for_each(|edit| user.apply(&mut plain, edit));
        user.decide(&mut plain, start.layout);
        user.correct_mistakes(&mut plain);
        plain.start(false);
        start.rest(&mut plain).await
    });
    let expected = expected.map_err(|violation| violation.during("the last specs alone"))?;

    let harshness = Harshness { seed: *seed, ..Harshness::SEARCH };
    let (mut process, mut world) = Process::start(start.world(Some(harshness), *paging));
    let tap = world.rig.cloud.tap().clone();
    tap.set_latency(LATENCY);
    world.resync = Resync { period: RESYNC_PERIOD, repairs: edits().any(is_outside) };
    let mut user = User::new(flavour);
    process.run(async { world.start(false) });
    let mut is_down = false;
    for step in steps {
        let nodes = process.run(async {
            step.edits.iter().for_each(|edit| user.apply(&mut world, edit));
            let nodes = world.rig.cluster().nodes.clone();
            world.edit_caches(|cluster| cluster.nodes.retain(|_| !step.blind));
            if is_down {
                world.restart().await;
            }
            world.publish();
            tap.note(format!("{:?}{}", step.edits, if step.blind { ", no Nodes" } else { "" }));
            nodes
        });
        let wait = async {
            step.faults.iter().for_each(|&fault| inject(&tap, fault));
            sleep(step.wait).await;
        };
        let is_killed = process.run_until(&tap, step.kill, wait).is_none();
        tap.heal();
        world.edit_caches(|cluster| cluster.nodes = nodes);
        is_down = is_killed && step.stays_down;
        if is_killed && !is_down {
            process.run(async {
                world.restart().await;
                sleep(step.wait).await;
            });
        }
    }
    let checked = process.run(async {
        user.decide(&mut world, start.layout);
        user.correct_mistakes(&mut world);
        if is_down {
            world.restart().await;
        }
        if world.resync.repairs {
            // Only a drift check may find the outside edits, and only once reads show them.
            world.publish();
            sleep(harshness.read_lag + 2 * RESYNC_PERIOD).await;
        }
        let mut states = [expected, start.rest(&mut world).await?];
        states
            .iter_mut()
            .for_each(|state| state.retain(|fact| !exemptions::is_static_or_dynamic(fact)));
        Violation::unless_same(1, &states[0], &states[1])?;
        pass_once_more(start, &mut world).await
    });
    checked.map_err(|violation| violation.with_timeline(&tap))
}
