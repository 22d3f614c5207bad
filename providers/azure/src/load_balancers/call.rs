//! The calls that the plan asks for, and their replies.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Node, Result};
use cloud_kit::Observed;
use serde_json::Value;

use crate::arm::{Body, Condition};
use crate::resource::{Id, Model, Name, Provisioning, Resource};

/// A [`Resource`] of any type.
pub(crate) trait Document: Any + Send + Sync {
    fn provisioning(&self) -> Provisioning;
    fn to_body(&self) -> Body;
}

impl<P: Model> Document for Resource<P> {
    fn provisioning(&self) -> Provisioning {
        self.provisioning()
    }

    fn to_body(&self) -> Body {
        self.into()
    }
}

pub(crate) type Doc = Arc<dyn Document>;
pub(crate) type ParseBody = fn(&Body) -> Result<Doc>;
pub(crate) type ParseItem = fn(Value) -> Result<Doc>;

pub(super) fn parse_body<P: Model>(body: &Body) -> Result<Doc> {
    Ok(Arc::new(body.parse::<Resource<P>>()?))
}

pub(super) fn parse_item<P: Model>(item: Value) -> Result<Doc> {
    Ok(Arc::new(Resource::<P>::parse(item)?))
}

pub(super) fn downcast<P: Model>(doc: &Doc) -> Option<&Resource<P>> {
    (&**doc as &dyn Any).downcast_ref()
}

pub(crate) enum Call {
    Get(Id, ParseBody),
    List(Id, ParseItem),
    /// The region's availability zones.
    Zones,
    /// Finds the resource on which each Node's backend pool membership is written.
    Locate(Vec<Arc<Node>>),
    Write(Write),
}

pub(crate) enum Reply {
    Resource(Option<Doc>),
    Listing(BTreeMap<Id, Observed<Doc>>),
    Zones(Vec<String>),
    /// `None` for a Node without a VM.
    Located(Vec<Result<Option<Location>>>),
    Written,
    Simulated,
}

#[derive(Clone)]
pub(crate) struct Location {
    pub vm: Id,
    /// The VM's primary NIC, or the VMSS instance itself.
    pub member_resource: Id,
    /// The name of its VMSS or availability set. Empty for a standalone VM.
    pub vm_set: Name,
}

/// A PUT or a DELETE.
pub(crate) struct Write {
    /// The resource that changes, and its state afterwards.
    pub id: Id,
    pub new: Option<Doc>,
    /// Where the request goes, which may be a sub-resource. Without a body it is a DELETE.
    pub path: Id,
    pub body: Option<Doc>,
    pub condition: Condition,
    /// Other resources whose etags change with it.
    pub touches: Vec<Id>,
    /// Whether it batches the changes of several Services.
    pub merged: bool,
    /// Best effort: an error here fails no Service.
    pub background: bool,
}

impl Write {
    /// Replaces the resource, on the condition that it still has the ETag of `old`.
    pub(super) fn put<P: Model>(id: &Id, old: Option<&Resource<P>>, mut new: Resource<P>) -> Self {
        // Record the state that a successful write leaves. Azure ignores this field in a request.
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
