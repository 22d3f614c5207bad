//! The `doctor` and `orphans` commands on Azure, on the snapshot that a sync reads.

mod doctor;
mod orphans;

use async_trait::async_trait;
use cloud_api::{Finding, Inspector, Orphan, Result, Survey};

use super::observe::{self, Snapshot};
use crate::Cloud;

async fn snapshot(cloud: &Cloud) -> Result<Snapshot> {
    observe::snapshot(cloud, &tokio::sync::OnceCell::new(), &[]).await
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
