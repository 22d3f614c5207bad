//! The token buckets of "Request throttling for the Amazon EC2 API" and of the same page for ELB.

use std::collections::BTreeMap;

use tokio::time::Instant;

/// The name of an action's bucket within its API, its size, and its refill rate per second.
fn bucket<'a>(api: &str, action: &'a str) -> (&'a str, f64, f64) {
    let reads = action.starts_with("Describe");
    if api == "ec2" {
        return match action {
            "DescribeInstanceTopology" => (action, 1.0, 1.0),
            "CreateVolume" | "DeleteVolume" | "CreateSnapshot" | "DeleteSnapshot" => {
                (action, 100.0, 5.0)
            }
            "CreateTags" | "DeleteTags" => (action, 100.0, 10.0),
            _ if reads => (action, 100.0, 20.0),
            _ => (action, 50.0, 5.0),
        };
    }
    match action {
        "CreateLoadBalancer"
        | "SetSubnets"
        | "AttachLoadBalancerToSubnets"
        | "DetachLoadBalancerFromSubnets" => ("resource-intensive", 10.0, 0.2),
        _ if action.to_lowercase().contains("register") => ("registration", 20.0, 4.0),
        _ if reads => ("non-mutating", 200.0, 50.0),
        _ => ("mutating", 20.0, 3.0),
    }
}

/// The tokens in each bucket, and when they were counted.
#[derive(Default)]
pub(super) struct Buckets(BTreeMap<(&'static str, String), (Instant, f64)>);

impl Buckets {
    /// Takes a token, if there is one.
    pub fn take(&mut self, api: &'static str, action: &str, now: Instant) -> bool {
        let (name, size, refill) = bucket(api, action);
        let (counted, tokens) = self.0.entry((api, name.into())).or_insert((now, size));
        *tokens = (*tokens + (now - *counted).as_secs_f64() * refill).min(size);
        *counted = now;
        // The sum of many refills may fall short by a rounding error.
        let has_token = *tokens >= 1.0 - 1e-9;
        if has_token {
            *tokens -= 1.0;
        }
        has_token
    }
}
