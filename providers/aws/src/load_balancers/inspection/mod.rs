//! The `doctor` and `orphans` commands on AWS.

mod doctor;
mod orphans;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Finding, Inspector, Orphan, Result, Survey};

use super::classic::{self, Classic};
use super::groups::{self, Groups};
use super::network::{self, Network, TargetGroup};
use crate::account::Account;
use crate::instances::{Machine, find};

pub(crate) struct AwsInspector {
    pub account: Arc<Account>,
    /// The AWS profile for the printed commands to name.
    pub profile: Option<String>,
}

/// All load balancers of the region, and the security groups and Nodes' instances of the VPC.
struct Inventory {
    classic: BTreeMap<String, Classic>,
    network: BTreeMap<String, Network>,
    target_groups: Vec<TargetGroup>,
    groups: Groups,
    machines: Vec<Machine>,
}

impl Inventory {
    async fn read(account: &Account, survey: &Survey) -> Result<Self> {
        let (classic, network, target_groups, groups) = futures::try_join!(
            classic::list(&account.apis),
            network::list(&account.apis),
            network::list_target_groups(account),
            groups::list(account),
        )?;
        let machines =
            find(account, &survey.cluster.nodes).await.into_iter().flatten().flatten().collect();
        Ok(Self { classic, network, target_groups, groups, machines })
    }
}

#[async_trait]
impl Inspector for AwsInspector {
    async fn diagnose(&self, survey: &Survey) -> Vec<Finding> {
        doctor::diagnose(&self.account, survey).await
    }

    async fn orphans(&self, survey: &Survey) -> Result<Vec<Orphan>> {
        orphans::search(&self.account, self.profile.as_deref(), survey).await
    }
}
