//! Checks that a device is blank before it is formatted. `blkid` is not enough: it also reports
//! nothing for a device that it cannot read, or whose signature is damaged or unknown to it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use cloud_api::{Error, ErrorKind, Result};

const BLOCK: usize = 4096;
const WINDOW: u64 = 1 << 20;
/// Where ext4 keeps the first copy of its superblock.
const BACKUP_SUPERBLOCK: u64 = 128 << 20;

/// Succeeds if the first MiB, the last MiB and the MiB at the backup superblock are readable and
/// look unwritten.
pub(super) fn ensure_blank(device: &Path, may_be_random: bool) -> Result<()> {
    let refuse = |kind, why: String| {
        Error::new(kind, format!("{} is not formatted, since {why}", device.display()))
    };
    let unreadable =
        |error: std::io::Error| refuse(ErrorKind::Transient, format!("it cannot be read: {error}"));
    let mut file = File::open(device).map_err(unreadable)?;
    let size = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
    let last = size.saturating_sub(WINDOW);
    let mut window = vec![0; WINDOW as usize];
    for start in [0, BACKUP_SUPERBLOCK.min(last), last] {
        file.read_exact_at(&mut window, start).map_err(unreadable)?;
        let is_unwritten = |block: &[u8]| {
            block.iter().all(|&byte| byte == 0) || (may_be_random && looks_random(block))
        };
        if let Some(block) = window.chunks(BLOCK).position(|block| !is_unwritten(block)) {
            let offset = start + (block * BLOCK) as u64;
            let why = format!(
                "it has no known filesystem but holds data at byte {offset}; repair or erase it by hand"
            );
            return Err(refuse(ErrorKind::InUse, why));
        }
    }
    Ok(())
}

/// In a random block each value occurs 16 times on average. The chance that any occurs more than
/// 64 times is below 1 in 10^16, while text and structures repeat some value far more often.
fn looks_random(block: &[u8]) -> bool {
    let mut counts = [0u16; 256];
    block.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    counts.iter().all(|&count| count <= 64)
        && counts.iter().filter(|&&count| count == 0).count() < 8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(size: u64, offset: u64, data: &[u8], may_be_random: bool) -> Result<(), ErrorKind> {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(size).unwrap();
        file.as_file().write_all_at(data, offset).unwrap();
        ensure_blank(file.path(), may_be_random).map_err(|error| error.kind())
    }

    #[test]
    fn zeros_are_blank_and_anything_written_is_not() {
        assert_eq!(verdict(1 << 30, 0, &[], false), Ok(()));
        for offset in [0, BACKUP_SUPERBLOCK + 56, (1 << 30) - 4] {
            assert_eq!(verdict(1 << 30, offset, b"data", true), Err(ErrorKind::InUse), "{offset}");
        }
    }

    #[test]
    fn random_bytes_are_blank_only_where_the_cloud_says_so() {
        let mut noise = vec![0; 1 << 20];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        assert_eq!(verdict(1 << 30, 0, &noise, true), Ok(()));
        assert_eq!(verdict(1 << 30, 0, &noise, false), Err(ErrorKind::InUse));
    }

    #[test]
    fn a_device_that_gives_no_bytes_is_not_blank() {
        assert_eq!(verdict(0, 0, &[], true), Err(ErrorKind::Transient));
    }
}
