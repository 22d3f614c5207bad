//! Names and resource IDs, which Azure compares in any case.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::id;

/// Text that preserves its case, and compares case-insensitively.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct Name {
    text: Arc<str>,
    key: Arc<str>,
}

pub(crate) type Id = Name;

impl Name {
    /// In lower case.
    pub(crate) fn key(&self) -> &str {
        &self.key
    }

    pub(crate) fn is(&self, other: &str) -> bool {
        self.text.eq_ignore_ascii_case(other)
    }

    /// The name that an ID ends in.
    pub(crate) fn last(&self) -> Name {
        id::name_of(self).into()
    }

    /// The ID of what lies at `path` below this one.
    pub(crate) fn join(&self, path: impl fmt::Display) -> Id {
        format!("{self}/{path}").into()
    }

    /// Whether the ID lies below `outer`.
    pub(crate) fn is_in(&self, outer: &Id) -> bool {
        self.key.strip_prefix(outer.key()).is_some_and(|rest| rest.starts_with('/'))
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let key: Arc<str> = text.to_lowercase().into();
        Self { text: if *key == *text { key.clone() } else { text.into() }, key }
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Name {}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key.cmp(&other.key)
    }
}
