//! Test helpers that change and inspect the account as an administrator would.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::account::{Group, Hardware, REGION, VPC, ZONES};
use super::query::Query;
use super::{MockAws, instance_id};
use crate::cloud::{CLUSTER, Machine};
use crate::inspect::cloud_name;

impl MockAws {
    /// A cloud config that needs no instance metadata, and points each of `services` at this fake.
    pub fn config_overriding(&self, services: &[&str]) -> String {
        let mut text = format!(
            "[Global]\nZone = {}\nVPC = {VPC}\nSubnetID = subnet-0001\nKubernetesClusterID = {CLUSTER}\n",
            ZONES[0]
        );
        for (n, service) in services.iter().enumerate() {
            text += &format!(
                "\n[ServiceOverride \"{n}\"]\nService = {service}\nRegion = {REGION}\nURL = {}\n\
                 SigningRegion = {REGION}\n",
                self.url()
            );
        }
        text
    }

    /// Makes a call to `ec2` or `elbv2` as somebody else. `parameters` is a query string.
    pub fn administer(&self, api: &str, action: &str, parameters: &str) -> serde_json::Value {
        let q = Query(url::form_urlencoded::parse(parameters.as_bytes()).into_owned().collect());
        let now = tokio::time::Instant::now();
        let answer = self.wire.state().change(|account| match api {
            "ec2" => account.ec2(action, &q, now),
            _ => account.elbv2(action, &q, now),
        });
        answer.unwrap_or_else(|problem| panic!("{action} failed: {problem:?}"))
    }

    /// Replaces the tags of a resource. They are listed in this order.
    pub fn set_tags(&self, id: &str, tags: &[(&str, &str)]) {
        let account = &mut self.wire.state().account;
        account.tags.remove(id);
        account.tag(id, tags);
    }

    /// Adds a security group without rules.
    pub fn add_group(&self, id: &str, tags: &[(&str, &str)]) {
        let group = Group { name: format!("named-{id}"), ..Group::default() };
        self.wire.state().account.groups.insert(id.into(), group);
        self.set_tags(id, tags);
    }

    /// Lets `group` admit all traffic from `source`.
    pub fn trust(&self, group: &str, source: &str) {
        let rule = ("-1".into(), -1, -1, source.into());
        self.wire.state().account.groups.get_mut(group).unwrap().rules.insert(rule, None);
    }

    /// The rules of a group, such as `tcp 80 from 0.0.0.0/0` and `all from sg-1`.
    pub fn rules(&self, group: &str) -> Vec<String> {
        self.wire.state().account.groups[group].rules.keys().map(super::view::rule).collect()
    }

    /// Replaces the security groups of an instance.
    pub fn set_groups(&self, machine: &Machine, groups: &[&str]) {
        let account = &mut self.wire.state().account;
        let instance = account.instances.get_mut(instance_id(machine)).unwrap();
        instance.groups = groups.iter().map(|&id| id.into()).collect();
    }

    /// Changes an instance's [`Hardware`].
    pub fn equip(&self, machine: &Machine, edit: impl FnOnce(&mut Hardware)) {
        let account = &mut self.wire.state().account;
        edit(&mut account.instances.get_mut(instance_id(machine)).unwrap().hardware);
    }

    /// Starts or ends the Fargate task with this address.
    pub fn set_task(&self, ip: &str, running: bool) {
        self.wire.state().account.tasks.insert(ip.into(), running);
    }

    /// Adds a route table without routes.
    pub fn add_route_table(&self, id: &str, tags: &[(&str, &str)]) {
        self.wire.state().account.routes.insert(id.into(), BTreeMap::new());
        self.set_tags(id, tags);
    }

    /// The destinations that a table routes to instances.
    pub fn destinations(&self, table: &str) -> Vec<String> {
        self.wire.state().account.routes[table].keys().cloned().collect()
    }

    /// Deletes every load balancer, but none of the related resources such as target groups.
    pub fn delete_balancers(&self) {
        let account = &mut self.wire.state().account;
        account.classic.clear();
        account.network.clear();
    }

    /// Leaves this many addresses free in a subnet.
    pub fn set_free_addresses(&self, subnet: &str, count: u32) {
        self.wire.state().account.subnets.get_mut(subnet).unwrap().free_addresses = count;
    }

    /// Takes a subnet's IPv6 range away.
    pub fn remove_ipv6(&self, subnet: &str) {
        self.wire.state().account.subnets.get_mut(subnet).unwrap().ipv6_cidr.clear();
    }

    /// Moves an NLB and its target groups to another VPC.
    pub fn move_to_other_vpc(&self, name: &str) {
        let account = &mut self.wire.state().account;
        let lb = account.network.get_mut(name).unwrap();
        lb.is_in_other_vpc = true;
        for arn in lb.listeners.values().map(|it| it.text(super::network::TARGET)) {
            let group = account.target_groups.get_mut(&arn).unwrap();
            group.settings.0.insert("VpcId".into(), "vpc-other".into());
        }
    }

    /// Moves a subnet to an Outpost.
    pub fn move_to_outpost(&self, subnet: &str) {
        self.wire.state().account.subnets.get_mut(subnet).unwrap().on_outpost = true;
    }

    /// Turns the deletion protection of a Service's network load balancer on or off.
    pub fn set_deletion_protection(&self, uid: &str, on: bool) {
        let account = &mut self.wire.state().account;
        let name = account.balancer_name(uid);
        let attributes = &mut account.network.get_mut(&name).unwrap().attributes;
        attributes.0.insert(super::network::PROTECTION.into(), on.to_string());
    }

    /// Makes or deletes an endpoint service in front of a Service's network load balancer.
    pub fn set_endpoint_service(&self, uid: &str, exists: bool) {
        let account = &mut self.wire.state().account;
        account.network.get_mut(&cloud_name(uid)).unwrap().has_endpoint_service = exists;
    }

    /// Makes targets `unused` until a listener forwards to their target group, and then `initial`.
    pub fn probe_attached_groups_only(&self) {
        self.wire.state().account.probes_attached_only = true;
    }

    /// Makes a deleted load balancer's network interfaces keep its security groups in use this
    /// long.
    pub fn set_release_delay(&self, delay: Duration) {
        self.wire.state().account.release_delay = delay;
    }

    /// Ends the names of new load balancers with `domain`, as in other partitions of AWS.
    pub fn set_domain(&self, domain: &'static str) {
        self.wire.state().account.domain = domain;
    }

    /// Every setting of the load balancers, their related resources and the routes, one per line,
    /// as in `classic <name>: probe Interval=10`.
    pub fn snapshot(&self) -> BTreeSet<String> {
        self.wire.state().account.snapshot()
    }
}
