//! The Azure provider of cloud-controller.
//!
//! [`Azure`] is the entry point. It reads `azure.json` and offers load balancers, instances,
//! instance tags and routes under the names and tags that cloud-provider-azure uses, as well as
//! managed disks, file shares and [`StorageAccounts`].

#[macro_use]
mod setting;

mod arm;
mod config;
mod credentials;
mod disks;
mod inspection;
mod instance_tags;
mod instances;
mod load_balancers;
mod machines;
mod metadata;
mod placement;
mod resource;
mod routes;
mod storage;
mod transport;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{
    CloudProvider, Instance, InstanceTags, Instances, LoadBalancers, ProviderFactory, Reference,
    Result, Routes, Setup, StorageDriver,
};
use cloud_kit::Driver;

use crate::arm::{Arm, Caller};
use crate::config::{Config, Endpoints};
use crate::credentials::{Credentials, Identity};
use crate::load_balancers::Balancers;
pub use crate::storage::{
    AccessTier, AccountKey, AccountKind, AccountRequest, AccountSku, StorageAccount,
    StorageAccounts,
};
use crate::transport::Network;
pub use crate::transport::Transport;

/// `--cloud-provider=azure`.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Azure {
    transport: Option<Arc<dyn Transport>>,
}

impl Azure {
    /// Sends every request through `transport` in place of the network.
    #[must_use]
    pub fn with_transport(mut self, transport: impl Transport + 'static) -> Self {
        self.transport = Some(Arc::new(transport));
        self
    }

    /// Connects to Azure for storage accounts only.
    ///
    /// # Errors
    ///
    /// As for [`ProviderFactory::connect`].
    pub async fn storage_accounts(&self, setup: &Setup) -> Result<StorageAccounts> {
        self.cloud(setup).await.map(StorageAccounts::new)
    }

    /// Connects for a storage driver, ignoring the config's load balancer keys.
    async fn cloud(&self, setup: &Setup) -> Result<Arc<Cloud>> {
        self.cloud_of(config::Document::for_storage(setup)?, setup).await
    }

    async fn cloud_of(&self, document: config::Document, setup: &Setup) -> Result<Arc<Cloud>> {
        let config = Config::new(&document, setup)?;
        let identity = Identity::new(&document, setup)?;
        let transport = self.transport(setup)?;
        let endpoints = Endpoints::resolve(&document, setup, transport.as_ref()).await?;
        Cloud::new(config, identity, &endpoints, transport, setup)
    }

    /// A node plugin may run without a cloud config, and so without credentials.
    async fn cloud_if_configured(&self, setup: &Setup) -> Result<Option<Arc<Cloud>>> {
        if setup.config.is_some() { self.cloud(setup).await.map(Some) } else { Ok(None) }
    }

    fn transport(&self, setup: &Setup) -> Result<Arc<dyn Transport>> {
        match &self.transport {
            Some(transport) => Ok(transport.clone()),
            None => Ok(Arc::new(Network::new(setup)?)),
        }
    }
}

impl fmt::Debug for Azure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Azure").finish_non_exhaustive()
    }
}

#[async_trait]
impl ProviderFactory for Azure {
    fn name(&self) -> &'static str {
        "azure"
    }

    async fn connect(&self, setup: &Setup) -> Result<Arc<dyn CloudProvider>> {
        let cloud = self.cloud_of(config::Document::parse(setup)?, setup).await?;
        let balancers = Arc::new(Driver::new(Balancers::new(cloud.clone(), setup.read_lag)));
        let health = Arc::new(load_balancers::RuleHealth::new(cloud.clone()));
        Ok(Arc::new(Provider { balancers, health, cloud }))
    }

    async fn local_instance(&self, setup: &Setup, node_name: &str) -> Result<Instance> {
        metadata::local_instance(self.transport(setup)?.as_ref(), setup, node_name).await
    }

    fn storage_drivers(&self) -> Vec<Arc<dyn StorageDriver>> {
        vec![Arc::new(disks::Driver(self.clone())), Arc::new(storage::Driver(self.clone()))]
    }

    fn reference(&self) -> Reference {
        let mut reference = Reference::default();
        reference.config = config::keys::ALL.to_vec();
        reference.annotations = load_balancers::annotations::ALL.to_vec();
        reference.metrics = arm::METRICS.to_vec();
        reference
    }

    fn allocates_pod_ranges(&self) -> bool {
        true
    }
}

/// The ARM client and the config, shared by all capabilities.
struct Cloud {
    arm: Arm,
    config: Config,
}

impl Cloud {
    fn new(
        config: Config,
        identity: Identity,
        endpoints: &Endpoints,
        transport: Arc<dyn Transport>,
        setup: &Setup,
    ) -> Result<Arc<Self>> {
        let credentials = Credentials::new(identity, endpoints, transport.clone(), setup)?;
        let caller = Caller {
            network_subscription: config.network_subscription.clone(),
            group: config.group.clone(),
            user_agent: user_agent(&config.user_agent),
        };
        let arm = Arm::new(endpoints.manager.clone(), transport, credentials, caller, setup);
        Ok(Arc::new(Self { arm, config }))
    }
}

/// The `User-Agent`, with what the user adds to it.
fn user_agent(added: &str) -> String {
    format!("cloud-controller/{} {}", env!("CARGO_PKG_VERSION"), added.trim()).trim_end().into()
}

struct Provider {
    cloud: Arc<Cloud>,
    balancers: Arc<Driver<Balancers>>,
    health: Arc<load_balancers::RuleHealth>,
}

impl CloudProvider for Provider {
    fn load_balancers(&self) -> Option<Arc<dyn LoadBalancers>> {
        Some(self.balancers.clone())
    }

    fn backend_health(&self) -> Option<Arc<dyn cloud_api::BackendHealth>> {
        Some(self.health.clone())
    }

    fn instances(&self) -> Option<Arc<dyn Instances>> {
        Some(self.cloud.clone())
    }

    fn instance_tags(&self) -> Option<Arc<dyn InstanceTags>> {
        Some(self.cloud.clone())
    }

    fn inspector(&self) -> Option<Arc<dyn cloud_api::Inspector>> {
        Some(self.cloud.clone())
    }

    fn routes(&self) -> Option<Arc<dyn Routes>> {
        Some(self.cloud.clone())
    }
}
