//! Classic load balancers (CLB).

mod apply;
mod listeners;
mod model;
mod observe;
mod plan;

pub(super) use self::apply::apply;
pub(super) use self::model::{Classic, Write};
pub(super) use self::observe::{attributes, list, probe, tags};
pub(super) use self::plan::{delete, ensure, sync_members};
