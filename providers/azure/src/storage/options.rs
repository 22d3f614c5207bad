//! The flags of the file driver, under the Go driver's names and with its defaults.

use cloud_api::{Parameters, Result};

use super::parameters::{GROUP_POLICIES, POLICIES, SWITCH, switch};

const PRINTABLE: &str = "printable ASCII";

settings! { "";
    MOUNT_PERMISSIONS = "mount-permissions", "a file mode, which is octal if it starts with 0", "0777",
        "The permissions of an NFS share's root; 0 leaves them alone";
    GROUP_POLICY = "fsgroup-change-policy", POLICIES, "OnRootMismatch",
        "When the files of an NFS share are changed to a Pod's `fsGroup`";
    CLOSETIMEO = "append-closetimeo-option", SWITCH, "false", "Mount SMB shares with `closetimeo=0`";
    NOSHARESOCK = "append-nosharesock-option", SWITCH, "true", "Mount SMB shares with `nosharesock`";
    NORESVPORT = "append-noresvport-option", SWITCH, "true", "Mount NFS shares with `noresvport`";
    ACTIMEO = "append-actimeo-option", SWITCH, "true", "Mount NFS shares with `actimeo=30`";
    INLINE_IDENTITY = "allow-inline-volume-key-access-with-identity", SWITCH, "false",
        "Let any Pod's inline volume use an account key that the node's identity can list";
    USER_AGENT = "custom-user-agent", PRINTABLE, "", "Added to the `User-Agent` of calls to Azure";
    USER_AGENT_SUFFIX = "user-agent-suffix", PRINTABLE, "", "Added after `--custom-user-agent`";
}

/// What the flags add to the `User-Agent`.
pub(super) fn user_agent(options: &Parameters) -> Result<String> {
    let printable = |text: &str| text.bytes().all(|b| matches!(b, b' '..=b'~'));
    let mut parts = Vec::new();
    for key in [&USER_AGENT, &USER_AGENT_SUFFIX] {
        parts.extend(options.parse(key, |text| printable(text).then_some(text))?);
    }
    Ok(parts.join(" "))
}

pub(super) struct NodeOptions {
    pub mount_permissions: u32,
    pub group_policy: &'static str,
    pub closetimeo: bool,
    pub nosharesock: bool,
    pub noresvport: bool,
    pub actimeo: bool,
    pub inline_identity: bool,
}

impl NodeOptions {
    pub(super) fn read(options: &Parameters) -> Result<Self> {
        let mode = options.parse(&MOUNT_PERMISSIONS, |text| {
            let radix = if text.starts_with('0') { 8 } else { 10 };
            let mode = u32::from_str_radix(text.trim_start_matches("0o"), radix);
            mode.ok().filter(|mode| *mode <= 0o7777)
        })?;
        Ok(Self {
            mount_permissions: mode.unwrap_or(0o777),
            group_policy: options
                .choice(&GROUP_POLICY, GROUP_POLICIES)?
                .unwrap_or("OnRootMismatch"),
            closetimeo: switch(options, &CLOSETIMEO)?.unwrap_or(false),
            nosharesock: switch(options, &NOSHARESOCK)?.unwrap_or(true),
            noresvport: switch(options, &NORESVPORT)?.unwrap_or(true),
            actimeo: switch(options, &ACTIMEO)?.unwrap_or(true),
            inline_identity: switch(options, &INLINE_IDENTITY)?.unwrap_or(false),
        })
    }
}
