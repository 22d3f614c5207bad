//! Errors that say what the caller should do next.

use std::time::Duration;

/// The result of a call to a provider.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is wrong in itself. Tell the user and wait for an edit.
    Invalid,
    /// The cloud is not set up for the request: a subnet or an address is missing, say. Tell the
    /// user and retry with backoff, since the fix is made in the cloud, where we have no watch.
    Unready,
    /// The credentials were refused or lack a permission. Retry with backoff.
    Denied,
    /// A quota of the account is used up. Retry with backoff.
    Exhausted,
    /// The API is throttled or the resource is busy. Retry after [`Error::retry_after`].
    Busy,
    /// The volume, snapshot or node that a call names does not exist.
    NotFound,
    /// A volume or snapshot of that name exists, and is not what was asked for.
    AlreadyExists,
    /// The volume is in use elsewhere, or holds something that must not be destroyed.
    InUse,
    /// No supported size is within the requested capacity range.
    OutOfRange,
    /// Anything else. Retry with backoff.
    Transient,
}

/// A failure, worded for an operator. It never holds a secret: it ends up in events and logs.
///
/// It is `Clone` because one failed write can be the result for many Services.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    code: Option<String>,
    retry_after: Option<Duration>,
}

impl Error {
    /// An error of the given kind. Include the cloud's error code and message in `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None, retry_after: None }
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unready`] error.
    pub fn unready(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unready, message)
    }

    /// An [`ErrorKind::Transient`] error.
    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    /// Records the cloud's error code, for programs. The message is unchanged.
    #[must_use]
    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        self.code = Some(code.into());
        self
    }

    /// Records how long the cloud asked us to wait.
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.retry_after = Some(delay);
        self
    }

    /// Puts the step that failed in front of the message.
    #[must_use]
    pub fn context(mut self, step: impl std::fmt::Display) -> Self {
        self.message = format!("{step}: {}", self.message);
        self
    }

    /// What the caller should do.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cloud's error code, if the cloud gave one.
    pub fn code(&self) -> Option<&str> {
        self.code.as_deref()
    }

    /// The minimum wait before a retry, if the cloud gave one.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}
