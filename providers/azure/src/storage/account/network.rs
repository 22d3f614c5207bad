//! Gives the nodes network access to an account with a firewall: service endpoints on their
//! subnets, or a private endpoint with its DNS. The names match the Go driver's.

use cloud_api::{Error, Result};
use serde_json::{Value, json};

use super::{StorageAccount, VirtualNetwork};
use crate::Cloud;
use crate::arm::{Condition, Json, MAX_REPLANS, is_stale};
use crate::config::Config;
use crate::resource::id::{name_of, segment};

const SERVICE: &str = "Microsoft.Storage";
const ENDPOINTS: &str = "properties/serviceEndpoints";
const POLICIES: &str = "properties/privateEndpointNetworkPolicies";

impl VirtualNetwork {
    pub(super) fn id(&self, config: &Config) -> Result<String> {
        let configured = config.vnet_id.as_deref();
        let group = configured.map_or(config.group.as_str(), |id| segment(id, "resourceGroups"));
        let name = self.name.as_deref().or(configured.map(name_of));
        let name =
            name.ok_or_else(|| Error::unready("the class or the cloud config needs vnetName"))?;
        let networks =
            config.network_collection(self.group.as_deref().unwrap_or(group), "virtualNetworks");
        Ok(format!("{networks}/{name}"))
    }
}

/// Adds the storage service endpoint to the named subnets, or to all. Returns their IDs.
pub(super) async fn open_subnets(cloud: &Cloud, network: &VirtualNetwork) -> Result<Vec<String>> {
    let collection = format!("{}/subnets", network.id(&cloud.config)?);
    let mut names = network.subnets.clone();
    if names.is_empty() {
        names = cloud.arm.list_as(&collection, |subnet| subnet.name().to_owned()).await?;
    }
    if names.is_empty() {
        return Err(Error::unready(format!("{collection}: there is no subnet")));
    }
    let ids: Vec<_> = names.iter().map(|name| format!("{collection}/{name}")).collect();
    for id in &ids {
        edit_subnet(cloud, id, |subnet| {
            let mut endpoints = subnet.items(ENDPOINTS).to_vec();
            if !endpoints.iter().any(|it| it.text("service").starts_with(SERVICE)) {
                endpoints.push(json!({ "service": SERVICE, "locations": [cloud.config.location] }));
                subnet.set(ENDPOINTS, endpoints);
            }
        })
        .await?;
    }
    Ok(ids)
}

/// Writes the subnet back whole, if `edit` changes it.
async fn edit_subnet(cloud: &Cloud, id: &str, edit: impl Fn(&mut Value)) -> Result<()> {
    for _ in 0..MAX_REPLANS {
        let read = cloud.arm.get_settled(id).await?;
        let read = read.ok_or_else(|| Error::unready(format!("there is no subnet {id}")))?;
        let mut edited = read.clone();
        edit(&mut edited);
        if edited == read {
            return Ok(());
        }
        match cloud.arm.put(id, &Condition::unchanged(Some(&read)), &edited).await {
            Err(error) if is_stale(&error) => {}
            outcome => return outcome,
        }
    }
    Err(Error::transient(format!("the subnet {} keeps changing", name_of(id))))
}

pub(super) struct PrivateEndpoint<'a> {
    pub account: &'a StorageAccount,
    pub network: &'a VirtualNetwork,
    pub link: Option<&'a str>,
    pub dns_group: Option<&'a str>,
    pub storage_suffix: &'a str,
}

impl PrivateEndpoint<'_> {
    /// Creates what is missing of the DNS zone, its link, the endpoint and its zone group.
    pub(super) async fn ensure(&self, cloud: &Cloud) -> Result<()> {
        let config = &cloud.config;
        let account = &self.account.name;
        let vnet = self.network.id(config)?;
        let group = segment(&vnet, "resourceGroups");
        let subnet = self.network.subnets.first().or(config.subnet.as_ref());
        let subnet = subnet
            .ok_or_else(|| Error::unready("the class or the cloud config needs subnetName"))?;
        let subnet = format!("{vnet}/subnets/{subnet}");

        let zones = config.network_collection(self.dns_group.unwrap_or(group), "privateDnsZones");
        let zone = format!("{zones}/privatelink.file.{}", self.storage_suffix);
        create_if_missing(cloud, &zone, json!({ "location": "global" })).await?;

        let link = self.link.map_or_else(|| format!("{}-vnetlink", name_of(&vnet)), Into::into);
        let properties = json!({ "virtualNetwork": { "id": vnet }, "registrationEnabled": false });
        let body = json!({ "location": "global", "properties": properties });
        create_if_missing(cloud, &format!("{zone}/virtualNetworkLinks/{link}"), body).await?;

        edit_subnet(cloud, &subnet, |subnet| {
            if subnet.at(POLICIES).is_null() {
                subnet.set(POLICIES, "Disabled");
            }
        })
        .await?;
        let endpoints = config.network_collection(group, "privateEndpoints");
        let endpoint = format!("{endpoints}/{account}-pvtendpoint");
        let connection = json!({
            "name": format!("{account}-pvtsvcconn"),
            "properties": { "groupIds": ["file"], "privateLinkServiceId": self.account.id },
        });
        let properties =
            json!({ "subnet": { "id": subnet }, "privateLinkServiceConnections": [connection] });
        let body = json!({ "location": config.location, "properties": properties });
        create_if_missing(cloud, &endpoint, body).await?;

        let entry = json!({ "name": name_of(&zone), "properties": { "privateDnsZoneId": zone } });
        let body = json!({ "properties": { "privateDnsZoneConfigs": [entry] } });
        let zone_group = format!("{endpoint}/privateDnsZoneGroups/{account}-dnszonegroup");
        create_if_missing(cloud, &zone_group, body).await
    }
}

async fn create_if_missing(cloud: &Cloud, id: &str, body: Value) -> Result<()> {
    if cloud.arm.get_settled(id).await?.is_some_and(|present| !present.in_state("Failed")) {
        return Ok(());
    }
    cloud.arm.put(id, &Condition::None, &body).await
}
