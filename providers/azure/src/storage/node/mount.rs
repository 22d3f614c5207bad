//! The address and the options with which a share is mounted. The defaults are the Go driver's.

use cloud_api::{Error, Ownership, Result, Share, Volume};

use super::target::Target;
use crate::storage::options::NodeOptions;
use crate::storage::parameters::{ENCRYPT, MOUNT_OPTIONS};

/// The options that any Pod's spec may give. Others can read the node's files (`credentials`),
/// mount its folders (`bind`), or change the server or the path (`ip`, `prefixpath`).
const FOR_INLINE_VOLUMES: &str = "\
    acdirmax acregmax actimeo brl cache closetimeo dir_mode dirsync echo_interval exec file_mode \
    forcegid forceuid gid handletimeout hard iocharset mapchars mapposix max_channels mfsymlinks \
    multichannel noatime nobrl nocase nodev noexec noforcegid noforceuid nohandlecache nolease \
    nomapposix noperm nopersistenthandles noserverino nosharesock nostrictsync nosuid nounix perm \
    persistenthandles rasize relatime resilienthandles ro rsize rw seal serverino sign soft \
    strictsync sync uid user_xattr vers wsize";

fn name_of(option: &str) -> &str {
    option.split('=').next().unwrap_or(option)
}

fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|option| !option.is_empty())
}

/// The options that the volume's user gives.
pub(super) struct UserOptions<'a> {
    all: Vec<&'a str>,
    /// Those among them that are in an inline volume's context.
    of_context: Vec<&'a str>,
}

impl<'a> UserOptions<'a> {
    pub(super) fn read(volume: &'a Volume, target: &'a Target) -> Result<Self> {
        let list = target.context.text(&MOUNT_OPTIONS).filter(|_| volume.inline);
        let of_context: Vec<_> = split(list.unwrap_or_default()).collect();
        let given = volume.options.iter().flat_map(|list| split(list));
        let all: Vec<_> = given.chain(of_context.iter().copied()).collect();
        for &option in &all {
            let name = name_of(option);
            let allowed =
                FOR_INLINE_VOLUMES.split(' ').any(|it| it == name) && !option.contains('"');
            if option.to_lowercase().starts_with("sec=krb5") {
                return Err(Error::invalid(format!(
                    "the mount option {option:?} is not supported: it asks for a Kerberos mount"
                )));
            } else if name.eq_ignore_ascii_case(ENCRYPT.name) {
                return Err(ENCRYPT.refuse("true"));
            } else if volume.inline && !allowed {
                // The value may be a password.
                return Err(MOUNT_OPTIONS.refuse(name));
            }
        }
        Ok(Self { all, of_context })
    }

    /// The inline volume's options, plus the enabled defaults that the user's options do not
    /// override.
    fn complete(&self, defaults: &[(&str, bool)]) -> Vec<String> {
        let given = |name: &str| self.all.iter().any(|option| name_of(option) == name);
        let overridden = |name| match name {
            "actimeo" if given("acregmax") || given("acdirmax") => true,
            "vers" | "minorversion" if given("vers") || given("nfsvers") => {
                let is_whole = |it: &&str| matches!(*it, "vers=4" | "nfsvers=4");
                name == "vers" || given(name) || !self.all.iter().any(is_whole)
            }
            "noresvport" if given("resvport") => true,
            name => given(name),
        };
        let kept = defaults.iter().filter(|(option, on)| *on && !overridden(name_of(option)));
        self.of_context.iter().chain(kept.map(|(option, _)| option)).map(|&it| it.into()).collect()
    }
}

/// Builds the mount, except for its password.
pub(super) fn plan(
    target: &Target,
    server: &str,
    user: &UserOptions<'_>,
    group: Option<u32>,
    flags: &NodeOptions,
) -> Share {
    let id = &target.id;
    let mounting = &target.mounting;
    let folder = target.folder.as_ref().map(|folder| format!("/{folder}")).unwrap_or_default();
    if !mounting.nfs {
        let mut share = Share::new("cifs", format!("//{server}/{}{folder}", id.share));
        share.options = user.complete(&[
            ("file_mode=0777", true),
            ("dir_mode=0777", true),
            ("actimeo=30", true),
            ("mfsymlinks", true),
            ("nosharesock", flags.nosharesock),
            ("sloppy", flags.closetimeo),
            ("closetimeo=0", flags.closetimeo),
            (&format!("gid={}", group.unwrap_or_default()), group.is_some()),
            (&format!("username={}", id.account), true),
        ]);
        return share;
    }
    let mut share = Share::new("nfs", format!("{server}:/{}/{}{folder}", id.account, id.share));
    share.options = user.complete(&[
        ("vers=4", true),
        ("minorversion=1", true),
        ("sec=sys", true),
        ("noresvport", flags.noresvport),
        ("actimeo=30", flags.actimeo),
    ]);
    share.mode =
        Some(mounting.permissions.unwrap_or(flags.mount_permissions)).filter(|it| *it != 0);
    share.ownership = match mounting.group_policy.unwrap_or(flags.group_policy) {
        "None" => None,
        "Always" => group.map(Ownership::Always),
        _ => group.map(Ownership::OnRootMismatch),
    };
    share
}
