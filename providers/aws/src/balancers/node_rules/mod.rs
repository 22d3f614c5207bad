//! The rules in the Nodes' security groups that let a load balancer's traffic in.
//!
//! All Services share these groups, so each says what it needs in a [`Request`], and one
//! [`Writer`] merges the requests into as few calls as it can.

mod edits;
mod plan;
mod writer;

use std::collections::BTreeSet;

pub(super) use self::plan::{candidates, for_classic, for_network, release};
pub(super) use self::writer::Writer;
use super::groups::{Rule, Rules};

/// The descriptions that mark the rules of network load balancers. The first two go on with the
/// load balancer's name; the third is shared by all.
const CLIENT: &str = "kubernetes.io/rule/nlb/client=";
const HEALTH: &str = "kubernetes.io/rule/nlb/health=";
const MTU: &str = "kubernetes.io/rule/nlb/mtu";

/// Describes the rule for a classic load balancer's new group, and goes on with the old one's ID.
/// After a crash, nothing else tells the old group from an extra one whose rule is the user's.
const REPLACES: &str = "kubernetes.io/rule/elb/replaces=";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Add what is missing.
    #[default]
    Open,
    /// Remove what is ours and not wanted.
    Close,
}

/// What one load balancer needs of the Nodes' groups.
#[derive(Clone, Debug, Default)]
pub(super) struct Request {
    balancer: String,
    phase: Phase,
    wanted: Rules,
    /// The groups that should hold the wanted rules.
    hosts: BTreeSet<String>,
    /// Whether `hosts` is complete, so that other groups may lose the wanted rules.
    complete: bool,
    /// Whether the rules with the load balancer's name in their description are concerned.
    described: bool,
    /// The load balancer's own group. Any rule that trusts it is ours.
    own_group: Option<String>,
    /// What it has used so far and may share with others.
    before: Uses,
    /// What it uses from now on.
    after: Uses,
}

/// What several load balancers can have in common, so that one rule serves them all.
#[derive(Clone, Debug, Default)]
pub(super) struct Uses {
    pub groups: BTreeSet<String>,
    pub probe_ports: BTreeSet<i32>,
}

impl Request {
    /// With IDs in place of the names of groups that did not exist when it was planned.
    pub fn resolved(mut self, id: impl Fn(&str) -> String) -> Self {
        let resolve =
            |rule: Rule| rule.trusted_group().map(|g| Rule::all_from(&id(g))).unwrap_or(rule);
        self.wanted = self.wanted.into_iter().map(|(rule, note)| (resolve(rule), note)).collect();
        self
    }
}

/// The network load balancer that a rule with this description is for.
pub(super) fn balancer_of(description: &str) -> Option<&str> {
    description.strip_prefix(CLIENT).or(description.strip_prefix(HEALTH))
}
