//! AWS's hard limits. Hitting one halfway would leave a partial load balancer, so they are checked
//! before any write.

use cloud_api::{Error, Result};

use super::annotations::TAGS;
use super::plan::PlanInput;
use super::spec::{Kind, Spec, transports};

const MAX_NETWORK_LISTENERS: usize = 50;
const MAX_TAGS: usize = 50;
const MAX_RULES: usize = 1000;

pub(super) fn check(input: &PlanInput, spec: &Spec) -> Result<()> {
    let ports = if spec.kind == Kind::Network { spec.listeners.len() } else { 0 };
    let tags = input.tags(spec, "", &spec.user_tags).len();
    // Each range has a rule for each port, and one for path MTU discovery.
    let is_guarded = spec.groups.is_empty() || spec.kind == Kind::Network;
    let openings: usize = spec.listeners.iter().map(|it| transports(&it.protocol).len()).sum();
    let rules = if is_guarded { (openings + 1) * spec.exposure.sources.len() } else { 0 };
    let counts = [
        ("spec.ports", "listeners", ports, MAX_NETWORK_LISTENERS),
        ("spec.loadBalancerSourceRanges", "security group rules", rules, MAX_RULES),
        (TAGS.name, "tags, ours included", tags, MAX_TAGS),
    ];
    match counts.into_iter().find(|(_, _, count, most)| count > most) {
        Some((source, what, count, most)) => Err(Error::invalid(format!(
            "{source}: the {} would have {count} {what}; AWS allows {most}",
            spec.kind
        ))),
        None => Ok(()),
    }
}
