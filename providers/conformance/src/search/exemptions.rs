//! Every case in which the judge does not hold a write or an answer against the provider, each
//! with its reason.
//!
//! These are part of how the judge looks, and so have no function here:
//!
//! | Not held against the provider | Reason |
//! |---|---|
//! | A write that is right for an earlier spec or list of Nodes, while it may have been planned for that | A call cannot be taken back |
//! | The cost that a [`Target`](super::Target) declares for a kind of edit | The cloud has no other way. Each is an exception in `docs/guarantees.md` |
//! | The gap in a move, and the Nodes that go to another load balancer, as a [`Layout`](super::Layout) declares them | An address is on one load balancer at a time. The address must come back |
//! | What the launch or the end of a machine does to traffic | It is no write of the provider's, and an instance that has ended cannot be reached |
//! | A report of drift, and a false Ready, in a history with outside edits | The provider learns of those edits only from later reads |
//! | Server-made IDs, addresses and etags, the priorities of our NSG rules, the hash in a target group's name, and the port of one whose targets each have their own | They depend on the order of creation |
//! | The provisioning state of an Azure machine | It tells of the machine's last write, which may be anybody's |

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{IpNet, Service};
use cloud_mocks::cloud::Balancer;
use cloud_mocks::tap::Call;
use tokio::time::Instant;

/// Invariant 4, sources. A load balancer's health checks must reach the Nodes. Where a firewall
/// has to name their range, a check on the traffic port cannot be told from a client.
pub(super) fn is_health_check(probes: Option<IpNet>, source: &str) -> bool {
    probes.zip(source.parse::<IpNet>().ok()).is_some_and(|(all, source)| all.contains(&source))
}

/// Invariant 4, sources. An internal Service without ranges asks for its own network and no more,
/// so a range that it admitted earlier may go.
pub(super) fn is_outside_the_network(fronts: &[Balancer], spec: &Service, source: &str) -> bool {
    fronts.iter().all(|front| front.internal)
        && spec.source_ranges.is_empty()
        && source.contains('/')
}

/// Invariant 4, sources. A new instance of a scale set admits its whole network until the rules
/// name it. Beside ranges that other members admit, that is a gap, which may close even while the
/// Service is invalid.
pub(super) fn is_gap_in_a_restriction(sources: &BTreeSet<&String>, source: &str) -> bool {
    !source.contains('/') && sources.iter().any(|other| other.contains('/'))
}

/// Invariant 4, sources. Where sources are admitted member by member, a listener without members
/// has none. That cuts nobody off if it reached no member before either.
pub(super) fn has_nobody_to_admit(fronts: &[Balancer], port: u16) -> bool {
    let mut listeners = fronts.iter().filter_map(|front| front.listeners.get(&port));
    listeners.all(|listener| listener.members.is_empty() && listener.sources.is_empty())
}

/// Invariant 4, members. A Node that is no longer a backend may be removed although it is the last
/// one that is reached, if the others were taken away by somebody else so recently that no read
/// need show it. The Nodes that are still wanted get no such allowance.
pub(super) fn may_not_know_of_outside_edit(edited: Option<Instant>, read_lag: Duration) -> bool {
    edited.is_some_and(|edited| edited.elapsed() <= read_lag + Duration::from_secs(60))
}

/// Invariant 4, sources. A listener or a member that comes back may find a firewall that somebody
/// else has opened so recently that no read need show it.
pub(super) fn may_not_know_of_open_firewall(opened: Option<Instant>, read_lag: Duration) -> bool {
    may_not_know_of_outside_edit(opened, read_lag)
}

/// Invariant 4, listeners. The listener of a port that is no longer wanted may go although a wanted
/// one is missing, if somebody else deleted that so recently that no read need show it.
pub(super) fn may_not_know_of_lost_listener(lost: Option<Instant>, read_lag: Duration) -> bool {
    may_not_know_of_outside_edit(lost, read_lag)
}

/// Invariant 5. No read need show an instance that is younger than the read lag. The lifecycle
/// controller therefore deletes no Node of that age (`--node-deletion-grace-period`).
pub(super) fn is_too_young_to_show(launched: Instant, read: Instant, read_lag: Duration) -> bool {
    read <= launched + read_lag
}

/// Invariant 1, true reports. A new process cannot know what the last one wrote until the read lag
/// has passed. Its confirming passes repair that, and the state at rest is judged all the same.
pub(super) fn may_rest_on_stale_reads(
    took_over: Option<Instant>,
    read: Instant,
    read_lag: Duration,
) -> bool {
    took_over.is_some_and(|took_over| read <= took_over + read_lag)
}

/// Invariant 2, names. A frontend and a public IP that Services share keep the name of the first
/// Service while another uses them. The state after the last deletion is judged all the same.
pub(super) fn may_outlive_its_service(others: &[&Service]) -> bool {
    others.iter().any(|other| other.load_balancer_ip.is_some())
}

/// Invariant 1, the state at rest. An internal Azure frontend that comes back at the address in its
/// Service's status has to ask for that address, so it is static where a first one is dynamic.
pub(super) fn is_static_or_dynamic(fact: &str) -> bool {
    fact.starts_with("loadBalancers/prod-internal:") && fact.contains("/privateIPAllocationMethod")
}

/// Invariant 1, no further write. A disk driver sends a detach or a delete whatever reads show,
/// since they may lag. EC2 refuses one that finds nothing to do.
pub(crate) fn is_refused_removal(call: &Call) -> bool {
    ["DetachVolume", "DeleteVolume", "DeleteSnapshot"].contains(&&*call.operation)
        && call.status == 400
}

/// Volumes, retryable errors. A driver cannot tell that a refusal which the history injected will
/// pass: a missing permission and a used-up quota are final until somebody mends them. This excuses
/// no final error of a creation whose volume or snapshot exists.
pub(super) fn repeats_an_injected_refusal(injected: Option<Instant>, call_began: Instant) -> bool {
    injected.is_some_and(|injected| injected >= call_began)
}

/// Volumes, progress. A machine that has ended, or whose every operation fails, takes no disk. Each
/// detach from it must work all the same.
pub(super) fn cannot_take_disks(has_ended: bool, is_broken: bool) -> bool {
    has_ended || is_broken
}
