//! The API of classic load balancers.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, REGION, VPC};
use super::query::{Answer, Problem, Query, refused, require};

pub(super) fn settings(pairs: &[(&str, &str)]) -> Query {
    Query(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
}

pub(super) fn key_values(pairs: impl IntoIterator<Item = (String, String)>) -> Value {
    pairs.into_iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect()
}

impl Account {
    pub(super) fn check_placement(&self, lb: &LoadBalancer) -> Answer<()> {
        require(!lb.subnets.is_empty(), "InvalidConfigurationRequest", "a subnet is required")?;
        require(lb.groups.len() <= 5, "InvalidConfigurationRequest", "too many security groups")?;
        let mut zones = BTreeSet::new();
        for id in &lb.subnets {
            let subnet = self.subnets.get(id).ok_or_else(|| refused("SubnetNotFound", id))?;
            require(
                zones.insert(subnet.zone),
                "InvalidConfigurationRequest",
                "two subnets in one zone",
            )?;
            require(!subnet.on_outpost, "InvalidSubnet", format!("{id} is on an Outpost"))?;
        }
        lb.groups
            .iter()
            .try_for_each(|id| require(self.groups.contains_key(id), "InvalidSecurityGroup", id))
    }

    /// A load balancer needs free IP addresses in each subnet that it is added to.
    pub(super) fn check_room(&self, subnets: &[String]) -> Answer<()> {
        subnets.iter().try_for_each(|id| {
            let full = self.subnets.get(id).is_some_and(|subnet| subnet.free_addresses < 8);
            let why = format!("Not enough IP space available in {id}. ELB requires at least 8 free IP addresses in each subnet.");
            require(!full, "InvalidSubnet", why)
        })
    }

    pub(super) fn elb(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let names = q.list("LoadBalancerNames.member");
        for name in &names {
            require(self.classic.contains_key(name), "LoadBalancerNotFound", name)?;
        }
        match action {
            "DescribeLoadBalancers" => {
                let found = self
                    .classic
                    .iter()
                    .filter(|(name, _)| names.is_empty() || names.contains(name));
                q.page(
                    "LoadBalancerDescriptions",
                    found.map(describe).collect(),
                    self.page_size.min(400),
                )
            }
            "DescribeTags" => {
                require((1..=20).contains(&names.len()), "ValidationError", "1 to 20 names")?;
                let tags = names
                    .iter()
                    .map(|n| json!({"LoadBalancerName": n, "Tags": key_values(self.tags_of(n))}));
                Ok(json!({"TagDescriptions": Vec::from_iter(tags)}))
            }
            "AddTags" => {
                self.add_tags(&q.need("LoadBalancerNames.member.1")?, q.pairs("Tags.member"));
                Ok(json!({}))
            }
            "CreateLoadBalancer" => self.create_classic(q),
            "DeleteLoadBalancer" => {
                let deleted = self.classic.remove(&q.need("LoadBalancerName")?);
                self.release(deleted, now);
                self.tags.remove(&q.text("LoadBalancerName"));
                Ok(json!({}))
            }
            _ => {
                let name = q.need("LoadBalancerName")?;
                let mut lb = self
                    .classic
                    .get(&name)
                    .ok_or_else(|| refused("LoadBalancerNotFound", &name))?
                    .clone();
                let answer = self.edit_classic(&mut lb, action, q, now)?;
                self.check_placement(&lb)?;
                self.classic.insert(name, lb);
                Ok(answer)
            }
        }
    }

    fn create_classic(&mut self, q: &Query) -> Answer {
        let name = q.need("LoadBalancerName")?;
        let mut lb = LoadBalancer {
            hostname: format!("{name}-{}.{REGION}.elb.{}", self.serial(), self.domain),
            scheme: q.get("Scheme").unwrap_or("internet-facing").into(),
            subnets: q.list("Subnets.member"),
            groups: q.list("SecurityGroups.member"),
            attributes: settings(&[
                ("CrossZoneLoadBalancing.Enabled", "false"),
                ("AccessLog.Enabled", "false"),
                ("ConnectionDraining.Enabled", "false"),
                ("ConnectionDraining.Timeout", "300"),
                ("ConnectionSettings.IdleTimeout", "60"),
            ]),
            probe: settings(&[
                ("Target", &format!("TCP:{}", q.need("Listeners.member.1.InstancePort")?)),
                ("Interval", "30"),
                ("Timeout", "5"),
                ("HealthyThreshold", "10"),
                ("UnhealthyThreshold", "2"),
            ]),
            ..LoadBalancer::default()
        };
        listen(&mut lb, q)?;
        self.check_placement(&lb)?;
        self.check_room(&lb.subnets)?;
        self.has_elb_role = true;
        if let Some(old) = self.classic.get(&name) {
            require(
                old.listeners == lb.listeners && old.scheme == lb.scheme,
                "DuplicateLoadBalancerName",
                &name,
            )?;
        }
        self.add_tags(&name, q.pairs("Tags.member"));
        Ok(json!({"DNSName": self.classic.entry(name).or_insert(lb).hostname}))
    }

    fn edit_classic(&self, lb: &mut LoadBalancer, action: &str, q: &Query, now: Instant) -> Answer {
        let ids: Vec<_> =
            q.structs("Instances.member").iter().map(|i| i.text("InstanceId")).collect();
        let policies = q.list("PolicyNames.member");
        for name in &policies {
            require(lb.policies.contains_key(name), "PolicyNotFound", name)?;
        }
        match action {
            "DescribeLoadBalancerAttributes" => {
                let mut all = json!({});
                for (path, value) in &lb.attributes.0 {
                    let (section, field) = path.split_once('.').unwrap();
                    all[section][field] = value.as_str().into();
                }
                return Ok(json!({"LoadBalancerAttributes": all}));
            }
            "DescribeInstanceHealth" => return Ok(self.instance_health(lb, now)),
            "DescribeLoadBalancerPolicies" => {
                let found = policies.iter().map(|name| json!({"PolicyName": name}));
                return Ok(json!({"PolicyDescriptions": Vec::from_iter(found)}));
            }
            "ModifyLoadBalancerAttributes" => {
                let new = q.within("LoadBalancerAttributes");
                if new.get("AccessLog.Enabled") == Some("true") {
                    new.need("AccessLog.S3BucketName")?;
                }
                lb.attributes.0.extend(new.0);
            }
            "ConfigureHealthCheck" => {
                lb.probe = q.within("HealthCheck");
                lb.probe.need("Target")?;
                lb.probe
                    .number("Timeout", 2..=60.min(lb.probe.number("Interval", 5..=300)? - 1))?;
                lb.probe.number("HealthyThreshold", 2..=10)?;
                lb.probe.number("UnhealthyThreshold", 2..=10)?;
            }
            "CreateLoadBalancerListeners" => listen(lb, q)?,
            "DeleteLoadBalancerListeners" => {
                let ports = q.list("LoadBalancerPorts.member");
                lb.listeners.retain(|port, _| !ports.contains(&port.to_string()));
                lb.listener_policies.retain(|port, _| lb.listeners.contains_key(port));
            }
            "ApplySecurityGroupsToLoadBalancer" => lb.groups = q.list("SecurityGroups.member"),
            "AttachLoadBalancerToSubnets" => {
                self.check_room(&q.list("Subnets.member"))?;
                lb.subnets.retain(|id| !q.list("Subnets.member").contains(id));
                lb.subnets.extend(q.list("Subnets.member"));
            }
            "DetachLoadBalancerFromSubnets" => {
                lb.subnets.retain(|id| !q.list("Subnets.member").contains(id))
            }
            "CreateLoadBalancerPolicy" => {
                q.need("PolicyTypeName")?;
                let (name, new) = (q.need("PolicyName")?, q.within("PolicyAttributes"));
                let kept = lb.policies.entry(name.clone()).or_insert(new.clone());
                require(*kept == new, "DuplicatePolicyName", name)?;
            }
            "SetLoadBalancerPoliciesOfListener" => {
                let port = q.number("LoadBalancerPort", 1..=65535)? as u16;
                require(lb.listeners.contains_key(&port), "ListenerNotFound", port)?;
                lb.listener_policies.insert(port, policies);
            }
            "SetLoadBalancerPoliciesForBackendServer" => {
                lb.backend_policies.insert(q.number("InstancePort", 1..=65535)? as u16, policies);
                lb.backend_policies.retain(|_, names| !names.is_empty());
            }
            "RegisterInstancesWithLoadBalancer" => {
                for id in ids {
                    require(
                        self.instances
                            .get(&id)
                            .is_some_and(|i| !matches!(i.state, "shutting-down" | "terminated")),
                        "InvalidInstance",
                        &id,
                    )?;
                    lb.draining.remove(&id);
                    lb.members.insert(id);
                }
            }
            "DeregisterInstancesFromLoadBalancer" => {
                let draining = self.draining_instance(&lb.attributes, now);
                let leaving = ids.into_iter().filter(|id| lb.members.remove(id));
                lb.draining.extend(leaving.map(|id| (id, draining)));
            }
            _ => return Err(Problem::Unknown(format!("elb {action}"))),
        }
        Ok(json!({}))
    }
}

fn listen(lb: &mut LoadBalancer, q: &Query) -> Answer<()> {
    for mut listener in q.structs("Listeners.member") {
        for name in ["Protocol", "InstanceProtocol"] {
            listener.0.insert(name.into(), listener.need(name)?.to_uppercase());
        }
        if matches!(listener.get("Protocol"), Some("SSL" | "HTTPS")) {
            listener.need("SSLCertificateId")?;
        }
        listener.number("InstancePort", 1..=65535)?;
        let port = listener.number("LoadBalancerPort", 1..=65535)? as u16;
        require(
            *lb.listeners.entry(port).or_insert(listener.clone()) == listener,
            "DuplicateListener",
            port,
        )?;
    }
    Ok(())
}

fn describe((name, lb): (&String, &LoadBalancer)) -> Value {
    let listeners = lb.listeners.iter().map(|(port, listener)| {
        json!({"Listener": listener.0, "PolicyNames": lb.listener_policies.get(port)})
    });
    let backends = lb
        .backend_policies
        .iter()
        .map(|(port, names)| json!({"InstancePort": port, "PolicyNames": names}));
    json!({"LoadBalancerName": name, "DNSName": lb.hostname, "Scheme": lb.scheme, "VPCId": VPC,
        "Subnets": lb.subnets, "SecurityGroups": lb.groups, "HealthCheck": lb.probe.0,
        "ListenerDescriptions": Vec::from_iter(listeners), "Policies": {"OtherPolicies": Vec::from_iter(lb.policies.keys())},
        "BackendServerDescriptions": Vec::from_iter(backends),
        "Instances": Vec::from_iter(lb.members.iter().map(|id| json!({"InstanceId": id})))})
}
