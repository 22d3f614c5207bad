//! Turns a write into calls, and records its outcome.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Error, Result};

use super::members::Ids;
use super::recent_writes::{Read, RecentWrites};
use super::rule_writer::RuleWriter;
use super::steps::Write;
use super::{classic, network, own_group};
use crate::account::Account;
use crate::api::{may_have_worked, of_unknown_outcome};

/// The resources that a write is sent to.
pub(super) struct Target {
    /// The read that it was planned from.
    pub read: Arc<Read>,
    /// The ARNs of the target groups by name, and that of the load balancer under `read.name`.
    pub arns: BTreeMap<String, String>,
}

impl Target {
    pub fn arn(&self, name: &str) -> String {
        self.arns.get(name).cloned().unwrap_or_default()
    }
}

pub(super) async fn apply(
    account: &Account,
    recent_writes: &RecentWrites,
    rules: &RuleWriter,
    target: &Target,
    mut write: Write,
) -> Result<()> {
    let name = &target.read.name;
    if let Write::Rules(edit) = write {
        return Box::pin(rules.submit(account, recent_writes, &target.read, edit)).await;
    }
    let pending = recent_writes.begin(name, &write);
    let result = match &mut write {
        Write::Group(write) | Write::SharedGroup(write) => {
            Box::pin(own_group::apply(account, write)).await
        }
        Write::Classic(write) => Box::pin(classic::apply(account, name, write)).await,
        Write::Network(write) => Box::pin(network::apply(account, target, write)).await,
        Write::Rules(_) => Ok(()),
    };
    let attached = match (&result, &write) {
        (Ok(()), Write::Network(network::Write::Delete(_))) => Some(None),
        (Ok(()), Write::Network(network::Write::SetGroups { ids, .. })) => Some(Some(ids.clone())),
        _ => None,
    };
    if let Some(groups) = attached {
        recent_writes.attached.record(target.arn(name), groups);
    }
    match &result {
        Ok(()) => pending.stored(Some(write)),
        Err(error) if may_have_worked(error) => drop(pending),
        Err(_) => pending.refused(),
    }
    result
}

/// The ID or the DNS name that AWS gave a new resource.
pub(super) fn given(field: Option<&str>) -> Result<String> {
    field
        .map(str::to_owned)
        .ok_or_else(|| Error::transient("AWS returned no ID or name for the new resource"))
}

/// Registers the instances, and leaves in `ids` only those that ELB accepted. One that has just
/// stopped or terminated fails a whole call, so the batch is bisected.
pub(super) async fn register<F: Future<Output = Result<()>>>(
    account: &Account,
    ids: &mut Ids,
    send: impl Fn(Vec<String>) -> F,
) -> Result<()> {
    let is_unfit =
        |error: &Error| matches!(error.code(), Some("InvalidInstance" | "InvalidTarget"));
    let outcomes = cloud_kit::bisect(ids.iter().cloned().collect(), send, is_unfit).await;
    let is_partial = outcomes.len() > 1;
    for (some, outcome) in outcomes {
        match outcome {
            Ok(()) => {}
            Err(error) if is_unfit(&error) => {
                tracing::warn!("an instance cannot be registered yet: {error}");
                ids.retain(|id| !some.contains(id));
                account.instance_cache.note_refusal(&some);
            }
            Err(error) if is_partial => return Err(of_unknown_outcome(&error)),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
