//! Finds the region, the VPC and the cluster ID, in the config or through instance metadata.

use aws_config::SdkConfig;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::ProfileFileRegionProvider;
use cloud_api::{Error, Result, Setup};
use cloud_kit::Overlay;

use crate::account::{Account, Site};
use crate::api::{Apis, causes, imds};
use crate::cluster_tag::ClusterTag;
use crate::config::Config;
use crate::instances::{InstanceCache, Machine, by_id};

const WITHOUT_METADATA: &str = "to run without it, set Region, VPC and KubernetesClusterID in the cloud config \
     (under kOps' policy, KubernetesClusterTag in place of the last)";

/// Connects. With a region, a VPC and a cluster ID in the config, it makes no call.
pub(crate) async fn discover(
    config: Config,
    setup: &Setup,
    sdk: Option<&SdkConfig>,
) -> Result<Account> {
    let metadata = Metadata::new(&config, setup, sdk);
    let mut region = config.region.clone();
    // Without these two, the command needs instance metadata, and so runs in the right region.
    if region.is_none() && setup.interactive && config.vpc.is_some() && config.cluster.is_some() {
        region = region_of_cli(setup).await;
    }
    let region = match region {
        Some(region) => region,
        None => metadata.get("placement/region").await?,
    };
    let apis = Apis::connect(&config, &region, setup, sdk).await?;
    let (vpc, cluster, fallback_subnet) = match (&config.vpc, &config.cluster) {
        (Some(vpc), Some(cluster)) => (vpc.clone(), cluster.clone(), config.subnet.clone()),
        (vpc, cluster) => {
            let id = metadata.get("instance-id").await?;
            let context = |error: Error| error.context(format!("the controller's instance {id}"));
            let own = own_instance(&apis, &id).await.map_err(context)?;
            let cluster = match cluster {
                Some(cluster) => cluster.clone(),
                None => cluster_of(&own).map_err(context)?,
            };
            (vpc.clone().unwrap_or(own.vpc), cluster, config.subnet.clone().or(own.subnet))
        }
    };
    tracing::info!(region, vpc, cluster_id = cluster.id, "using AWS");
    let cluster_name = setup.cluster_name.clone();
    let site = Site { config, cluster_name, cluster, region, vpc, fallback_subnet };
    let read_lag = setup.read_lag;
    Ok(Account {
        apis,
        site,
        read_lag,
        instance_cache: InstanceCache::new(read_lag),
        routes: Overlay::new(read_lag),
    })
}

/// The region that the AWS CLI would use.
async fn region_of_cli(setup: &Setup) -> Option<String> {
    if let Some(region) = setup.var("AWS_REGION").or(setup.var("AWS_DEFAULT_REGION")) {
        return Some(region.to_owned());
    }
    let mut profile = ProfileFileRegionProvider::builder();
    if let Some(name) = &setup.profile {
        profile = profile.profile_name(name);
    }
    ProvideRegion::region(&profile.build()).await.map(|region| region.to_string())
}

async fn own_instance(apis: &Apis, id: &str) -> Result<Machine> {
    let found = by_id(apis, vec![id.to_owned()]).await?.remove(id);
    found.ok_or_else(|| Error::unready("EC2 does not list it in this account and region"))
}

fn cluster_of(own: &Machine) -> Result<ClusterTag> {
    ClusterTag::from_tags(&own.tags)?.ok_or_else(|| {
        Error::invalid(
            "it has no tag kubernetes.io/cluster/<id>; add one, or set KubernetesClusterID in \
             the cloud config",
        )
    })
}

/// The instance metadata service. Its reads share one token.
pub(crate) struct Metadata(Result<aws_config::imds::Client>);

impl Metadata {
    pub fn new(config: &Config, setup: &Setup, sdk: Option<&SdkConfig>) -> Self {
        if imds::is_disabled(setup) {
            let why = format!(
                "AWS_EC2_METADATA_DISABLED turns instance metadata off; {WITHOUT_METADATA}"
            );
            return Self(Err(Error::invalid(why)));
        }
        Self(imds::client(config, setup, sdk))
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        let client = self.0.as_ref().map_err(Error::clone)?;
        let answer = client.get(format!("/latest/meta-data/{path}")).await;
        answer.map(String::from).map_err(|error| {
            let why = causes(&error);
            Error::unready(format!("instance metadata gave no {path} ({why}); {WITHOUT_METADATA}"))
        })
    }
}
