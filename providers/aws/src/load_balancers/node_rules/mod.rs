//! The rules in the Nodes' security groups that allow a load balancer's traffic.

mod plan;
mod request;

pub(super) use self::plan::{
    candidates, editable, for_classic, for_network, hosts_of, release, trusted,
};
pub(super) use self::request::{Request, balancer_of};
