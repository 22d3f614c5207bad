//! `file.csi.azure.com`: its capabilities, and the start-up of its controller and node sides.

use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{
    Ability, DiskHost, Disks, DriverInfo, DriverOptions, Metric, MetricKind, Result, Setup,
    StorageDriver, Values,
};

use super::class::Class;
use super::connection::Connection;
use super::node::ShareHost;
use super::options::{self, NodeOptions};
use super::parameters::{ATTRIBUTES, CLASS, SNAPSHOT_CLASS};
use super::share::Shares;
use crate::{Azure, arm};

const NAME: &str = "file.csi.azure.com";
const LABELS: &[&str] = &["operation", "success"];
const CALL_DURATION: Metric = Metric::new(
    MetricKind::Histogram,
    "azurefile_csi_driver_operation_duration_seconds",
    LABELS,
    "How long the file driver's CSI calls take.",
);
const CALLS: Metric = Metric::new(
    MetricKind::Counter,
    "azurefile_csi_driver_operations_total",
    LABELS,
    "The file driver's CSI calls.",
);

pub(crate) struct Driver(pub Azure);

#[async_trait]
impl StorageDriver for Driver {
    fn info(&self) -> DriverInfo {
        let mut info = DriverInfo::new("file", NAME);
        info.block = false;
        info.parameters = CLASS.to_vec();
        info.attributes = ATTRIBUTES.to_vec();
        info.snapshot_parameters = SNAPSHOT_CLASS.to_vec();
        info.abilities = vec![
            Ability::Snapshots,
            Ability::Clones,
            Ability::Modify,
            Ability::MountGroup,
            Ability::InlineVolumes,
        ];
        info.options = options::ALL.to_vec();
        info.metrics = arm::METRICS.to_vec();
        info.call_metrics = Some([CALL_DURATION, CALLS]);
        info
    }

    fn check(&self, given: &Values) -> Result<()> {
        Class::read(given, &Values::new()).map(drop)
    }

    async fn disks(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn Disks>> {
        let connection = Connection::open(&self.0, setup, &options.options).await?;
        let name = options.name.as_deref().unwrap_or(NAME);
        Ok(Arc::new(Shares::new(connection, name, options.extra_tags.clone())))
    }

    async fn host(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn DiskHost>> {
        Ok(Arc::new(ShareHost {
            options: NodeOptions::read(&options.options)?,
            connection: Connection::open(&self.0, setup, &options.options).await?,
            node_id: options.node_id.clone().unwrap_or_else(|| options.node.name.clone()),
        }))
    }
}
