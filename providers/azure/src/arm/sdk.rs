//! Typed reads through the generated SDK clients, carried by [`Arm`].

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use azure_core_021::auth::{AccessToken, TokenCredential};
use azure_core_021::error::ErrorKind;
use azure_core_021::{HttpClient, Request, Response, RetryOptions, StatusCode, TransportOptions};
use azure_mgmt_compute::models::VirtualMachineInstanceView;
use cloud_api::{Error, IpNet, Result};

use super::{Arm, Call, failure, name_of, segment};

/// Builds the client of an SDK crate on a [`Bridge`].
macro_rules! client {
    ($sdk:ident, $arm:expr) => {{
        let bridge = Arc::new(Bridge($arm.clone()));
        $sdk::Client::builder(bridge.clone())
            .endpoint($arm.endpoint.clone())
            .retry(RetryOptions::none())
            .transport(TransportOptions::new(bridge))
            .build()
            .map_err(ours)?
    }};
}

impl Arm {
    /// The power state and fault domain of a virtual machine; `None` if it does not exist.
    pub(crate) async fn instance_view(
        self: &Arc<Self>,
        id: &str,
    ) -> Result<Option<VirtualMachineInstanceView>> {
        let machines = client!(azure_mgmt_compute, self).virtual_machines_client();
        let (subscription, group) = (segment(id, "subscriptions"), segment(id, "resourceGroups"));
        match machines.instance_view(group, name_of(id), subscription).await.map_err(ours) {
            Err(error) if failure::is_missing(&error) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// The address ranges of a subnet.
    pub(crate) async fn subnet_ranges(self: &Arc<Self>, id: &str) -> Result<Vec<IpNet>> {
        let subnets = client!(azure_mgmt_network, self).subnets_client();
        let (subscription, group) = (segment(id, "subscriptions"), segment(id, "resourceGroups"));
        let subnet = subnets.get(group, segment(id, "virtualNetworks"), name_of(id), subscription);
        let properties = subnet.await.map_err(ours)?.properties.unwrap_or_default();
        let ranges = properties.address_prefix.iter().chain(&properties.address_prefixes);
        Ok(ranges.filter_map(|range| range.parse().ok()).collect())
    }

    /// Whether nothing in the virtual network has the address.
    pub(crate) async fn is_available(self: &Arc<Self>, id: &str, ip: IpAddr) -> Result<bool> {
        let networks = client!(azure_mgmt_network, self).virtual_networks_client();
        let (subscription, group) = (segment(id, "subscriptions"), segment(id, "resourceGroups"));
        let answer = networks.check_ip_address_availability(
            group,
            name_of(id),
            ip.to_string(),
            subscription,
        );
        Ok(answer.await.map_err(ours)?.available == Some(true))
    }
}

/// The error that the [`Bridge`] wrapped, or else the SDK's own words.
fn ours(error: azure_core_021::Error) -> Error {
    error.downcast_ref::<Error>().cloned().unwrap_or_else(|| Error::transient(error.to_string()))
}

struct Bridge(Arc<Arm>);

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Bridge")
    }
}

#[async_trait]
impl HttpClient for Bridge {
    async fn execute_request(&self, request: &Request) -> azure_core_021::Result<Response> {
        let reply = self.0.send(&Call::get(request.url().clone())).await;
        let reply = reply.map_err(|error| azure_core_021::Error::new(ErrorKind::Other, error))?;
        let body = azure_core_021::BytesStream::new(reply.body.to_string());
        Ok(Response::new(StatusCode::Ok, Default::default(), Box::pin(body)))
    }
}

/// The SDK's debug log prints the `Authorization` header, so it never gets a real token:
/// [`Arm`] adds that later.
#[async_trait]
impl TokenCredential for Bridge {
    async fn get_token(&self, _: &[&str]) -> azure_core_021::Result<AccessToken> {
        Ok(AccessToken::new("withheld", azure_core::time::OffsetDateTime::UNIX_EPOCH))
    }

    async fn clear_cache(&self) -> azure_core_021::Result<()> {
        Ok(())
    }
}
