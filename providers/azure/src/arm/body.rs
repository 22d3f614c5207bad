//! The JSON of a request or a response. It stays text until a caller parses it as the type that it
//! needs: as a `Value`, each address of a backend pool is several maps of its own.

use std::collections::BTreeMap;

use cloud_api::{Error, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) struct Body(pub(super) Vec<u8>);

impl<T: Serialize> From<&T> for Body {
    fn from(value: &T) -> Self {
        // Our values hold only text, numbers, lists and maps with text keys, which always serialise.
        Self(serde_json::to_vec(value).unwrap_or_default())
    }
}

impl Body {
    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.0)
            .map_err(|error| Error::transient(format!("Azure's answer is malformed: {error}")))
    }

    /// `null` if it is not JSON, as a gateway's error page is not.
    pub(super) fn to_value(&self) -> Value {
        self.parse().unwrap_or_default()
    }

    pub(super) fn has_fields(&self) -> bool {
        self.parse::<BTreeMap<String, IgnoredAny>>().is_ok_and(|fields| !fields.is_empty())
    }

    /// The resource's `provisioningState`. Empty if it has none.
    pub(super) fn provisioning_state(&self) -> String {
        #[derive(Deserialize)]
        struct Resource {
            properties: Properties,
        }
        #[derive(Deserialize)]
        struct Properties {
            #[serde(rename = "provisioningState")]
            state: String,
        }
        self.parse().map(|it: Resource| it.properties.state).unwrap_or_default()
    }
}
