//! The calls that the plan asks for, and their replies.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Node, Result};
use cloud_kit::Observed;
use serde_json::Value;

use crate::arm::Condition;
use crate::resource::{Id, Model, Name, Provisioning, Resource};

/// A [`Resource`] of any type.
pub(crate) trait Document: Any + Send + Sync {
    fn provisioning(&self) -> Provisioning;
    fn to_json(&self) -> Value;
}

impl<P: Model> Document for Resource<P> {
    fn provisioning(&self) -> Provisioning {
        self.provisioning()
    }

    fn to_json(&self) -> Value {
        self.to_json()
    }
}

pub(crate) type Doc = Arc<dyn Document>;
pub(crate) type Parse = fn(Value) -> Result<Doc>;

pub(super) fn parse<P: Model>(json: Value) -> Result<Doc> {
    Ok(Arc::new(Resource::<P>::parse(json)?))
}

pub(super) fn downcast<P: Model>(doc: &Doc) -> Option<&Resource<P>> {
    (&**doc as &dyn Any).downcast_ref()
}

pub(crate) enum Call {
    Get(Id, Parse),
    List(Id, Parse),
    /// The region's availability zones.
    Zones,
    /// Where the pool membership of each Node is written.
    Locate(Vec<Arc<Node>>),
    Write(Write),
}

pub(crate) enum Reply {
    Resource(Option<Doc>),
    Listing(BTreeMap<Id, Observed<Doc>>),
    Zones(Vec<String>),
    /// `None` for a Node without a machine.
    Located(Vec<Result<Option<Location>>>),
    Written,
    Simulated,
}

#[derive(Clone)]
pub(crate) struct Location {
    pub vm: Id,
    /// The VM's primary NIC, or the scale set instance itself.
    pub holder: Id,
    /// The name of its scale set or availability set. Empty for a lone VM.
    pub vm_set: Name,
}

/// A PUT or a DELETE.
pub(crate) struct Write {
    /// The resource that changes, and what it is afterwards.
    pub id: Id,
    pub new: Option<Doc>,
    /// Where the request goes, which may be a sub-resource. Without a body it is a DELETE.
    pub path: Id,
    pub body: Option<Doc>,
    pub condition: Condition,
    /// Other resources whose etags change with it.
    pub touches: Vec<Id>,
    /// It has the changes of several Services.
    pub merged: bool,
    /// Its failure is no Service's error.
    pub background: bool,
}

impl Write {
    /// Replaces the resource, provided that it is still as `old`.
    pub(super) fn put<P: Model>(id: &Id, old: Option<&Resource<P>>, mut new: Resource<P>) -> Self {
        // The write ends in this state or in an error. Azure ignores the field in a request.
        new.properties.provisioning_state = old.map(|_| "Succeeded".into());
        let new: Doc = Arc::new(new);
        let condition = old.map_or(Condition::Absent, |old| Condition::etag(old.etag.as_deref()));
        Self { new: Some(new.clone()), body: Some(new), ..Self::delete(id, condition) }
    }

    pub(super) fn delete(id: &Id, condition: Condition) -> Self {
        Self {
            id: id.clone(),
            new: None,
            path: id.clone(),
            body: None,
            condition,
            touches: Vec::new(),
            merged: false,
            background: false,
        }
    }

    #[must_use]
    pub(super) fn background(self) -> Self {
        Self { background: true, ..self }
    }
}
