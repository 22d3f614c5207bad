//! Tags on the machines behind Nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use crate::{Change, Lookup, Mode, Node, Result};

/// Tag values by key.
pub type Tags = BTreeMap<String, String>;

/// Reads and writes the tags of instances, in batches.
///
/// # Guarantees
///
/// - There is one result for each Node, in the same order. One Node's error affects no other.
/// - Tags that a call does not name are kept.
/// - An instance that needs no change is not written, and its list of changes is empty.
#[async_trait]
pub trait InstanceTags: Send + Sync {
    /// All tags of each Node's instance.
    async fn read(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Tags>>>;

    /// Sets `tags` on each Node's instance, replacing other values of the same keys.
    async fn add(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>>;

    /// Removes those of `tags` whose key and value both match.
    async fn remove(
        &self,
        nodes: &[Arc<Node>],
        tags: &Tags,
        mode: Mode,
    ) -> Vec<Result<Lookup<Vec<Change>>>>;
}
