//! Helpers that set up a test and inspect its result.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    ConfigFile, Endpoint, Instance, Lookup, Mode, Node, Purpose, Report, Result, RouteReport,
    RouteRequest, Scope, Service,
};
use cloud_conformance::service;
use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::{Machine, MockCloud};

pub type Rig = cloud_conformance::Rig<MockAws>;
pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub const PREFIX: &str = "service.beta.kubernetes.io/aws-load-balancer-";
pub const OURS: &str = "kubernetes.io/cluster/prod";
pub const NODES: &str = "sg-nodes";
pub const NLB: (&str, &str) = ("type", "nlb");
pub const CERTIFICATE: (&str, &str) =
    ("ssl-cert", "arn:aws:acm:us-east-1:123456789012:certificate/1");
pub const EXTERNAL: (&str, &str) = ("type", "external");
pub const IP: (&str, &str) = ("nlb-target-type", "ip");
pub const PUBLIC: (&str, &str) = ("scheme", "internet-facing");
pub const SERVE_EXTERNAL: &str = "ServeExternalLoadBalancers = true";
pub const NOTHING: [&str; 0] = [];

pub fn annotated(mut service: Service, pairs: Pairs) -> Service {
    service
        .annotations
        .extend(pairs.iter().map(|&(name, v)| (format!("{PREFIX}{name}"), v.into())));
    service
}

/// The Service `web` on port 80 and node port 30080.
pub fn web(pairs: Pairs) -> Service {
    let mut web = annotated(service("web", &[80]), pairs);
    web.ports[0].node_port = Some(30080);
    web
}

pub fn id(machine: &Machine) -> &str {
    machine.provider_id.rsplit('/').next().unwrap()
}

/// A rig with one Node, and `keys` added to the `[Global]` section of its config.
pub async fn scene(keys: &str) -> (Rig, Machine) {
    let mut rig = crate::rig().await;
    let machine = rig.add_node();
    configure(&mut rig, keys).await;
    (rig, machine)
}

pub async fn configure(rig: &mut Rig, keys: &str) {
    let text = format!("{}\n[Global]\n{keys}", rig.cloud.cloud_config());
    rig.setup.config = Some(ConfigFile::new("cloud.conf", &text));
    rig.restart().await;
}

/// How many lines of the cloud's snapshot end with `ending`.
pub fn count(rig: &Rig, ending: &str) -> usize {
    rig.cloud.snapshot().iter().filter(|line| line.ends_with(ending)).count()
}

#[track_caller]
pub fn assert_has(rig: &Rig, endings: &[&str]) {
    for ending in endings {
        assert!(count(rig, ending) > 0, "no {ending:?} in {:#?}", rig.cloud.snapshot());
    }
}

pub fn reasons(report: &Report) -> Vec<&str> {
    report.warnings.iter().map(|warning| warning.reason).collect()
}

pub async fn look_up(rig: &Rig, node: Node, purpose: Purpose) -> Result<Lookup<Instance>> {
    rig.provider.instances().unwrap().look_up(&[Arc::new(node)], purpose).await.remove(0)
}

/// Looks up the instance of a new Node that has only a name.
pub async fn found(rig: &Rig, name: &str) -> Instance {
    match look_up(rig, Node::new(name), Purpose::Initialise).await {
        Ok(Lookup::Found(instance)) => instance,
        other => unreachable!("{name} was not found: {other:?}"),
    }
}

pub fn give_pods(rig: &Rig, machine: &Machine, ranges: &[&str]) {
    rig.edit_node(machine, |node| {
        node.pod_cidrs = ranges.iter().map(|r| r.parse().unwrap()).collect()
    });
}

pub async fn route(rig: &Rig) -> Result<RouteReport> {
    let ranges = ["10.244.0.0/16", "fd00:244::/48"].map(|range| range.parse().unwrap());
    let request = RouteRequest::new(rig.cluster().nodes.clone(), ranges.into());
    rig.provider.routes().unwrap().sync(&request).await
}

/// Makes every read show the account as it was `lag` ago, and restarts the provider with that lag.
pub async fn lag(rig: &mut Rig, lag: Duration) {
    rig.cloud.set_lag(lag);
    rig.setup.read_lag = lag;
    rig.restart().await;
}

/// The Service with these source ranges.
pub fn from(service: &Service, ranges: &[&str]) -> Service {
    let mut service = service.clone();
    service.source_ranges = ranges.iter().map(|&range| range.into()).collect();
    service
}

/// The ranges that port 80 of the Service admits.
pub fn sources(rig: &Rig, service: &Service) -> Vec<String> {
    rig.balancer(service).listeners[&80].sources.iter().cloned().collect()
}

/// How many Nodes port 80 of the Service reaches.
pub fn reachable(rig: &Rig, service: &Service) -> usize {
    rig.balancer(service).listeners[&80].reachable.len()
}

/// Syncs the backends of all Services, and repeats that whenever a report asks for it.
pub async fn follow_nodes_to_the_end(rig: &Rig) {
    for _ in 0..40 {
        let reports = rig.sync(&rig.uids(), Mode::Apply, Scope::Members).await;
        match reports.values().filter_map(|report| report.members_due).min() {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return,
        }
    }
    unreachable!("the members never settle");
}

/// A ready Pod on the machine, with these ports by name.
pub fn pod(address: &str, machine: &Machine, ports: &[(&str, u16)]) -> Endpoint {
    let ports = ports.iter().map(|&(name, port)| (name.into(), port)).collect();
    let mut endpoint = Endpoint::new(address.parse().unwrap(), Arc::new(ports));
    endpoint.node = Some(machine.node_name.clone());
    endpoint
}

pub fn set_pods(rig: &Rig, service: &Service, pods: &[Endpoint]) {
    rig.edit(|cluster| drop(cluster.endpoints.insert(service.uid.clone(), pods.into())));
}

/// The operation names of the writes since the last call of this function.
pub fn take_writes(rig: &Rig) -> Vec<String> {
    let writes = rig.cloud.tap().writes().into_iter().map(|call| call.operation).collect();
    rig.cloud.tap().forget();
    writes
}

/// Checks that the Service fails with an error that contains `words`, and that nothing is written.
pub async fn assert_refused(rig: &Rig, service: &Service, words: &str) {
    take_writes(rig);
    let error = rig.try_apply(service).await.state.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
    assert_eq!(take_writes(rig), NOTHING);
}
