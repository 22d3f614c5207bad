//! The service controller and the work queues of cloud-controller, without a Kubernetes client.
//!
//! This is a crate of its own so that the fault search can run the real controller on a paused
//! clock. It is internal to cloud-controller, and has no stable interface.

#![doc(hidden)]

pub mod confirmation;
pub mod drift;
pub mod failures;
pub mod health;
pub mod metrics;
pub mod queue;
pub mod services;
pub mod text;
pub mod ticker;

use std::sync::Arc;

/// A change of one object. `old` and `new` have the same UID.
#[derive(Clone)]
pub struct Delta<V> {
    pub old: Option<Arc<V>>,
    pub new: Option<Arc<V>>,
}
