//! The fixed conditions, and one contender in them.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::{Kind, MockAzure, resource_id};
use cloud_mocks::cloud::{CLUSTER, Machine, MockCloud};
use cloud_mocks::cluster::User;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::process::Process;
use cloud_mocks::programs;
use cloud_mocks::world::{Exposed, World};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::results::Row;

pub const LATENCY: Duration = Duration::from_millis(50);
pub const OPERATION: Duration = Duration::from_secs(1);
const WAIT_LIMIT: Duration = Duration::from_secs(3600);
const API_RATE: [&str; 2] = ["--kube-api-qps=1000", "--kube-api-burst=1000"];
/// Puts the confirming passes after the end of any scenario. They are measured on their own.
const UNCONFIRMED: &str = "--cloud-read-lag=24h";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Ours,
    Go,
}

impl Contender {
    /// Its row in the table of this title.
    pub fn row(self, table: &str) -> Row<'_> {
        Row { table, name: if self == Self::Ours { "Ours" } else { "Go" } }
    }
}

/// A build of cloud-provider-azure, which takes the place of Go 1.25.3 on Azure.
pub fn go_peer() -> Option<PathBuf> {
    std::env::var_os("GO_PEER").map(PathBuf::from)
}

/// A fake that can be benchmarked on.
pub trait BenchCloud: MockCloud + Sized {
    const NAME: &str;

    /// Go's workers for Services. On Azure it serves them one at a time, and its current releases
    /// refuse more than one.
    const GO_WORKERS: usize;

    /// A fake with raised quotas that answers at once, for setting a scenario up.
    async fn open() -> Self;

    /// Makes the fake harsh, with the fixed latencies.
    fn slow_down(&self, contender: Contender);

    fn config_for(&self, contender: Contender) -> String;

    /// A machine of the kind that clusters scale out with.
    fn launch_in_group(&self) -> Machine {
        self.launch()
    }

    /// A machine that takes 24 disks.
    fn launch_large(&self) -> Machine {
        self.launch()
    }

    /// Go's controller for this cloud.
    fn go_controller() -> PathBuf {
        programs::go_controller()
    }
}

impl BenchCloud for MockAws {
    const NAME: &str = "AWS";
    const GO_WORKERS: usize = 10;

    async fn open() -> Self {
        let cloud = Self::start().await;
        cloud.raise_quotas();
        cloud
    }

    fn slow_down(&self, contender: Contender) {
        if contender == Contender::Go {
            self.enforce_published_policy();
        }
        self.tap().set_latency(LATENCY);
        self.make_harsh(Harshness::REAL_TIME);
    }

    fn config_for(&self, contender: Contender) -> String {
        match contender {
            Contender::Ours => self.cloud_config(),
            Contender::Go => self.config_overriding(&[
                "ec2",
                "elasticloadbalancing",
                "autoscaling",
                "kms",
                "sts",
            ]),
        }
    }
}

impl BenchCloud for MockAzure {
    const NAME: &str = "Azure";
    const GO_WORKERS: usize = 1;

    async fn open() -> Self {
        Self::start().await
    }

    fn slow_down(&self, contender: Contender) {
        self.tap().set_latency(LATENCY);
        self.make_harsh(Harshness::REAL_TIME);
        let mut state = self.state();
        state.operation_time = OPERATION;
        state.retry_after = OPERATION.as_secs();
        state.page_size = 100;
        state.role.take_if(|_| contender == Contender::Go);
    }

    fn config_for(&self, contender: Contender) -> String {
        // With any other tenant, current Go releases ask the public login host about it.
        let is_current = contender == Contender::Go && go_peer().is_some();
        // With `vmss`, Go 1.25 never takes a lone machine out of a pool.
        let set = self.get(&resource_id("Microsoft.Compute/virtualMachineScaleSets/pool"));
        let mut keys = json!({"vmType": if set.is_null() { "standard" } else { "vmss" }});
        if is_current {
            keys["tenantId"] = "adfs".into();
        }
        self.config_with_environment_file(keys)
    }

    fn launch_in_group(&self) -> Machine {
        self.launch_as(Kind::Uniform)
    }

    fn launch_large(&self) -> Machine {
        let machine = self.launch();
        self.force(machine.provider_id.trim_start_matches("azure://"), |vm| {
            vm["properties"]["hardwareProfile"]["vmSize"] = "Standard_D16s_v5".into();
        });
        machine
    }

    fn go_controller() -> PathBuf {
        go_peer().unwrap_or_else(programs::go_controller)
    }
}

pub fn our_binary() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("cloud-controller")
}

/// A new cluster and a new fake for one contender.
pub struct Arena<C> {
    pub world: World<C>,
    pub contender: Contender,
}

impl<C: BenchCloud> Arena<C> {
    pub async fn new(contender: Contender) -> Self {
        Self { world: World::new(our_binary(), C::open().await).await, contender }
    }

    /// Makes the fake harsh, with the fixed latencies.
    pub fn slow_down(&self) {
        self.world.cloud.slow_down(self.contender);
    }

    /// Starts the contender.
    pub fn start(&self) -> Process {
        self.start_with(&self.world.cloud.config_for(self.contender), &[])
    }

    /// Starts the contender on another config; ours also with `flags`.
    pub fn start_with(&self, config: &str, flags: &[&str]) -> Process {
        let world = &self.world;
        if self.contender == Contender::Ours {
            let mut ours = world.command_with_config(config);
            return Process::spawn(ours.args(API_RATE).arg(UNCONFIRMED).args(flags));
        }
        let mut go = Command::new(C::go_controller());
        go.env_clear().envs(world.cloud.env()).args(API_RATE);
        go.args([
            "--controllers=service,cloud-node-lifecycle",
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        go.args([
            "--configure-cloud-routes=false",
            "--cloud-provider",
            world.cloud.provider(),
            "--cluster-name",
            CLUSTER,
        ]);
        go.arg(format!("--concurrent-service-syncs={}", C::GO_WORKERS));
        go.arg("--cloud-config").arg(world.cluster.write("go.conf", config));
        Process::spawn(go.arg("--kubeconfig").arg(world.cluster.kubeconfig(User::Admin)))
    }

    /// Waits until a contender that has just started has been through `services` Services.
    pub async fn synced(&self, process: &Process, services: usize) {
        patiently(async || match (self.contender, process.log()) {
            (Contender::Ours, log) => log.contains("every Service has been synced once"),
            (Contender::Go, log) => {
                log.contains("aches are synced")
                    && log.matches("\"EnsuredLoadBalancer\"").count() >= services
            }
        })
        .await;
    }

    /// Adds initialised Nodes of realistic size.
    pub async fn add_nodes(&self, count: usize) -> Vec<Machine> {
        let machines: Vec<_> = (0..count).map(|_| self.world.cloud.launch()).collect();
        many(&machines, async |machine| {
            self.world.register_as(machine, realistic(machine, true)).await
        })
        .await;
        machines
    }

    /// Creates Services at once. On AWS every second one is for a network load balancer.
    pub async fn create_services(&self, stem: &str, count: usize) -> Vec<Exposed> {
        let nlb = json!({"metadata": {"annotations": {"service.beta.kubernetes.io/aws-load-balancer-type": "nlb"}}});
        let overlay = |n| {
            if n % 2 == 1 && self.world.cloud.provider() == "aws" { nlb.clone() } else { json!({}) }
        };
        many(0..count, async |n| self.world.create(&format!("{stem}-{n}"), overlay(n)).await).await
    }

    pub async fn addressed(&self, services: &[Exposed]) {
        for service in services {
            let has_address =
                |service: Value| service["status"]["loadBalancer"]["ingress"].is_array();
            patiently(async || {
                self.world.cluster.get(&service.path()).await.is_some_and(has_address)
            })
            .await;
        }
    }

    /// Starts the contender on 20 Nodes, and lets it build `count` load balancers.
    pub async fn settled(&self, count: usize) -> (Process, Vec<Machine>, Vec<Exposed>) {
        let (machines, process) = (self.add_nodes(20).await, self.start());
        self.synced(&process, 0).await;
        let services = self.create_services("web", count).await;
        self.addressed(&services).await;
        self.world.quiet().await;
        (process, machines, services)
    }
}

/// A Node as a kubelet reports it, with 50 images.
pub fn realistic(machine: &Machine, initialised: bool) -> Value {
    let image = |n: usize| {
        let names = [
            format!("example.com/team/image-{n}@sha256:{n:064x}"),
            format!("example.com/team/image-{n}:v1.2.3"),
        ];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    let labels = json!({
        "kubernetes.io/hostname": machine.node_name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64", "node-role.kubernetes.io/node": "",
    });
    let mut node = json!({"metadata": {"labels": labels}, "status": {"images": (0..50).map(image).collect::<Value>()}});
    if initialised {
        node["spec"] = json!({"taints": [], "providerID": machine.provider_id});
        node["status"]["addresses"] = json!([{"type": "InternalIP", "address": machine.ip}]);
    }
    node
}

/// Works on the items 32 at a time, as the controller does.
pub async fn many<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> T) -> Vec<T> {
    stream::iter(items).map(|item| work(item)).buffered(32).collect().await
}

/// Polls until `holds`. Go needs many minutes for some scenarios.
pub async fn patiently(mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < WAIT_LIMIT, "the scenario did not end");
        tokio::time::sleep(
            (started.elapsed() / 100).clamp(Duration::from_millis(20), Duration::from_secs(1)),
        )
        .await;
    }
}
