//! The orphans in and around a load balancer.
//!
//! A UID is never reused, so a rule or a probe needs no check. A frontend does: a new Service that
//! asks for its address shares it.

use std::collections::BTreeSet;

use cloud_api::OrphanCheck;

use super::Search;
use super::az::{Az, literal};
use crate::load_balancers::plan::{names, public_ip};
use crate::resource::load_balancer::{Frontend, LoadBalancer};
use crate::resource::{Id, Resource, tags};

const NO_SERVICE: &str = "it is named after a Service's UID, and no Service has that UID";
const FRONTEND: &str = "network lb frontend-ip";
const NO_RULES: &str = "!loadBalancingRules && !inboundNatRules && !outboundRules";

impl Search<'_> {
    /// Returns the addresses of the orphaned frontends.
    pub(super) fn load_balancer(&mut self, balancer: &Resource<LoadBalancer>) -> Vec<String> {
        let (dead_rules, live_rules): (Vec<_>, Vec<_>) =
            balancer.rules.iter().partition(|rule| self.is_dead(&rule.name));
        for rule in dead_rules {
            self.found.push(Az::new("network lb rule", &rule.id).delete("rule", NO_SERVICE));
        }
        let is_orphan = |frontend: &&Resource<Frontend>| {
            self.is_dead(&frontend.name)
                && balancer.users_of(&frontend.name).all(|rule| self.is_dead(rule))
        };
        let frontends: Vec<_> = balancer.frontends.iter().filter(is_orphan).collect();
        for frontend in &frontends {
            self.private_link_services(&frontend.id);
            self.orphaned_frontends.insert(frontend.id.clone());
        }
        // Azure allows no load balancer without a frontend.
        if !frontends.is_empty() && frontends.len() == balancer.frontends.iter().len() {
            let az = Az::new("network lb", &balancer.id);
            let names: Vec<_> = frontends.iter().map(|frontend| &*frontend.name).collect();
            let query =
                format!("{NO_RULES} && frontendIPConfigurations[].name == {}", literal(names));
            let evidence = "all its frontends are named after Services that no longer exist";
            let check = az.check(&query, "it has a rule or a new frontend");
            self.found.push(az.delete("load balancer", evidence).only_if([check]));
        } else {
            for probe in balancer.probes.iter() {
                let is_used = live_rules.iter().any(|rule| rule.probe.id == probe.id);
                if self.is_dead(&probe.name) && !is_used {
                    let az = Az::new("network lb probe", &probe.id);
                    self.found.push(az.delete("probe", NO_SERVICE));
                }
            }
            for frontend in &frontends {
                let orphan = Az::new(FRONTEND, &frontend.id).delete("frontend", NO_SERVICE);
                self.found.push(orphan.only_if([has_no_rules(&frontend.id)]));
            }
            self.local_pools(balancer);
        }
        frontends.into_iter().map(|frontend| self.address(frontend)).collect()
    }

    /// Azure deletes a frontend only after its private link service, and that after its connections.
    fn private_link_services(&mut self, frontend: &Id) {
        for link in &self.private_links {
            let cluster = tags::find(&link.tags, public_ip::CLUSTER[0]).unwrap_or_default();
            let is_ours = cluster.trim().eq_ignore_ascii_case(&self.config.cluster);
            let [only] = &link.frontends[..] else { continue };
            if !is_ours || only.id != *frontend {
                continue;
            }
            // An annotation can give a new Service's private link service the same name.
            let az = Az::new("network private-link-service", &link.id);
            let query =
                format!("loadBalancerFrontendIpConfigurations[].id == {}", literal([&*only.id]));
            let checks = [az.check(&query, "it is on another frontend"), has_no_rules(frontend)];
            for connection in &link.private_endpoint_connections {
                let evidence =
                    format!("it leads to the orphaned private link service {}", link.name);
                let orphan = Az::new("network private-link-service connection", &connection.id)
                    .delete("private endpoint connection", &evidence);
                self.found.push(orphan.only_if(checks.clone()));
            }
            let evidence = format!(
                "it has the cluster's tag, and its frontend {} is orphaned",
                frontend.last()
            );
            self.found.push(az.delete("private link service", &evidence).only_if(checks));
        }
    }

    /// Go leaves the pools of a `Local` Service behind. A new Service of that name reuses them.
    fn local_pools(&mut self, balancer: &LoadBalancer) {
        let services = self.survey.cluster.services.values();
        let live: BTreeSet<_> = services.flat_map(|service| names::local_pools(service)).collect();
        for pool in balancer.pools.iter() {
            if names::may_be_local_pool(self.config, pool)
                && !live.contains(&pool.name)
                && balancer.users_of_pool(&pool.name).all(|rule| self.is_dead(rule))
            {
                let evidence = "it is named like the pool of a Local Service, no Service has that \
                                name, and no Service's rule uses it";
                let az = Az::new("network lb address-pool", &pool.id);
                let check = az.check(NO_RULES, "a rule uses it");
                self.found.push(az.delete("backend pool", evidence).only_if([check]));
            }
        }
    }

    fn address(&self, frontend: &Frontend) -> String {
        let public = self.inventory.public_ips.iter().find(|ip| ip.id == frontend.public_ip.id);
        public.map_or(&frontend.private_ip, |ip| &ip.ip_address).clone()
    }
}

fn has_no_rules(frontend: &Id) -> OrphanCheck {
    Az::new(FRONTEND, frontend).check(NO_RULES, "a rule uses the frontend")
}
