//! A stateful fake of EC2, both load balancing APIs, STS and instance metadata.

mod account;
mod arrange;
mod buckets;
mod classic;
mod ebs;
mod ebs_extras;
mod ebs_limits;
mod ebs_storage;
mod ec2;
mod fake;
mod forwarding;
mod health;
mod history;
mod iam;
mod inspect;
mod listeners;
mod machines;
mod metadata;
mod network;
mod policy;
mod query;
mod target_groups;
mod view;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::account::{Hardware, Interface};
use self::account::{Instance, NODE_GROUP, OURS, REGION, ZONES};
pub use self::fake::FakeAws;
use self::history::Ages;
pub use self::metadata::Metadata;
use crate::cloud::{Balancer, Machine, MockCloud, Probe};
use crate::harsh::{Harshness, Lag};
use crate::tap::Tap;
use crate::wire::{Server, Wire};

/// A fake AWS account on a loopback port.
pub struct MockAws {
    wire: Wire<FakeAws>,
    server: Server,
}

fn instance_id(machine: &Machine) -> &str {
    machine.provider_id.rsplit('/').next().unwrap()
}

impl MockAws {
    /// Starts an account that allows everything and neither lags nor throttles.
    pub async fn start() -> Self {
        let wire = Wire::new(FakeAws::new());
        Self { server: wire.serve().await, wire }
    }

    /// The address of all its APIs.
    pub fn url(&self) -> String {
        self.server.url()
    }

    /// The fake itself, for calls without a socket.
    pub fn wire(&self) -> Wire<FakeAws> {
        self.wire.clone()
    }

    /// Makes every read show the account as it was `lag` ago.
    pub fn set_lag(&self, lag: Duration) {
        self.wire.state().history.ages = Ages { lag: Lag::new(lag, 0), fixed: true };
    }

    /// Lifts the limit on the rules of a security group.
    pub fn raise_quotas(&self) {
        self.wire.state().account.quotas_raised = true;
    }

    /// Caps every page. With 0, the first holds no item and the others one.
    pub fn set_page_size(&self, size: usize) {
        self.wire.state().account.page_size = size;
    }

    /// Throttles calls by the documented token buckets.
    pub fn limit_rates(&self) {
        self.wire.state().buckets = Some(buckets::Buckets::default());
    }

    /// Makes states such as `provisioning` and `initial` last this long.
    pub fn set_slow_states(&self, duration: Duration) {
        self.wire.state().account.slow_states = duration;
    }

    /// Starts to terminate an instance, which stays `shutting-down`.
    pub fn shut_down(&self, machine: &Machine) {
        self.set_state(machine, "shutting-down");
    }

    fn set_state(&self, machine: &Machine, state: &'static str) {
        let id = instance_id(machine);
        self.wire.state().change(|account| account.instances.get_mut(id).unwrap().state = state);
    }
}

impl MockCloud for MockAws {
    /// Keeps an IAM policy that was set earlier.
    fn make_harsh(&self, harshness: Harshness) {
        self.limit_rates();
        self.set_slow_states(harshness.slow_states);
        let mut fake = self.wire.state();
        fake.history.ages =
            Ages { lag: Lag::new(harshness.read_lag, harshness.seed), fixed: false };
        fake.policy.get_or_insert_with(iam::our_policies);
    }

    fn provider(&self) -> &'static str {
        "aws"
    }

    fn cloud_config(&self) -> String {
        self.config_overriding(&["EC2", "Elastic Load Balancing", "Elastic Load Balancing v2"])
    }

    fn env(&self) -> Vec<(String, String)> {
        let vars = [
            ("AWS_ACCESS_KEY_ID", "made-up-key"),
            ("AWS_SECRET_ACCESS_KEY", "made-up-secret"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ENDPOINT_URL", &self.url()),
        ];
        vars.map(|(name, value)| (name.into(), value.into())).into()
    }

    fn tap(&self) -> &Tap {
        self.wire.tap()
    }

    fn launch(&self) -> Machine {
        let mut fake = self.wire.state();
        let n = fake.account.instances.len();
        let (id, zone) = (format!("i-{:017x}", n + 1), ZONES[n % ZONES.len()]);
        let ip = format!("10.0.{}.{}", 128 + n / 200, 10 + n % 200);
        let groups = vec![NODE_GROUP.into()];
        let hardware = Hardware {
            instance_type: "m5.large",
            interfaces: vec![Interface::new(0, &[&ip])],
            public_ip: None,
            network_nodes: Vec::new(),
        };
        let instance = Instance {
            ip: ip.clone(),
            zone,
            state: "running",
            groups,
            checks_source: true,
            hardware,
        };
        let (node_name, provider_id) = (instance.name(), format!("aws:///{zone}/{id}"));
        fake.change(|account| {
            account.tag(&id, &[(OURS, "owned")]);
            account.instances.insert(id, instance);
        });
        Machine {
            node_name,
            provider_id,
            ip,
            zone: zone.into(),
            region: REGION.into(),
            instance_type: "m5.large".into(),
        }
    }

    fn set_stopped(&self, machine: &Machine, stopped: bool) {
        self.set_state(machine, if stopped { "stopped" } else { "running" });
    }

    fn set_probe(&self, machine_ip: &str, probe_port: u16, result: Probe) {
        self.wire.state().account.probes.set(machine_ip, probe_port, result);
    }

    fn terminate(&self, machine: &Machine) {
        self.set_state(machine, "terminated");
    }

    fn foreign_provider_id(&self) -> String {
        "aws:///eu-west-1a/i-0123456789abcdef0".into()
    }

    fn instance_tags(&self, machine: &Machine) -> BTreeMap<String, String> {
        self.wire.state().account.tags_of(instance_id(machine)).into_iter().collect()
    }

    fn internal_annotation(&self) -> (&'static str, &'static str) {
        ("service.beta.kubernetes.io/aws-load-balancer-internal", "true")
    }

    fn balancer(&self, uid: &str) -> Option<Balancer> {
        let account = &self.wire.state().account;
        let name = account.balancer_name(uid);
        account.classic.get(&name).or(account.network.get(&name)).map(|lb| account.view(lb))
    }

    fn routes(&self) -> BTreeMap<String, String> {
        let account = &self.wire.state().account;
        let name = |id| {
            Some(&account.instances[id]).filter(|i| i.state != "terminated").map(Instance::name)
        };
        account
            .routes
            .values()
            .flatten()
            .map(|(cidr, id)| (cidr.clone(), name(id).unwrap_or_default()))
            .collect()
    }

    fn leftovers(&self) -> Vec<String> {
        self.wire.state().account.leftovers()
    }

    fn describe(&self) -> String {
        self.wire.state().account.describe()
    }
}
