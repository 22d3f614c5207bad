//! What `azure.json` says about the cluster's resources, checked and with defaults filled in.

mod balancers;
mod document;
mod endpoints;
pub(crate) mod keys;
mod selector;

use std::time::Duration;

use cloud_api::{Error, Result, Setting, Setup, Tags};
use serde_json::{Value, json};

pub(crate) use self::balancers::Entry;
pub(crate) use self::document::Document;
pub(crate) use self::endpoints::Endpoints;
use crate::resource::id::{is_name, resource_id};
use crate::resource::tags::{self, TagPolicy};
use crate::resource::{Id, Model, Resource};

const DEFAULT_BATCH_SIZE: usize = 16;

pub(crate) struct Config {
    pub cluster: String,
    pub subscription: String,
    pub network_subscription: String,
    pub group: String,
    pub location: String,
    pub vnet_id: Option<Id>,
    pub subnet: Option<String>,
    pub security_group_id: Option<Id>,
    pub route_table_id: Option<Id>,
    /// The public load balancer. With several, the one that is named after the cluster.
    pub balancer_id: Id,
    pub balancer_collection: Id,
    /// Empty unless the cluster has several load balancers.
    pub balancers: Vec<Entry>,
    pub private_link_group: String,
    pub uniform_sets: bool,
    pub pools_hold_addresses: bool,
    /// `internal`, `external`, `all` or nothing.
    pub preconfigured: &'static str,
    pub exclude_control_plane: bool,
    pub disable_outbound_snat: bool,
    /// The port and path of the probe that Services share, if they do.
    pub shared_probe: Option<(u16, String)>,
    pub mutable_ip_tags: bool,
    pub tags: TagPolicy,
    pub edge_zone: Option<Value>,
    pub grace_period: Duration,
    pub batch_size: usize,
    pub user_agent: String,
}

impl Config {
    pub(crate) fn new(document: &Document, setup: &Setup) -> Result<Self> {
        refuse_unsupported(document)?;
        let cluster = setup.cluster_name.clone();
        if !is_name(&cluster) {
            return Err(Error::invalid(format!(
                "--cluster-name: {cluster:?} cannot be part of an Azure resource name"
            )));
        }
        let required = |key: &Setting| document.required(key, document.name(key)?);
        let subscription = required(&keys::SUBSCRIPTION)?;
        let group = required(&keys::GROUP)?.to_lowercase();
        let location = document.read(&keys::LOCATION, |text| Some(region(text)))?;
        let network_subscription =
            document.name(&keys::NETWORK_SUBSCRIPTION)?.unwrap_or_else(|| subscription.clone());
        let group_of = |key| Ok::<_, Error>(document.name(key)?.unwrap_or_else(|| group.clone()));
        let id_in = |group: &str, kind, name: &str| {
            let kind = format!("Microsoft.Network/{kind}");
            Id::from(resource_id(&network_subscription, group, &kind, name))
        };
        let id_of = |kind, name_key, group_key| {
            let group = group_of(group_key)?;
            Ok::<_, Error>(document.name(name_key)?.map(|name| id_in(&group, kind, &name)))
        };
        let balancers = balancers::read(document, &cluster)?;
        let balancer = document.name(&keys::BALANCER)?.filter(|_| balancers.is_empty());
        let balancer = balancer.unwrap_or_else(|| cluster.clone());
        let balancer_group = group_of(&keys::BALANCER_GROUP)?;
        let balancer_collection = Id::from(resource_id(
            &network_subscription,
            &balancer_group,
            "Microsoft.Network",
            "loadBalancers",
        ));
        let pools = document.choice(&keys::POOL_TYPE, &["nodeipconfiguration", "nodeip"])?;
        let vm_type = document.choice(&keys::VM_TYPE, &["vmss", "standard", "vmssflex"])?;
        let edge_zone = document.text(&keys::EDGE_ZONE)?.zip(document.text(&keys::EDGE_ZONE_TYPE)?);
        let grace_period = document.read(&keys::GRACE_PERIOD, |text| text.parse().ok())?;
        let batch_size = document.read(&keys::BATCH_SIZE, |text| text.parse().ok())?;
        let printable =
            |text: &str| text.bytes().all(|b| matches!(b, b' '..=b'~')).then(|| text.into());

        let config = Self {
            location: document.required(&keys::LOCATION, location)?,
            vnet_id: id_of("virtualNetworks", &keys::VNET, &keys::VNET_GROUP)?,
            subnet: document.name(&keys::SUBNET)?,
            security_group_id: id_of(
                "networkSecurityGroups",
                &keys::SECURITY_GROUP,
                &keys::SECURITY_GROUP_GROUP,
            )?,
            route_table_id: id_of("routeTables", &keys::ROUTE_TABLE, &keys::ROUTE_TABLE_GROUP)?,
            balancer_id: balancer_collection.join(&balancer),
            balancer_collection,
            balancers,
            private_link_group: group_of(&keys::PRIVATE_LINK_GROUP)?,
            uniform_sets: matches!(vm_type, "" | "vmss"),
            pools_hold_addresses: pools == "nodeip",
            preconfigured: document
                .choice(&keys::PRECONFIGURED, &["internal", "external", "all"])?,
            exclude_control_plane: document.switch(&keys::EXCLUDE_CONTROL_PLANE)?.unwrap_or(true),
            disable_outbound_snat: document.switch(&keys::DISABLE_SNAT)?.unwrap_or(false),
            shared_probe: shared_probe(document)?,
            mutable_ip_tags: document.switch(&keys::MUTABLE_IP_TAGS)?.unwrap_or(false),
            tags: tag_policy(document)?,
            edge_zone: edge_zone.map(|(name, _)| json!({ "name": name, "type": "EdgeZone" })),
            grace_period: Duration::from_secs(grace_period.unwrap_or(0)),
            batch_size: batch_size.filter(|&size| size > 0).unwrap_or(DEFAULT_BATCH_SIZE),
            user_agent: document.read(&keys::USER_AGENT, printable)?.unwrap_or_default(),
            cluster,
            subscription,
            network_subscription,
            group,
        };
        if config.has_several_balancers() && !config.pools_hold_addresses {
            let problem = format!("needs {}: nodeIP", keys::POOL_TYPE.name);
            return Err(document.error(&keys::MULTIPLE_BALANCERS, problem));
        }
        if config.pools_hold_addresses {
            document.required(&keys::VNET, config.vnet_id.as_ref())?;
        }
        document.log_ignored();
        Ok(config)
    }

    /// Whether `multipleStandardLoadBalancerConfigurations` is set, even with one entry.
    pub(crate) fn has_several_balancers(&self) -> bool {
        !self.balancers.is_empty()
    }

    /// The collection of a kind of network resource in a resource group.
    pub(crate) fn network_collection(&self, group: &str, kind: &str) -> Id {
        resource_id(&self.network_subscription, group, "Microsoft.Network", kind).into()
    }

    /// The subnet called `name`, or the configured one.
    pub(crate) fn subnet_id(&self, name: Option<&str>) -> Result<Id> {
        match (&self.vnet_id, name.or(self.subnet.as_deref())) {
            (Some(vnet), Some(name)) => Ok(vnet.join("subnets").join(name)),
            _ => Err(Error::unready("set vnetName and subnetName in the cloud config")),
        }
    }

    /// A new regional resource, with its ID and location set.
    pub(crate) fn new_resource<P: Model>(&self, id: &Id) -> Resource<P> {
        Resource {
            id: id.clone(),
            location: Some(self.location.clone()),
            extended_location: self.edge_zone.clone().map(Box::new),
            ..Resource::new(id.last(), P::default())
        }
    }
}

/// A region's name as Azure's IDs have it: `West Europe` is `westeurope`.
pub(crate) fn region(location: &str) -> String {
    location.replace(' ', "").to_lowercase()
}

fn refuse_unsupported(document: &Document) -> Result<()> {
    document.choice(&keys::SKU, &["standard"])?;
    document.choice(&keys::IDENTITY_SYSTEM, &["azure_ad"])?;
    document.choice(&keys::CONFIG_TYPE, &["file"])?;
    let refused = [
        keys::LEGACY_MULTIPLE_BALANCERS,
        keys::SERVICE_GATEWAY,
        keys::AUXILIARY_TOKENS,
        keys::MIGRATION_API,
    ];
    if let Some(key) = refused.iter().find(|key| document.is_set(key)) {
        return Err(document.error(key, key.meaning.trim_start_matches("Refused: ")));
    }
    let ordinary_api = document.switch(&keys::DISABLE_STACK)?.unwrap_or(false);
    if endpoints::cloud_name(document)? == endpoints::STACK_CLOUD && !ordinary_api {
        let problem = "Azure Stack Hub's old API is not supported; if these endpoints serve the \
                       ordinary API, set disableAzureStackCloud to true";
        return Err(document.error(&keys::CLOUD, problem));
    }
    Ok(())
}

fn shared_probe(document: &Document) -> Result<Option<(u16, String)>> {
    let shared = document.choice(&keys::PROBE_MODE, &["servicenodeport", "shared"])? == "shared";
    let port = document.read(&keys::SHARED_PROBE_PORT, |text| text.parse().ok())?;
    let path = document.text(&keys::SHARED_PROBE_PATH)?.unwrap_or_else(|| "/healthz".into());
    Ok(shared.then(|| (port.filter(|&port| port > 0).unwrap_or(10256), path)))
}

fn tag_policy(document: &Document) -> Result<TagPolicy> {
    let list = document.text(&keys::TAGS)?.unwrap_or_default();
    let (mut tags, malformed) = tags::parse(&list);
    if !malformed.is_empty() {
        tracing::warn!(
            ?malformed,
            "ignoring entries of the config key tags that are not key=value"
        );
    }
    if let Some(map) = document.value(&keys::TAGS_MAP) {
        let entry = |(key, value): (&String, &Value)| {
            Some((key.trim().to_owned(), tags::trim(&document::scalar(value)?).to_owned()))
        };
        let more: Option<Tags> = map.as_object().and_then(|map| map.iter().map(entry).collect());
        let wrong = || document.error(&keys::TAGS_MAP, "is not a map of text");
        tags::overlay(&mut tags, &more.ok_or_else(wrong)?);
    }
    let kept = document.read(&keys::SYSTEM_TAGS, |text| {
        let prefixes = text.split(',').map(|prefix| prefix.trim().to_lowercase());
        Some(prefixes.filter(|prefix| !prefix.is_empty()).collect())
    })?;
    Ok(TagPolicy { tags, kept })
}
