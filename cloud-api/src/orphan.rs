//! A cloud resource that the cluster no longer uses, and how to delete it safely.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::SystemTime;

/// A resource that no Service, Node or PersistentVolume uses any more.
///
/// Its command may be run long after the search. If the resource can come into use again, it needs
/// [checks](Orphan::only_if) that detect that, or else a [caution](Orphan::with_caution).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Orphan {
    /// Its kind in plain words.
    pub kind: String,
    /// Its name or id.
    pub name: String,
    /// Why it is ours, and why it is unused.
    pub evidence: String,
    /// The program and the arguments that would delete it, unquoted.
    pub command: Vec<String>,
    /// What must pass right before the command is run.
    pub checks: Vec<OrphanCheck>,
    /// Why a person has to decide. The script has such a command commented out.
    pub caution: Option<String>,
    /// Facts that help with that decision, by name.
    pub details: BTreeMap<String, String>,
}

/// A read of the cloud that tells whether an [`Orphan`] is still unused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OrphanCheck {
    /// The program and its arguments, unquoted. The check passes if it prints `true`.
    pub command: Vec<String>,
    /// What any other output means, such as "it is in use again".
    pub otherwise: String,
}

impl OrphanCheck {
    /// A check that passes if `command` prints `true`.
    pub fn new(command: &[&str], otherwise: impl Display) -> Self {
        Self { command: owned(command), otherwise: otherwise.to_string() }
    }
}

impl Orphan {
    /// An orphan that `command` would delete.
    pub fn new(kind: &str, name: impl Display, evidence: impl Display, command: &[&str]) -> Self {
        Self {
            kind: kind.to_owned(),
            name: name.to_string(),
            evidence: evidence.to_string(),
            command: owned(command),
            checks: Vec::new(),
            caution: None,
            details: BTreeMap::new(),
        }
    }

    /// Adds checks that must pass before the command is run.
    #[must_use]
    pub fn only_if(mut self, checks: impl IntoIterator<Item = OrphanCheck>) -> Self {
        self.checks.extend(checks);
        self
    }

    /// Leaves the deletion to a person, for the given reason.
    #[must_use]
    pub fn with_caution(mut self, reason: impl Display) -> Self {
        self.caution = Some(reason.to_string());
        self
    }

    /// Marks it as a volume, whose deletion is always left to a person. `claim` is the namespace
    /// and name of the PersistentVolumeClaim that it was created for.
    #[must_use]
    pub fn with_data(
        mut self,
        gib: Option<u64>,
        created: Option<SystemTime>,
        claim: Option<(&str, &str)>,
    ) -> Self {
        let hours = created.and_then(|time| time.elapsed().ok()).map(|age| age.as_secs() / 3600);
        let age = |hours| if hours < 48 { format!("{hours}h") } else { format!("{}d", hours / 24) };
        let details = [
            ("size", gib.map(|gib| format!("{gib} GiB"))),
            ("age", hours.map(age)),
            ("claim", claim.map(|(namespace, name)| format!("{namespace}/{name}"))),
        ];
        for (name, value) in details {
            self.details.insert(name.into(), value.unwrap_or_else(|| "unknown".into()));
        }
        self.with_caution("its data would be lost, and a new PersistentVolume may name it")
    }
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}
