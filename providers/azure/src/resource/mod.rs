//! Azure's resources as typed values. Each preserves unknown fields, since a PUT replaces the whole
//! resource. The `azure_mgmt_*` crates drop such fields, and so are not used.

/// Declares a part of a resource. A field that is absent or null reads as its default, and is
/// then left out of a write. Use an `Option` where `false`, `0` or `[]` has to be sent.
macro_rules! model {
    ($($(#[$doc:meta])* $name:ident { $($(#[$more:meta])* $field:ident: $kind:ty,)* })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(crate) struct $name {
            $(
                $(#[$more])*
                #[serde(deserialize_with = "crate::resource::or_default")]
                #[serde(skip_serializing_if = "crate::resource::is_default")]
                pub $field: $kind,
            )*
            #[serde(flatten)]
            pub unknown: serde_json::Map<String, serde_json::Value>,
        }
    )+};
}

/// Declares one of Azure's enums. An unknown value is preserved, and written back as it was.
macro_rules! open_enum {
    ($($name:ident { $($(#[$more:meta])* $variant:ident),* $(,)? })+) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub(crate) enum $name {
            $($(#[$more])* $variant,)*
            #[serde(untagged)]
            Unknown(String),
        }
    )+};
}

mod children;
pub(crate) mod disk;
pub(crate) mod id;
pub(crate) mod load_balancer;
mod name;
pub(crate) mod network;
pub(crate) mod nsg;
pub(crate) mod tags;
pub(crate) mod vm;

use std::ops::{Deref, DerefMut};

use cloud_api::{Change, Error, Result, Tags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::children::Children;
pub(crate) use self::name::{Id, Name};

/// The `properties` of one type of resource.
pub(crate) trait Model:
    Clone + Default + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<P: Clone + Default + Serialize + DeserializeOwned + Send + Sync + 'static> Model for P {}

/// A resource or a sub-resource. It dereferences to its properties.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "P: Model"))]
pub(crate) struct Resource<P> {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub id: Id,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub name: Name,
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub etag: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub location: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub extended_location: Option<Box<Value>>,
    #[serde(skip_serializing_if = "is_default")]
    pub sku: Option<Sku>,
    #[serde(deserialize_with = "tags::deserialize", skip_serializing_if = "is_default")]
    pub tags: Tags,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub zones: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub properties: Properties<P>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Properties<P> {
    #[serde(default, skip_serializing_if = "is_default")]
    pub provisioning_state: Option<String>,
    #[serde(flatten)]
    pub own: P,
}

model! {
    Sku {
        name: Name,
    }

    /// A link to another resource.
    Reference {
        id: Id,
    }
}

/// What `provisioningState` says of the last operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provisioning {
    Succeeded,
    Failed,
    Updating,
    Deleting,
}

impl Provisioning {
    pub(crate) fn parse(state: &str) -> Self {
        match state.to_ascii_lowercase().as_str() {
            "failed" => Self::Failed,
            "deleting" => Self::Deleting,
            "creating" | "resolvingdns" | "updating" => Self::Updating,
            _ => Self::Succeeded,
        }
    }

    pub(crate) fn is_running(self) -> bool {
        matches!(self, Self::Updating | Self::Deleting)
    }
}

impl Reference {
    pub(crate) fn to(id: &Id) -> Self {
        Self { id: id.clone(), ..Self::default() }
    }
}

impl<P: Model> Resource<P> {
    pub(crate) fn new(name: Name, own: P) -> Self {
        Self { name, properties: Properties { provisioning_state: None, own }, ..Self::default() }
    }

    pub(crate) fn parse(json: Value) -> Result<Self> {
        let unreadable = |error| Error::transient(format!("Azure's answer is malformed: {error}"));
        serde_json::from_value(json).map_err(unreadable)
    }

    pub(crate) fn provisioning(&self) -> Provisioning {
        Provisioning::parse(self.properties.provisioning_state.as_deref().unwrap_or_default())
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.provisioning() == Provisioning::Failed
    }

    pub(crate) fn is_basic(&self) -> bool {
        self.sku.as_ref().is_some_and(|sku| sku.name.is("Basic"))
    }

    /// Adds to `change` the differences in provisioning state and tags.
    pub(crate) fn describe(&self, change: Change, tags: &Tags) -> Change {
        let state = if self.has_failed() { "Failed" } else { "Succeeded" };
        tags::describe(change.field("provisioningState", state, "Succeeded"), &self.tags, tags)
    }

    #[must_use]
    pub(crate) fn with_standard_sku(self) -> Self {
        Self { sku: Some(Sku { name: "Standard".into(), ..Sku::default() }), ..self }
    }
}

impl<P> Deref for Resource<P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.properties.own
    }
}

impl<P> DerefMut for Resource<P> {
    fn deref_mut(&mut self) -> &mut P {
        &mut self.properties.own
    }
}

/// A value of an enum, as Azure spells it.
pub(crate) fn spelling(value: &impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(Value::String(text)) => text,
        _ => String::new(),
    }
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::load_balancer::LoadBalancer;
    use super::*;
    use crate::arm::Body;

    #[test]
    fn unknown_fields_and_values_survive_at_every_depth() {
        let rule = json!({ "name": "z", "novel": 1, "properties": {
            "protocol": "Quic", "frontendPort": 0, "enableFloatingIP": false, "novel": [],
            "probe": { "id": "/P", "novel": null },
        }});
        let rules = json!([rule, { "name": "a", "properties": {} }]);
        let json = json!({ "sku": { "name": "Standard", "tier": "Regional" }, "properties": {
            "provisioningState": "Succeeded", "scope": "Public", "loadBalancingRules": rules,
        }});

        let parsed: Resource<LoadBalancer> = Body::from(&json).parse().unwrap();

        assert_eq!(Body::from(&parsed).parse(), Ok(json));
    }

    #[test]
    fn null_reads_as_absent() {
        let json = json!({ "tags": null, "zones": null, "properties": { "probes": null } });

        assert_eq!(Resource::<LoadBalancer>::parse(json), Ok(Resource::default()));
    }
}
