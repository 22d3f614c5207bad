//! The fake account as a client or a person finds it.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::account::{Account, LoadBalancer};
use super::network::TARGET;
use crate::cloud::{Balancer, Listener};

impl Account {
    /// The sources that `groups` admit to a port.
    fn admitted(&self, groups: &[String], protocol: &str, port: i32) -> BTreeSet<String> {
        let rules = groups.iter().flat_map(|id| self.groups[id].rules.keys());
        let open = rules.filter(|(p, from, to, _)| {
            p == "-1" || (p == protocol && (*from..=*to).contains(&port))
        });
        open.map(|rule| rule.3.clone()).collect()
    }

    pub(super) fn view(&self, lb: &LoadBalancer) -> Balancer {
        let mut balancer = Balancer {
            address: lb.hostname.clone(),
            internal: lb.scheme == "internal",
            ..Balancer::default()
        };
        for (&port, settings) in &lb.listeners {
            let group = settings.get(TARGET).map(|arn| &self.target_groups[arn]);
            let (members, node_port) = match group {
                Some(group) => (&group.members, group.settings.text("Port")),
                None => (&lb.members, settings.text("InstancePort")),
            };
            let protocol = if settings.get("Protocol") == Some("UDP") { "udp" } else { "tcp" };
            let mut listener = Listener {
                sources: self.admitted(&lb.groups, protocol, port.into()),
                ..Listener::default()
            };
            for instance in members.iter().map(|id| &self.instances[id]) {
                // A network load balancer passes on the client's address, and a classic one does not.
                let mut admitted =
                    self.admitted(&instance.groups, protocol, node_port.parse().unwrap());
                admitted.retain(|source| {
                    lb.groups.contains(source) || (group.is_some() && source.contains('/'))
                });
                listener.members.insert(instance.name());
                listener.reachable.extend((!admitted.is_empty()).then(|| instance.name()));
                if lb.groups.is_empty() {
                    listener.sources.extend(admitted);
                }
            }
            balancer.listeners.insert(port, listener);
        }
        balancer
    }

    pub(super) fn leftovers(&self) -> Vec<String> {
        let mut lines: Vec<_> =
            self.balancers().map(|(name, _)| format!("load balancer {name}")).collect();
        lines.extend(self.target_groups.keys().cloned());
        for (id, group) in &self.groups {
            lines.extend(
                group.name.starts_with("k8s-").then(|| format!("security group {}", group.name)),
            );
            lines.extend(group.rules.keys().map(|rule| format!("rule {rule:?} in {id}")));
        }
        lines
    }

    pub(super) fn describe(&self) -> String {
        let mut text = String::new();
        for (name, lb) in self.balancers() {
            let (kind, id) =
                if lb.arn.is_empty() { ("classic", name) } else { ("network", &lb.arn) };
            let service =
                self.tags_of(id).into_iter().find(|tag| tag.0 == "kubernetes.io/service-name");
            let service = service.unwrap_or_default().1;
            writeln!(text, "{service}: {} {kind} load balancer {}", lb.scheme, lb.hostname)
                .unwrap();
            for (port, Listener { members, reachable, sources }) in self.view(lb).listeners {
                let (reached, all, from) =
                    (reachable.len(), members.len(), Vec::from_iter(sources).join(", "));
                writeln!(text, "  port {port} from {from} reaches {reached} of {all} nodes")
                    .unwrap();
            }
            for id in &lb.subnets {
                let tags: Vec<_> =
                    self.tags_of(id).iter().map(|(key, value)| format!("{key}={value}")).collect();
                writeln!(text, "  {id} in {}: {}", self.subnets[id].zone, tags.join(", ")).unwrap();
            }
        }
        text
    }
}
