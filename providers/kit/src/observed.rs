//! What is known of one resource.

use cloud_api::Error;

/// What is known of one resource. Exhaustive on purpose: planners match on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Observed<T> {
    /// It does not exist.
    #[default]
    Absent,
    /// It exists, and no write to it is in flight.
    Settled(T),
    /// A write is in flight, or its outcome is unknown. `None` means absent.
    Writing {
        /// The resource if the write has had no effect.
        old: Option<T>,
        /// The resource if it has.
        new: Option<T>,
    },
    /// It could not be read.
    Unknown(Error),
}

impl<T> From<Option<T>> for Observed<T> {
    fn from(read: Option<T>) -> Self {
        read.map_or(Self::Absent, Self::Settled)
    }
}

impl<T> Observed<T> {
    /// The resource, if it exists and is not being written.
    pub fn settled(&self) -> Option<&T> {
        match self {
            Self::Settled(resource) => Some(resource),
            _ => None,
        }
    }

    /// Whether `test` is certain to hold: both before and after a write in flight, and never if the
    /// read failed. Use it for every rule that makes one write wait for another.
    pub fn surely(&self, test: impl Fn(Option<&T>) -> bool) -> bool {
        match self {
            Self::Absent => test(None),
            Self::Settled(resource) => test(Some(resource)),
            Self::Writing { old, new } => test(old.as_ref()) && test(new.as_ref()),
            Self::Unknown(_) => false,
        }
    }

    /// Each version of the resource that may exist, the newest first.
    pub fn versions(&self) -> impl Iterator<Item = &T> {
        let versions = match self {
            Self::Absent | Self::Unknown(_) => [None, None],
            Self::Settled(resource) => [Some(resource), None],
            Self::Writing { old, new } => [new.as_ref(), old.as_ref()],
        };
        versions.into_iter().flatten()
    }
}
