//! The kernel's mount table. It is read instead of calling `stat` on mount points, which may fail
//! with EIO, ESTALE or ENOTCONN, or hang.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use cloud_api::Result;
use tokio::process::Command;

use super::{failed, tool};

const TABLE: &str = "/proc/self/mountinfo";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mount {
    /// The filesystem's device, as `major:minor`.
    pub device: String,
    /// The folder or file of that filesystem that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub read_only: bool,
    /// Whether the filesystem itself is read-only, as after the kernel has found errors in it.
    pub filesystem_read_only: bool,
    pub fs_type: String,
    pub source: PathBuf,
}

impl Mount {
    /// Whether both mount the same path of the same filesystem.
    pub fn has_same_source(&self, other: &Self) -> bool {
        (&self.device, &self.root) == (&other.device, &other.root)
    }
}

pub(super) async fn all() -> Result<Vec<Mount>> {
    let table = tokio::fs::read(TABLE).await.map_err(failed(Path::new(TABLE)))?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(parse).collect())
}

/// The topmost mount at `point`.
pub(super) async fn at(point: &Path) -> Result<Option<Mount>> {
    Ok(all().await?.into_iter().rfind(|mount| mount.point == point))
}

/// Unmounts all that is stacked at `point`.
pub(super) async fn unmount(point: &Path) -> Result<()> {
    for _ in all().await?.iter().filter(|mount| mount.point == point) {
        if at(point).await?.is_some() {
            tool::run(Command::new("umount").arg("--no-canonicalize").arg(point)).await?;
        }
    }
    Ok(())
}

/// The canonical path, as in the mount table. Its last component is not resolved, since it may be a
/// dead mount.
pub(super) fn resolve(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => {
            parent.canonicalize().unwrap_or_else(|_| resolve(parent)).join(name)
        }
        _ => path.to_owned(),
    }
}

fn parse(line: &str) -> Option<Mount> {
    let (before, after) = line.split_once(" - ")?;
    let [_, _, device, root, point, options, ..] = before.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let [fs_type, source, shared, ..] = after.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(Mount {
        device: device.into(),
        root: unescape(root),
        point: unescape(point),
        read_only: options.split(',').any(|option| option == "ro"),
        filesystem_read_only: shared.split(',').any(|option| option == "ro"),
        fs_type: fs_type.into(),
        source: unescape(source),
    })
}

/// The table writes white space and backslashes as three octal digits.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let (digits, rest) = part.split_at_checked(3).unwrap_or_default();
        bytes.extend(u8::from_str_radix(digits, 8));
        bytes.extend(rest.as_bytes());
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_optional_fields_and_spaces_in_its_path_is_read() {
        let mount =
            parse(r"36 35 7:3 / /var/my\040data ro,noatime shared:1 - ext4 /dev/loop3 rw").unwrap();
        assert_eq!(
            (&*mount.device, &*mount.point, mount.read_only),
            ("7:3", Path::new("/var/my data"), true)
        );
        assert_eq!((&*mount.fs_type, &*mount.source), ("ext4", Path::new("/dev/loop3")));
    }

    proptest::proptest! {
        #[test]
        fn no_line_panics(line in r"([\\0-9 é/-]| - ){0,40}") {
            proptest::prop_assert!(parse(&line).is_none() || line.contains(" - "));
        }
    }
}
