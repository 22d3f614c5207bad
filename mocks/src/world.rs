//! A test cluster, a fake cloud and the real binary between them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::cloud::{Balancer, CLUSTER, Machine, MockCloud};
use crate::cluster::{TestCluster, User};
use crate::process::{Process, eventually, until};
use crate::rbac::{self, Manifest};

/// The taint with which a kubelet registers its Node.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const SERVICES: &str = "/api/v1/namespaces/default/services";

/// A Service in the namespace `default`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exposed {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

impl Exposed {
    /// Its path on the API server.
    pub fn path(&self) -> String {
        format!("{SERVICES}/{}", self.name)
    }
}

/// The path of a machine's Node on the API server.
pub fn node_path(machine: &Machine) -> String {
    format!("/api/v1/nodes/{}", machine.node_name)
}

/// Whether `node` has a taint with `key`.
pub fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == key)
}

/// The binary with the flags of an ordinary run against `cluster`, as [`User::Controller`]. Its
/// environment is empty, except that it disables the AWS metadata service. Later flags win.
pub fn controller_command(binary: &Path, cluster: &TestCluster, provider: &str) -> Command {
    let mut command = Command::new(binary);
    command
        .env_clear()
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .arg(format!("--cloud-provider={provider}"))
        .arg(format!("--kubeconfig={}", cluster.kubeconfig(User::Controller).display()))
        .arg(format!("--cluster-name={CLUSTER}"))
        .args(["--configure-cloud-routes=false", "--leader-elect=false", "--secure-port=0"])
        // Until `make_harsh` is called, the fake's reads are never stale.
        .arg("--cloud-read-lag=0s")
        .args(["--bind-address=127.0.0.1", "--v=2"]);
    command
}

/// All that an end-to-end test needs.
pub struct World<C> {
    /// The fake cloud.
    pub cloud: C,
    /// The control plane.
    pub cluster: TestCluster,
    binary: PathBuf,
}

impl<C: MockCloud> World<C> {
    /// A new cluster with the RBAC rules of the cloud's upstream chart. No controller runs yet.
    pub async fn new(binary: impl Into<PathBuf>, cloud: C) -> Self {
        let manifest =
            if cloud.provider() == "azure" { Manifest::AzureChart } else { Manifest::AwsChart };
        Self::with_rbac(binary, cloud, manifest).await
    }

    /// A new cluster with the RBAC rules of `manifest`.
    pub async fn with_rbac(binary: impl Into<PathBuf>, cloud: C, manifest: Manifest) -> Self {
        let cluster = TestCluster::start().await;
        rbac::install(&cluster, manifest).await;
        Self { cloud, cluster, binary: binary.into() }
    }

    /// The controller's command with `config` as its cloud config. Add to it, then spawn it.
    pub fn command_with_config(&self, config: &str) -> Command {
        let file = self.cluster.write(&format!("cloud-{:08x}.conf", fastrand::u32(..)), config);
        let mut command = controller_command(&self.binary, &self.cluster, self.cloud.provider());
        command.arg(format!("--cloud-config={}", file.display())).envs(self.cloud.env());
        command
    }

    /// The controller's command with the fake's own config.
    pub fn command(&self) -> Command {
        self.command_with_config(&self.cloud.cloud_config())
    }

    /// Runs a subcommand such as `plan` to its end, as an administrator, with the flags of
    /// `command` and then `flags`. Returns its exit status, its output and its log.
    pub async fn tool(
        &self,
        name: &str,
        command: Command,
        flags: &[&str],
    ) -> (i32, String, String) {
        let mut tool = Command::new(&self.binary);
        tool.env_clear().envs(command.get_envs().filter_map(|(key, value)| Some((key, value?))));
        tool.arg(name).args(command.get_args());
        tool.arg(format!("--kubeconfig={}", self.cluster.kubeconfig(User::Admin).display()));
        tool.args(flags);
        let output = tokio::task::spawn_blocking(move || tool.output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    /// Starts the controller with `flags` after the usual ones.
    pub fn start(&self, flags: &[&str]) -> Process {
        Process::spawn(self.command().args(flags))
    }

    /// Registers the Node of a machine as its kubelet would: Ready and not yet initialised.
    pub async fn register(&self, machine: &Machine) {
        self.register_as(machine, json!({})).await;
    }

    /// Like [`World::register`], with `overlay` merged into the Node.
    pub async fn register_as(&self, machine: &Machine, overlay: Value) {
        let mut node = json!({
            "metadata": {"name": machine.node_name},
            "spec": {"taints": [{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        merge(&mut node, overlay);
        self.cluster.create("/api/v1/nodes", &node).await;
    }

    /// Launches a machine, registers its Node and waits until the controller has initialised it.
    pub async fn add_node(&self) -> Machine {
        let machine = self.cloud.launch();
        self.register(&machine).await;
        self.initialised(&machine).await;
        machine
    }

    /// Registers the Node of a machine as if it had been initialised long ago.
    pub async fn register_initialised(&self, machine: &Machine) {
        let addresses = json!([{"type": "InternalIP", "address": machine.ip}]);
        let node = json!({
            "spec": {"taints": [], "providerID": machine.provider_id},
            "status": {"addresses": addresses},
        });
        self.register_as(machine, node).await;
    }

    /// The machine's Node, if it exists.
    pub async fn node(&self, machine: &Machine) -> Option<Value> {
        self.cluster.get(&node_path(machine)).await
    }

    /// Waits until the Node has lost its taint and has addresses.
    pub async fn initialised(&self, machine: &Machine) -> Value {
        let done = |n: &Value| !has_taint(n, UNINITIALIZED) && n["status"]["addresses"].is_array();
        let what = format!("{} is initialised", machine.node_name);
        eventually(&what, async || self.node(machine).await.filter(done)).await
    }

    /// Sets the Node's `Ready` condition, dropping its other conditions.
    pub async fn set_ready(&self, machine: &Machine, status: &str) {
        let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        self.cluster.patch(&format!("{}/status", node_path(machine)), &patch).await;
    }

    /// Creates a `LoadBalancer` Service on port 80, with `overlay` merged into it.
    pub async fn create(&self, name: &str, overlay: Value) -> Exposed {
        create_service(&self.cluster, name, overlay).await
    }

    /// Like [`World::create`], and waits for its address.
    pub async fn expose(&self, name: &str, overlay: Value) -> Exposed {
        let service = self.create(name, overlay).await;
        self.address(&service).await;
        service
    }

    /// Changes a Service by a JSON merge patch.
    pub async fn edit(&self, service: &Exposed, patch: Value) {
        self.cluster.patch(&service.path(), &patch).await;
    }

    /// Waits until the Service's status has an address.
    pub async fn address(&self, service: &Exposed) -> String {
        address(&self.cluster, service).await
    }

    /// Waits until the cloud holds a load balancer for the Service of which `holds` is true.
    pub async fn balancer(
        &self,
        service: &Exposed,
        what: &str,
        holds: impl Fn(&Balancer) -> bool,
    ) -> Balancer {
        eventually(what, async || self.cloud.balancer(&service.uid).filter(&holds)).await
    }

    /// Deletes a Service and waits until its finalizer has been removed.
    pub async fn delete(&self, service: &Exposed) {
        delete_service(&self.cluster, service).await;
    }

    /// The events about the object `name`, as reason and message.
    pub async fn events(&self, name: &str) -> Vec<(String, String)> {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={name}");
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let events = self.cluster.list(&path).await;
        events.iter().map(|event| (text(&event["reason"]), text(&event["message"]))).collect()
    }

    /// Waits for an event with `reason` about the object `name`, and returns its message.
    pub async fn event(&self, name: &str, reason: &str) -> String {
        eventually(&format!("{name} has the event {reason}"), async || {
            let mut events = self.events(name).await.into_iter();
            events.rfind(|event| event.0 == reason).map(|event| event.1)
        })
        .await
    }

    /// Waits until the cloud has seen no call for a second.
    pub async fn quiet(&self) {
        until("the cloud is quiet", async || {
            let calls = self.cloud.tap().calls().len();
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.cloud.tap().calls().len() == calls
        })
        .await;
    }

    /// Starts `command`, waits until it has synced every Service, and checks that it wrote nothing
    /// to the cloud. No other controller may be running.
    pub async fn start_without_writes(&self, command: &mut Command) -> Process {
        self.cloud.tap().forget();
        let controller = Process::spawn(command);
        controller.logged("every Service has been synced once").await;
        self.quiet().await;
        assert_eq!(self.cloud.tap().writes(), [], "a settled cloud was written");
        controller
    }
}

/// Creates a `LoadBalancer` Service on port 80, with `overlay` merged into it.
pub async fn create_service(cluster: &TestCluster, name: &str, overlay: Value) -> Exposed {
    let mut service = json!({
        "metadata": {"name": name},
        "spec": {"type": "LoadBalancer", "ports": [{"name": "http", "port": 80}]},
    });
    merge(&mut service, overlay);
    let created = cluster.create(SERVICES, &service).await;
    Exposed { name: name.into(), uid: created["metadata"]["uid"].as_str().unwrap().into() }
}

/// Waits until the Service's status has an address.
pub async fn address(cluster: &TestCluster, service: &Exposed) -> String {
    eventually(&format!("{} has an address", service.name), async || {
        let service = cluster.get(&service.path()).await?;
        let ingress = &service["status"]["loadBalancer"]["ingress"][0];
        ingress["ip"].as_str().or(ingress["hostname"].as_str()).map(str::to_owned)
    })
    .await
}

/// Deletes a Service and waits until its finalizer has been removed.
pub async fn delete_service(cluster: &TestCluster, service: &Exposed) {
    cluster.delete(&service.path()).await;
    let gone = async || cluster.get(&service.path()).await.is_none();
    until(&format!("{} is gone", service.name), gone).await;
}

fn merge(base: &mut Value, overlay: Value) {
    match overlay {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, value)| merge(&mut base[key], value));
        }
        other => *base = other,
    }
}
