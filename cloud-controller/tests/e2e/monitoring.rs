//! The dashboard and the alerts in `deploy/`.

use std::process::Command;

use cloud_mocks::process::run;
use serde_json::Value;

const PROMQL: [&str; 7] = ["absent", "by", "histogram_quantile", "increase", "max", "rate", "sum"];

/// The words of an expression that are neither PromQL's nor labels nor numbers.
fn metrics_in(expression: &str) -> Vec<&str> {
    let outside_selectors = expression.split(['{', '}']).step_by(2);
    let outside_groupings = outside_selectors.flat_map(|part| {
        let mut pieces = part.split("by (");
        pieces.next().into_iter().chain(pieces.map(|piece| piece.split_once(')').unwrap().1))
    });
    outside_groupings
        .flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .filter(|word| word.starts_with(char::is_alphabetic) && !PROMQL.contains(word))
        .collect()
}

fn expressions(document: &Value) -> Vec<&str> {
    match document {
        Value::Object(map) if map.contains_key("expr") => vec![map["expr"].as_str().unwrap()],
        Value::Object(map) => map.values().flat_map(expressions).collect(),
        Value::Array(list) => list.iter().flat_map(expressions).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn each_metric_that_they_name_exists() {
    let reference = run(Command::new(crate::BINARY).args(["reference", "metrics"]));
    let exists = |name: &str| {
        let histogram = name.strip_suffix("_bucket").or(name.strip_suffix("_count"));
        reference.contains(&format!("| `{name}` |"))
            || histogram.is_some_and(|name| reference.contains(&format!("| `{name}` | histogram")))
    };
    for file in ["alerts.yaml", "dashboard.json"] {
        let path = format!("{}/deploy/monitoring/{file}", env!("CARGO_MANIFEST_DIR"));
        let document: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
        assert!(expressions(&document).len() > 5, "{file}");
        for expression in expressions(&document) {
            assert!(matches!(metrics_in(expression)[..], [name] if exists(name)), "{expression}");
        }
    }
}
