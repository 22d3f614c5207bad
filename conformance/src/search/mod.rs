//! Searches for a fault that breaks one of the invariants of `docs/guarantees.md`.

mod crash;
mod process;
mod violation;

use std::time::Duration;

pub use self::crash::{Tally, Trial, crash_points, try_crash_points};
pub use self::violation::Violation;

/// How long reads lag behind writes during a search.
pub const LAG: Duration = Duration::from_secs(2);
