//! The fake's load balancers, security groups and routes, for a data plane.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use tokio::time::Instant;

use super::MockAws;
use super::account::{Account, Draining, LoadBalancer};
use super::network::TARGET;
use super::query::Query;
use crate::forwarding::{
    Backend, BackendState, Delivery, Firewall, FirewallRule, Frontend, HealthCheck, MockNetwork,
};

fn number<T: std::str::FromStr>(settings: &Query, name: &str) -> T {
    settings.text(name).parse().unwrap_or_else(|_| panic!("{name} is not a number"))
}

/// Parses a health check target such as `TCP:30080` or `HTTP:10256/healthz`.
fn classic_health_check(probe: &Query) -> HealthCheck {
    let target = probe.text("Target");
    let (_, rest) = target.split_once(':').unwrap();
    let (port, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    HealthCheck {
        port: port.parse().unwrap(),
        path: (!path.is_empty()).then(|| path.into()),
        highest_status: 200,
        interval: Duration::from_secs(number(probe, "Interval")),
        timeout: Duration::from_secs(number(probe, "Timeout")),
        healthy_threshold: number(probe, "HealthyThreshold"),
        unhealthy_threshold: number(probe, "UnhealthyThreshold"),
    }
}

fn nlb_health_check(settings: &Query, traffic_port: u16) -> HealthCheck {
    let on_traffic_port = settings.get("HealthCheckPort") == Some("traffic-port");
    let is_http = settings.get("HealthCheckProtocol") != Some("TCP");
    HealthCheck {
        port: if on_traffic_port { traffic_port } else { number(settings, "HealthCheckPort") },
        path: is_http.then(|| settings.get("HealthCheckPath").unwrap_or("/").into()),
        highest_status: 399,
        interval: Duration::from_secs(number(settings, "HealthCheckIntervalSeconds")),
        timeout: Duration::from_secs(number(settings, "HealthCheckTimeoutSeconds")),
        healthy_threshold: number(settings, "HealthyThresholdCount"),
        unhealthy_threshold: number(settings, "UnhealthyThresholdCount"),
    }
}

fn leaving(
    draining: &BTreeMap<String, Draining>,
    now: Instant,
) -> impl Iterator<Item = (&String, BackendState)> {
    let listed = draining
        .iter()
        .filter(move |(_, until)| now < until.listed_until.max(until.receives_until));
    listed.map(move |(id, until)| {
        let receives = now < until.receives_until;
        (id, if receives { BackendState::Deregistering } else { BackendState::Draining })
    })
}

impl Account {
    /// The ranges and groups that `groups` admit to a TCP port.
    fn tcp_sources<'a>(&'a self, groups: &'a [String], port: u16) -> impl Iterator<Item = &'a str> {
        let rules = groups.iter().flat_map(|id| self.groups[id].rules.keys());
        let open = rules.filter(move |(protocol, from, to, _)| {
            protocol == "-1" || (protocol == "tcp" && (*from..=*to).contains(&port.into()))
        });
        open.map(|(.., source)| source.as_str())
    }

    fn firewall(&self, groups: &[String], port: u16) -> Firewall {
        let ranges = self.tcp_sources(groups, port).filter_map(|source| source.parse().ok());
        ranges.map(FirewallRule::allow).collect()
    }

    /// Whether `groups` admit what the load balancer sends from each of its own addresses.
    fn admits_balancer(&self, groups: &[String], port: u16, lb: &LoadBalancer) -> bool {
        let ranges = self.firewall(groups, port);
        let covered = |id: &String| {
            let subnet: Ipv4Net = self.subnets[id].cidr.parse().unwrap();
            ranges.iter().any(|rule| rule.source.contains(&subnet))
        };
        self.admits_group_of(groups, port, lb) || lb.subnets.iter().all(covered)
    }

    fn admits_group_of(&self, groups: &[String], port: u16, lb: &LoadBalancer) -> bool {
        self.tcp_sources(groups, port).any(|source| lb.groups.iter().any(|id| id == source))
    }

    /// None for an instance in a zone where the load balancer has no subnet.
    fn backend(
        &self,
        lb: &LoadBalancer,
        frontend: &Frontend,
        id: &str,
        state: BackendState,
    ) -> Option<Backend> {
        let id = id.split(' ').next()?;
        let instance = self.host_of(id)?;
        // An address outside of the subnets gets traffic from every zone.
        let ip = id.parse().ok().or_else(|| {
            lb.subnets.iter().find(|subnet| self.subnets[*subnet].zone == instance.zone)?;
            instance.ip.parse().ok()
        })?;
        let groups = &instance.groups;
        let firewall = match frontend.delivery {
            Delivery::Proxied(port) if self.admits_balancer(groups, port, lb) => {
                vec![FirewallRule::allow_all()]
            }
            Delivery::Translated(port) if self.admits_group_of(groups, port, lb) => {
                vec![FirewallRule::allow_all()]
            }
            Delivery::Translated(port) => self.firewall(groups, port),
            _ => Firewall::new(),
        };
        let admits_probe = self.admits_balancer(groups, frontend.health_check.port, lb);
        Some(Backend { ip, state, firewall, admits_probe })
    }

    fn frontend(&self, lb: &LoadBalancer, port: u16, listener: &Query, now: Instant) -> Frontend {
        let group = listener.get(TARGET).map(|arn| &self.target_groups[arn]);
        let (delivery, health_check) = match group {
            Some(group) => {
                // A frontend has one port for all of its backends.
                let first = group.members.keys().chain(group.draining.keys()).next();
                let port = first.map_or(number(&group.settings, "Port"), |key| group.target(key).1);
                let preserves = group.attributes.get("preserve_client_ip.enabled") == Some("true");
                let delivery = if preserves { Delivery::Translated } else { Delivery::Proxied };
                (delivery(port), nlb_health_check(&group.settings, port))
            }
            None => (
                Delivery::Proxied(number(listener, "InstancePort")),
                classic_health_check(&lb.probe),
            ),
        };
        let members: Vec<_> = match group {
            Some(group) => {
                let registered = group.members.iter().map(|(id, &initial_until)| {
                    let ready = initial_until <= now;
                    (id, if ready { BackendState::InService } else { BackendState::Standby })
                });
                registered.chain(leaving(&group.draining, now)).collect()
            }
            None => {
                let registered = lb.members.iter().map(|id| (id, BackendState::InService));
                registered.chain(leaving(&lb.draining, now)).collect()
            }
        };
        let unguarded = group.is_some() && lb.groups.is_empty();
        let mut frontend = Frontend {
            address: lb.hostname.clone(),
            port,
            internal: lb.scheme == "internal",
            firewall: if unguarded {
                vec![FirewallRule::allow_all()]
            } else {
                self.firewall(&lb.groups, port)
            },
            delivery,
            source_affinity: group
                .is_some_and(|group| group.attributes.get("stickiness.enabled") == Some("true")),
            fails_open: group.is_some(),
            health_check,
            backends: Vec::new(),
            keeps_connections: false,
        };
        let backends =
            members.into_iter().filter_map(|(id, state)| self.backend(lb, &frontend, id, state));
        frontend.backends = backends.collect();
        frontend
    }
}

impl MockNetwork for MockAws {
    fn network(&self) -> Ipv4Net {
        "10.0.0.0/16".parse().unwrap()
    }

    fn frontends(&self) -> Vec<Frontend> {
        let account = &self.wire.state().account;
        let now = Instant::now();
        let mut frontends = Vec::new();
        for (_, lb) in account.balancers() {
            if lb.active_at.is_some_and(|moment| now < moment) {
                continue;
            }
            let tcp = lb.listeners.iter().filter(|(_, l)| l.get("Protocol") != Some("UDP"));
            frontends
                .extend(tcp.map(|(&port, listener)| account.frontend(lb, port, listener, now)));
        }
        frontends
    }

    /// An instance whose source/destination check is on drops what is routed to it.
    fn next_hops(&self) -> BTreeMap<Ipv4Net, Ipv4Addr> {
        let account = &self.wire.state().account;
        let hop = |(range, id): (&String, &String)| {
            let instance = Some(&account.instances[id]).filter(|i| !i.checks_source)?;
            Some((range.parse().ok()?, instance.ip.parse().unwrap()))
        };
        account.routes.values().flatten().filter_map(hop).collect()
    }
}
