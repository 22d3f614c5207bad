//! The security group that we create for one load balancer.

mod plan;
mod write;

pub(super) use self::plan::{USERS_GROUPS, admit, attachable, create, deletion, find, remove};
pub(super) use self::write::{Write, apply};
