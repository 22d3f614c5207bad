//! The flags that the driver shares with the Go driver.

use cloud_api::{DriverOptions, Parameters, Result, Setting};

use super::NAME;

const SWITCH: &str = "`true` or `false`";

const VM_TYPE: Setting = Setting::new(
    "vm-type",
    "vmss, standard or vmssflex",
    "",
    "Overrides the cloud config's `vmType`",
);
const SUPPORT_ZONE: Setting =
    Setting::new("support-zone", SWITCH, "true", "Report the node's zone");
const FROM_LABELS: Setting = Setting::new(
    "get-node-info-from-labels",
    SWITCH,
    "false",
    "Take the node's zone and size from its Node, not from instance metadata",
);
const ID_FROM_IMDS: Setting = Setting::new(
    "get-nodeid-from-imds",
    SWITCH,
    "false",
    "Take the node's id from instance metadata",
);
const TUNE: Setting =
    Setting::new("enable-perf-optimization", SWITCH, "false", "Apply each volume's `perfProfile`");
const CONVERT_CACHING: Setting = Setting::new(
    "convert-rw-caching-mode-for-intree-pv",
    SWITCH,
    "false",
    "Attach a volume with `kind: Managed` and `cachingMode: ReadWrite` as ReadOnly",
);
const USER_AGENT: Setting = Setting::new(
    "custom-user-agent",
    "printable ASCII",
    "",
    "Added to the `User-Agent` of calls to Azure",
);
const USER_AGENT_SUFFIX: Setting =
    Setting::new("user-agent-suffix", "printable ASCII", "", "Added after `--custom-user-agent`");

pub(super) const ALL: [Setting; 8] = [
    VM_TYPE,
    SUPPORT_ZONE,
    FROM_LABELS,
    ID_FROM_IMDS,
    TUNE,
    CONVERT_CACHING,
    USER_AGENT,
    USER_AGENT_SUFFIX,
];

pub(super) struct Flags {
    /// The driver's own topology key, which is derived from its name.
    pub zone_key: String,
    pub vm_type: Option<&'static str>,
    pub supports_zones: bool,
    pub from_labels: bool,
    pub id_from_imds: bool,
    pub tunes: bool,
    pub converts_caching: bool,
    pub user_agent: String,
}

impl Flags {
    pub fn read(options: &DriverOptions) -> Result<Self> {
        let given: &Parameters = &options.options;
        let is_printable = |text: &&str| text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        let agent = |key| given.parse(key, |text| Some(text).filter(is_printable));
        let agents: Vec<_> =
            agent(&USER_AGENT)?.into_iter().chain(agent(&USER_AGENT_SUFFIX)?).collect();
        Ok(Self {
            zone_key: format!("topology.{}/zone", options.name.as_deref().unwrap_or(NAME)),
            vm_type: given.choice(&VM_TYPE, &["vmss", "standard", "vmssflex"])?,
            supports_zones: given.flag(&SUPPORT_ZONE)?.unwrap_or(true),
            from_labels: given.flag(&FROM_LABELS)?.unwrap_or(false),
            id_from_imds: given.flag(&ID_FROM_IMDS)?.unwrap_or(false),
            tunes: given.flag(&TUNE)?.unwrap_or(false),
            converts_caching: given.flag(&CONVERT_CACHING)?.unwrap_or(false),
            user_agent: agents.join(" "),
        })
    }
}
