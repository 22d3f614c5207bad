//! A third cloud, added from outside: a rack of machines with a block of spare addresses.
//!
//! ```text
//! cargo run --example third_cloud -- --cloud-provider=rack --kubeconfig=FILE \
//!     --configure-cloud-routes=false --leader-elect=false --secure-port=0
//! ```
//!
//! Its "cloud" is one table of addresses in memory, which all Services share. The kit's driver
//! batches their changes into one write, isolates a rejected change, and supplies the dry run.
//! A cloud with one load balancer for each Service can start from `SimpleLoadBalancers` instead.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use cloud_controller::cloud_api::{
    Action, Change, CloudProvider, Error, ErrorKind, Ingress, Instance, Instances, LoadBalancers,
    Lookup, Node, ProviderFactory, Purpose, Report, Result, Scope, Service, Setup, State, Want,
    async_trait,
};
use cloud_controller::{Program, cancel_on_signal};
use cloud_kit::{Driver, Next, Pass, Reconciler, Recovery, Step, Task};
use tokio::sync::Mutex;
use tokio::time::Instant;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    Program::new().provider(Rack).run(std::env::args_os(), cancel_on_signal()).await
}

/// The value `rack` of `--cloud-provider`.
pub struct Rack;

#[async_trait]
impl ProviderFactory for Rack {
    fn name(&self) -> &'static str {
        "rack"
    }

    async fn connect(&self, _: &Setup) -> Result<Arc<dyn CloudProvider>> {
        Ok(Arc::new(Self))
    }
}

impl CloudProvider for Rack {
    fn load_balancers(&self) -> Option<Arc<dyn LoadBalancers>> {
        Some(Arc::new(Driver::<SpareAddresses>::new(SpareAddresses::default())))
    }

    fn instances(&self) -> Option<Arc<dyn Instances>> {
        Some(Arc::new(Self))
    }
}

#[async_trait]
impl Instances for Rack {
    async fn look_up(&self, nodes: &[Arc<Node>], _: Purpose) -> Vec<Result<Lookup<Instance>>> {
        let describe = |node: &Arc<Node>| {
            let mut instance = Instance::new(format!("rack://{}", node.name));
            instance.region = Some("basement".into());
            Ok(Lookup::Found(instance))
        };
        nodes.iter().map(describe).collect()
    }
}

/// Each Service's address, by its cloud name.
type Table = BTreeMap<String, Ipv4Addr>;

const TABLE: &str = "the address table";

enum Call {
    Read,
    /// Gives an address to each name in the list, and frees all others.
    Assign(Vec<String>),
}

#[derive(Default)]
struct SpareAddresses(Mutex<Table>);

impl Reconciler for SpareAddresses {
    const SHARED: bool = true;
    /// Whether the Service should have an address. `None` leaves it as it is.
    type Wanted = Option<bool>;
    type State = Option<Table>;
    type Call = Call;
    type Reply = Table;

    fn wanted(&self, service: &Service, scope: Scope) -> Option<bool> {
        (scope == Scope::Everything).then_some(service.want == Want::Present)
    }

    fn next(&self, pass: &Pass<Option<bool>>, state: &Option<Table>) -> Next<Call> {
        let Some(table) = state else {
            let all = pass.tasks().map(|task| task.service.uid.clone());
            return vec![Step::read(TABLE, Call::Read, all)].into();
        };
        let mut names: Vec<_> = table.keys().cloned().collect();
        let mut changes = Vec::new();
        for task in pass.writers(TABLE) {
            let name = task.service.uid.cloud_name();
            let action = match (task.wanted, table.contains_key(&name)) {
                (Some(true), false) => Action::Create,
                (Some(false), true) => Action::Delete,
                _ => continue,
            };
            names.retain(|other| *other != name);
            names.extend((action == Action::Create).then(|| name.clone()));
            changes.push((task.service.uid.clone(), vec![Change::new(action, "address", name)]));
        }
        vec![Step::write(TABLE, Call::Assign(names), changes)].into()
    }

    async fn send(&self, call: &Call) -> Result<Table> {
        let mut table = self.0.lock().await;
        *table = perform(table.clone(), call)?;
        Ok(table.clone())
    }

    fn simulate(&self, state: &Option<Table>, call: &Call) -> Result<Table> {
        perform(state.clone().unwrap_or_default(), call)
    }

    fn fold(&self, state: &mut Option<Table>, _: &Call, _: Instant, result: Result<Table>) {
        *state = result.ok();
    }

    fn recovery(&self, _: &Call, _: &Error) -> Recovery {
        Recovery::Bisect
    }

    fn report(
        &self,
        task: &Task<Option<bool>>,
        _: &Pass<Option<bool>>,
        state: &Option<Table>,
    ) -> Report {
        let address = state.as_ref().and_then(|table| table.get(&task.service.uid.cloud_name()));
        Report::new(Ok(match task.wanted {
            Some(false) => State::Gone,
            _ => State::Ready(address.map(|&ip| Ingress::Ip(ip.into())).into_iter().collect()),
        }))
    }
}

/// What the rack does with a call.
fn perform(mut table: Table, call: &Call) -> Result<Table> {
    let Call::Assign(names) = call else { return Ok(table) };
    table.retain(|name, _| names.contains(name));
    for name in names {
        let mut block = (1..255).map(|host| Ipv4Addr::new(192, 0, 2, host));
        let free = || block.find(|address| !table.values().any(|used| used == address));
        let address = table.get(name).copied().or_else(free);
        let address =
            address.ok_or_else(|| Error::new(ErrorKind::Exhausted, "no address is left"))?;
        table.insert(name.clone(), address);
    }
    Ok(table)
}
