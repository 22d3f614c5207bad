//! The fake account as a client or a user sees it.

use std::collections::BTreeSet;
use std::fmt::Write;

use tokio::time::Instant;

use super::account::{Account, Instance, LoadBalancer, NODE_GROUP, Rule};
use super::network::{TARGET, listener_arn};
use super::query::Query;
use crate::cloud::{Balancer, Listener};

pub(super) fn rule((protocol, port, _, source): &Rule) -> String {
    match protocol.as_str() {
        "-1" => format!("all from {source}"),
        _ => format!("{protocol} {port} from {source}"),
    }
}

fn lines<'a>(part: &'a str, settings: &'a Query) -> impl Iterator<Item = String> + 'a {
    settings.0.iter().map(move |(name, value)| format!("{part} {name}={value}"))
}

impl Account {
    /// The sources that `groups` admit to a port, other than the load balancer's own probes.
    fn admitted(&self, groups: &[String], protocol: &str, port: i32) -> BTreeSet<String> {
        let for_probes = |note: &String| note.starts_with("kubernetes.io/rule/nlb/health=");
        let rules = groups.iter().flat_map(|id| &self.groups[id].rules);
        let rules = rules.filter(|(_, note)| !note.as_ref().is_some_and(for_probes)).map(|r| r.0);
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
        let now = Instant::now();
        let active = lb.active_at.is_none_or(|moment| moment <= now);
        for (&port, settings) in &lb.listeners {
            let group = settings.get(TARGET).map(|arn| &self.target_groups[arn]);
            // Each target with its port, and whether it is past `initial`.
            let members: Vec<_> = match group {
                Some(group) => {
                    group.members.iter().map(|(key, &at)| (group.target(key), at <= now)).collect()
                }
                None => {
                    let port = settings.text("InstancePort").parse().unwrap();
                    lb.members.iter().map(|id| ((id.as_str(), port), true)).collect()
                }
            };
            let protocol = if settings.get("Protocol") == Some("UDP") { "udp" } else { "tcp" };
            let mut listener = Listener {
                sources: self.admitted(&lb.groups, protocol, port.into()),
                ..Listener::default()
            };
            for ((id, target_port), is_ready) in members {
                let instance = self.instances.get(id);
                let name = instance.map_or_else(|| id.to_owned(), Instance::name);
                // A Pod IP that the fake does not know is assumed to be in the Nodes' security
                // group.
                let groups = self
                    .host_of(id)
                    .map_or_else(|| vec![NODE_GROUP.into()], |it| it.groups.clone());
                // An NLB preserves the client IP, and a classic load balancer does not.
                let mut admitted = self.admitted(&groups, protocol, target_port.into());
                admitted.retain(|source| {
                    lb.groups.contains(source) || (group.is_some() && !source.starts_with("sg-"))
                });
                let has_ended = instance.is_some_and(|instance| instance.state == "terminated");
                let reached = active && is_ready && !admitted.is_empty() && !has_ended;
                listener.reachable.extend(reached.then(|| name.clone()));
                listener.members.insert(name);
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
            lines.extend(group.rules.keys().map(|found| format!("rule {} in {id}", rule(found))));
        }
        lines
    }

    fn tag_lines(&self, id: &str) -> impl Iterator<Item = String> {
        self.tags_of(id).into_iter().map(|(key, value)| format!("tag {key}={value}"))
    }

    fn balancer_lines(&self, name: &str, lb: &LoadBalancer) -> Vec<String> {
        let mut all = vec![format!("scheme {}", lb.scheme), format!("hostname {}", lb.hostname)];
        all.extend(lb.subnets.iter().map(|id| format!("subnet {id}")));
        all.extend(lb.groups.iter().map(|id| format!("group {}", self.groups[id].name)));
        all.extend(lb.members.iter().map(|id| format!("member {id}")));
        all.extend(lines("attribute", &lb.attributes).chain(lines("probe", &lb.probe)));
        all.extend(self.tag_lines(if lb.arn.is_empty() { name } else { &lb.arn }));
        all.extend(lines("setting", &lb.settings));
        for (port, arns) in &lb.certificates {
            all.extend(arns.iter().map(|arn| format!("listener {port} also has {arn}")));
        }
        for (port, attributes) in &lb.listener_attributes {
            all.extend(lines(&format!("listener {port} attribute"), attributes));
        }
        for mapping in &lb.mappings {
            all.extend(lines(&mapping.text("SubnetId"), mapping));
        }
        for (&port, listener) in &lb.listeners {
            all.extend(lines(&format!("listener {port}"), listener));
            let arn = listener_arn(lb, port);
            all.extend(self.tag_lines(&arn).map(|tag| format!("listener {port} {tag}")));
        }
        for (part, policies) in
            [("listener", &lb.listener_policies), ("backend", &lb.backend_policies)]
        {
            for (port, names) in policies {
                all.extend(names.iter().map(|name| format!("{part} {port} policy {name}")));
            }
        }
        all
    }

    pub(super) fn snapshot(&self) -> BTreeSet<String> {
        let mut all = BTreeSet::new();
        let mut add = |kind: &str, name: &str, lines: Vec<String>| {
            all.extend(lines.iter().map(|line| format!("{kind} {name}: {line}")));
        };
        for (name, lb) in self.balancers() {
            add(
                if lb.arn.is_empty() { "classic" } else { "network" },
                name,
                self.balancer_lines(name, lb),
            );
        }
        for (arn, group) in &self.target_groups {
            let settings =
                lines("setting", &group.settings).chain(lines("attribute", &group.attributes));
            let members = group.members.keys().map(|id| format!("member {id}"));
            let name = group.settings.text("TargetGroupName");
            add("targets", &name, settings.chain(members).chain(self.tag_lines(arn)).collect());
        }
        for (id, group) in &self.groups {
            let rules = group.rules.iter().map(|(found, note)| match note {
                Some(note) => format!("{} ({note})", rule(found)),
                None => rule(found),
            });
            let description = format!("description {}", group.description);
            add(
                "group",
                &group.name,
                rules.chain([description]).chain(self.tag_lines(id)).collect(),
            );
        }
        for (id, routes) in &self.routes {
            add("table", id, routes.iter().map(|(cidr, to)| format!("{cidr} to {to}")).collect());
        }
        all
    }

    pub(super) fn describe(&self) -> String {
        let mut text = String::new();
        for (name, lb) in self.balancers() {
            let (kind, id) =
                if lb.arn.is_empty() { ("classic", name) } else { ("network", &lb.arn) };
            let keys = ["kubernetes.io/service-name", "service.k8s.aws/stack"];
            let service = self.tags_of(id).into_iter().find(|tag| keys.contains(&&*tag.0));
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
