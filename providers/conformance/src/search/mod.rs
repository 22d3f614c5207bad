//! Searches for a fault that breaks one of the invariants of `docs/guarantees.md`.

mod activity;
mod api;
mod controllers;
mod crash;
pub(crate) mod exemptions;
mod history;
mod judge;
mod layout;
mod pods;
mod process;
pub mod sabotage;
mod scenario;
pub mod scenarios;
mod seeds;
mod traffic;
mod violation;
pub mod volumes;
mod world;

use std::time::Duration;

pub use self::crash::{Tally, Trial, crash_points, try_crash_points};
pub use self::history::Flavour;
pub use self::layout::Layout;
pub use self::scenario::Scenario;
pub use self::seeds::{histories, histories_of, replay};
pub use self::violation::Violation;
pub use self::world::{Target, World};

/// How long reads lag behind writes during the searches of disks and shares.
pub const LAG: Duration = Duration::from_secs(2);
