//! Publishes a volume to one Pod, by a bind mount of its staging folder or of its device.

use std::io::ErrorKind::{IsADirectory, NotFound, PermissionDenied};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cloud_api::{Error, ErrorKind, Result, Source, Volume};
use tokio::fs;
use tokio::process::Command;

use super::machine::Machine;
use super::mounts::{self, Mount};
use super::{failed, tool};
use crate::csi::access::Access;
use crate::csi::proto::Mode;

pub(super) async fn folder(
    staging: &Path,
    target: &Path,
    access: &Access,
    read_only: bool,
) -> Result<()> {
    let table = mounts::all().await?;
    // Binding an unmounted staging folder would let the Pod write to the node's own disk.
    let staged = table.iter().rfind(|mount| mount.point == staging);
    let staged = staged
        .ok_or_else(|| Error::unready(format!("nothing is staged at {}", staging.display())))?;
    let read_only = read_only || access.is_read_only() || staged.read_only;
    if let Some(mount) = table.iter().rfind(|mount| mount.point == target) {
        return check_existing_mount(mount, mount.has_same_source(staged), read_only);
    }
    // If the kubelet's folder is itself a bind mount, the staging mount appears under two paths.
    let is_staged =
        |mount: &Mount| mount.point.iter().rev().take(2).eq(staging.iter().rev().take(2));
    if access.mode == Mode::SingleNodeSingleWriter
        && let Some(other) =
            table.iter().find(|mount| mount.has_same_source(staged) && !is_staged(mount))
    {
        let message =
            format!("the volume is for one Pod, and is in use at {}", other.point.display());
        return Err(Error::new(ErrorKind::InUse, message));
    }
    fs::create_dir_all(target).await.map_err(failed(target))?;
    bind(staging, target, read_only).await
}

/// Mounts a share for this Pod alone. The kubelet may repeat the call several times a second.
pub(super) async fn unstaged(
    machine: &Machine,
    volume: &Volume,
    target: &Path,
    mut access: Access,
    read_only: bool,
) -> Result<()> {
    if read_only {
        access.mode = Mode::MultiNodeReaderOnly;
    }
    if let Some(mount) = mounts::at(target).await? {
        return check_existing_mount(&mount, true, access.is_read_only());
    }
    let mounted = machine.mount(volume, target, &access).await;
    if mounted.is_err() {
        // Otherwise a retry would find the share mounted and skip setting its permissions.
        mounts::unmount(target).await?;
    }
    mounted
}

pub(super) async fn device(
    source: &Source,
    target: &Path,
    access: &Access,
    read_only: bool,
) -> Result<()> {
    let Source::Device(device) = source else {
        return Err(Error::invalid("a file share cannot be used as a block device"));
    };
    let read_only = read_only || access.is_read_only();
    if let Some(mount) = mounts::at(target).await? {
        let number = async |path: &Path| {
            fs::metadata(path).await.map(|file| file.rdev()).map_err(failed(path))
        };
        return check_existing_mount(
            &mount,
            number(target).await? == number(&device.path).await?,
            read_only,
        );
    }
    if let Some(folder) = target.parent() {
        fs::create_dir_all(folder).await.map_err(failed(folder))?;
    }
    fs::OpenOptions::new().create(true).append(true).open(target).await.map_err(failed(target))?;
    bind(&device.path, target, read_only).await
}

/// Unmounts the target and removes it, but nothing that is inside it.
pub(super) async fn remove(target: &Path) -> Result<()> {
    mounts::unmount(target).await?;
    let removed = match fs::remove_file(target).await {
        Err(error) if matches!(error.kind(), IsADirectory | PermissionDenied) => {
            fs::remove_dir(target).await
        }
        removed => removed,
    };
    removed
        .or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(failed(target)(error)) })
}

fn check_existing_mount(mount: &Mount, same_volume: bool, read_only: bool) -> Result<()> {
    if same_volume && mount.read_only == read_only {
        return Ok(());
    }
    let message = format!(
        "{} is already mounted with another volume or read-only setting",
        mount.point.display()
    );
    Err(Error::new(ErrorKind::AlreadyExists, message))
}

async fn bind(source: &Path, target: &Path, read_only: bool) -> Result<()> {
    let options = if read_only { "bind,ro" } else { "bind" };
    tool::run(Command::new("mount").args(["-o", options, "--"]).arg(source).arg(target)).await
}
