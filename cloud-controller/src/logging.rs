//! The log: where it goes, what it leaves out, and how it keeps a repeated error short.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::io::IsTerminal;

use cloud_api::{Error, ErrorKind};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{LogFlags, LogFormat};

/// These libraries log tokens, or whole bodies with Secrets in them, so no verbosity turns them
/// on. Their errors reach the log through our own.
const SILENCED: [&str; 4] = ["kube", "azure_", "typespec", "aws_"];

/// Sends the log to standard error.
pub(crate) fn start(flags: &LogFlags) {
    let ours = match flags.v {
        ..4 => LevelFilter::INFO,
        4..6 => LevelFilter::DEBUG,
        6.. => LevelFilter::TRACE,
    };
    let filter = Targets::new()
        .with_default(LevelFilter::INFO)
        .with_target("cloud_", ours)
        .with_targets(SILENCED.map(|library| (library, LevelFilter::OFF)));
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = match flags.logging_format {
        LogFormat::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // An error means that the embedding program has a subscriber of its own.
    let _ = tracing_subscriber::registry().with(layer).with(filter).try_init();
}

/// Counts failures by key, and logs each error in full only once in a row.
pub(crate) struct Failures<K>(HashMap<K, Streak>);

struct Streak {
    /// The cloud's code if there is one, since its messages differ by request id.
    signature: (ErrorKind, String),
    total: u32,
    repeats: u32,
}

impl<K> Default for Failures<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> Failures<K> {
    /// Logs that `subject` failed, and returns how many times in a row it has.
    pub fn note(&mut self, key: K, subject: impl Display, error: &Error) -> u32 {
        let signature = (error.kind(), error.code().map_or_else(|| error.to_string(), Into::into));
        let fresh = || Streak { signature: signature.clone(), total: 0, repeats: 0 };
        let streak = self.0.entry(key).or_insert_with(fresh);
        streak.total = streak.total.saturating_add(1);
        streak.repeats =
            if streak.signature == signature { streak.repeats.saturating_add(1) } else { 1 };
        streak.signature = signature;
        match streak.repeats {
            1 => tracing::warn!("{subject}: {error}"),
            n if n.is_power_of_two() => tracing::warn!("{subject}: the same error, {n} times now"),
            _ => {}
        }
        streak.total
    }

    /// Ends the streak.
    pub fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Ends the streaks of the keys that `keep` refuses.
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.0.retain(|key, _| keep(key));
    }
}
