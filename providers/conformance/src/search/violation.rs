//! A broken invariant, with what is needed to understand it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use cloud_mocks::tap::Tap;

/// A broken invariant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Its number in `docs/guarantees.md`.
    pub invariant: u8,
    /// What was seen.
    pub what: String,
}

impl Violation {
    /// Says that `what` breaks the invariant.
    pub fn new(invariant: u8, what: impl Into<String>) -> Self {
        Self { invariant, what: what.into() }
    }

    /// Fails if the two states differ, and lists the facts that only one of them has.
    pub fn unless_same(
        invariant: u8,
        expected: &BTreeSet<String>,
        actual: &BTreeSet<String>,
    ) -> Result<(), Self> {
        let missing = expected.difference(actual).map(|fact| format!("\n  missing {fact}"));
        let extra = actual.difference(expected).map(|fact| format!("\n  extra   {fact}"));
        match String::from_iter(missing.chain(extra)) {
            lines if lines.is_empty() => Ok(()),
            lines => Err(Self::new(invariant, format!("the state differs:{lines}"))),
        }
    }

    pub(super) fn during(self, run: impl Display) -> Self {
        Self { what: format!("{run}: {}", self.what), ..self }
    }

    /// Adds the writes, the failed calls and the edits, or with `SEARCH_READS` all calls.
    pub(super) fn with_timeline(mut self, tap: &Tap) -> Self {
        let with_reads = std::env::var_os("SEARCH_READS").is_some();
        for line in tap.timeline(|call| with_reads || call.write || call.status >= 500) {
            self.what += &format!("\n  {line}");
        }
        self
    }
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invariant {} is broken: {}", self.invariant, self.what)
    }
}
