//! A third cloud, added from outside: a rack of machines with a block of spare addresses.
//!
//! ```text
//! cargo run --example third_cloud -- --cloud-provider=rack --kubeconfig=FILE \
//!     --configure-cloud-routes=false --leader-elect=false --secure-port=0
//! ```
//!
//! Its "cloud" is a map in memory. A real provider would keep nothing in memory, and find its load
//! balancers in the cloud by `service.uid.cloud_name()`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use cloud_controller::cloud_api::{
    CloudProvider, Error, ErrorKind, Ingress, Instance, Instances, LoadBalancers, Lookup, Node,
    OneByOne, ProviderFactory, Purpose, Result, Service, Setup, SimpleLoadBalancers, Uid,
    async_trait,
};
use cloud_controller::{Program, cancel_on_signal};
use tokio::sync::Mutex;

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
        Some(Arc::new(OneByOne::new(SpareAddresses::default())))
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

#[derive(Default)]
struct SpareAddresses(Mutex<BTreeMap<Uid, Ipv4Addr>>);

#[async_trait]
impl SimpleLoadBalancers for SpareAddresses {
    async fn ensure(&self, service: &Service, _: Option<&[Arc<Node>]>) -> Result<Vec<Ingress>> {
        let mut taken = self.0.lock().await;
        let mut block = (1..255).map(|host| Ipv4Addr::new(192, 0, 2, host));
        let free = || block.find(|address| !taken.values().any(|used| used == address));
        let address = taken.get(&service.uid).copied().or_else(free);
        let address =
            address.ok_or_else(|| Error::new(ErrorKind::Exhausted, "no address is left"))?;
        taken.insert(service.uid.clone(), address);
        Ok(vec![Ingress::Ip(address.into())])
    }

    async fn delete(&self, service: &Service) -> Result<()> {
        self.0.lock().await.remove(&service.uid);
        Ok(())
    }
}
