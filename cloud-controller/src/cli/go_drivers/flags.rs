//! Each flag of the three Go CSI drivers, and what becomes of it here.

/// What a flag does.
#[derive(Clone, Copy)]
pub(crate) enum Handling {
    /// It is the flag of `csi` that has its name.
    Same,
    /// It is this flag of `csi`.
    Renamed(&'static str),
    /// It is the `--driver-option` that has its name.
    Option,
    /// [`super::parse`] reads it.
    Start,
    Ignored(&'static str),
    /// The value that is accepted, beside an empty one, and why no other is.
    Refused(&'static str, &'static str),
}

/// Flags that share a handling, with spaces between them. A name that ends in `?` is a boolean.
pub(crate) type Group = (Handling, &'static str);

pub(crate) struct GoDriver {
    pub program: &'static str,
    pub provider: &'static str,
    /// The value of `--driver`.
    pub kind: &'static str,
    /// The flags of `csi` whose defaults differ in Go.
    pub defaults: &'static [&'static str],
    pub groups: &'static [&'static [Group]],
}

use Handling::{Ignored, Option, Refused, Renamed, Same, Start};

const WINDOWS: Handling = Ignored("they concern Windows");
const NO_TRACING: Group = (Refused("false", "there is no tracing"), "enable-otel-tracing?");
const LOG: Handling = Ignored("the log goes to standard error, unbuffered and at one verbosity");

const ALL: &[Group] = &[(Same, "v kubeconfig"), (Start, "endpoint"), (LOG, "logtostderr? vmodule")];

const EBS: &[Group] = &[
    (Same, "http-endpoint logging-format k8s-tag-cluster-id extra-tags"),
    (Same, "volume-attach-limit reserved-volume-attachments"),
    (Renamed("extra-tags"), "extra-volume-tags"),
    (Option, "csi-mount-point-prefix legacy-xfs? metadata-sources user-agent-extra"),
    (Option, "warn-on-invalid-tag? deprecated-metrics?"),
    (Ignored("calls are always batched"), "batching? modify-volume-request-handler-timeout"),
    (Ignored("the SDK's log would show credentials"), "aws-sdk-debug-log?"),
    (LOG, "log-flush-frequency log-text-split-stream? log-json-split-stream?"),
    (LOG, "log-text-info-buffer-size log-json-info-buffer-size"),
    (WINDOWS, "windows-host-process?"),
    NO_TRACING,
    (Refused("", "metrics are served without TLS"), "metrics-cert-file metrics-key-file"),
    (Refused("false", "each volume is attached by the driver"), "enable-node-local-volumes?"),
];

const AZURE: &[Group] = &[
    (Same, "kube-api-qps kube-api-burst"),
    (Renamed("driver-name"), "drivername"),
    (Renamed("http-endpoint"), "metrics-address"),
    (Start, "nodeid cloud-config-secret-name cloud-config-secret-namespace"),
    (Start, "allow-empty-cloud-config?"),
    (Option, "custom-user-agent user-agent-suffix"),
    (Ignored("there is no Go runtime"), "max-procs"),
    (Ignored("usage is read when it is asked for"), "vol-stats-cache-expire-in-minutes"),
    (LOG, "alsologtostderr? stderrthreshold log-dir log-file log-file-max-size skip-headers?"),
    (LOG, "skip-log-headers? one-output? add-dir-header? log-backtrace-at"),
    (LOG, "legacy-stderr-threshold-behavior? alsologtostderrthreshold"),
    (WINDOWS, "enable-windows-host-process? use-win-cim-api?"),
];

const AZURE_DISK: &[Group] = &[
    (Same, "volume-attach-limit enable-list-volumes? enable-list-snapshots?"),
    (Same, "remove-not-ready-taint?"),
    (Renamed("reserved-volume-attachments"), "reserved-data-disk-slot-num"),
    (Start, "pre-stop-hook?"),
    (Option, "vm-type support-zone? get-node-info-from-labels? get-nodeid-from-imds?"),
    (Option, "enable-perf-optimization? convert-rw-caching-mode-for-intree-pv?"),
    (
        Ignored("these checks are always made"),
        "enable-disk-capacity-check? check-disk-lun-collision? check-disk-count-for-batching? \
         wait-for-detach? wait-for-detach-disk-complete? enable-minimum-retry-after?",
    ),
    (
        Ignored("they tune Go's caches, batches and timers"),
        "attach-detach-initial-delay-ms detach-operation-min-timeout-seconds \
         vmss-detach-timeout-seconds vmss-cache-ttl-seconds list-vmss-with-instance-view? \
         get-disk-timeout-seconds disable-avset-nodes? force-detach-backoff? \
         never-stop-taint-removal? taint-removal-initial-delay-seconds max-concurrent-format \
         concurrent-format-timeout traffic-manager-port",
    ),
    (Ignored("the snapshotter asks again until a snapshot is ready"), "wait-for-snapshot-ready?"),
    (Ignored("a change of sku sends no progress events"), "enable-migration-monitor?"),
    (WINDOWS, "use-csiproxy-ga-interface?"),
    NO_TRACING,
    (Refused("false", "set resourceManagerEndpoint in the config"), "enable-traffic-manager?"),
    (Refused("true", "an attached disk is always grown"), "enable-disk-online-resize?"),
];

const AZURE_FILE: &[Group] = &[
    (Same, "enable-volume-mount-group? enable-get-volume-stats?"),
    (Option, "mount-permissions fsgroup-change-policy"),
    (Option, "append-closetimeo-option? append-nosharesock-option? append-noresvport-option?"),
    (Option, "append-actimeo-option? allow-inline-volume-key-access-with-identity?"),
    (
        Ignored("a volume that needs the proxy or a VHD is refused by its parameter's name"),
        "enable-azurefile-proxy? azurefile-proxy-endpoint enable-vhd?",
    ),
    (
        Ignored("a share is mounted on the host, also for a Kata confidential container"),
        "enable-kata-cc-mount?",
    ),
    (
        Ignored("they tune Go's caches, messages and azcopy"),
        "append-mount-error-help-link? skip-matching-tag-cache-expire-in-minutes \
         print-volume-stats-call-logs? sas-token-expiration-minutes \
         wait-for-azcopy-timeout-minutes",
    ),
    (WINDOWS, "remove-smb-mount-on-windows?"),
    (Refused("false", "the image has no aznfs"), "use-aznfs-for-nfs-mounts?"),
    (Refused("off", "no access review is made for a Secret"), "inline-volume-secret-authz"),
];

pub(crate) const DRIVERS: [GoDriver; 3] = [
    GoDriver {
        program: "aws-ebs-csi-driver",
        provider: "aws",
        kind: "disk",
        defaults: &[],
        groups: &[ALL, EBS],
    },
    GoDriver {
        program: "azurediskplugin",
        provider: "azure",
        kind: "disk",
        defaults: &["--enable-list-snapshots=false"],
        groups: &[ALL, AZURE, AZURE_DISK],
    },
    GoDriver {
        program: "azurefileplugin",
        provider: "azure",
        kind: "file",
        defaults: &["--remove-not-ready-taint=false", "--kube-api-qps=25", "--kube-api-burst=50"],
        groups: &[ALL, AZURE, AZURE_FILE],
    },
];

impl GoDriver {
    /// Each flag's name, whether it is a boolean, and its handling.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, bool, Handling)> {
        self.groups.iter().copied().flatten().flat_map(|&(handling, names)| {
            let flag = move |name: &'static str| {
                (name.trim_end_matches('?'), name.ends_with('?'), handling)
            };
            names.split_whitespace().map(flag)
        })
    }
}
