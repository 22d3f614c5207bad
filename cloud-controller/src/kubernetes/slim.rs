//! Objects parsed with only the fields that we use, so that a Node's images and every object's
//! managed fields are never built in memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// The cached form of one kind of object.
pub(crate) trait View: Clone + Debug + PartialEq + Send + Sync + Sized + 'static {
    /// The full object type, which gives the API path.
    type Object: Resource<DynamicType = ()>;
    type Spec: Clone + Debug + Default + DeserializeOwned + Send;
    type Status: Clone + Debug + Default + DeserializeOwned + Send;

    /// `None` for an object that does not concern us.
    fn of(object: Slim<Self>) -> Option<Self>;

    fn uid(&self) -> &str;
}

#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "")]
pub(crate) struct Slim<V: View> {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    /// An EndpointSlice has its `endpoints` in place of a spec.
    #[serde(default, alias = "endpoints")]
    pub spec: V::Spec,
    /// An EndpointSlice has its `ports` in place of a status.
    #[serde(default, alias = "ports")]
    pub status: V::Status,
}

fn metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Used {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        finalizers: Option<Vec<String>>,
    }
    let used = Used::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: used.name,
        namespace: used.namespace,
        uid: used.uid,
        resource_version: used.resource_version,
        creation_timestamp: used.creation_timestamp,
        deletion_timestamp: used.deletion_timestamp,
        labels: used.labels,
        annotations: used.annotations,
        finalizers: used.finalizers,
        ..ObjectMeta::default()
    })
}

impl<V: View> Resource for Slim<V> {
    type DynamicType = ();
    type Scope = <V::Object as Resource>::Scope;

    fn kind(none: &()) -> Cow<'_, str> {
        V::Object::kind(none)
    }

    fn group(none: &()) -> Cow<'_, str> {
        V::Object::group(none)
    }

    fn version(none: &()) -> Cow<'_, str> {
        V::Object::version(none)
    }

    fn plural(none: &()) -> Cow<'_, str> {
        V::Object::plural(none)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
