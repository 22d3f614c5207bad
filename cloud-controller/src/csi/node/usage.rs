//! Volume statistics and node-side expansion.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cloud_api::{DiskHost, Error, ErrorKind, Result};

use super::mounts::{self, Mount};
use super::{blocking, failed, filesystem};
use crate::csi::proto::{Stats, Unit, Usage};
use crate::csi::replies::condition;

async fn mount_at(path: &Path) -> Result<Mount> {
    let missing = || Error::new(ErrorKind::NotFound, format!("no volume is at {}", path.display()));
    mounts::at(path).await?.ok_or_else(missing)
}

fn is_device(path: &Path) -> Result<bool> {
    Ok(path.metadata().map_err(failed(path))?.file_type().is_block_device())
}

fn device_size(device: &Path) -> Result<i64> {
    let size = File::open(device).and_then(|mut file| file.seek(SeekFrom::End(0)));
    size.map(signed).map_err(failed(device))
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// A mount that cannot be read has no usage, and its condition says why.
pub(super) async fn stats(path: PathBuf) -> Result<Stats> {
    let mount = mount_at(&path).await?;
    let was_remounted_read_only = mount.filesystem_read_only && !mount.read_only;
    let (usage, problem) = match usage(path).await {
        Ok(usage) => {
            (usage, was_remounted_read_only.then(|| "the filesystem has turned read-only".into()))
        }
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    Ok(Stats { usage, volume_condition: Some(condition(problem)) })
}

async fn usage(path: PathBuf) -> Result<Vec<Usage>> {
    blocking(move || {
        if is_device(&path)? {
            return Ok(vec![Usage {
                total: device_size(&path)?,
                unit: Unit::Bytes.into(),
                ..Usage::default()
            }]);
        }
        let stats = rustix::fs::statvfs(&path).map_err(|errno| failed(&path)(errno.into()))?;
        let usage = |unit: Unit, scale: u64, total: u64, free: u64, available: u64| Usage {
            total: signed(total.saturating_mul(scale)),
            used: signed(total.saturating_sub(free).saturating_mul(scale)),
            available: signed(available.saturating_mul(scale)),
            unit: unit.into(),
        };
        Ok(vec![
            usage(Unit::Bytes, stats.f_frsize, stats.f_blocks, stats.f_bfree, stats.f_bavail),
            usage(Unit::Inodes, 1, stats.f_files, stats.f_ffree, stats.f_ffree),
        ])
    })
    .await
}

/// Makes the volume at `path` use all of its device, and returns the device's size.
pub(super) async fn grow(host: &dyn DiskHost, path: &Path, required: i64) -> Result<i64> {
    let mount = mount_at(path).await?;
    let raw = is_device(path)?;
    let device = if raw { path } else { &mount.source };
    let number = device.metadata().map_err(failed(device))?.rdev();
    let in_sys =
        format!("/sys/dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number));
    let named = std::fs::read_link(&in_sys)
        .ok()
        .and_then(|link| Some(Path::new("/dev").join(link.file_name()?)));
    host.rescan(named.as_deref().unwrap_or(device)).await?;
    let size = device_size(device)?;
    if size < required {
        return Err(Error::transient(format!("the device still has {size} of {required} bytes")));
    }
    if !raw {
        // The Pod's own mount may be read-only.
        let writable = mounts::all()
            .await?
            .into_iter()
            .find(|other| other.has_same_source(&mount) && !other.read_only);
        filesystem::grow(device, &writable.as_ref().unwrap_or(&mount).point, &mount.fs_type)
            .await?;
    }
    Ok(size)
}
