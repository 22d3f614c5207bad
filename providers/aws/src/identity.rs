//! Finds the region, the VPC and the cluster ID, in the config or through instance metadata.

use aws_config::provider_config::ProviderConfig;
use aws_config::{SdkConfig, imds};
use cloud_api::{Error, Result, Setup};

use crate::account::{Account, Site};
use crate::api::{Apis, causes};
use crate::cluster_tag::ClusterTag;
use crate::config::Config;
use crate::instances::{Machine, by_id};

const WITHOUT_METADATA: &str =
    "to run without it, set Region, VPC and KubernetesClusterID in the cloud config";

/// Connects. With a region, a VPC and a cluster ID in the config, it makes no call.
pub(crate) async fn discover(
    config: Config,
    setup: &Setup,
    sdk: Option<&SdkConfig>,
) -> Result<Account> {
    let metadata = Metadata { config: &config, setup, sdk };
    let region = match &config.region {
        Some(region) => region.clone(),
        None => metadata.get("placement/region").await?,
    };
    let apis = Apis::connect(&config, &region, setup, sdk).await;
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
    Ok(Account { apis, site: Site { config, cluster_name, cluster, region, vpc, fallback_subnet } })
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

/// The instance metadata service.
pub(crate) struct Metadata<'a> {
    pub config: &'a Config,
    pub setup: &'a Setup,
    pub sdk: Option<&'a SdkConfig>,
}

impl Metadata<'_> {
    pub async fn get(&self, path: &str) -> Result<String> {
        let disabled = self.setup.var("AWS_EC2_METADATA_DISABLED");
        if disabled.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Err(Error::invalid(format!(
                "AWS_EC2_METADATA_DISABLED turns instance metadata off; {WITHOUT_METADATA}"
            )));
        }
        let failed = |error: &dyn std::error::Error| {
            let why = causes(error);
            Error::unready(format!("instance metadata gave no {path} ({why}); {WITHOUT_METADATA}"))
        };
        let mut client = imds::Client::builder();
        if let Some(http) = self.sdk.and_then(SdkConfig::http_client) {
            client = client.configure(&ProviderConfig::without_region().with_http_client(http));
        }
        let configured = self.config.endpoint(&["ec2imds"], None).map(|o| o.url.as_str());
        if let Some(url) = configured.or(self.setup.var("AWS_EC2_METADATA_SERVICE_ENDPOINT")) {
            client = client.endpoint(url).map_err(|error| failed(&*error))?;
        }
        let answer = client.build().get(format!("/latest/meta-data/{path}")).await;
        answer.map(String::from).map_err(|error| failed(&error))
    }
}
