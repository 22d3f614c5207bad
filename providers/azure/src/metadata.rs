//! The instance metadata service (IMDS), which describes the VM that this process runs on.

use cloud_api::{Address, AddressKind, Error, Instance, Result, Setup};
use serde_json::Value;
use url::Url;

use crate::arm::Json;
use crate::instances::zone;
use crate::machines::MachineId;
use crate::transport::{self, Transport};

const ENDPOINT_VARIABLE: &str = "AZURE_INSTANCE_METADATA_ENDPOINT";
const ENDPOINT: &str = "http://169.254.169.254";
const API_VERSION: &str = "api-version=2021-10-01";
const SUB_FAULT_DOMAIN: &str = "topology.kubernetes.azure.com/sub-fault-domain";
const INTERCONNECT_GROUP: &str = "topology.kubernetes.azure.com/interconnect-group";
const INTERCONNECT_TAG: &str = "Platform_Interconnect_Group";

/// Where the service is.
pub(crate) fn endpoint(setup: &Setup) -> Result<Url> {
    let text = setup.var(ENDPOINT_VARIABLE).unwrap_or(ENDPOINT);
    Url::parse(text).map_err(|e| Error::invalid(format!("{ENDPOINT_VARIABLE}: {text:?}: {e}")))
}

pub(crate) async fn document(
    transport: &dyn Transport,
    setup: &Setup,
    path: &str,
) -> Result<Value> {
    let url = transport::at(&endpoint(setup)?, path, Some(API_VERSION));
    transport::get_json(transport, http::Request::get(url.as_str()).header("metadata", "true"))
        .await
}

pub(crate) async fn local_instance(
    transport: &dyn Transport,
    setup: &Setup,
    node_name: &str,
) -> Result<Instance> {
    let answer = document(transport, setup, "/metadata/instance").await?;
    let compute = answer.at("compute");
    let id = MachineId::parse(compute.text("resourceId"))
        .ok_or_else(|| Error::transient("the metadata service names no virtual machine"))?;

    let mut instance = Instance::new(id.provider_id());
    let region = compute.text("location").to_lowercase();
    instance.zone = zone(&region, compute.text("zone"), compute.text("platformFaultDomain"));
    instance.region = Some(region);
    instance.instance_type = compute.filled("vmSize").map(str::to_owned);
    let group = compute.items("tagsList").iter().find(|tag| tag.is("name", INTERCONNECT_TAG));
    let labels = [
        (SUB_FAULT_DOMAIN, compute.filled("platformSubFaultDomain")),
        (INTERCONNECT_GROUP, group.and_then(|tag| tag.filled("value"))),
    ];
    instance.labels = labels.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();

    let interface = answer.items("network/interface").first();
    let families = ["ipv4/ipAddress", "ipv6/ipAddress"];
    let firsts: Vec<_> = families.iter().filter_map(|f| interface?.items(f).first()).collect();
    let private: Vec<_> = firsts.iter().filter_map(|ip| ip.filled("privateIpAddress")).collect();
    if private.is_empty() {
        return Err(Error::transient("the metadata service lists no private address yet"));
    }
    let mut public: Vec<_> =
        firsts.iter().filter_map(|ip| ip.filled("publicIpAddress")).map(str::to_owned).collect();
    // A Standard public IP appears only in this document, which a VM may not have at all.
    if public.is_empty()
        && let Ok(more) = document(transport, setup, "/metadata/loadbalancer").await
    {
        // It puts IPv6 addresses in brackets.
        let bare = |pair: &Value, field| pair.text(field).trim_matches(['[', ']']).to_owned();
        for own in &private {
            let mut pairs = more.items("loadbalancer/publicIpAddresses").iter();
            let pair = pairs.find(|pair| bare(pair, "privateIpAddress") == *own);
            public.extend(pair.map(|it| bare(it, "frontendIpAddress")).filter(|it| !it.is_empty()));
        }
    }
    instance.addresses.extend(private.iter().map(|ip| Address::new(AddressKind::InternalIp, *ip)));
    instance.addresses.push(Address::new(AddressKind::Hostname, node_name));
    instance.addresses.extend(public.iter().map(|ip| Address::new(AddressKind::ExternalIp, ip)));
    Ok(instance)
}
