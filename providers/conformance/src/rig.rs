//! A provider, its fake cloud and a cluster in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Address, AddressKind, Batch, CloudProvider, Cluster, ConfigFile, Error, Live, Mode, Node, Port,
    Protocol, ProviderFactory, Report, Scope, Service, Setup, State, Uid, Want,
};
use cloud_mocks::cloud::{Balancer, CLUSTER, Machine, MockCloud};
use cloud_mocks::harsh::Harshness;
use futures::StreamExt;
use parking_lot::Mutex;

/// How many times [`Rig::settle`] syncs again after [`State::Pending`].
const WAIT_LIMIT: usize = 20;

/// A Service `default/<name>` with TCP `ports`. Its UID and node ports are derived from its name,
/// so that runs can be compared.
pub fn service(name: &str, ports: &[u16]) -> Service {
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
    let uid = format!("{:08x}-0000-4000-8000-{:08x}0000", hash >> 32, hash as u32);
    let mut service = Service::new(Uid::new(&uid), "default", name);
    let node_port = |port: u16| 30000 + ((hash % 2767) as u16 + port % 2767) % 2767;
    let tcp = |&port: &u16| Port::new(Protocol::Tcp, port, Some(node_port(port)));
    service.ports = ports.iter().map(tcp).collect();
    service
}

/// Drives one provider as the controller would.
pub struct Rig<C> {
    /// The fake cloud.
    pub cloud: Arc<C>,
    /// What the provider is started with. Edit it, then [`Rig::restart`].
    pub setup: Setup,
    /// The provider.
    pub provider: Arc<dyn CloudProvider>,
    factory: Arc<dyn ProviderFactory>,
    cluster: Arc<Mutex<Arc<Cluster>>>,
}

impl<C: MockCloud> Rig<C> {
    /// Connects `factory` to `cloud` with the fake's own config and environment.
    pub async fn new(cloud: C, factory: impl ProviderFactory + 'static) -> Self {
        let mut setup = Setup::new(CLUSTER);
        setup.config = Some(ConfigFile::new("cloud.conf", &cloud.cloud_config()));
        // Until `make_harsh` is called, the fake's reads are never stale.
        setup.read_lag = Duration::ZERO;
        setup.env = cloud.env().into_iter().collect();
        let provider = factory.connect(&setup).await.expect("the provider connects");
        let (cloud, factory) = (Arc::new(cloud), Arc::new(factory));
        Self { cloud, setup, provider, factory, cluster: Arc::default() }
    }

    /// Turns on the fake's stale reads, rate limits, slow states and permission checks, and
    /// restarts the provider with a matching read lag.
    pub async fn make_harsh(&mut self, harshness: Harshness) {
        self.cloud.make_harsh(harshness);
        self.setup.read_lag = harshness.read_lag;
        self.restart().await;
    }

    /// Replaces the provider with a new one that has no in-memory state.
    pub async fn restart(&mut self) {
        self.try_restart().await.expect("the provider connects");
    }

    /// Like [`Rig::restart`], but returns the error if the provider rejects the setup.
    pub async fn try_restart(&mut self) -> Result<(), Error> {
        self.provider = self.factory.connect(&self.setup).await?;
        Ok(())
    }

    /// The provider's storage driver of this kind.
    pub fn driver(&self, kind: &str) -> Arc<dyn cloud_api::StorageDriver> {
        let mut drivers = self.factory.storage_drivers().into_iter();
        drivers.find(|driver| driver.info().kind == kind).expect("the provider has this driver")
    }

    /// A snapshot of the cluster.
    pub fn cluster(&self) -> Arc<Cluster> {
        self.cluster.lock().clone()
    }

    /// A live view of the cluster, which also shows later edits.
    pub fn live(&self) -> Live {
        let cluster = self.cluster.clone();
        Live::new(move || cluster.lock().clone())
    }

    pub(crate) fn shared_cluster(&self) -> Arc<Mutex<Arc<Cluster>>> {
        self.cluster.clone()
    }

    /// Changes the cluster.
    pub fn edit(&self, edit: impl FnOnce(&mut Cluster)) {
        let mut cluster = self.cluster.lock();
        let cluster = Arc::make_mut(&mut cluster);
        edit(cluster);
        cluster.nodes.sort_by(|a, b| a.name.cmp(&b.name));
    }

    /// Launches a machine and adds its initialised Node.
    pub fn add_node(&self) -> Machine {
        let machine = self.cloud.launch();
        self.join(&machine);
        machine
    }

    /// Adds the initialised Node of a machine.
    pub fn join(&self, machine: &Machine) {
        let mut node = Node::new(&machine.node_name);
        node.provider_id = Some(machine.provider_id.clone());
        node.addresses = vec![Address::new(AddressKind::InternalIp, &machine.ip)];
        self.edit(|cluster| cluster.nodes.push(Arc::new(node)));
    }

    /// Changes the Node of a machine.
    pub fn edit_node(&self, machine: &Machine, edit: impl FnOnce(&mut Node)) {
        self.edit(|cluster| {
            let node = cluster.nodes.iter_mut().find(|node| node.name == machine.node_name);
            edit(Arc::make_mut(node.expect("the machine has a Node")));
        });
    }

    /// Removes the Node of a machine. The machine stays.
    pub fn remove_node(&self, machine: &Machine) {
        self.edit(|cluster| cluster.nodes.retain(|node| node.name != machine.node_name));
    }

    /// Adds or replaces a Service without syncing it. As in Kubernetes, its status stays.
    pub fn put(&self, service: &Service) -> Uid {
        let mut service = service.clone();
        let uid = service.uid.clone();
        self.edit(|cluster| {
            if let Some(old) = cluster.services.get(&uid).filter(|_| service.ingress.is_empty()) {
                service.ingress = old.ingress.clone();
            }
            cluster.services.insert(uid.clone(), Arc::new(service));
        });
        uid
    }

    /// Syncs the Services in `due` once and checks that each gets one report. Like the controller,
    /// it stores the addresses and forgets the Services that are gone.
    pub async fn sync(&self, due: &[Uid], mode: Mode, scope: Scope) -> BTreeMap<Uid, Report> {
        let mut batch = Batch::new(due.to_vec(), self.live());
        (batch.mode, batch.scope) = (mode, scope);
        let balancers = self.provider.load_balancers().expect("the provider has load balancers");
        let mut stream = balancers.sync(batch);
        let mut reports = BTreeMap::new();
        while let Some((uid, report)) = stream.next().await {
            if (mode, scope) == (Mode::Apply, Scope::Everything) {
                self.record(&uid, &report);
            }
            assert!(reports.insert(uid, report).is_none(), "a Service got two reports");
        }
        assert!(due.iter().all(|uid| reports.contains_key(uid)), "a Service got no report");
        assert_eq!(reports.len(), due.len(), "a Service that was not due got a report");
        reports
    }

    fn record(&self, uid: &Uid, report: &Report) {
        self.edit(|cluster| match (&report.state, cluster.services.get_mut(uid)) {
            (Ok(State::Ready(ingress)), Some(service)) => {
                Arc::make_mut(service).ingress = ingress.clone();
            }
            (Ok(State::Gone), _) => drop(cluster.services.remove(uid)),
            _ => {}
        });
    }

    /// Runs a full sync, and repeats it while the state is [`State::Pending`]. Each report holds
    /// the changes of all rounds.
    pub async fn settle(&self, due: &[Uid]) -> BTreeMap<Uid, Report> {
        let mut settled = BTreeMap::<Uid, Report>::new();
        let mut due = due.to_vec();
        for _ in 0..WAIT_LIMIT {
            let mut wait = Duration::ZERO;
            let reports =
                self.sync(&std::mem::take(&mut due), Mode::Apply, Scope::Everything).await;
            for (uid, mut report) in reports {
                if let Ok(State::Pending(delay)) = report.state {
                    wait = wait.max(delay);
                    due.push(uid.clone());
                }
                if let Some(earlier) = settled.remove(&uid) {
                    report.changes.splice(0..0, earlier.changes);
                }
                settled.insert(uid, report);
            }
            if due.is_empty() {
                return settled;
            }
            tokio::time::sleep(wait).await;
        }
        let last = self.cloud.tap().writes().pop();
        panic!("still pending after {WAIT_LIMIT} rounds: {due:?}; the last write was {last:?}");
    }

    /// Adds or replaces one Service and runs [`Rig::settle`] on it. The sync may fail.
    pub async fn try_apply(&self, service: &Service) -> Report {
        let uid = self.put(service);
        self.settle(std::slice::from_ref(&uid)).await.remove(&uid).unwrap()
    }

    /// Like [`Rig::try_apply`], but the Service must get an address.
    pub async fn apply(&self, service: &Service) -> Report {
        let report = self.try_apply(service).await;
        let ready = matches!(&report.state, Ok(State::Ready(ingress)) if !ingress.is_empty());
        assert!(ready, "{service} is not ready: {report:#?}");
        report
    }

    /// Deletes the load balancer of one Service, which must succeed.
    pub async fn delete(&self, service: &Service) -> Report {
        let mut service = service.clone();
        service.want = Want::Absent;
        let report = self.try_apply(&service).await;
        assert_eq!(report.state, Ok(State::Gone), "{service} is not gone");
        report
    }

    /// The UIDs of all Services.
    pub fn uids(&self) -> Vec<Uid> {
        self.cluster().services.keys().cloned().collect()
    }

    /// Syncs the backends of all Services, as the controller does after a Node change.
    pub async fn follow_nodes(&self) {
        for (uid, report) in self.sync(&self.uids(), Mode::Apply, Scope::Members).await {
            let kind = report.state.as_ref().err().map(Error::kind);
            let fine = matches!(kind, None | Some(cloud_api::ErrorKind::Invalid));
            assert!(fine, "the members of {uid} failed: {report:#?}");
        }
    }

    /// The Service's load balancer in the fake cloud, which must exist.
    pub fn balancer(&self, service: &Service) -> Balancer {
        let balancer = self.cloud.balancer(service.uid.as_str());
        balancer.unwrap_or_else(|| panic!("{service} has no load balancer"))
    }

    /// Restarts the provider, syncs every Service, and checks that this writes nothing.
    pub async fn assert_settled(&mut self) {
        self.restart().await;
        self.cloud.tap().forget();
        for (uid, report) in self.settle(&self.uids()).await {
            assert_eq!(report.changes, [], "{uid} was not settled");
        }
        assert_eq!(self.cloud.tap().writes(), [], "a settled cluster was written");
    }
}
