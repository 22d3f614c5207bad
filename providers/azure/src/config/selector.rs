//! A Kubernetes label selector in the config.

use cloud_api::Labels;
use serde_json::Value;

use super::document::{field, scalar};

/// It matches the labels that meet all of its requirements, so an empty one matches any.
#[derive(Debug, Default)]
pub(crate) struct Selector(Vec<Requirement>);

#[derive(Debug)]
struct Requirement {
    key: String,
    /// If empty, any value of the key matches.
    values: Vec<String>,
    /// `NotIn` and `DoesNotExist`.
    is_negated: bool,
}

impl Selector {
    /// An unknown key is an error: a misspelt `matchLabels` would select everything.
    pub(super) fn parse(json: &Value) -> Result<Self, String> {
        let parts = json.as_object().ok_or("is not a map of matchLabels and matchExpressions")?;
        let mut requirements = Vec::new();
        for (name, part) in parts.iter().filter(|(_, part)| !part.is_null()) {
            if name.eq_ignore_ascii_case("matchLabels") {
                let wrong = "matchLabels is not a map of text";
                for (key, value) in part.as_object().ok_or(wrong)? {
                    let values = vec![scalar(value).ok_or(wrong)?];
                    requirements.push(Requirement { key: key.clone(), values, is_negated: false });
                }
            } else if name.eq_ignore_ascii_case("matchExpressions") {
                for expression in part.as_array().ok_or("matchExpressions is not a list")? {
                    requirements.push(Requirement::parse(expression)?);
                }
            } else {
                return Err(format!("{name:?} is not matchLabels or matchExpressions"));
            }
        }
        Ok(Self(requirements))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.is_met_by(labels))
    }

    /// The keys of the labels that it looks at.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|requirement| requirement.key.as_str())
    }
}

impl Requirement {
    fn parse(json: &Value) -> Result<Self, String> {
        let text = |name| field(json, name).and_then(scalar).unwrap_or_default();
        let key = text("key");
        if key.is_empty() {
            return Err("an item of matchExpressions has no key".into());
        }
        let values = match field(json, "values") {
            None => Some(Vec::new()),
            Some(list) => list.as_array().and_then(|items| items.iter().map(scalar).collect()),
        };
        let values = values.ok_or_else(|| format!("the values of {key} are not a list of text"))?;
        let operator = text("operator");
        let (takes_values, is_negated) = match operator.as_str() {
            "In" => (true, false),
            "NotIn" => (true, true),
            "Exists" => (false, false),
            "DoesNotExist" => (false, true),
            _ => {
                return Err(format!(
                    "the operator {operator:?} is not In, NotIn, Exists or DoesNotExist"
                ));
            }
        };
        if takes_values == values.is_empty() {
            let rule = if takes_values { "needs values" } else { "takes no values" };
            return Err(format!("the operator {operator} of {key} {rule}"));
        }
        Ok(Self { key, values, is_negated })
    }

    fn is_met_by(&self, labels: &Labels) -> bool {
        let counts = |value| self.values.is_empty() || self.values.iter().any(|it| it == value);
        labels.get(&self.key).is_some_and(counts) != self.is_negated
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_operator_means_what_it_does_in_kubernetes() {
        let labels = Labels::from([("tier", "web")]);
        for (key, operator, values, expected) in [
            ("tier", "In", json!(["db", "web"]), true),
            ("tier", "In", json!(["Web"]), false),
            ("tier", "NotIn", json!(["web"]), false),
            ("team", "NotIn", json!(["web"]), true),
            ("tier", "Exists", json!(null), true),
            ("team", "Exists", json!([]), false),
            ("tier", "DoesNotExist", json!(null), false),
            ("team", "DoesNotExist", json!(null), true),
        ] {
            let expression = json!({ "key": key, "operator": operator, "values": values });
            let selector = Selector::parse(&json!({ "matchExpressions": [expression] })).unwrap();
            assert_eq!(selector.matches(&labels), expected, "{expression}");
        }
    }

    #[test]
    fn every_requirement_has_to_be_met() {
        let selector = Selector::parse(&json!({ "matchLabels": { "a": 1, "b": "x" } })).unwrap();
        assert!(selector.matches(&Labels::from([("a", "1"), ("b", "x"), ("c", "")])));
        assert!(!selector.matches(&Labels::from([("a", "1")])));
    }
}
