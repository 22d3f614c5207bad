//! The labels that place a Node in AWS's network: its zone ID and its network nodes.

use std::collections::HashMap;
use std::time::Duration;

use cloud_api::{Error, Labels, Node, Result};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Machine;
use crate::account::Account;
use crate::api::{Apis, text};

const ZONE_ID: &str = "topology.k8s.aws/zone-id";
const LAYER: &str = "topology.k8s.aws/network-node-layer-";
const IDS_PER_CALL: usize = 100;
const UNAVAILABLE_TTL: Duration = Duration::from_secs(24 * 3600);
/// The key for all instances in [`Topology::unavailable`].
const ALL: &str = "";

#[derive(Default)]
pub(super) struct Topology {
    zone_ids: tokio::sync::Mutex<HashMap<String, String>>,
    /// Since when a type, an instance or [`ALL`] is known to have no topology.
    unavailable: Mutex<HashMap<String, Instant>>,
}

impl Topology {
    /// The labels that each Node lacks, by its name.
    pub async fn labels(
        &self,
        account: &Account,
        nodes: &[(&Node, &Machine)],
    ) -> HashMap<String, Result<Labels>> {
        let lacking = |label: &str| -> Vec<&Machine> {
            nodes.iter().filter(|(node, _)| !node.labels.contains_key(label)).map(|n| n.1).collect()
        };
        let no_zone = lacking(ZONE_ID);
        let no_layers = lacking(&format!("{LAYER}1"));
        let (zone_ids, layers) =
            futures::join!(self.zone_ids(&account.apis, &no_zone), self.layers(account, no_layers));
        let labels = |node: &Node, machine: &Machine| {
            let layers = layers.get(&machine.id).cloned().transpose()?.unwrap_or_default();
            let mut labels: Vec<_> = (1..).map(|n| format!("{LAYER}{n}")).zip(layers).collect();
            if !node.labels.contains_key(ZONE_ID) {
                let id = zone_ids.as_ref().map_err(Error::clone)?.get(&machine.zone);
                labels.extend(id.map(|id| (ZONE_ID.to_owned(), id.clone())));
            }
            Ok(Labels::from_iter(labels))
        };
        nodes.iter().map(|(node, machine)| (node.name.clone(), labels(node, machine))).collect()
    }

    async fn zone_ids(&self, apis: &Apis, of: &[&Machine]) -> Result<HashMap<String, String>> {
        let mut known = self.zone_ids.lock().await;
        if of.iter().any(|machine| !known.contains_key(&machine.zone)) {
            let read = apis
                .ec2
                .call("DescribeAvailabilityZones", |c| c.describe_availability_zones().send());
            let zones = read.await?.availability_zones.unwrap_or_default();
            *known = zones.into_iter().filter_map(|z| z.zone_name.zip(z.zone_id)).collect();
        }
        Ok(known.clone())
    }

    /// The network nodes by instance ID. Only an instance that must have them gets an error.
    async fn layers(
        &self,
        account: &Account,
        mut machines: Vec<&Machine>,
    ) -> HashMap<String, Result<Vec<String>>> {
        let type_of = |machine: &Machine| text(machine.instance_type.as_deref());
        let needs = |machine: &Machine| account.site.config.needs_topology(&type_of(machine));
        let key =
            |machine: &Machine| if needs(machine) { machine.id.clone() } else { type_of(machine) };
        {
            let mut unavailable = self.unavailable.lock();
            unavailable.retain(|_, since| since.elapsed() < UNAVAILABLE_TTL);
            let asked =
                |m: &Machine| unavailable.contains_key(ALL) || unavailable.contains_key(&key(m));
            machines.retain(|machine| !machine.is_fargate() && !asked(machine));
        }
        let chunks: Vec<_> = machines.chunks(IDS_PER_CALL).collect();
        let reads: Vec<_> = chunks.iter().map(|chunk| read(&account.apis, chunk)).collect();
        let mut layers = HashMap::new();
        for (chunk, answer) in chunks.iter().zip(join_all(reads).await) {
            let mut unavailable = self.unavailable.lock();
            match answer {
                Ok(found) => {
                    let missing = chunk.iter().filter(|machine| !found.contains_key(&machine.id));
                    unavailable.extend(missing.map(|machine| (key(machine), Instant::now())));
                    layers.extend(found.into_iter().map(|(id, nodes)| (id, Ok(nodes))));
                }
                Err(error) if is_refusal(&error) => {
                    if unavailable.insert(ALL.into(), Instant::now()).is_none() {
                        tracing::warn!("Nodes get no network topology labels for a day: {error}");
                    }
                }
                Err(error) => {
                    let blocked = chunk.iter().filter(|machine| needs(machine));
                    layers.extend(blocked.map(|machine| (machine.id.clone(), Err(error.clone()))));
                }
            }
        }
        layers
    }
}

fn is_refusal(error: &Error) -> bool {
    matches!(error.code(), Some("UnsupportedOperation" | "UnauthorizedOperation"))
}

async fn read(apis: &Apis, machines: &[&Machine]) -> Result<HashMap<String, Vec<String>>> {
    let ids: Vec<_> = machines.iter().map(|machine| machine.id.clone()).collect();
    let found = apis.ec2.list(
        "DescribeInstanceTopology",
        |c, token| {
            let request = c.describe_instance_topology().set_instance_ids(Some(ids.clone()));
            request.set_next_token(token).send()
        },
        |page| (page.instances.unwrap_or_default(), page.next_token),
    );
    Ok(found.await?.into_iter().filter_map(|i| i.instance_id.zip(i.network_nodes)).collect())
}
