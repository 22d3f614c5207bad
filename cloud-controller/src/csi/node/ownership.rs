//! The mode and the group of a mounted share's files, where no mount option sets them.
//!
//! Pods on other Nodes can change the share meanwhile, so no symbolic link is ever followed.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use cloud_api::Ownership;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat};
use rustix::io::Errno;

const PERMISSIONS: u32 = 0o777;
/// The permissions that the group gets. Folders also get the setgid bit.
const FILE_BITS: u32 = 0o660;
const FOLDER_BITS: u32 = 0o2770;
const MAX_DEPTH: usize = 512;

pub(super) fn apply(root: &Path, mode: Option<u32>, owner: Option<Ownership>) -> io::Result<()> {
    let root = File::open(root)?;
    let old = root.metadata()?.mode() & 0o7777;
    if let Some(mode) = mode.filter(|mode| mode & PERMISSIONS != old & PERMISSIONS) {
        root.set_permissions(PermissionsExt::from_mode((old & !PERMISSIONS) | mode))?;
    }
    let now = root.metadata()?;
    let is_owned_by = |group| now.gid() == group && now.mode() & FOLDER_BITS == FOLDER_BITS;
    match owner {
        Some(Ownership::OnRootMismatch(group)) if is_owned_by(group) => Ok(()),
        Some(Ownership::OnRootMismatch(group) | Ownership::Always(group)) => {
            set_group_recursively(&root, group, 0)
        }
        _ => Ok(()),
    }
}

/// A folder is changed after its contents, so a correct root means that the walk finished.
fn set_group_recursively(file: &File, group: u32, depth: usize) -> io::Result<()> {
    let old = file.metadata()?;
    if depth > MAX_DEPTH {
        return Err(io::Error::other(format!("its folders nest more than {MAX_DEPTH} deep")));
    }
    for entry in old.is_dir().then(|| Dir::read_from(file)).transpose()?.into_iter().flatten() {
        let name = entry?.file_name().to_owned();
        let open = || {
            let kind =
                FileType::from_raw_mode(statat(file, &name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let is_plain = matches!(kind, FileType::RegularFile | FileType::Directory);
            is_plain.then(|| openat(file, &name, flags, Mode::empty())).transpose()
        };
        if [c".", c".."].contains(&name.as_c_str()) {
            continue;
        }
        match open() {
            Ok(Some(child)) => set_group_recursively(&child.into(), group, depth + 1)?,
            Ok(None) | Err(Errno::NOENT | Errno::LOOP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    fchown(file, None, Some(group))?;
    let bits = if old.is_dir() { FOLDER_BITS } else { FILE_BITS };
    // The change of group has cleared a file's set-ID bits, and they stay cleared.
    file.set_permissions(PermissionsExt::from_mode((file.metadata()?.mode() & 0o7777) | bits))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().mode() & 0o7777
    }

    fn private(path: &Path) {
        fs::write(path, "").unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
    }

    #[test]
    fn the_group_gets_every_file_once_and_nothing_behind_a_link() {
        let share = tempfile::tempdir().unwrap();
        let host = tempfile::tempdir().unwrap();
        let inner = share.path().join("a/inner");
        let outside = host.path().join("outside");
        fs::create_dir(share.path().join("a")).unwrap();
        private(&inner);
        private(&outside);
        std::os::unix::fs::symlink(&outside, share.path().join("link")).unwrap();
        let group = inner.metadata().unwrap().gid();

        apply(share.path(), Some(0o755), Some(Ownership::OnRootMismatch(group))).unwrap();

        assert_eq!([share.path(), &inner, &outside].map(mode), [0o2775, 0o660, 0o600]);
        private(&inner);
        apply(share.path(), None, Some(Ownership::OnRootMismatch(group))).unwrap();
        assert_eq!(mode(&inner), 0o600);
        apply(share.path(), None, Some(Ownership::Always(group))).unwrap();
        assert_eq!(mode(&inner), 0o660);
    }
}
