//! A running cluster: the control plane, the fake cloud with its data plane, and the Nodes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::cluster::{TestCluster, User};
use cloud_mocks::devices::Devices;
use cloud_mocks::forwarding::MockNetwork;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::process::run;
use cloud_mocks::programs;
use cloud_mocks::world::{UNINITIALIZED, has_taint, node_path};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::chart::{self, Variant};
use crate::data_plane::DataPlane;
use crate::node::Node;
use crate::plan::Cluster;
use crate::shell::{command, daemon, require, say, wait, write};
use crate::vpc::POD_RANGE;
use crate::{client, endpoints, workload};

/// The clouds' slow states, 30 times faster than in reality.
pub const HARSHNESS: Harshness =
    Harshness { slow_states: Duration::from_secs(3), ..Harshness::REAL_TIME };

/// The concrete fake, for cloud-specific calls.
pub enum Fake {
    Aws(Arc<MockAws>),
    Azure(Arc<MockAzure>),
}

pub struct Rig {
    pub fake: Fake,
    pub cloud: Arc<dyn MockNetwork>,
    pub cloud_config: String,
    pub cluster: TestCluster,
    pub data_plane: DataPlane,
    pub devices: Devices,
    /// The oldest first.
    pub nodes: Vec<Node>,
    /// Every machine that has been launched.
    machines: Arc<Mutex<Vec<Machine>>>,
    pub folder: PathBuf,
}

impl Rig {
    /// Returns once two Nodes have registered, and wait for a cloud controller.
    pub async fn start(folder: &Path, kind: Cluster) -> Self {
        let cluster = start_control_plane(folder).await;
        let (fake, cloud_config) = start_cloud(kind).await;
        let (cloud, devices): (Arc<dyn MockNetwork>, _) = match &fake {
            Fake::Aws(aws) => (aws.clone(), Devices::follow(aws)),
            Fake::Azure(azure) => (azure.clone(), Devices::follow(azure)),
        };
        cloud.make_harsh(HARSHNESS);
        let machines = Arc::<Mutex<Vec<Machine>>>::default();
        endpoints::serve(cloud.clone(), &cluster, machines.clone()).await;
        client::add_addresses(cloud.network());
        let data_plane = DataPlane::start(cloud.clone(), machines.clone(), folder.join("logs"));
        let mut rig = Self {
            fake,
            cloud,
            cloud_config,
            cluster,
            data_plane,
            devices,
            nodes: Vec::new(),
            machines,
            folder: folder.into(),
        };
        // A disk moves only within its zone. Later Nodes go to the other zones.
        let first = rig.cloud.launch();
        let second = rig.launch_in(&first.zone);
        rig.boot(first).await;
        rig.boot(second).await;
        for node in &rig.nodes {
            let what = format!("{} registers", node.name());
            let node = wait(&what, async || rig.get(&node_path(&node.machine)).await).await;
            assert!(has_taint(&node, UNINITIALIZED), "a Node needed no cloud controller: {node}");
        }
        rig
    }

    /// Returns once our controller has initialised the Nodes, and the workload runs on both.
    pub async fn install(&self) {
        let secret = json!({
            "metadata": {"name": "cloud-config"}, "stringData": {"cloud-config": self.cloud_config},
        });
        self.cluster.create("/api/v1/namespaces/kube-system/secrets", &secret).await;
        chart::install(self, Variant::Usual);
        for node in &self.nodes {
            self.joined(&node.machine).await;
        }
        workload::deploy(self).await;
        say("ok: two Nodes joined, and the chart's controller initialised them");
    }

    /// Launches a machine in `zone`. The fake assigns zones round-robin.
    fn launch_in(&self, zone: &str) -> Machine {
        loop {
            let machine = self.cloud.launch();
            if machine.zone == zone {
                return machine;
            }
            self.cloud.terminate(&machine);
        }
    }

    async fn boot(&mut self, machine: Machine) {
        self.machines.lock().push(machine.clone());
        let disks = self.devices.root(&machine);
        self.nodes.push(Node::boot(&self.folder, &self.cluster, machine, &disks).await);
    }

    /// Launches a machine, and waits until its Node takes Pods.
    pub async fn add_node(&mut self) {
        let machine = self.cloud.launch();
        self.boot(machine.clone()).await;
        self.joined(&machine).await;
    }

    async fn joined(&self, machine: &Machine) {
        let node = wait(&format!("{} is initialised and ready", machine.node_name), async || {
            let node = self.get(&node_path(machine)).await?;
            let taints = &node["spec"]["taints"];
            require(taints.is_null(), taints)?;
            require(condition(&node, "Ready")["status"] == "True", condition(&node, "Ready"))?;
            require(node["status"]["addresses"].is_array(), "it has no address")?;
            Ok(node)
        })
        .await;
        assert_eq!(node["spec"]["providerID"], machine.provider_id);
        assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], machine.zone);
        let address = json!({"type": "InternalIP", "address": machine.ip});
        assert!(items(&node["status"]["addresses"]).contains(&address), "{node}");
    }

    /// Deletes the oldest Node, and terminates its machine.
    pub async fn remove_oldest_node(&mut self) {
        let node = self.nodes.remove(0);
        let machine = node.machine.clone();
        self.cluster.delete(&node_path(&machine)).await;
        node.power_off();
        self.cloud.terminate(&machine);
    }

    /// The object at `path`, for [`wait`].
    pub async fn get(&self, path: &str) -> Result<Value, String> {
        self.cluster.get(path).await.ok_or_else(|| format!("there is no {path}"))
    }

    /// Runs kubectl, which must succeed.
    pub fn kubectl(&self, args: &str) -> String {
        run(kubectl(&self.folder).args(args.split_whitespace()))
    }
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The object's condition of this type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = items(&object["status"]["conditions"]).iter();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn kubectl(folder: &Path) -> Command {
    let mut kubectl = Command::new(programs::whole_cluster().join("kubectl"));
    kubectl.env("HOME", folder).env("KUBECONFIG", folder.join("kubeconfig"));
    kubectl
}

/// Shows the cluster after a failure, and saves its objects with the logs.
pub fn dump_state(folder: &Path) {
    let get = |args: &str| {
        let mut get = kubectl(folder);
        get.args(["get", "--all-namespaces", "--request-timeout=10s"]).args(args.split(' '));
        get.output().map(|output| output.stdout).unwrap_or_default()
    };
    eprintln!("{}", String::from_utf8_lossy(&get("nodes,pods,services")));
    let objects = get("nodes,pods,services,endpointslices,volumeattachments --output=yaml");
    let _ = std::fs::write(folder.join("logs/objects.yaml"), objects);
    let _ = std::fs::write(folder.join("logs/events.txt"), get("events"));
}

async fn start_control_plane(folder: &Path) -> TestCluster {
    let cluster = TestCluster::start_for_kubelets(crate::vpc::GATEWAY).await;
    let kubeconfig = cluster.kubeconfig(User::Admin);
    write(folder.join("kubeconfig"), std::fs::read(&kubeconfig).unwrap());
    let manager = format!(
        "kube-controller-manager --cloud-provider=external --allocate-node-cidrs \
         --cluster-cidr={POD_RANGE} --root-ca-file=ca.crt --flex-volume-plugin-dir=plugins \
         --service-account-private-key-file=accounts.key"
    );
    for line in [&manager, "kube-scheduler"] {
        let words = command(line);
        let mut program = Command::new(programs::whole_cluster().join(words.get_program()));
        program.args(words.get_args()).args(["--leader-elect=false", "--secure-port=0"]);
        program.arg("--kubeconfig").arg(&kubeconfig).current_dir(cluster.folder());
        daemon(&mut program, &folder.join("logs").join(words.get_program()).with_extension("log"));
    }
    cluster
}

/// Starts the fake, and returns it with a cloud config that points a Pod at it.
async fn start_cloud(kind: Cluster) -> (Fake, String) {
    if kind == Cluster::Aws {
        let aws = MockAws::start().await;
        let config = aws.cloud_config().replace(&aws.url(), &endpoints::api_url())
            + "\n[Global]\nServeExternalLoadBalancers = true\n";
        return (Fake::Aws(Arc::new(aws)), config);
    }
    let azure = MockAzure::start().await;
    azure.set_origin(&endpoints::api_url());
    let pool_type = (kind == Cluster::AzureNodeIp).then_some("nodeIP");
    let config = azure.config_with(json!({"loadBalancerBackendPoolConfigurationType": pool_type}));
    (Fake::Azure(Arc::new(azure)), config)
}
