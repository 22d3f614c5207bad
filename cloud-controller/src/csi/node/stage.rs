//! Mounts a volume once on its node, formatting it first if it is provably blank.

use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cloud_api::{Device, Error, ErrorKind, Result, Share, Source};
use tokio::fs;
use tokio::process::Command;

use super::mounts::{self, Mount};
use super::{blank, blocking, failed, filesystem, ownership, tool};
use crate::csi::access::{Access, FILESYSTEMS};

/// The mount option with which Azure's driver skips probing and formatting.
const DIRECT: &str = "directmount";

pub(super) async fn stage(source: &Source, point: &Path, access: &Access) -> Result<()> {
    let mut options = access.options();
    if access.is_read_only() {
        options.push("ro".into());
    }
    let mounted = mounts::at(point).await?;
    match &mounted {
        Some(mount)
            if mount.read_only != access.is_read_only() || !is_mount_of(mount, source).await =>
        {
            let message = format!(
                "{} is already mounted at the staging path, with another source or read-only \
                 setting",
                mount.source.display()
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        Some(_) => {}
        None => fs::create_dir_all(point).await.map_err(failed(point))?,
    }
    match (source, mounted) {
        (Source::Share(share), mounted) => {
            if mounted.is_none() {
                mount_share(share, point, options).await?;
            }
            let root = point.to_owned();
            let mode = share.mode;
            let owner = share.ownership;
            if access.is_read_only() || (mode.is_none() && owner.is_none()) {
                return Ok(());
            }
            blocking(move || ownership::apply(&root, mode, owner).map_err(failed(&root))).await
        }
        (Source::Device(device), mounted) => {
            let to_resize = match mounted {
                // An earlier call may have stopped between the mount and the resize.
                Some(mount) => Some(mount.fs_type),
                None => mount_device(device, point, access, options).await?,
            };
            // A restored or cloned volume may be larger than its filesystem.
            match to_resize.filter(|_| !access.is_read_only()) {
                Some(fs_type) => filesystem::grow(&device.path, point, &fs_type).await,
                None => Ok(()),
            }
        }
    }
}

pub(super) async fn unstage(point: &Path) -> Result<()> {
    mounts::unmount(point).await?;
    remove_marker(point).await
}

async fn is_mount_of(mount: &Mount, source: &Source) -> bool {
    match source {
        Source::Share(share) => mount.source == Path::new(&share.address),
        Source::Device(device) => {
            let number = async |path: &Path| fs::metadata(path).await.ok().map(|file| file.rdev());
            let number_of_volume = number(&device.path).await;
            number_of_volume.is_some() && number_of_volume == number(&mount.source).await
        }
    }
}

fn mount(fs_type: &str, options: &[String], source: &Path, point: &Path) -> Command {
    let mut command = Command::new("mount");
    command.args(["-t", fs_type]);
    if !options.is_empty() {
        command.args(["-o", &options.join(",")]);
    }
    command.arg("--").arg(source).arg(point);
    command
}

async fn mount_share(share: &Share, point: &Path, mut options: Vec<String>) -> Result<()> {
    let name = |option: &String| option.split('=').next().map(str::to_owned);
    let given: Vec<_> = options.iter().map(name).collect();
    options.extend(share.options.iter().filter(|option| !given.contains(&name(option))).cloned());
    let mut command = mount(&share.fs_type, &options, Path::new(&share.address), point);
    tool::run(command.envs(share.environment.expose())).await
}

/// Returns the filesystem type if it may need a resize: `None` if it was just created.
async fn mount_device(
    device: &Device,
    point: &Path,
    access: &Access,
    mut options: Vec<String>,
) -> Result<Option<String>> {
    let asked = device.fs_type.as_ref().or(access.mount.as_ref().map(|mount| &mount.fs_type));
    let asked = asked.map(|fs_type| fs_type.to_lowercase()).filter(|fs_type| !fs_type.is_empty());
    let wanted = asked.clone().unwrap_or_else(|| FILESYSTEMS[0].into());
    if !FILESYSTEMS.contains(&wanted.as_str()) {
        return Err(Error::invalid(format!("{wanted:?} is not one of {}", FILESYSTEMS.join(", "))));
    }
    let direct = options.extract_if(.., |option| option == DIRECT).count() > 0;
    let found = if direct { Some(wanted.clone()) } else { filesystem::probe(&device.path).await? };
    let refuse =
        |why: String| Err(Error::new(ErrorKind::InUse, format!("{} {why}", device.path.display())));
    match &found {
        None if access.is_read_only() => {
            return refuse("has no filesystem, and is read-only".into());
        }
        None => format_if_blank(device, point, &wanted).await?,
        Some(found) => {
            let is_compatible =
                *found == wanted || (found.starts_with("ext") && wanted.starts_with("ext"));
            if !FILESYSTEMS.contains(&found.as_str()) || (asked.is_some() && !is_compatible) {
                return refuse(format!("holds {found}, not {wanted}; check the volume's fsType"));
            }
            if !direct && !access.is_read_only() {
                filesystem::check(&device.path, found).await?;
            }
        }
    }
    remove_marker(point).await?;
    let fs_type = found.as_ref().unwrap_or(&wanted);
    if fs_type == "xfs" {
        // A clone has the UUID of its source, which may be mounted here too.
        options.push("nouuid".into());
    }
    tool::run(&mut mount(fs_type, &options, &device.path, point)).await?;
    Ok(found)
}

/// An interrupted format leaves data without a signature. The marker file records that we wrote
/// that data on a device that was blank, so that a retry may format again.
async fn format_if_blank(device: &Device, point: &Path, fs_type: &str) -> Result<()> {
    let marker = marker(point);
    let path = device.path.clone();
    let random = device.blank_may_be_random;
    let resumed =
        fs::read(&marker).await.is_ok_and(|named| named == path.as_os_str().as_encoded_bytes());
    match blocking(move || blank::ensure_blank(&path, random)).await {
        Err(error) if resumed && error.kind() == ErrorKind::InUse => {}
        proof => proof?,
    }
    fs::write(&marker, device.path.as_os_str().as_encoded_bytes())
        .await
        .map_err(failed(&marker))?;
    filesystem::format(device, fs_type).await
}

fn marker(point: &Path) -> PathBuf {
    point.join(".cloud-controller-formatting")
}

async fn remove_marker(point: &Path) -> Result<()> {
    match fs::remove_file(marker(point)).await {
        Err(error) if error.kind() != NotFound => Err(failed(point)(error)),
        _ => Ok(()),
    }
}
