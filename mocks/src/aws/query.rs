//! AWS's query protocol: flat parameters in, XML out.

use std::collections::BTreeMap;

use quick_xml::escape::escape;
use serde_json::Value;

use crate::wire::{Request, Response};

pub(super) type Tags = Vec<(String, String)>;
pub(super) type Answer<T = Value> = Result<T, Problem>;

#[derive(Debug)]
pub(super) enum Problem {
    /// A code and a message.
    Refused(&'static str, String),
    Unknown(String),
}

/// Rejects the request unless `holds` is true.
pub(super) fn require(holds: bool, code: &'static str, about: impl ToString) -> Answer<()> {
    holds.then_some(()).ok_or_else(|| refused(code, about))
}

pub(super) fn refused(code: &'static str, about: impl ToString) -> Problem {
    Problem::Refused(code, about.to_string())
}

/// The parameters of a request, or of one structure in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Query(pub BTreeMap<String, String>);

impl Query {
    pub fn of(request: &Request) -> Self {
        Self(url::form_urlencoded::parse(request.body()).into_owned().collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    pub fn need(&self, name: &str) -> Answer<String> {
        require(!self.text(name).is_empty(), "ValidationError", format!("{name} is required"))?;
        Ok(self.text(name))
    }

    pub fn number(&self, name: &str, range: std::ops::RangeInclusive<i32>) -> Answer<i32> {
        let number = self.need(name)?.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| refused("ValidationError", format!("{name} must be in {range:?}")))
    }

    pub fn within(&self, name: &str) -> Self {
        let prefix = format!("{name}.");
        let inner =
            self.0.iter().filter_map(|(k, v)| Some((k.strip_prefix(&prefix)?.into(), v.clone())));
        Self(inner.collect())
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        (1..).map_while(|n| self.0.get(&format!("{name}.{n}")).cloned()).collect()
    }

    pub fn structs(&self, name: &str) -> Vec<Self> {
        (1..).map(|n| self.within(&format!("{name}.{n}"))).take_while(|q| !q.0.is_empty()).collect()
    }

    pub fn pairs(&self, name: &str) -> Tags {
        self.structs(name).iter().map(|pair| (pair.text("Key"), pair.text("Value"))).collect()
    }

    /// One page of `items` under `name`, with the token of the next. A token names the last item,
    /// so an item that comes or goes between two pages hides no other.
    pub fn page(&self, name: &str, mut items: Vec<Value>, limit: usize) -> Answer {
        let ec2 = name.starts_with(char::is_lowercase);
        let [size, token, next] = match ec2 {
            true => ["MaxResults", "NextToken", "nextToken"],
            false => ["PageSize", "Marker", "NextMarker"],
        };
        let limit = limit.max(usize::from(self.get(token).is_some()));
        let size = self.text(size).parse().unwrap_or(limit).min(limit);
        let id = |item: &Value| item.pointer(id_field(name)).unwrap().as_str().unwrap().to_owned();
        items.retain(|item| self.get(token).is_none_or(|after| *id(item) > *after));
        items.sort_by_cached_key(id);
        let more = (items.len() > size).then(|| items[..size].last().map_or("!".into(), id));
        items.truncate(size);
        Ok(serde_json::json!({ name: items, next: more }))
    }
}

/// The field that holds the ID in the items of a list response.
fn id_field(listing: &str) -> &'static str {
    match listing {
        "Certificates" => "/CertificateArn",
        "Listeners" => "/ListenerArn",
        "TargetGroups" => "/TargetGroupArn",
        "LoadBalancers" | "LoadBalancerDescriptions" => "/LoadBalancerName",
        "reservationSet" => "/instancesSet/0/instanceId",
        "instanceSet" => "/instanceId",
        "networkInterfaceSet" => "/networkInterfaceId",
        "routeTableSet" => "/routeTableId",
        "securityGroupInfo" => "/groupId",
        "subnetSet" => "/subnetId",
        "snapshotSet" => "/snapshotId",
        _ => "/volumeId",
    }
}

/// Sets tags, keeping the order in which their keys first came.
pub(super) fn merge(tags: &mut Tags, new: Tags) {
    for (key, value) in new {
        match tags.iter_mut().find(|tag| tag.0 == key) {
            Some(tag) => tag.1 = value,
            None => tags.push((key, value)),
        }
    }
}

/// `item` is the name of a list's elements. A null is left out.
pub(super) fn xml(value: &Value, item: &str) -> String {
    let element = |name: &str, value: &Value| match value {
        Value::Null => String::new(),
        _ => format!("<{name}>{}</{name}>", xml(value, item)),
    };
    match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| element(name, value)).collect(),
        Value::Array(items) => items.iter().map(|value| element(item, value)).collect(),
        Value::String(text) => escape(text.as_str()).into(),
        other => other.to_string(),
    }
}

pub(super) fn respond(status: u16, body: String) -> Response {
    http::Response::builder().status(status).body(body.into_bytes()).unwrap()
}
