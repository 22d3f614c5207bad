//! Classic and network load balancers (CLB and NLB) for Services.
//!
//! | Module | Job |
//! |---|---|
//! | `spec` | Parses what a Service asks for |
//! | `observe` | Reads its resources from AWS |
//! | `recent_writes` | Corrects stale reads with this process's own writes |
//! | `plan` | Lists the remaining writes, in stages |
//! | `order` | Picks those that are safe now |
//! | `apply` | Turns a write into calls |
//! | `reconciler` | Connects them to the kit's driver |
//! | `external` | Adds what differs for the Services of aws-load-balancer-controller |

mod annotations;
mod apply;
mod attributes;
mod classic;
mod external;
mod groups;
mod health;
mod inspection;
mod limits;
mod members;
mod names;
mod network;
mod node_rules;
mod observe;
mod observed;
mod order;
mod own_group;
mod plan;
mod probe;
mod progress;
mod recent_writes;
mod reconciler;
mod report;
mod rule_writer;
mod spec;
mod standing;
mod steps;
mod subnets;

pub(crate) use self::annotations::ANNOTATIONS;
pub(crate) use self::health::TargetHealth;
pub(crate) use self::inspection::AwsInspector;
pub(crate) use self::reconciler::Balancers;
