//! The `doctor` and `orphans` commands on Azure.

mod doctor;
mod orphans;

use async_trait::async_trait;
use cloud_api::{Finding, Inspector, Orphan, Result, Survey};

use crate::Cloud;
use crate::load_balancers::placement::Placement;
use crate::load_balancers::plan::public_ip::COLLECTION;
use crate::resource::Resource;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::PublicIp;

/// The cluster's load balancers, and the public IPs that they use or that are in its resource group.
struct Inventory {
    balancers: Vec<Resource<LoadBalancer>>,
    public_ips: Vec<Resource<PublicIp>>,
}

impl Inventory {
    async fn read(cloud: &Cloud) -> Result<Self> {
        let Cloud { arm, config, .. } = cloud;
        let mut balancers = Vec::new();
        for placement in Placement::all(config) {
            balancers.extend(arm.read::<LoadBalancer>(&placement.id).await?);
        }
        let collection = config.network_collection(&config.group, COLLECTION);
        let listed = arm.list_as(&collection, Resource::parse).await?.into_iter();
        let mut public_ips: Vec<Resource<PublicIp>> = listed.collect::<Result<_>>()?;
        let attached =
            balancers.iter().flat_map(|it| it.frontends.iter()).map(|it| &it.public_ip.id);
        let is_unlisted =
            |id: &&crate::resource::Id| !id.is_empty() && public_ips.iter().all(|ip| ip.id != **id);
        let unlisted: Vec<_> = attached.filter(is_unlisted).cloned().collect();
        public_ips
            .extend(arm.get_many(unlisted, |ip: Resource<PublicIp>| ip).await.found().cloned());
        Ok(Self { balancers, public_ips })
    }
}

#[async_trait]
impl Inspector for Cloud {
    async fn diagnose(&self, survey: &Survey) -> Vec<Finding> {
        doctor::diagnose(self, survey).await
    }

    async fn orphans(&self, survey: &Survey) -> Result<Vec<Orphan>> {
        orphans::search(self, survey).await
    }
}
