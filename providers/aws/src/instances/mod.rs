//! The machines behind Nodes.

mod find;
mod instance_cache;
mod locator;
mod machine;
mod tags;
mod topology;

use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{Instance, Instances, Lookup, Node, Purpose, Result};
use cloud_kit::Overlay;
use futures::{StreamExt, stream};

pub(crate) use self::find::find;
pub(crate) use self::instance_cache::{CachedInstance, InstanceCache};
pub(crate) use self::locator::Locator;
pub(crate) use self::machine::{Machine, by_id};
use self::topology::Topology;
use crate::account::Account;
use crate::api::FILTER_VALUES;

/// Limits memory: the SDK's description of an instance is many times larger than what we keep.
const CHUNKS_AT_ONCE: usize = 2;

pub(crate) struct Ec2Instances {
    account: Arc<Account>,
    topology: Topology,
    /// This process's recent tag writes, by instance and key.
    tags: Overlay<(String, String), String>,
}

impl Ec2Instances {
    pub fn new(account: Arc<Account>) -> Self {
        Self { tags: Overlay::new(account.read_lag), topology: Topology::default(), account }
    }

    fn describe(&self, machine: &Machine) -> Instance {
        let site = &self.account.site;
        let mut instance = Instance::new(format!("aws:///{}/{}", machine.zone, machine.id));
        instance.instance_type = machine.instance_type.clone();
        instance.zone = Some(machine.zone.clone());
        instance.region = Some(site.region.clone());
        instance.addresses = machine.addresses(site.config.families());
        instance.shut_down = machine.state == "stopped";
        instance
    }

    async fn look_up_some(
        &self,
        nodes: &[Arc<Node>],
        purpose: Purpose,
    ) -> Vec<Result<Lookup<Instance>>> {
        let machines = find(&self.account, nodes).await;
        let mut labels = Default::default();
        if purpose == Purpose::Initialise {
            let found = nodes.iter().zip(&machines);
            let found = found.filter_map(|(node, m)| Some((&**node, m.as_ref().ok()?.as_ref()?)));
            labels = self.topology.labels(&self.account, &found.collect::<Vec<_>>()).await;
        }
        let answer = |(node, machine): (&Arc<Node>, Result<Option<Machine>>)| {
            let Some(machine) = machine? else { return Ok(Lookup::Gone) };
            let mut instance = self.describe(&machine);
            instance.labels = labels.get(&node.name).cloned().transpose()?.unwrap_or_default();
            Ok(Lookup::Found(instance))
        };
        nodes.iter().zip(machines).map(answer).collect()
    }
}

#[async_trait]
impl Instances for Ec2Instances {
    async fn look_up(
        &self,
        nodes: &[Arc<Node>],
        purpose: Purpose,
    ) -> Vec<Result<Lookup<Instance>>> {
        let chunks: Vec<_> =
            nodes.chunks(FILTER_VALUES).map(|some| self.look_up_some(some, purpose)).collect();
        stream::iter(chunks).buffered(CHUNKS_AT_ONCE).concat().await
    }
}
