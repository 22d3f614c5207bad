//! `spec.sessionAffinity`, which is a rule's `loadDistribution`.
//!
//! A rule's name does not show it, so only comparing this field notices a change.

use cloud_api::Affinity;

use crate::resource::load_balancer::{LoadDistribution, Rule};

pub(super) const FIELD: &str = "loadDistribution";

pub(super) fn load_distribution(affinity: Affinity) -> LoadDistribution {
    match affinity {
        Affinity::ClientIp => LoadDistribution::SourceIp,
        _ => LoadDistribution::Default,
    }
}

/// A rule's load distribution. No value means `Default`.
pub(super) fn observed(rule: &Rule) -> LoadDistribution {
    rule.load_distribution.clone().unwrap_or(LoadDistribution::Default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_distribution_is_the_default_one() {
        assert_eq!(observed(&Rule::default()), load_distribution(Affinity::None));
        assert_ne!(observed(&Rule::default()), load_distribution(Affinity::ClientIp));
    }
}
