//! Keeps a repeated error short in the log.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;

use cloud_api::{Error, ErrorKind};

use crate::text::abridge;

/// Counts failures by key, and logs an error in full only the first time in a row.
pub struct Failures<K>(HashMap<K, Streak>);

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
            1 => tracing::warn!("{subject}: {}", abridge(error)),
            n if n.is_power_of_two() => tracing::warn!("{subject}: the same error, {n} times now"),
            _ => {}
        }
        streak.total
    }

    /// Resets the key's count.
    pub fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Resets the counts of the keys for which `keep` is false.
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.0.retain(|key, _| keep(key));
    }
}
