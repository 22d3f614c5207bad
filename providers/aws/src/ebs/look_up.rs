//! Finds volumes and instances. Questions that are in flight together share one call.

use std::time::Duration;

use aws_sdk_ec2::types::{Instance, InstanceStateName, Volume, VolumeState};
use cloud_api::Result;
use tokio::time::Instant;

use super::tags::VOLUME_NAME;
use super::{Ebs, is_id, missing};
use crate::api::{FILTER_VALUES, filter, from_ec2_tags};
use crate::sharing::{Serve, Turns};

#[derive(Default)]
pub(super) struct LookUps {
    by_id: Turns<String, Result<Vec<Volume>>>,
    by_name: Turns<String, Result<Vec<Volume>>>,
    instances: Turns<String, Result<Vec<Instance>>>,
}

/// A lone question is answered at once, and the larger a burst is, the longer it is gathered.
fn rest_after(questions: usize) -> Option<Instant> {
    let millis = (250 + 50 * questions as u64).min(2000);
    Some(Instant::now() + Duration::from_millis(millis))
}

/// One answer for each question: what `read` lists, by the key of each item.
async fn answer<T: Clone, F: Future<Output = Result<Vec<T>>>>(
    questions: &[String],
    read: impl Fn(Vec<String>) -> F,
    key: impl Fn(&T) -> Option<String>,
) -> Vec<Result<Vec<T>>> {
    let mut answers = Vec::new();
    for chunk in questions.chunks(FILTER_VALUES) {
        let listed = read(chunk.to_vec())
            .await
            .map(|all| Vec::from_iter(all.into_iter().map(|item| (key(&item), item))));
        answers.extend(chunk.iter().map(|question| {
            let matching = listed
                .as_ref()
                .map_err(Clone::clone)?
                .iter()
                .filter(|(key, _)| key.as_ref() == Some(question));
            Ok(matching.map(|(_, item)| item.clone()).collect())
        }));
    }
    answers
}

struct Volumes<'a> {
    ebs: &'a Ebs,
    filter: &'a str,
    key: fn(&Volume) -> Option<String>,
}

impl Serve<String, Result<Vec<Volume>>, ()> for Volumes<'_> {
    async fn serve(
        &self,
        questions: Vec<String>,
        _: &mut (),
        rest: &mut Option<Instant>,
    ) -> Vec<Result<Vec<Volume>>> {
        let read = |values: Vec<String>| {
            self.ebs.ec2.list(
                "DescribeVolumes",
                move |c, token| {
                    c.describe_volumes()
                        .filters(filter(self.filter, &values))
                        .set_next_token(token)
                        .send()
                },
                |page| (page.volumes.unwrap_or_default(), page.next_token),
            )
        };
        let answers = answer(&questions, read, self.key).await;
        *rest = rest_after(questions.len());
        answers
    }
}

impl Serve<String, Result<Vec<Instance>>, ()> for Ebs {
    async fn serve(
        &self,
        questions: Vec<String>,
        _: &mut (),
        rest: &mut Option<Instant>,
    ) -> Vec<Result<Vec<Instance>>> {
        let read = |ids: Vec<String>| {
            self.ec2.list(
                "DescribeInstances",
                move |c, token| {
                    c.describe_instances()
                        .filters(filter("instance-id", &ids))
                        .set_next_token(token)
                        .send()
                },
                |page| {
                    let reservations = page.reservations.into_iter().flatten();
                    (
                        reservations.flat_map(|r| r.instances.unwrap_or_default()).collect(),
                        page.next_token,
                    )
                },
            )
        };
        let answers =
            answer(&questions, read, |instance: &Instance| instance.instance_id.clone()).await;
        *rest = rest_after(questions.len());
        answers
    }
}

pub(super) fn is_gone(volume: &Volume) -> bool {
    matches!(volume.state(), Some(VolumeState::Deleting | VolumeState::Deleted))
}

impl Ebs {
    pub(super) async fn volume(&self, id: &str) -> Result<Option<Volume>> {
        if !is_id("vol", id) {
            return Ok(None);
        }
        let server =
            Volumes { ebs: self, filter: "volume-id", key: |volume| volume.volume_id.clone() };
        Ok(self
            .look_ups
            .by_id
            .ask(id.into(), &server)
            .await?
            .into_iter()
            .find(|volume| !is_gone(volume)))
    }

    pub(super) async fn existing(&self, id: &str) -> Result<Volume> {
        self.volume(id).await?.ok_or_else(|| missing("volume", id))
    }

    /// The oldest volume that was created under this name.
    pub(super) async fn named(&self, name: &str) -> Result<Option<Volume>> {
        let filter = &format!("tag:{VOLUME_NAME}");
        let server = Volumes {
            ebs: self,
            filter,
            key: |volume| from_ec2_tags(volume.tags()).remove(VOLUME_NAME),
        };
        let volumes = self.look_ups.by_name.ask(name.into(), &server).await?.into_iter();
        Ok(volumes.filter(|volume| !is_gone(volume)).min_by_key(|volume| volume.create_time))
    }

    pub(super) async fn instance(&self, id: &str) -> Result<Instance> {
        let found = if is_id("i", id) {
            self.look_ups.instances.ask(id.into(), self).await?
        } else {
            Vec::new()
        };
        let lives = |instance: &Instance| {
            instance.state().and_then(|s| s.name()) != Some(&InstanceStateName::Terminated)
        };
        found.into_iter().find(lives).ok_or_else(|| missing("instance", id))
    }
}
