//! The traits that a cloud implements to work with cloud-controller.
//!
//! This crate holds traits and plain values only: no SDK, no Kubernetes client and no I/O. Start at
//! [`ProviderFactory`], which makes a [`CloudProvider`], whose capabilities are all optional. A
//! small cloud can implement [`SimpleLoadBalancers`] in place of [`LoadBalancers`].
//!
//! Structs are `#[non_exhaustive]`: make one with its constructor, then set its public fields.
//!
//! # Guarantees of every trait
//!
//! - **All state is in the cluster or the cloud.** Any future or stream may be dropped at any
//!   point, and the process may die. The next call finishes the work.
//! - **No needless writes.** A call that finds the cloud in the desired state writes nothing.
//! - **Only our resources change.** Those of others, and their parts of a shared one, are kept.
//! - **"Gone" comes from a fresh read.** It is never inferred from an error or a cache.

mod annotation;
mod backend_health;
mod change;
mod cluster;
mod disk_host;
mod disks;
mod endpoint;
mod error;
mod fence;
mod inspection;
mod instance_tags;
mod instances;
mod labels;
mod load_balancers;
mod metric;
mod node;
mod one_by_one;
mod orphan;
mod other_controller;
mod parameters;
mod provider;
mod routes;
mod service;
mod setup;
mod storage_driver;

pub use annotation::{Annotations, Setting};
pub use backend_health::{BackendHealth, EndpointTarget, HealthCheck, Target, TargetState};
pub use change::{Action, Change, FieldChange, Impact, Mode, Part, Warning};
pub use cluster::{Cluster, Live};
pub use disk_host::{Device, DiskHost, Host, Ownership, Share, Source, Volume};
pub use disks::{
    Attachment, Content, Disk, DiskRequest, Disks, Records, SecretName, Secrets, Size, Snapshot,
    Values,
};
pub use endpoint::{Endpoint, EndpointState, Membership};
pub use error::{Error, ErrorKind, Result};
pub use fence::Fence;
pub use inspection::{Finding, Inspector, Severity, Survey};
pub use instance_tags::{InstanceTags, Tags};
pub use instances::{Instance, Instances, Lookup, Purpose};
pub use labels::Labels;
pub use load_balancers::{
    Attached, Batch, LoadBalancers, Members, NodeFilter, Report, Scope, State,
};
pub use metric::{Metric, MetricKind, Metrics};
pub use node::{Address, AddressKind, Node};
pub use one_by_one::{OneByOne, SimpleLoadBalancers};
pub use orphan::{Orphan, OrphanCheck};
pub use other_controller::{Bindings, OtherController};
pub use parameters::Parameters;
pub use provider::{CloudProvider, ProviderFactory, Reference};
pub use routes::{RouteReport, RouteRequest, Routes};
pub use service::{Affinity, Ingress, IpFamily, Port, Protocol, Service, TrafficPolicy, Uid, Want};
pub use setup::{ConfigFile, Setup};
pub use storage_driver::{Ability, DriverInfo, DriverOptions, StorageDriver};

/// Re-exported so that an implementation needs no matching dependency of its own.
pub use {async_trait::async_trait, futures::stream::BoxStream, ipnet::IpNet};
