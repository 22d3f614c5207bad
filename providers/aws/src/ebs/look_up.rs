//! Looks up volumes and instances. Concurrent lookups are batched into one call.

use std::time::Duration;

use aws_sdk_ec2::types::{Instance, InstanceStateName, Volume, VolumeState, VolumeStatusInfo};
use cloud_api::{Error, ErrorKind, Result};
use cloud_kit::{MergedWrite, Writer};
use tokio::time::Instant;

use super::recent_writes::pause;
use super::tags::VOLUME_NAME;
use super::{Ebs, is_id, missing};
use crate::api::{FILTER_VALUES, Tolerate, filter, from_ec2_tags};

const BY_ID: &str = "volume-id";
/// How long one call polls for a resource that reads do not show yet.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(15);

/// Batchers whose key is the name of a filter, and whose requests are values for that filter.
#[derive(Default)]
pub(super) struct LookUps {
    volumes: Writer<String, Vec<Volume>>,
    instances: Writer<String, Vec<Instance>>,
}

/// The delay before the next batch, which grows with the size of this one.
fn spacing(lookups: usize) -> Duration {
    Duration::from_millis((150 + 10 * lookups as u64).min(2000))
}

fn answers<T: Clone>(
    values: &[String],
    found: &[T],
    key: impl Fn(&T) -> Option<String>,
) -> Vec<Result<Vec<T>>> {
    let keyed: Vec<_> = found.iter().map(|item| (key(item), item)).collect();
    let answer = |value: &String| {
        let matching = keyed.iter().filter(|(key, _)| key.as_ref() == Some(value));
        Ok(matching.map(|(_, item)| (*item).clone()).collect())
    };
    values.iter().map(answer).collect()
}

impl MergedWrite<String, Vec<Volume>> for Ebs {
    async fn write(&self, name: &str, values: &[String]) -> Result<Vec<Result<Vec<Volume>>>> {
        let mut found = Vec::new();
        for some in values.chunks(FILTER_VALUES) {
            let read = self.ec2.list(
                "DescribeVolumes",
                |c, token| {
                    c.describe_volumes().filters(filter(name, some)).set_next_token(token).send()
                },
                |page| (page.volumes.unwrap_or_default(), page.next_token),
            );
            found.extend(read.await?);
        }
        Ok(answers(values, &found, |volume| match name {
            BY_ID => volume.volume_id.clone(),
            _ => from_ec2_tags(volume.tags()).remove(VOLUME_NAME),
        }))
    }

    fn is_refusal(&self, _: &Error) -> bool {
        false
    }

    fn spacing(&self, lookups: usize) -> Duration {
        spacing(lookups)
    }
}

impl MergedWrite<String, Vec<Instance>> for Ebs {
    async fn write(&self, name: &str, ids: &[String]) -> Result<Vec<Result<Vec<Instance>>>> {
        let mut found = Vec::new();
        for some in ids.chunks(FILTER_VALUES) {
            let read = self.ec2.list(
                "DescribeInstances",
                |c, token| {
                    c.describe_instances().filters(filter(name, some)).set_next_token(token).send()
                },
                |page| (page.reservations.unwrap_or_default(), page.next_token),
            );
            found.extend(read.await?.into_iter().flat_map(|r| r.instances.unwrap_or_default()));
        }
        Ok(answers(ids, &found, |instance| instance.instance_id.clone()))
    }

    fn is_refusal(&self, _: &Error) -> bool {
        false
    }

    fn spacing(&self, lookups: usize) -> Duration {
        spacing(lookups)
    }
}

pub(super) fn is_gone(volume: &Volume) -> bool {
    matches!(volume.state(), Some(VolumeState::Deleting | VolumeState::Deleted))
}

impl Ebs {
    /// Polls `read` until it finds the resource. A stale read never gives [`ErrorKind::NotFound`].
    pub(super) async fn shown<T, F>(
        &self,
        prefix: &str,
        id: &str,
        read: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        let started = Instant::now();
        if !is_id(prefix, id) || self.recent_writes.deleted.contains(id, started) {
            return Err(missing(id));
        }
        while started.elapsed() < VISIBILITY_TIMEOUT {
            let began = Instant::now();
            match read().await? {
                Some(found) => return Ok(found),
                None if self.recent_writes.is_surely_absent(id, began) => return Err(missing(id)),
                None => pause(started).await,
            }
        }
        Err(Error::new(ErrorKind::Busy, format!("EC2 does not show {id}, which may be new")))
    }

    /// The volume in any state, if this one read shows it.
    pub(super) async fn volume(&self, id: &str) -> Result<Option<Volume>> {
        Ok(self.look_ups.volumes.submit(BY_ID, id.into(), self).await?.pop())
    }

    pub(super) async fn existing(&self, id: &str) -> Result<Volume> {
        let volume = self.shown("vol", id, || self.volume(id)).await?;
        if is_gone(&volume) { Err(missing(id)) } else { Ok(volume) }
    }

    /// The oldest volume that was created under this name.
    pub(super) async fn named(&self, name: &str) -> Result<Option<Volume>> {
        let filter = format!("tag:{VOLUME_NAME}");
        let began = Instant::now();
        let mut volumes = self.look_ups.volumes.submit(&filter, name.into(), self).await?;
        volumes.retain(|volume| {
            let id = volume.volume_id().unwrap_or_default();
            !is_gone(volume) && !self.recent_writes.deleted.contains(id, began)
        });
        Ok(volumes.into_iter().min_by_key(|volume| volume.create_time))
    }

    pub(super) async fn instance(&self, id: &str) -> Result<Instance> {
        let read = || async {
            Ok(self.look_ups.instances.submit("instance-id", id.into(), self).await?.pop())
        };
        let instance = self.shown("i", id, read).await?;
        match instance.state().and_then(|state| state.name()) {
            Some(InstanceStateName::Terminated) => Err(missing(id)),
            _ => Ok(instance),
        }
    }

    /// The results of the volume's status checks, if this one read shows them.
    pub(super) async fn status(&self, id: &str) -> Result<Option<VolumeStatusInfo>> {
        let read = self
            .ec2
            .call("DescribeVolumeStatus", |c| c.describe_volume_status().volume_ids(id).send());
        let page = read.await.tolerate("InvalidVolume.NotFound")?;
        Ok(page.and_then(|page| page.volume_statuses?.pop()?.volume_status))
    }
}
