//! `spec.sessionAffinity`, which is a rule's `loadDistribution`.
//!
//! A rule's name does not show it, so only comparing this field notices a change.

use azure_mgmt_network::models::load_balancing_rule_properties_format::LoadDistribution;
use cloud_api::{Affinity, Change};
use serde_json::Value;

use crate::arm::Json;

const FIELD: &str = "loadDistribution";

pub(super) fn load_distribution(affinity: Affinity) -> LoadDistribution {
    match affinity {
        Affinity::ClientIp => LoadDistribution::SourceIp,
        _ => LoadDistribution::Default,
    }
}

/// Notes a difference between the properties of two rules. No value means `Default`.
pub(super) fn compare(change: Change, old: &Value, new: &Value) -> Change {
    let unset = if old.is_null() { "" } else { "Default" };
    change.field(FIELD, old.filled(FIELD).unwrap_or(unset), new.text(FIELD))
}

#[cfg(test)]
mod tests {
    use cloud_api::Action;
    use serde_json::json;

    use super::*;

    fn difference(old: Value, affinity: Affinity) -> Vec<String> {
        let new = json!({ FIELD: load_distribution(affinity) });
        let change = compare(Change::new(Action::Update, "rule", "r"), &old, &new);
        change.fields.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn an_absent_distribution_is_the_default_one() {
        assert_eq!(difference(json!({}), Affinity::None), [""; 0]);
        assert_eq!(
            difference(json!({}), Affinity::ClientIp),
            ["loadDistribution: Default -> SourceIP"]
        );
    }
}
