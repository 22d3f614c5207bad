//! A fake Azure: Resource Manager for network, compute and storage, the Files REST API, sign-in
//! and the metadata service.

mod accounts;
mod balancers;
mod disks;
mod document;
mod file_tree;
mod files;
mod forwarding;
mod health;
mod history;
mod inspect;
mod limits;
mod login;
mod machines;
mod manager;
mod operations;
mod private_endpoints;
mod reads;
mod resources;
mod role;
mod shared_key;
mod shares;
mod store;
mod traffic;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::MutexGuard;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::accounts::ACCOUNT_KEY;
use self::document::{key, text};
pub use self::file_tree::{Entry, EntryKind};
pub use self::machines::Kind;
pub use self::manager::Manager;
pub use self::role::Role;
use crate::cloud::{Balancer, Machine, MockCloud, Probe};
use crate::harsh::{Harshness, Lag};
use crate::tap::Tap;
use crate::tls::TlsFront;
use crate::wire::{Server, Wire};

/// The subscription that holds everything.
pub const SUBSCRIPTION: &str = "11111111-1111-1111-1111-111111111111";
/// The client secret that sign-in accepts.
pub const SECRET: &str = "made-up-client-secret";
pub(crate) const TENANT: &str = "22222222-2222-2222-2222-222222222222";
pub(crate) const CLIENT: &str = "33333333-3333-3333-3333-333333333333";
const GROUP: &str = "prod-rg";
const REGION: &str = "westeurope";
/// The address of a fake that has no socket.
const NOWHERE: &str = "https://127.0.0.1:1";

/// The ID of a resource in the cluster's resource group. `tail` starts at the resource provider.
pub fn resource_id(tail: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/{tail}")
}

/// A subscription with the network `vnet`, its subnets `nodes` and `other`, the security group
/// `nsg` and the route table `routes`.
pub struct MockAzure {
    wire: Wire<Manager>,
    servers: Option<(Server, TlsFront)>,
    files: TempDir,
}

impl MockAzure {
    /// A fake that listens on loopback. It uses TLS, except for its metadata service.
    pub async fn start() -> Self {
        let mut azure = Self::in_process();
        let server = azure.wire.serve().await;
        let front = TlsFront::start(server.address()).await;
        azure.state().origin = front.url.clone();
        azure.file("authority.pem", &front.authority);
        azure.servers = Some((server, front));
        azure
    }

    /// A fake without a socket, which is reached through [`MockAzure::wire`].
    pub fn in_process() -> Self {
        let mut manager = Manager::default();
        (manager.origin, manager.page_size) = (NOWHERE.into(), 100);
        let azure =
            Self { wire: Wire::new(manager), servers: None, files: TempDir::new().unwrap() };
        let subnet = |name, v4, v6| json!({ "name": name, "properties": { "addressPrefixes": [v4, v6], "privateLinkServiceNetworkPolicies": "Enabled" } });
        let subnets = [
            subnet("nodes", "10.224.0.0/16", "fd00:224::/64"),
            subnet("other", "10.225.0.0/16", "fd00:225::/64"),
        ];
        let space = json!({ "addressPrefixes": ["10.224.0.0/12", "fd00:220::/29"] });
        let properties = json!({ "addressSpace": space, "subnets": subnets });
        azure.put("virtualNetworks/vnet", json!({ "properties": properties }));
        azure.put("networkSecurityGroups/nsg", json!({}));
        azure.put("routeTables/routes", json!({}));
        azure
    }

    /// The address of Resource Manager and of sign-in.
    pub fn url(&self) -> String {
        self.state().origin.clone()
    }

    /// The transport for a caller in this process.
    pub fn wire(&self) -> Wire<Manager> {
        self.wire.clone()
    }

    /// The fake's state and settings. Calls wait while this lock is held.
    pub fn state(&self) -> MutexGuard<'_, Manager> {
        let mut state = self.wire.state();
        state.store.advance(tokio::time::Instant::now());
        state
    }

    /// Makes listings show the resources as they were this long ago. Reads by ID stay current.
    pub fn set_list_lag(&self, lag: Duration) {
        self.state().store.history.least_age = lag;
    }

    /// Starts one more machine of the given kind. The metadata service describes the first.
    pub fn launch_as(&self, kind: Kind) -> Machine {
        self.state().launch(kind, None)
    }

    /// Like [`MockAzure::launch_as`], in the scale set or availability set of this name.
    pub fn launch_in(&self, kind: Kind, set: &str) -> Machine {
        self.state().launch(kind, Some(set))
    }

    /// How many machines have been started.
    pub fn launched(&self) -> usize {
        self.state().launched as usize
    }

    /// A network resource such as `loadBalancers/prod`, or null.
    pub fn get(&self, name: &str) -> Value {
        self.state().store.find(&network_id(name)).cloned().unwrap_or_default()
    }

    /// Writes a network resource as somebody else would, and returns what was stored.
    pub fn put(&self, name: &str, mut resource: Value) -> Value {
        let id = network_id(name);
        document::default(&mut resource["location"], REGION);
        let store = &mut self.state().store;
        if let Some(checked) = resources::accept(store, &id, &mut resource) {
            checked.expect("ARM accepts the resource");
        }
        store.put(&id, resource, "Succeeded");
        store.find(&id).unwrap().clone()
    }

    /// Changes a network resource as somebody else would.
    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut resource = self.get(name);
        edit(&mut resource);
        self.put(name, resource);
    }

    /// The load balancing rules of the Service with this UID.
    pub fn rules(&self, uid: &str) -> Vec<Value> {
        self.state().store.rules_of(&crate::inspect::cloud_name(uid)).cloned().collect()
    }

    /// Writes a file that lasts as long as the fake.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.files.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// The cloud config with `overlay`'s keys in place of its own. A null removes a key.
    pub fn config_with(&self, overlay: Value) -> String {
        let mut config = json!({
            "cloud": "FakeCloud", "resourceManagerEndpoint": self.state().origin,
            "tenantId": TENANT, "aadClientId": CLIENT, "aadClientSecret": SECRET,
            "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": REGION,
            "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg",
            "routeTableName": "routes", "loadBalancerSku": "standard",
        });
        let keys = config.as_object_mut().unwrap();
        keys.extend(overlay.as_object().unwrap().clone());
        keys.retain(|_, value| !value.is_null());
        serde_json::to_string_pretty(&config).unwrap()
    }

    /// Like [`MockAzure::config_with`], with the endpoints in the file that the environment names.
    pub fn config_with_environment_file(&self, mut overlay: Value) -> String {
        overlay["cloud"] = "AzureStackCloud".into();
        overlay["disableAzureStackCloud"] = true.into();
        overlay["resourceManagerEndpoint"] = Value::Null;
        self.config_with(overlay)
    }
}

fn network_id(name: &str) -> String {
    if name.starts_with('/') {
        name.into()
    } else {
        resource_id(&format!("Microsoft.Network/{name}"))
    }
}

fn machine_key(machine: &Machine) -> String {
    machine.provider_id.trim_start_matches("azure://").to_lowercase()
}

impl MockCloud for MockAzure {
    fn make_harsh(&self, harshness: Harshness) {
        let mut state = self.state();
        state.store.history.lag = Lag::new(harshness.read_lag, harshness.seed);
        state.slow_states = harshness.slow_states;
        // A short `slow_states` is no longer than an ordinary operation, so none is made slow.
        let slow = harshness.slow_states >= Duration::from_secs(60);
        state.slow_operations = slow.then(|| fastrand::Rng::with_seed(harshness.seed));
        state.rate_limited = true;
        state.role.get_or_insert_with(|| Role::controller().and(Role::storage()));
    }

    fn provider(&self) -> &'static str {
        "azure"
    }

    fn cloud_config(&self) -> String {
        self.config_with(json!({}))
    }

    fn env(&self) -> Vec<(String, String)> {
        let url = format!("{}/", self.state().origin);
        let environment = json!({ "name": "AzureStackCloud", "resourceManagerEndpoint": url, "activeDirectoryEndpoint": url, "tokenAudience": url, "serviceManagementEndpoint": url });
        let shown = |path: PathBuf| path.display().to_string();
        let metadata = self.servers.as_ref().map_or(NOWHERE.into(), |(server, _)| server.url());
        let mut env = vec![
            ("AZURE_INSTANCE_METADATA_ENDPOINT".into(), metadata),
            ("AZURE_FILES_ENDPOINT".into(), format!("{url}files")),
            (
                "AZURE_ENVIRONMENT_FILEPATH".into(),
                shown(self.file("environment.json", environment.to_string())),
            ),
        ];
        let authority = self.servers.iter().map(|_| shown(self.files.path().join("authority.pem")));
        env.extend(authority.map(|path| ("SSL_CERT_FILE".into(), path)));
        env
    }

    fn tap(&self) -> &Tap {
        self.wire.tap()
    }

    fn launch(&self) -> Machine {
        self.launch_as(Kind::Plain)
    }

    fn set_stopped(&self, machine: &Machine, stopped: bool) {
        let statuses = machines::statuses(if stopped { "deallocated" } else { "running" });
        let store = &mut self.state().store;
        store.edit(&machine_key(machine)).unwrap()["properties"]["instanceView"]["statuses"] =
            statuses;
    }

    fn set_probe(&self, machine_ip: &str, probe_port: u16, result: Probe) {
        self.state().health.probes.set(machine_ip, probe_port, result);
    }

    fn terminate(&self, machine: &Machine) {
        let store = &mut self.state().store;
        let id = machine_key(machine);
        let interface =
            key(&store.resources[&id]["properties"]["networkProfile"]["networkInterfaces"][0]);
        store.remove(&interface);
        store.remove(&id);
    }

    fn foreign_provider_id(&self) -> String {
        let id = resource_id("Microsoft.Compute/virtualMachines/stranger");
        format!("azure://{}", id.replace(SUBSCRIPTION, "99999999-9999-9999-9999-999999999999"))
    }

    fn instance_tags(&self, machine: &Machine) -> BTreeMap<String, String> {
        let tags = self.state().store.resources[&machine_key(machine)]["tags"].clone();
        tags.as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.clone(), text(value).into()))
            .collect()
    }

    fn internal_annotation(&self) -> (&'static str, &'static str) {
        ("service.beta.kubernetes.io/azure-load-balancer-internal", "true")
    }

    fn balancer(&self, uid: &str) -> Option<Balancer> {
        self.state().store.fronts(uid).into_iter().next()
    }

    fn routes(&self) -> BTreeMap<String, String> {
        self.state().store.routes()
    }

    fn leftovers(&self) -> Vec<String> {
        self.state().store.leftovers()
    }

    fn describe(&self) -> String {
        self.state().store.describe()
    }
}
