//! Detects, creates, checks and resizes the filesystem on a device.

use std::path::Path;

use cloud_api::{Device, Error, ErrorKind, Result};
use tokio::process::Command;

use super::tool;

/// The type of the device's filesystem. `None` if `blkid` finds no signature, which does not prove
/// that the device is blank.
pub(super) async fn probe(device: &Path) -> Result<Option<String>> {
    let arguments = ["-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export"];
    let ran = tool::attempt(Command::new("blkid").args(arguments).arg(device)).await?;
    let value = |key| ran.output.lines().find_map(|line| line.strip_prefix(key));
    match (ran.code, value("PTTYPE="), value("TYPE=")) {
        (0, Some(_), _) => {
            let message = format!(
                "{} has a partition table: name a partition in the volume",
                device.display()
            );
            Err(Error::new(ErrorKind::InUse, message))
        }
        (0, None, Some(fs_type)) => Ok(Some(fs_type.to_owned())),
        (2, ..) if ran.stderr.is_empty() => Ok(None),
        _ => Err(ran.error()),
    }
}

pub(super) async fn format(device: &Device, fs_type: &str) -> Result<()> {
    tracing::info!("formatting {} as {fs_type}", device.path.display());
    let mut mkfs = Command::new(format!("mkfs.{fs_type}"));
    match fs_type {
        "xfs" => mkfs.arg("-f").args(&device.xfs_arguments),
        "btrfs" => mkfs.arg("-f"),
        _ => mkfs.args(["-F", "-m0"]).args(&device.ext_arguments),
    };
    tool::run(mkfs.arg(&device.path)).await
}

/// Runs `fsck` for safe repairs. XFS and btrfs make those when they are mounted.
pub(super) async fn check(device: &Path, fs_type: &str) -> Result<()> {
    const UNCORRECTED: i32 = 4;
    if fs_type.starts_with("ext") {
        let ran = tool::attempt(Command::new("fsck").arg("-a").arg(device)).await?;
        if ran.code & UNCORRECTED != 0 {
            return Err(ran.error());
        }
    }
    Ok(())
}

/// Grows a mounted filesystem to fill its device.
pub(super) async fn grow(device: &Path, point: &Path, fs_type: &str) -> Result<()> {
    match fs_type {
        "ext2" | "ext3" | "ext4" => tool::run(Command::new("resize2fs").arg(device)).await,
        "xfs" => tool::run(Command::new("xfs_growfs").arg("-d").arg(point)).await,
        "btrfs" => {
            tool::run(Command::new("btrfs").args(["filesystem", "resize", "max"]).arg(point)).await
        }
        other => Err(Error::invalid(format!("a filesystem of type {other} cannot be grown"))),
    }
}
