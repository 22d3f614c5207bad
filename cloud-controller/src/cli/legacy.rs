//! Flags of the Go programs that mean nothing here: each is logged and ignored, or refused.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches};

/// Flags that are ignored or refused for the same reason. A name that ends in `?` is a boolean.
pub(crate) struct Group {
    pub refused: bool,
    pub reason: &'static str,
    names: &'static [&'static str],
}

impl Group {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.iter().map(|name| name.trim_end_matches('?'))
    }
}

const fn ignored(reason: &'static str, names: &'static [&'static str]) -> Group {
    Group { refused: false, reason, names }
}

const fn refused(reason: &'static str, names: &'static [&'static str]) -> Group {
    Group { refused: true, reason, names }
}

pub(crate) const GROUPS: &[Group] = &[
    ignored(
        "work is batched and concurrent, within the cloud's rate limits",
        &[
            "concurrent-service-syncs",
            "concurrent-node-syncs",
            "concurrent-node-status-updates",
            "tagging-controller-concurrent-node-syncs",
            "tagging-controller-enable-batching?",
            "controller-start-interval",
        ],
    ),
    ignored("the caches need no periodic resync", &["min-resync-period", "node-sync-period"]),
    ignored("requests to the API server are in JSON", &["kube-api-content-type"]),
    ignored("there is no Go profiler", &["profiling?", "contention-profiling?"]),
    ignored("there are no feature gates", &["feature-gates"]),
    ignored("a cluster ID is needed either way", &["allow-untagged-cloud?"]),
    ignored("there are no in-tree volume plugins", &["external-cloud-volume-plugin"]),
    ignored("the port always has SO_REUSEADDR", &["permit-address-sharing?"]),
    ignored(
        "the log goes to standard error, unbuffered and at one verbosity",
        &[
            "vmodule",
            "log-flush-frequency",
            "log-text-split-stream?",
            "log-json-split-stream?",
            "log-text-info-buffer-size",
            "log-json-info-buffer-size",
        ],
    ),
    ignored(
        "no provider has webhooks, so no webhook port is opened",
        &[
            "webhooks",
            "webhook-bind-address",
            "webhook-secure-port",
            "webhook-cert-dir",
            "webhook-disable-http2-serving?",
            "webhook-tls-cert-file",
            "webhook-tls-private-key-file",
            "webhook-tls-cipher-suites",
            "webhook-tls-curve-preferences",
            "webhook-tls-min-version",
            "webhook-tls-sni-cert-key",
        ],
    ),
    refused(
        "finish the migration from kube-controller-manager with the Go controller first",
        &["enable-leader-migration?", "leader-migration-config"],
    ),
    refused("the port has one certificate: use --tls-cert-file", &["tls-sni-cert-key"]),
];

/// Those of the ignored flags that were given, each with its reason.
#[derive(Debug, Default)]
pub(crate) struct LegacyFlags(Vec<(&'static str, &'static str)>);

impl LegacyFlags {
    pub fn log(&self) {
        for (name, reason) in &self.0 {
            tracing::info!("--{name} is ignored: {reason}");
        }
    }
}

/// Go refuses positional arguments, except the empty ones that templates leave behind.
const POSITIONAL: &str = "positional";

impl Args for LegacyFlags {
    fn augment_args(command: Command) -> Command {
        let flags = GROUPS.iter().flat_map(|group| group.names).map(|name| {
            let (name, action) =
                name.strip_suffix('?').map_or((*name, ArgAction::Set), |n| (n, ArgAction::SetTrue));
            Arg::new(name).long(name).action(action).hide(true)
        });
        let only_empty = |text: &str| match text {
            "" => Ok(String::new()),
            _ => Err("this is no command, and a boolean flag takes its value after `=`"),
        };
        let positional = Arg::new(POSITIONAL).value_name("COMMAND").value_parser(only_empty);
        command.args(flags).arg(positional.action(ArgAction::Append).hide(true))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LegacyFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let mut given = Vec::new();
        for group in GROUPS {
            for name in group.names() {
                let Some(value) = matches.get_raw(name).and_then(Iterator::last) else { continue };
                let off =
                    value.is_empty() || value.to_str().and_then(super::boolean) == Some(false);
                if !group.refused {
                    given.push((name, group.reason));
                } else if !off {
                    let message = format!("--{name} is not supported: {}\n", group.reason);
                    return Err(Error::raw(ErrorKind::InvalidValue, message));
                }
            }
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
