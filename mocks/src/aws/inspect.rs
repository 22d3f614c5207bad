//! Lets the fault search inspect and tamper with the fake account.

use std::collections::BTreeMap;

use ipnet::IpNet;
use tokio::time::Instant;

use super::MockAws;
use super::account::{Account, LoadBalancer, NODE_GROUP, TargetGroup, VPC};
use super::classic::settings;
use super::network::TARGET;
use super::query::Query;
use crate::cloud::{Balancer, MockCloud};
use crate::inspect::{Facts, Inspect, Paging, STRANGER, Tampering};

const OFFICE: &str = "198.51.100.0/24";

/// A copy of the account.
pub struct Saved(Account);

impl MockAws {
    /// The attributes of the target group behind each listener of a network load balancer.
    pub fn target_attributes(&self, uid: &str) -> Vec<BTreeMap<String, String>> {
        let account = &self.wire.state().account;
        let listeners =
            account.network.get(&account.balancer_name(uid)).map(|lb| lb.listeners.values());
        let group = |listener: &Query| &account.target_groups[&listener.text(TARGET)];
        listeners.into_iter().flatten().map(|l| group(l).attributes.0.clone()).collect()
    }
}

impl Account {
    /// A saved account's deadlines are from another clock, on which its slow states had ended.
    fn end_slow_states(&mut self, now: Instant) {
        self.network.values_mut().for_each(|lb| lb.active_at = None);
        for group in self.target_groups.values_mut() {
            group.members.values_mut().for_each(|healthy_at| *healthy_at = now);
            group.draining.clear();
        }
    }

    /// A target group's name has a hash of the health check that it was created with, which can
    /// differ between histories of the same Service. So its protocol and port replace the hash.
    fn target_group_name(&self, arn: &str) -> String {
        let settings = &self.target_groups[arn].settings;
        if let Some(resource) = self.resource_tag(arn) {
            let is_twin = |other: &&String| {
                *other < &arn.to_owned() && self.resource_tag(other) == Some(resource.clone())
            };
            let twins = "+".repeat(self.target_groups.keys().filter(is_twin).count());
            return format!("{resource}{twins}");
        }
        let name = settings.text("TargetGroupName");
        let prefix = name.rsplit_once('-').map_or(&*name, |(prefix, _)| prefix);
        let same = |(other, group): &(&String, &TargetGroup)| {
            let alike =
                ["Protocol", "Port"].iter().all(|key| group.settings.get(key) == settings.get(key));
            alike
                && group.settings.text("TargetGroupName").starts_with(&format!("{prefix}-"))
                && other.as_str() < arn
        };
        // A duplicate target group must show up as a separate fact.
        let twins = "+".repeat(self.target_groups.iter().filter(same).count());
        format!("{prefix}-{}{}{twins}", settings.text("Protocol"), settings.text("Port"))
    }

    /// The tags by which aws-load-balancer-controller identifies a target group and its cluster.
    fn resource_tag(&self, arn: &str) -> Option<String> {
        let tags: BTreeMap<_, _> = self.tags_of(arn).into_iter().collect();
        Some(format!(
            "{} of {}",
            tags.get("service.k8s.aws/resource")?,
            tags.get("elbv2.k8s.aws/cluster")?
        ))
    }

    fn name_of(&self, id: &str) -> String {
        match self.groups.get(id) {
            Some(group) => group.name.clone(),
            None if id.contains(":targetgroup/") => self.target_group_name(id),
            None => id.into(),
        }
    }

    fn facts(&self) -> Facts {
        let mut facts = Facts::new();
        let mut say = |subject: String, id: &str, details: Vec<String>| {
            let tags = self.tags_of(id).into_iter().map(|(k, v)| format!("tag {k}={v}"));
            let details = details.into_iter().chain(tags).chain(["exists".into()]);
            facts.extend(details.map(|detail| format!("{subject}: {detail}")));
        };
        for (id, instance) in self.instances.iter().filter(|(_, i)| i.state != "terminated") {
            let groups = instance.groups.iter().map(|id| format!("in {}", self.name_of(id)));
            let check = format!("checks sources {}", instance.checks_source);
            say(format!("instance {id}"), id, groups.chain([check]).collect());
        }
        for (id, group) in &self.groups {
            let rules = group.rules.iter().map(|((protocol, from, to, source), note)| {
                format!("admits {protocol} {from}-{to} from {} {note:?}", self.name_of(source))
            });
            say(format!("group {}", group.name), id, rules.collect());
        }
        for (id, table) in &self.routes {
            let routes = table.iter().map(|(cidr, to)| format!("{cidr} to {to}"));
            say(format!("route table {id}"), id, routes.collect());
        }
        for (name, lb) in self.balancers() {
            let (kind, id) =
                if lb.arn.is_empty() { ("classic", name) } else { ("network", &lb.arn) };
            say(format!("{kind} {name}"), id, self.details(lb));
        }
        for (arn, group) in &self.target_groups {
            // Such a target group keeps the port it was created with. Only its targets' ports
            // matter.
            let has_idle_port = self.resource_tag(arn).is_some();
            let counts = |key: &str| key != "TargetGroupName" && !(key == "Port" && has_idle_port);
            let pairs =
                group.settings.0.iter().filter(|(key, _)| counts(key)).chain(&group.attributes.0);
            let members = group.members.keys().map(|key| format!("{:?}", group.target(key)));
            let details = pairs.map(|(k, v)| format!("{k}={v}")).chain(members);
            say(format!("target group {}", self.name_of(arn)), arn, details.collect());
        }
        facts
    }

    fn details(&self, lb: &LoadBalancer) -> Vec<String> {
        let mut details = vec![lb.scheme.clone()];
        details.extend(lb.subnets.iter().chain(&lb.members).chain(lb.policies.keys()).cloned());
        details.extend(lb.groups.iter().map(|id| format!("in {}", self.name_of(id))));
        let pairs = lb.attributes.0.iter().chain(&lb.probe.0).chain(&lb.settings.0);
        details.extend(pairs.map(|(k, v)| format!("{k}={v}")));
        for (port, listener) in &lb.listeners {
            // The default certificate is served whether or not it was added too.
            let added = lb.certificates.get(port).into_iter().flatten();
            let added = added.filter(|arn| listener.0.values().all(|value| value != *arn));
            details.extend(added.map(|arn| format!("listener {port} also has {arn}")));
            let of_the_call = ["Action", "Version", "Tags", "ListenerArn", "LoadBalancerArn"];
            let kept = |name: &String| !of_the_call.iter().any(|call| name.starts_with(call));
            let pairs = listener.0.iter().filter(|(name, _)| kept(name));
            details.extend(pairs.map(|(k, v)| format!("listener {port} {k}={}", self.name_of(v))));
        }
        let bound = lb.listener_policies.iter().chain(&lb.backend_policies);
        details.extend(bound.map(|(port, names)| format!("port {port} has {names:?}")));
        details
    }

    fn make_group(&mut self, name: &str, tags: &[(&str, &str)]) -> String {
        let q = settings(&[("GroupName", name), ("GroupDescription", name), ("VpcId", VPC)]);
        let made = self.ec2("CreateSecurityGroup", &q, Instant::now()).expect("the group is new");
        let id = made["groupId"].as_str().unwrap();
        self.tag(id, tags);
        id.into()
    }

    fn admit(&mut self, group: &str, port: i32, source: &str, note: Option<String>) {
        let rule = ("tcp".into(), port, port, source.into());
        self.groups.get_mut(group).unwrap().rules.insert(rule, note);
    }

    fn make_target_group(&mut self, name: &str) -> String {
        let q = settings(&[("Name", name), ("Port", "29000"), ("Protocol", "TCP"), ("VpcId", VPC)]);
        let made =
            self.elbv2("CreateTargetGroup", &q, Instant::now()).expect("the target group is valid");
        made["TargetGroups"][0]["TargetGroupArn"].as_str().unwrap().into()
    }

    /// The security groups whose rules decide which clients may reach the load balancer.
    fn firewalls(lb: &LoadBalancer) -> Vec<String> {
        if lb.groups.is_empty() { vec![NODE_GROUP.into()] } else { lb.groups.clone() }
    }

    fn tamper(&mut self, name: &str, tampering: Tampering) -> Option<()> {
        let lb = self.classic.get_mut(name).or(self.network.get_mut(name));
        match tampering {
            Tampering::DropListeners => lb?.listeners.clear(),
            Tampering::DropMembers => {
                let lb = lb?;
                lb.members.clear();
                for arn in lb.listeners.values().filter_map(|listener| listener.get(TARGET)) {
                    self.target_groups.get_mut(arn)?.members.clear();
                }
            }
            Tampering::Close | Tampering::Open => {
                for id in Self::firewalls(lb?) {
                    let rules = &mut self.groups.get_mut(&id)?.rules;
                    let client = format!("kubernetes.io/rule/nlb/client={name}");
                    let mut found = rules.clone();
                    found.retain(|rule, note| {
                        rule.0 == "tcp" && (id != NODE_GROUP || note.as_ref() == Some(&client))
                    });
                    for (mut rule, note) in found {
                        rules.remove(&rule);
                        rule.3 = "0.0.0.0/0".into();
                        rules.extend((tampering == Tampering::Open).then_some((rule, note)));
                    }
                }
            }
            Tampering::Litter => drop(self.make_target_group(name)),
            Tampering::HarmStranger => {
                self.groups.get_mut(NODE_GROUP)?.rules.retain(|rule, _| rule.3 != OFFICE)
            }
            Tampering::DropRoutes => {
                self.routes.get_mut("rtb-private")?.retain(|cidr, _| !cidr.starts_with("10.244."))
            }
        }
        Some(())
    }
}

impl Inspect for MockAws {
    type Saved = Saved;

    fn save(&self) -> Saved {
        Saved(self.wire.state().account.clone())
    }

    fn restore(&self, saved: &Saved) {
        let mut fake = self.wire.state();
        let slow_states = fake.account.slow_states;
        fake.account = saved.0.clone();
        fake.account.slow_states = slow_states;
        fake.account.end_slow_states(Instant::now());
        fake.history.clear();
    }

    fn facts(&self) -> Facts {
        self.wire.state().account.facts()
    }

    fn fronts(&self, uid: &str) -> Vec<Balancer> {
        self.balancer(uid).into_iter().collect()
    }

    fn probe_range(&self) -> Option<IpNet> {
        "10.0.0.0/16".parse().ok()
    }

    fn plant(&self) {
        let machine = self.launch();
        let instance = super::instance_id(&machine);
        let account = &mut self.wire.state().account;
        let tags = [
            ("kubernetes.io/cluster/staging", "owned"),
            ("kubernetes.io/service-name", "default/web"),
        ];
        account.tags.remove(instance);
        account.tag(instance, &tags[..1]);
        let group = account.make_group(&format!("k8s-elb-{STRANGER}"), &tags);
        account.admit(&group, 80, "0.0.0.0/0", None);
        let classic = LoadBalancer {
            scheme: "internet-facing".into(),
            subnets: vec!["subnet-0000".into()],
            groups: vec![group.clone()],
            members: [instance.into()].into(),
            ..LoadBalancer::default()
        };
        account.classic.insert(STRANGER.into(), classic);
        account.tag(STRANGER, &tags);
        let target = account.make_target_group("k8s-default-web-5747a9e000");
        account.tag(&target, &tags);
        let network = LoadBalancer {
            arn: target
                .replace("targetgroup/k8s-default-web-5747a9e000", "loadbalancer/net/theirs"),
            scheme: "internal".into(),
            subnets: vec!["subnet-0000".into()],
            listeners: [(80, settings(&[("Protocol", "TCP"), (TARGET, &target)]))].into(),
            ..LoadBalancer::default()
        };
        account.network.insert("theirs".into(), network);
        account.make_target_group("k8s-default-webshop-5747a9e000");
        let stack = [
            ("elbv2.k8s.aws/cluster", "staging"),
            ("service.k8s.aws/stack", "default/api"),
            ("service.k8s.aws/resource", "default/api:80"),
        ];
        let target = account.make_target_group("k8s-default-api-5747a9e001");
        account.tag(&target, &stack);
        account.make_group("k8s-default-api-5747a9e002", &stack);
        account.make_group(
            "k8s-traffic-staging-5747a9e003",
            &[stack[0], ("elbv2.k8s.aws/resource", "backend-sg")],
        );

        account.admit(NODE_GROUP, 22, OFFICE, None);
        let client = Some(format!("kubernetes.io/rule/nlb/client={STRANGER}"));
        account.admit(NODE_GROUP, 29000, "0.0.0.0/0", client);
        let nodes = &mut account.groups.get_mut(NODE_GROUP).unwrap().rules;
        nodes.insert(("-1".into(), -1, -1, group), None);
        let mtu = Some("kubernetes.io/rule/nlb/mtu".into());
        nodes.insert(("icmp".into(), 3, 4, "0.0.0.0/0".into()), mtu);
        let table = account.routes.get_mut("rtb-private").unwrap();
        table.extend(["10.245.0.0/24", "10.240.0.0/12"].map(|to| (to.into(), instance.into())));
    }

    fn tamper(&self, uid: &str, tampering: Tampering) {
        self.wire.state().change(|account| account.tamper(&account.balancer_name(uid), tampering));
    }

    fn set_paging(&self, paging: Paging) {
        self.set_page_size(paging.size(1000));
    }
}
