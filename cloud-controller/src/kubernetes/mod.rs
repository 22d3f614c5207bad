//! The API server: clients, caches of what we watch, and events.

mod account;
mod cache;
mod client;
mod condition;
mod endpoints;
mod events;
mod gates;
mod hand_over;
mod kubeconfig;
mod namespaces;
mod node;
mod service;
mod service_writer;
mod slices;
mod slim;
mod storage;

pub(crate) use cache::Cache;
pub(crate) use client::{Connector, explain};
pub(crate) use cloud_controller_core::Delta;
pub(crate) use cloud_controller_core::services::ServiceView;
pub(crate) use endpoints::EndpointCache;
pub(crate) use events::{Events, Subject};
pub(crate) use hand_over::with_holds;
pub(crate) use namespaces::{NamespaceLabels, with_namespace_labels};
pub(crate) use node::{NodeView, NodeWriter, UNINITIALIZED};
pub(crate) use service::{parse_service, readiness_gates, watch_services};
pub(crate) use service_writer::ServiceWriter;
pub(crate) use storage::{AttachmentView, DriversView};
