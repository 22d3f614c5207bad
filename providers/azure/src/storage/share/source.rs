//! The source of a restored or cloned volume, and the metadata that marks its copy as complete.

use cloud_api::{Content, Error, ErrorKind, Result, Values};

use super::{Shares, missing};
use crate::arm::is_missing;
use crate::storage::api::{ShareApi, ShareState};
use crate::storage::class::{Class, digest};
use crate::storage::parameters::refuse_vhd;
use crate::storage::rest::{FileService, ShareCopy};
use crate::storage::share_id::{ShareId, SnapshotTime, split_snapshot_id};

/// A metadata key, set when the share is created: a hash of its source's id.
const SOURCE: &str = "k8ssource";
/// A metadata key, added once all files have been copied.
const FILLED: &str = "k8sfilled";

fn id_of(content: &Content) -> Result<Option<&str>> {
    match content {
        Content::Blank => Ok(None),
        Content::Restored(id) | Content::Cloned(id) => Ok(Some(id)),
        _ => Err(Error::invalid("a share cannot be made from this kind of source")),
    }
}

/// The metadata that records a new share's source.
pub(super) fn metadata(content: &Content) -> Result<Values> {
    Ok(id_of(content)?.map(|id| (SOURCE.to_owned(), digest(id, 32))).into_iter().collect())
}

/// Whether an existing share still needs its copy.
///
/// # Errors
///
/// If it holds other data. A share that a class names and that has no source is a user's own.
pub(super) fn is_unfilled(share: &ShareState, content: &Content, named: bool) -> Result<bool> {
    let filled = share.metadata.contains_key(FILLED);
    let fits = match (share.metadata.get(SOURCE), id_of(content)?) {
        (Some(source), Some(id)) => *source == digest(id, 32),
        // The Go driver may have begun the copy.
        (None, Some(_)) => !named,
        (Some(_), None) => named && filled,
        (None, None) => true,
    };
    if !fits {
        let message = "a share of that name exists, and has another source";
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    Ok(*content != Content::Blank && !filled)
}

/// A share or a snapshot that exists, and whose files can be read.
pub(super) struct Source {
    pub id: ShareId,
    pub gib: u64,
    snapshot: Option<SnapshotTime>,
    nfs: bool,
    files: FileService,
}

impl Source {
    /// `None` for a blank volume.
    pub(super) async fn open(
        shares: &Shares,
        content: &Content,
        class: &Class,
    ) -> Result<Option<Self>> {
        let Some(text) = id_of(content)? else { return Ok(None) };
        let (id, snapshot) = match content {
            Content::Restored(_) => split_snapshot_id(text)
                .map(|(id, time)| (id, Some(time)))
                .ok_or_else(|| missing(text))?,
            _ => (ShareId::split(text), None),
        };
        let id = shares.resolve(id)?.ok_or_else(|| missing(text))?;
        if !id.vhd.is_empty() {
            return Err(refuse_vhd(&id.vhd));
        }
        if class.features.shared_keys == Some(false) {
            return Err(Error::invalid("a restore or a clone needs allowSharedKeyAccess"));
        }
        let files = shares.files(&id, class.mounting.suffix.as_deref()).await;
        let files =
            files.map_err(|error| if is_missing(&error) { missing(text) } else { error })?;
        let ShareState { gib, nfs, .. } =
            files.get(&id.share, snapshot).await?.ok_or_else(|| missing(text))?;
        if nfs != class.mounting.nfs {
            return Err(Error::invalid(
                "protocol: the source volume and the StorageClass must use the same protocol",
            ));
        }
        Ok(Some(Self { id, gib, snapshot, nfs, files }))
    }

    /// Copies all files, and then marks the copy as complete.
    pub(super) async fn fill(
        &self,
        target: &FileService,
        share: &str,
        resumes: bool,
    ) -> Result<()> {
        let copy = ShareCopy {
            source: &self.files,
            source_share: &self.id.share,
            snapshot: self.snapshot,
            target,
            target_share: share,
            nfs: self.nfs,
            resumes,
        };
        copy.run().await?;
        let mut metadata = target.get(share, None).await?.ok_or_else(|| missing(share))?.metadata;
        metadata.insert(FILLED.into(), "true".into());
        target.set_metadata(share, &metadata).await
    }
}
