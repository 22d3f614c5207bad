//! Asks Azure which private addresses nobody has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use cloud_api::{ErrorKind, IpNet, Result};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Cloud;
use crate::arm::Json;

/// Another cluster's addresses would otherwise cost a call each in every round.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

/// When each address was last found not to be vacant.
#[derive(Default)]
pub(crate) struct Occupied(Mutex<BTreeMap<IpAddr, Instant>>);

/// Those of the addresses that lie in the virtual network and are free. One that Azure declines to
/// tell about is not.
pub(super) async fn among(cloud: &Cloud, mut asked: BTreeSet<IpAddr>) -> Result<BTreeSet<IpAddr>> {
    {
        let mut occupied = cloud.occupied.0.lock();
        occupied.retain(|_, since| since.elapsed() < REMEMBERED_FOR);
        asked.retain(|ip| !occupied.contains_key(ip));
    }
    let Some(id) = cloud.config.vnet_id.as_ref().filter(|_| !asked.is_empty()) else {
        return Ok(BTreeSet::new());
    };
    let network = unless_declined(cloud.arm.get(id).await)?.unwrap_or_default();
    let ranges = network.texts("properties/addressSpace/addressPrefixes");
    let ranges: Vec<IpNet> = ranges.filter_map(|range| range.parse().ok()).collect();
    let inside = asked.iter().filter(|ip| ranges.iter().any(|range| range.contains(*ip)));
    let answers = inside.map(async |&ip| (ip, cloud.arm.is_available(id, ip).await));
    let mut vacant = BTreeSet::new();
    for (ip, answer) in join_all(answers).await {
        vacant.extend(unless_declined(answer)?.then_some(ip));
    }
    cloud.occupied.0.lock().extend(asked.difference(&vacant).map(|&ip| (ip, Instant::now())));
    Ok(vacant)
}

/// Only a failure that may pass is worth holding up a Service.
fn unless_declined<T: Default>(answer: Result<T>) -> Result<T> {
    match answer {
        Err(error) if !matches!(error.kind(), ErrorKind::Transient | ErrorKind::Busy) => {
            tracing::debug!("a destination in the security group stays: {error}");
            Ok(T::default())
        }
        answer => answer,
    }
}
