//! The security group that we make for one load balancer.

mod apply;
mod plan;

use cloud_api::Tags;

pub(super) use self::apply::apply;
pub(super) use self::plan::{attachable, find, remove};
use super::groups::Rules;

/// Each step names its group first.
pub(super) enum Step {
    Create { name: String, description: String, tags: Tags },
    Tag(String, Tags),
    Authorize(String, Rules),
    Revoke(String, Rules),
    Delete(String),
}
