//! Converts volumes and snapshots to CSI replies, and paginates them.

use cloud_api::{Disk, Snapshot};
use tonic::Status;

use super::access::bytes;
use super::proto::{self, Topology};

const TOKEN_PREFIX: &str = "after:";

pub(super) fn volume(disk: Disk) -> proto::Volume {
    proto::Volume {
        capacity_bytes: bytes(disk.gib),
        volume_id: disk.id,
        volume_context: disk.context,
        content_source: None,
        accessible_topology: disk
            .places
            .into_iter()
            .map(|segments| Topology { segments })
            .collect(),
    }
}

pub(super) fn condition(problem: Option<String>) -> proto::Condition {
    let abnormal = problem.is_some();
    proto::Condition { abnormal, message: problem.unwrap_or_else(|| "no problem is known".into()) }
}

pub(super) fn volume_entry(mut disk: Disk) -> proto::VolumeEntry {
    let status = proto::VolumeStatus {
        published_node_ids: std::mem::take(&mut disk.nodes),
        volume_condition: Some(condition(disk.problem.take())),
    };
    proto::VolumeEntry { volume: Some(volume(disk)), status: Some(status) }
}

pub(super) fn snapshot_entry(snapshot: Snapshot) -> proto::SnapshotEntry {
    let snapshot = proto::Snapshot {
        size_bytes: bytes(snapshot.gib),
        snapshot_id: snapshot.id,
        source_volume_id: snapshot.source,
        creation_time: Some(snapshot.taken.into()),
        ready_to_use: snapshot.ready,
    };
    proto::SnapshotEntry { snapshot: Some(snapshot) }
}

/// A page of a listing. Its token is the last id before it, so that changes between pages skip no
/// entry.
pub(super) struct Page {
    after: String,
    size: usize,
}

impl Page {
    pub fn new(token: &str, max_entries: i32) -> Result<Self, Status> {
        let after = token.strip_prefix(TOKEN_PREFIX).or(token.is_empty().then_some(""));
        let after = after
            .ok_or_else(|| Status::aborted("starting_token is not valid; list again without one"))?
            .into();
        let size = usize::try_from(max_entries);
        let size = size.map_err(|_| Status::invalid_argument("max_entries is negative"))?;
        Ok(Self { after, size })
    }

    /// Keeps only this page's items, and returns the next page's token.
    pub fn cut<T>(&self, items: &mut Vec<T>, id: fn(&T) -> &String) -> String {
        items.retain(|item| *id(item) > self.after);
        items.sort_by(|a, b| id(a).cmp(id(b)));
        if self.size == 0 || items.len() <= self.size {
            return String::new();
        }
        items.truncate(self.size);
        items.last().map(|last| format!("{TOKEN_PREFIX}{}", id(last))).unwrap_or_default()
    }
}
