//! Helpers for ARM's JSON: strings, lists, IDs and errors.

use serde_json::{Value, json};

use crate::wire::Response;

/// An error of ARM: status, code and message.
#[derive(Debug)]
pub(super) struct Refused(pub u16, pub &'static str, pub String);

pub(super) type Outcome<T = ()> = Result<T, Refused>;

impl Refused {
    pub(super) fn response(&self) -> Response {
        reply(self.0, &json!({ "error": { "code": self.1, "message": self.2, "details": [] } }))
    }
}

/// Rejects the request with 400 unless `holds` is true.
pub(super) fn require(holds: bool, code: &'static str, about: &str) -> Outcome {
    if holds {
        Ok(())
    } else {
        Err(Refused(400, code, format!("The request is wrong about {about}.")))
    }
}

pub(super) fn reply(status: u16, body: &Value) -> Response {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    http::Response::builder()
        .status(status)
        .header("content-type", "application/json")
        .body(body)
        .unwrap()
}

pub(super) fn with(mut response: Response, name: &'static str, value: impl ToString) -> Response {
    response.headers_mut().insert(name, value.to_string().parse().unwrap());
    response
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// One of the lists among a resource's properties.
pub(super) fn children<'a>(resource: &'a Value, name: &str) -> &'a [Value] {
    list(&resource["properties"][name])
}

pub(super) fn children_mut<'a>(resource: &'a mut Value, name: &str) -> &'a mut Vec<Value> {
    let slot = &mut resource["properties"][name];
    default(slot, json!([]));
    slot.as_array_mut().expect("the property is a list")
}

/// The lower-cased ID of a resource or a reference.
pub(super) fn key(value: &Value) -> String {
    text(&value["id"]).to_lowercase()
}

pub(super) fn last(id: &str) -> &str {
    id.rsplit('/').next().unwrap()
}

/// The ID of the top-level resource that `id` is, or lies in.
pub(super) fn top(id: &str) -> String {
    id.split('/').take(9).collect::<Vec<_>>().join("/")
}

/// The provider and the types of a path, such as `Microsoft.Network/loadBalancers/probes`.
pub(super) fn full_type(path: &str) -> String {
    let mut parts = path.rsplit_once("/providers/").map_or("", |(_, tail)| tail).split('/');
    parts.next().into_iter().chain(parts.step_by(2)).collect::<Vec<_>>().join("/")
}

pub(super) fn default(slot: &mut Value, value: impl Into<Value>) {
    if slot.is_null() {
        *slot = value.into();
    }
}

/// The values of a security rule's field, which has a singular and a plural form.
pub(super) fn both(rule: &Value, field: &str) -> Vec<String> {
    let plural = format!("{field}{}", if field.ends_with('x') { "es" } else { "s" });
    let all = children(rule, &plural).iter().chain([&rule["properties"][field]]);
    all.map(text).filter(|value| !value.is_empty()).map(str::to_owned).collect()
}

/// The lower-cased IDs that anything inside `value` refers to.
pub(super) fn references(value: &Value, found: &mut Vec<String>) {
    match value {
        Value::Object(map) if map.contains_key("id") && !map.contains_key("name") => {
            found.push(key(value))
        }
        Value::Object(map) => map.values().for_each(|inner| references(inner, found)),
        Value::Array(items) => items.iter().for_each(|inner| references(inner, found)),
        _ => {}
    }
}
