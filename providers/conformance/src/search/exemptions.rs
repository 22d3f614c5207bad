//! Every case in which the judge allows a write or a response that would otherwise be a
//! violation, each with its reason.
//!
//! These are built into the judge's checks, and so have no function here:
//!
//! | Allowed | Reason |
//! |---|---|
//! | A write that is right for an earlier spec or list of Nodes, while it may have been planned for that | A call in flight cannot be cancelled |
//! | The disruption that a [`Target`](super::Target) declares for a kind of edit | The cloud has no other way. Each is an exception in `docs/guarantees.md` |
//! | The outage during a move, and the Nodes that go to another load balancer, as a [`Layout`](super::Layout) declares them | An address is on one load balancer at a time. The address must come back |
//! | What launching or terminating a machine does to traffic | The provider did not cause it, and a terminated instance cannot be reached |
//! | A report of drift, and a false Ready, in a history with outside edits | The provider learns of those edits only from later reads |
//! | Server-generated IDs, addresses and etags, the priorities of our NSG rules, the hash in a target group's name, and the port of one whose targets each have their own | They depend on the order of creation |
//! | The provisioning state of an Azure VM | It reflects the VM's last write, which may be anybody's |

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{IpNet, Service};
use cloud_mocks::cloud::Balancer;
use cloud_mocks::tap::Call;
use tokio::time::Instant;

/// Invariant 4, sources. A load balancer's health checks must reach the Nodes. Where a firewall has
/// to allow their source range, a health check on the traffic port looks the same as a client.
pub(super) fn is_health_check(probes: Option<IpNet>, source: &str) -> bool {
    probes.zip(source.parse::<IpNet>().ok()).is_some_and(|(all, source)| all.contains(&source))
}

/// Invariant 4, sources. An internal Service without source ranges asks only for its own network,
/// so a range that it allowed earlier may be removed.
pub(super) fn is_outside_the_network(fronts: &[Balancer], spec: &Service, source: &str) -> bool {
    fronts.iter().all(|front| front.internal)
        && spec.source_ranges.is_empty()
        && source.contains('/')
}

/// Invariant 4, sources. A new VMSS instance accepts its whole virtual network until the NSG rules
/// list it. If other backends are restricted to source ranges, that is a gap, which may be closed
/// even while the Service is invalid.
pub(super) fn is_gap_in_a_restriction(sources: &BTreeSet<&String>, source: &str) -> bool {
    !source.contains('/') && sources.iter().any(|other| other.contains('/'))
}

/// Invariant 4, sources. Where sources are allowed per backend, a listener without backends has no
/// sources. That cuts off no client if the listener reached no backend before either.
pub(super) fn has_nobody_to_admit(fronts: &[Balancer], port: u16) -> bool {
    let mut listeners = fronts.iter().filter_map(|front| front.listeners.get(&port));
    listeners.all(|listener| listener.members.is_empty() && listener.sources.is_empty())
}

/// Invariant 4, members. A Node that is no longer a backend may be removed even if it is the last
/// reachable one, provided that somebody else removed the others within the read lag. This does not
/// apply to Nodes that are still wanted.
pub(super) fn may_not_know_of_outside_edit(edited: Option<Instant>, read_lag: Duration) -> bool {
    edited.is_some_and(|edited| edited.elapsed() <= read_lag + Duration::from_secs(60))
}

/// Invariant 4, sources. A listener or a backend may be restored behind a firewall that somebody
/// else opened within the read lag, since reads may not show that yet.
pub(super) fn may_not_know_of_open_firewall(opened: Option<Instant>, read_lag: Duration) -> bool {
    may_not_know_of_outside_edit(opened, read_lag)
}

/// Invariant 4, listeners. The listener of an unwanted port may be deleted while a wanted listener
/// is missing, if somebody else deleted that one within the read lag.
pub(super) fn may_not_know_of_lost_listener(lost: Option<Instant>, read_lag: Duration) -> bool {
    may_not_know_of_outside_edit(lost, read_lag)
}

/// Invariant 5. Reads may miss an instance that is younger than the read lag. The lifecycle
/// controller therefore deletes no Node of that age (`--node-deletion-grace-period`).
pub(super) fn is_too_young_to_show(launched: Instant, read: Instant, read_lag: Duration) -> bool {
    read <= launched + read_lag
}

/// Invariant 1, accurate reports. A new process cannot know what the previous one wrote until the
/// read lag has passed. Its confirming passes repair that, and the final state is still checked.
pub(super) fn may_rest_on_stale_reads(
    took_over: Option<Instant>,
    read: Instant,
    read_lag: Duration,
) -> bool {
    took_over.is_some_and(|took_over| read <= took_over + read_lag)
}

/// Invariant 2, names. A frontend and a public IP that Services share keep the name of the first
/// Service while another uses them. The state after the last deletion is still checked.
pub(super) fn may_outlive_its_service(others: &[&Service]) -> bool {
    others.iter().any(|other| other.load_balancer_ip.is_some())
}

/// Invariant 1, the final state. An internal Azure frontend that is recreated at the address in its
/// Service's status has to request that address. So its IP is static, where the original's was
/// dynamic.
pub(super) fn is_static_or_dynamic(fact: &str) -> bool {
    fact.starts_with("loadBalancers/prod-internal:") && fact.contains("/privateIPAllocationMethod")
}

/// Invariant 1, no further write. A disk driver sends a detach or a delete whatever reads show,
/// since they may be stale. EC2 rejects the call if there is nothing to do.
pub(crate) fn is_refused_removal(call: &Call) -> bool {
    ["DetachVolume", "DeleteVolume", "DeleteSnapshot"].contains(&&*call.operation)
        && call.status == 400
}

/// Volumes, retryable errors. A driver cannot know that an injected error is temporary: a missing
/// permission and an exhausted quota are final until somebody fixes them. This does not excuse a
/// final error from a create call whose volume or snapshot exists.
pub(super) fn repeats_an_injected_refusal(injected: Option<Instant>, call_began: Instant) -> bool {
    injected.is_some_and(|injected| injected >= call_began)
}

/// Volumes, progress. No disk can be attached to a machine that is terminated, or whose operations
/// all fail. Each detach from it must still succeed.
pub(super) fn cannot_take_disks(has_ended: bool, is_broken: bool) -> bool {
    has_ended || is_broken
}
