//! `perfProfile` and `device-setting/*`: the kernel's settings for a disk's block device.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use cloud_api::{Error, Parameters, Result, Values};

use super::parameters::{CLASS, PROFILE};

const PREFIX: &str = "device-setting/";
const SCHEDULER: &str = "queue/scheduler";
const BASIC: [(&str, &str); 2] = [(SCHEDULER, "mq-deadline"), ("queue/read_ahead_kb", "8")];

/// The files below the device's folder in sysfs, with their values, in the order to write them.
pub(super) fn settings(given: &Values) -> Result<Vec<(String, String)>> {
    match Parameters::lenient(given, CLASS).choice(&PROFILE, &["none", "basic", "advanced"])? {
        Some("basic") => Ok(BASIC.map(|(file, value)| (file.into(), value.into())).into()),
        Some("advanced") => advanced(given),
        _ => Ok(Vec::new()),
    }
}

fn advanced(given: &Values) -> Result<Vec<(String, String)>> {
    let mut settings = Vec::new();
    for (key, value) in given {
        let lower = key.to_lowercase();
        let Some(path) = lower.strip_prefix(PREFIX) else { continue };
        let is_plain = |name: &&str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let parts: Vec<_> = path.split('/').collect();
        // Other paths lead through links to other devices, or remove this one.
        let file = match parts[..] {
            _ if !parts.iter().all(is_plain) => None,
            ["iosched", name] | ["queue", "iosched", name] => Some(format!("queue/iosched/{name}")),
            ["queue", _] | ["device", "queue_depth" | "timeout" | "eh_timeout"] => {
                Some(path.into())
            }
            _ => None,
        };
        let unknown = || format!("{key:?} is not a setting of the device's queue");
        settings.push((file.ok_or_else(|| Error::invalid(unknown()))?, value.clone()));
    }
    if settings.is_empty() {
        return Err(Error::invalid(format!("{}: advanced needs a {PREFIX}*", PROFILE.name)));
    }
    // The scheduler goes first, since changing it resets the other settings.
    settings.sort_by_key(|(file, _)| file != SCHEDULER);
    Ok(settings)
}

/// Best effort: a setting that the kernel rejects does not fail the mount.
pub(super) fn apply(root: &Path, device: &Path, context: &Values) {
    let folder = root.join("sys/block").join(device.file_name().unwrap_or_default());
    let wanted = settings(context).inspect_err(|error| tracing::warn!("{error}"));
    for (file, value) in wanted.unwrap_or_default() {
        let path = folder.join(file);
        let opened = File::options().write(true).truncate(true).open(&path);
        if let Err(error) = opened.and_then(|mut file| file.write_all(value.as_bytes())) {
            tracing::warn!("writing {value:?} to {}: {error}", path.display());
        }
    }
}
