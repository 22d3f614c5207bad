//! CSI's identity service.

use tonic::{Request, Response};

use super::calls::Answer;
use super::plugin::PluginSpec;
use super::proto::plugin_capability::Type;
use super::proto::{self, Empty, Expansion, Kind, PluginService, identity_server};

pub(super) struct Service(pub PluginSpec);

#[tonic::async_trait]
impl identity_server::Identity for Service {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Answer<proto::PluginInfo> {
        let name = self.0.name.clone();
        let vendor_version = env!("CARGO_PKG_VERSION").into();
        Ok(Response::new(proto::PluginInfo { name, vendor_version }))
    }

    /// The capabilities are those of the whole driver, whichever `--mode` this process runs in.
    async fn get_plugin_capabilities(
        &self,
        _: Request<Empty>,
    ) -> Answer<proto::PluginCapabilities> {
        let service = |service: PluginService| Type::Service(Kind { r#type: service.into() });
        let online = Type::VolumeExpansion(Kind { r#type: Expansion::Online.into() });
        let zonal = self.0.block.then(|| service(PluginService::AccessibilityConstraints));
        let kinds = [service(PluginService::Controller), online].into_iter().chain(zonal);
        let capabilities =
            kinds.map(|kind| proto::PluginCapability { r#type: Some(kind) }).collect();
        Ok(Response::new(proto::PluginCapabilities { capabilities }))
    }

    async fn probe(&self, _: Request<Empty>) -> Answer<proto::ProbeResponse> {
        Ok(Response::new(proto::ProbeResponse { ready: Some(true) }))
    }
}
