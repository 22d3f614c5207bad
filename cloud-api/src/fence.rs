//! Fencing: stops a process that has lost the leader election from writing.

use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

/// Says whether this process may write to the cloud right now.
///
/// A leader that was frozen may resume after another replica took over, with work half done and
/// before any of its timers fire. So a provider calls [`Fence::check`] right before each write,
/// including each retry. The default fence is always open.
#[derive(Clone)]
pub struct Fence(Arc<dyn Fn() -> bool + Send + Sync>);

impl Fence {
    /// A fence that is open while `is_open` says so.
    pub fn new(is_open: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(is_open))
    }

    /// Succeeds if a write may be sent now.
    ///
    /// # Errors
    ///
    /// If this process is not the leader, or is read-only.
    pub fn check(&self) -> Result<()> {
        if (self.0)() { Ok(()) } else { Err(Error::transient("this process may not write now")) }
    }
}

impl Default for Fence {
    fn default() -> Self {
        Self::new(|| true)
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fence")
    }
}
