//! Network load balancers (NLB).

mod apply;
mod instance_targets;
mod ip_targets;
mod listeners;
mod model;
mod observe;
mod placement;
mod plan;
mod target_groups;

pub(super) use self::apply::apply;
pub(super) use self::ip_targets::target_ports;
pub(super) use self::model::{Network, TargetGroup, Write};
pub(super) use self::observe::{
    attributes, list, list_all, list_target_groups, listeners, tags, target_attributes,
    target_groups_of, targets,
};
pub(super) use self::plan::{delete, ensure, sync_members};
pub(super) use self::target_groups::{has_ipv6_targets, of_service};
