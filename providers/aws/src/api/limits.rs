//! AWS's documented token buckets. EC2 has one for each action, and each ELB API has four.

use std::time::Duration;

use cloud_kit::Limit;

pub(super) struct Bucket {
    /// Its key in the throttle.
    pub key: String,
    pub limit: Limit,
    /// The time to refill one token.
    pub interval: Duration,
}

/// The bucket's name, its size, and its refill rate per minute.
fn documented<'a>(service: &str, operation: &'a str) -> (&'a str, u32, u32) {
    let reads = operation.starts_with("Describe");
    if service == "EC2" {
        return match operation {
            "DescribeInstanceTopology" => (operation, 1, 60),
            "CreateVolume" | "DeleteVolume" | "CreateSnapshot" | "DeleteSnapshot" => {
                (operation, 100, 300)
            }
            "CreateTags" | "DeleteTags" => (operation, 100, 600),
            _ if reads => (operation, 100, 1200),
            _ => (operation, 50, 300),
        };
    }
    match operation {
        "CreateLoadBalancer"
        | "SetSubnets"
        | "AttachLoadBalancerToSubnets"
        | "DetachLoadBalancerFromSubnets" => ("resource-intensive actions", 10, 12),
        _ if operation.starts_with("Register") || operation.starts_with("Deregister") => {
            ("registration actions", 20, 240)
        }
        _ if reads => ("non-mutating actions", 200, 3000),
        _ => ("mutating actions", 20, 180),
    }
}

impl Bucket {
    /// A tenth of the size is left unused, since calls do not arrive as evenly as they are sent.
    pub fn of(service: &str, operation: &str) -> Self {
        let (name, size, refill) = documented(service, operation);
        let minute = Duration::from_secs(60);
        Self {
            key: format!("{service} {name}"),
            limit: Limit::new(size - size / 10, refill, minute),
            interval: minute / refill,
        }
    }
}
