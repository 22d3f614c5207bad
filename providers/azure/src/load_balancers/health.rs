//! The health status of a Service's load balancing rules.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    BackendHealth, Cluster, HealthCheck, Node, Result, Service, Target, TargetState, async_trait,
};
use cloud_kit::SharedRead;
use futures::future::try_join_all;
use serde_json::Value;
use tokio::time::Instant;

use super::annotations::PROBE_PATH;
use super::placement::Placement;
use super::plan::names;
use crate::Cloud;
use crate::arm::Json;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::{Id, Name};

/// The minimum time between two reads of the load balancers, so that Services share them.
const SPACING: Duration = Duration::from_millis(250);

/// By Service prefix, one rule for each probe and pool: all their rules have the same health.
type ProbedRules = BTreeMap<Name, BTreeMap<(Id, Id), (Id, HealthCheck)>>;

pub(crate) struct RuleHealth {
    cloud: Arc<Cloud>,
    rules: SharedRead<ProbedRules>,
}

impl RuleHealth {
    pub(crate) fn new(cloud: Arc<Cloud>) -> Self {
        Self { cloud, rules: SharedRead::new(SPACING) }
    }

    async fn probed_rules(&self) -> Result<ProbedRules> {
        let mut all = ProbedRules::new();
        for placement in Placement::all(&self.cloud.config) {
            let Some(balancer) = self.cloud.arm.read::<LoadBalancer>(&placement.id).await? else {
                continue;
            };
            for frontend in balancer.frontends.iter() {
                all.entry(names::owner(&frontend.name)).or_default();
            }
            for rule in balancer.rules.iter() {
                let own = all.entry(names::owner(&rule.name)).or_default();
                let Some(probe) = balancer.probes.get(&rule.probe.id.last()) else {
                    continue;
                };
                let mut check = HealthCheck::new(&probe.protocol, probe.port);
                check.path.clone_from(&probe.request_path);
                check.path_annotation = PROBE_PATH.name;
                let id = placement.id.join(format_args!("loadBalancingRules/{}", rule.name));
                own.insert((rule.probe.id.clone(), rule.pool.id.clone()), (id, check));
            }
        }
        Ok(all)
    }
}

#[async_trait]
impl BackendHealth for RuleHealth {
    async fn health_checks(
        &self,
        service: &Service,
        cluster: &Cluster,
    ) -> Result<Option<Vec<HealthCheck>>> {
        let all = self.rules.get(Instant::now(), self.probed_rules()).await?.value;
        let Some(rules) = all.get(&Name::from(service.uid.cloud_name())) else { return Ok(None) };
        let statuses = rules.values().map(|(id, _)| self.cloud.arm.rule_health(id));
        let statuses = try_join_all(statuses).await?;
        let nodes =
            cluster.nodes.iter().flat_map(|node| node.internal_ips().map(move |ip| (ip, node)));
        let nodes: BTreeMap<IpAddr, _> = nodes.collect();
        let check = |((_, check), status): (&(Id, HealthCheck), Value)| {
            let mut check = check.clone();
            let backends = status["loadBalancerBackendAddresses"].as_array().into_iter().flatten();
            check.targets = backends.filter_map(|backend| target(backend, &nodes)).collect();
            check
        };
        Ok(Some(rules.values().zip(statuses).map(check).collect()))
    }
}

fn target(backend: &Value, nodes: &BTreeMap<IpAddr, &Arc<Node>>) -> Option<Target> {
    let node = nodes.get(&backend.filled("ipAddress")?.parse().ok()?)?;
    let reason = backend.filled("reason");
    let state = match reason {
        _ if backend.is("state", "Up") => TargetState::Healthy,
        // A stopped VM reports no reason.
        None | Some("Down_Admin") => TargetState::Unused,
        Some("NA" | "Down_Probe_ApproachingHealthyThreshold") => TargetState::Starting,
        Some("Down_Probe_HttpStatusCodeError") => TargetState::BadStatus,
        Some("Down_Probe_TcpProbeTimeout" | "Down_Probe_HttpEndpointUnreachable") => {
            TargetState::Unreachable
        }
        Some(_) => TargetState::Failing,
    };
    Some(Target::new(Arc::clone(node), state, reason.unwrap_or("the VM is not running")))
}
