//! The target health that classic load balancers and NLBs report, and how long a target drains.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::MockAws;
use super::account::{Account, Draining, LoadBalancer};
use super::query::{Answer, Query};
use crate::cloud::Probe;
use crate::harsh::Harshness;

/// For how long an NLB sends new connections to a target that has been deregistered.
const NLB_PROPAGATION: Duration = Duration::from_secs(120);

impl Account {
    /// Scales a real duration down in proportion to `slow_states`. If that is zero, it is not
    /// scaled.
    fn scaled(&self, real: Duration) -> Duration {
        if self.slow_states.is_zero() {
            return real;
        }
        real.mul_f64(self.slow_states.div_duration_f64(Harshness::SEARCH.slow_states))
    }

    fn timeout(&self, attributes: &Query, name: &str) -> Duration {
        self.scaled(Duration::from_secs(attributes.text(name).parse().unwrap()))
    }

    /// The draining state of a target that is deregistered now from a group with these attributes.
    pub(super) fn draining_target(&self, attributes: &Query, now: Instant) -> Draining {
        Draining {
            receives_until: now + self.scaled(NLB_PROPAGATION),
            listed_until: now + self.timeout(attributes, "deregistration_delay.timeout_seconds"),
        }
    }

    /// The same for an instance of a classic load balancer with these attributes.
    pub(super) fn draining_instance(&self, attributes: &Query, now: Instant) -> Draining {
        let mut listed_until = now;
        if attributes.get("ConnectionDraining.Enabled") == Some("true") {
            listed_until += self.timeout(attributes, "ConnectionDraining.Timeout");
        }
        Draining { receives_until: now, listed_until }
    }

    fn passes(&self, id: &str, port: &str) -> bool {
        let ip = self.instances.get(id).map_or(id, |instance| &instance.ip);
        self.probes.get(ip, port.parse().unwrap()) == Probe::Passes
    }

    /// An NLB gives one reason for every failed health check.
    pub(super) fn target_health(&mut self, q: &Query, now: Instant) -> Answer {
        let group = self.group(q)?.clone();
        let arn = q.text("TargetGroupArn");
        let unused = self.probes_attached_only && self.user_of(&arn).is_none();
        let probe_port = |port: u16| {
            group.settings.text("HealthCheckPort").replace("traffic-port", &port.to_string())
        };
        let members = group.members.iter().map(|(key, &healthy_at)| {
            let (id, port) = group.target(key);
            let health = if unused {
                ("unused", Some("Target.NotInUse"))
            } else if self.instances.get(id).is_some_and(|instance| instance.state != "running") {
                ("unused", Some("Target.InvalidState"))
            } else if !self.slow_states.is_zero() && !self.has_come(healthy_at, &arn, now) {
                ("initial", Some("Elb.RegistrationInProgress"))
            } else if self.passes(id, &probe_port(port)) {
                ("healthy", None)
            } else {
                ("unhealthy", Some("Target.FailedHealthChecks"))
            };
            (key, health)
        });
        let draining = group.draining.iter();
        let draining =
            draining.filter(|(_, target)| !self.has_come(target.listed_until, &arn, now));
        let draining = draining.map(|(key, _)| {
            let (id, port) = group.target(key);
            let lingers =
                group.attributes.get(super::target_groups::ENDS_UNHEALTHY) == Some("false");
            if lingers && !self.passes(id, &probe_port(port)) {
                (key, ("unhealthy.draining", Some("Target.FailedHealthChecks")))
            } else {
                (key, ("draining", Some("Target.DeregistrationInProgress")))
            }
        });
        let targets = members.chain(draining).map(|(key, (state, reason))| {
            let (id, port) = group.target(key);
            json!({"Target": {"Id": id, "Port": port}, "HealthCheckPort": probe_port(port),
                "TargetHealth": {"State": state, "Reason": reason}})
        });
        Ok(json!({"TargetHealthDescriptions": targets.collect::<Vec<_>>()}))
    }

    /// A draining instance is still `InService`. Only its description shows that it is draining.
    pub(super) fn instance_health(&self, lb: &LoadBalancer, now: Instant) -> Value {
        let target = lb.probe.text("Target");
        let port = target.split([':', '/']).nth(1).unwrap();
        let members = lb.members.iter().map(|id| {
            let health = if self.instances[id].state != "running" {
                ("OutOfService", "Instance", "Instance is in stopped state.")
            } else if self.passes(id, port) {
                ("InService", "N/A", "N/A")
            } else {
                let why = "Instance has failed at least the UnhealthyThreshold number of health \
                           checks consecutively.";
                ("OutOfService", "Instance", why)
            };
            (id, health)
        });
        let draining = lb.draining.iter().filter(|(_, instance)| instance.listed_until > now);
        let leaving = ("InService", "N/A", "Instance deregistration currently in progress.");
        let states = members.chain(draining.map(|(id, _)| (id, leaving)));
        let states = states.map(|(id, (state, code, description))| {
            json!({"InstanceId": id, "State": state, "ReasonCode": code, "Description": description})
        });
        json!({"InstanceStates": states.collect::<Vec<_>>()})
    }
}

impl MockAws {
    /// The deregistered targets that an NLB may still send traffic to.
    pub fn draining(&self) -> Vec<String> {
        let (fake, now) = (self.wire.state(), Instant::now());
        let all = fake.account.target_groups.values().flat_map(|group| &group.draining);
        let open = all.filter(|(_, target)| target.listed_until.max(target.receives_until) > now);
        open.map(|(id, _)| id.clone()).collect()
    }
}
