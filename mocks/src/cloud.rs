//! What the tests and the demo can ask of any fake cloud.

use std::collections::{BTreeMap, BTreeSet};

use crate::harsh::Harshness;
use crate::tap::Tap;

/// The `--cluster-name` of every test, and the cluster ID on AWS.
pub const CLUSTER: &str = "prod";

/// An instance in a fake cloud, with the values that its Node should get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// The name that its kubelet would register.
    pub node_name: String,
    /// Its providerID.
    pub provider_id: String,
    /// Its primary private IPv4 address.
    pub ip: String,
    /// Its zone label.
    pub zone: String,
    /// Its region label.
    pub region: String,
    /// Its instance type label.
    pub instance_type: String,
}

/// One port of a load balancer, as a client would find it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listener {
    /// The node names of the machines that are registered behind it and not disabled.
    pub members: BTreeSet<String>,
    /// Those of the members that still exist, and that the firewalls let its traffic reach.
    pub reachable: BTreeSet<String>,
    /// The ranges that the firewalls let in; the whole internet is `0.0.0.0/0`.
    pub sources: BTreeSet<String>,
}

/// What a cloud holds for one Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancer {
    /// Its DNS name or its first IP address.
    pub address: String,
    /// Whether it is reached from inside the network only.
    pub internal: bool,
    /// Its listeners, by port.
    pub listeners: BTreeMap<u16, Listener>,
}

/// What a load balancer's health check finds at one port of one machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Probe {
    /// It is healthy.
    #[default]
    Passes,
    /// Nothing listens.
    Refused,
    /// Nothing answers.
    TimesOut,
    /// It answers with this HTTP status, which is no success.
    Status(u16),
}

/// The results of health checks, by machine IP and port. One that is not listed passes.
#[derive(Clone, Default)]
pub(crate) struct Probes(BTreeMap<(String, u16), Probe>);

impl Probes {
    pub fn set(&mut self, ip: &str, port: u16, result: Probe) {
        self.0.insert((ip.into(), port), result);
    }

    pub fn get(&self, ip: &str, port: u16) -> Probe {
        self.0.get(&(ip.into(), port)).copied().unwrap_or_default()
    }
}

/// A fake cloud that is ready for the cluster [`CLUSTER`]: a network, subnets in three zones, a
/// node firewall and a route table, and no instance yet.
pub trait MockCloud: Send + Sync + 'static {
    /// The value of `--cloud-provider`.
    fn provider(&self) -> &'static str;

    /// The text of a cloud config that points at this fake.
    fn cloud_config(&self) -> String;

    /// The environment that a controller needs: made-up credentials, no real metadata service.
    fn env(&self) -> Vec<(String, String)>;

    /// The tap that records its calls and injects faults.
    fn tap(&self) -> &Tap;

    /// From now on reads lag, calls are rate limited, states take time, and only what our own
    /// policy files allow is permitted.
    fn make_harsh(&self, harshness: Harshness);

    /// Starts one more instance of the cluster. Zones are assigned round-robin.
    fn launch(&self) -> Machine;

    /// Stops the instance, or starts it again.
    fn set_stopped(&self, machine: &Machine, stopped: bool);

    /// Terminates the instance.
    fn terminate(&self, machine: &Machine);

    /// Sets what the health checks find at a port of the machine with this IP.
    fn set_probe(&self, machine_ip: &str, probe_port: u16, result: Probe);

    /// A well-formed providerID in another region or subscription.
    fn foreign_provider_id(&self) -> String;

    /// The instance's tags.
    fn instance_tags(&self, machine: &Machine) -> BTreeMap<String, String>;

    /// The annotation, with its value, that makes a load balancer internal.
    fn internal_annotation(&self) -> (&'static str, &'static str);

    /// The load balancer of the Service with this UID, if there is one.
    fn balancer(&self, uid: &str) -> Option<Balancer>;

    /// The cluster's routes to machines: the node name by destination. A route whose machine is
    /// gone has an empty name.
    fn routes(&self) -> BTreeMap<String, String>;

    /// One line for each resource, rule or backend membership that exists for any Service.
    fn leftovers(&self) -> Vec<String>;

    /// The load balancers and their related resources as short, human-readable indented text.
    fn describe(&self) -> String;
}
