//! Raw JSON, for replies and for the resources that are never written back whole.

use serde_json::{Map, Value};

use crate::resource::Provisioning;

/// Access by paths such as `properties/probe/id`. Absent, null and empty all read the same.
pub(crate) trait Json {
    fn at(&self, path: &str) -> &Value;

    /// The value at `path`, created if it is missing.
    fn slot(&mut self, path: &str) -> &mut Value;

    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    fn filled(&self, path: &str) -> Option<&str> {
        Some(self.text(path)).filter(|text| !text.is_empty())
    }

    /// Whether the text is `expected` in any case, as Azure compares names, IDs and enums.
    fn is(&self, path: &str, expected: &str) -> bool {
        self.text(path).eq_ignore_ascii_case(expected)
    }

    fn flag(&self, path: &str) -> bool {
        self.at(path).as_bool().unwrap_or(false)
    }

    fn number(&self, path: &str) -> u64 {
        self.at(path).as_u64().unwrap_or(0)
    }

    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn texts(&self, path: &str) -> impl Iterator<Item = &str> {
        self.items(path).iter().filter_map(Value::as_str)
    }

    fn name(&self) -> &str {
        self.text("name")
    }

    fn id(&self) -> &str {
        self.text("id")
    }

    fn in_state(&self, state: &str) -> bool {
        self.is("properties/provisioningState", state)
    }

    /// Whether an operation on the resource is still running.
    fn is_provisioning(&self) -> bool {
        Provisioning::parse(self.text("properties/provisioningState")).is_running()
    }

    fn tag(&self, key: &str) -> Option<&str> {
        let mut tags = self.at("tags").as_object()?.iter();
        tags.find(|(name, _)| name.eq_ignore_ascii_case(key))?.1.as_str()
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        *self.slot(path) = value.into();
    }
}

impl Json for Value {
    fn at(&self, path: &str) -> &Value {
        path.split('/').fold(self, |value, key| value.get(key).unwrap_or(&Value::Null))
    }

    fn slot(&mut self, path: &str) -> &mut Value {
        path.split('/').fold(self, |value, key| {
            if !value.is_object() {
                *value = Value::Object(Map::new());
            }
            &mut value[key]
        })
    }
}
