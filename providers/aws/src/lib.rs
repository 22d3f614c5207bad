//! The AWS provider of cloud-controller: classic and network load balancers, instances, their
//! tags, pod routes, and EBS volumes.
//!
//! Give [`Aws`] to the controller, or call [`ProviderFactory::connect`] on it yourself.

mod account;
mod api;
mod cluster_tag;
mod config;
mod ebs;
mod identity;
mod instances;
mod load_balancers;
mod routes;

use std::sync::Arc;

use async_trait::async_trait;
use aws_config::SdkConfig;
use cloud_api::{
    CloudProvider, InstanceTags, Instances, LoadBalancers, ProviderFactory, Reference, Result,
    Routes, Setup, StorageDriver,
};
use cloud_kit::Driver;

use crate::account::Account;
use crate::config::Config;

/// `--cloud-provider=aws`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Aws {
    sdk: Option<SdkConfig>,
}

impl Aws {
    /// Takes credentials, endpoints and the HTTP client from `sdk` in place of the environment.
    /// The region, retries and deadlines remain the provider's.
    #[must_use]
    pub fn with_sdk_config(mut self, sdk: SdkConfig) -> Self {
        self.sdk = Some(sdk);
        self
    }
}

#[async_trait]
impl ProviderFactory for Aws {
    fn name(&self) -> &'static str {
        "aws"
    }

    async fn connect(&self, setup: &Setup) -> Result<Arc<dyn CloudProvider>> {
        let config = Config::of(setup)?;
        let account = Arc::new(identity::discover(config, setup, self.sdk.as_ref()).await?);
        Ok(Arc::new(Connected {
            balancers: Arc::new(Driver::new(load_balancers::Balancers::new(account.clone()))),
            instances: Arc::new(instances::Ec2Instances::new(account.clone())),
            account,
            profile: setup.profile.clone(),
        }))
    }

    fn storage_drivers(&self) -> Vec<Arc<dyn StorageDriver>> {
        vec![Arc::new(ebs::Driver(self.sdk.clone()))]
    }

    fn reference(&self) -> Reference {
        let mut reference = Reference::default();
        reference.config = config::KEYS.to_vec();
        reference.annotations = load_balancers::ANNOTATIONS.to_vec();
        reference.metrics = api::METRICS.to_vec();
        reference
    }
}

struct Connected {
    account: Arc<Account>,
    balancers: Arc<Driver<load_balancers::Balancers>>,
    instances: Arc<instances::Ec2Instances>,
    profile: Option<String>,
}

impl CloudProvider for Connected {
    fn load_balancers(&self) -> Option<Arc<dyn LoadBalancers>> {
        Some(self.balancers.clone())
    }

    fn backend_health(&self) -> Option<Arc<dyn cloud_api::BackendHealth>> {
        Some(Arc::new(load_balancers::TargetHealth(self.account.clone())))
    }

    fn instances(&self) -> Option<Arc<dyn Instances>> {
        Some(self.instances.clone())
    }

    fn instance_tags(&self) -> Option<Arc<dyn InstanceTags>> {
        Some(self.instances.clone())
    }

    fn inspector(&self) -> Option<Arc<dyn cloud_api::Inspector>> {
        let account = self.account.clone();
        Some(Arc::new(load_balancers::AwsInspector { account, profile: self.profile.clone() }))
    }

    fn routes(&self) -> Option<Arc<dyn Routes>> {
        Some(Arc::new(routes::PodRoutes(self.account.clone())))
    }
}
