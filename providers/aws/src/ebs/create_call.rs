//! Creates a volume under an idempotency (client) token, and waits until it is available.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use aws_sdk_ec2::types::{TagSpecification, Volume, VolumeState, VolumeType};
use cloud_api::{Content, Disks, Error, Result};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::look_up::is_gone;
use super::recent_writes::{Recent, pause};
use super::{Ebs, disk, signed};
use crate::api::{Tolerate, may_have_worked, of_unknown_outcome};

/// How many used-up client tokens one call tries.
const TOKENS: u32 = 20;
const DEADLINE: Duration = Duration::from_secs(5 * 60);
/// A new volume that is still not listed this long after the read lag has been deleted by EC2.
const VANISHED: Duration = Duration::from_secs(10);

pub(super) struct Creations {
    /// The names under which a volume may have been created that reads do not show yet.
    created: Recent,
    /// By name, the time from which reads certainly show the volume that used its token.
    used_tokens: Mutex<HashMap<String, Instant>>,
}

impl Creations {
    /// Whether a read that started at `began` may miss a volume that this process created.
    pub fn may_hide(&self, name: &str, began: Instant) -> bool {
        self.created.contains(name, began)
    }

    pub fn new(read_lag: Duration) -> Self {
        Self { created: Recent::new(read_lag), used_tokens: Mutex::default() }
    }
}

/// Records a name when its create call ends or is dropped, unless EC2 has rejected the call.
struct CreateGuard<'a>(&'a Creations, Option<&'a str>);

impl Drop for CreateGuard<'_> {
    fn drop(&mut self) {
        if let Some(name) = self.1 {
            self.0.created.insert(name);
        }
    }
}

/// The parameters of a CreateVolume or CopyVolumes call.
pub(super) struct CreateParams<'a> {
    pub content: &'a Content,
    pub gib: u64,
    pub kind: &'static str,
    pub iops: Option<i32>,
    pub throughput: Option<i32>,
    pub shared: Option<bool>,
    pub encrypted: Option<bool>,
    pub key: Option<&'a str>,
    pub initialization_rate: Option<i32>,
    pub place: Placement,
    pub tags: TagSpecification,
}

#[derive(Default)]
pub(super) struct Placement {
    pub zone: Option<String>,
    pub zone_id: Option<String>,
    pub outpost: Option<String>,
}

/// A token is used up once its volume is deleted, and is also rejected if a retry changed the
/// parameters. Only the name tag tells the two cases apart, so it is searched before the next token
/// is tried.
pub(super) async fn create_idempotently(
    ebs: &Ebs,
    name: &str,
    params: &CreateParams<'_>,
) -> Result<Volume> {
    for round in 1..=TOKENS + 1 {
        let seed = match round {
            1 => name.to_owned(),
            2..=TOKENS => format!("{name}-{round}"),
            // Retries with a bad KMS key use up all other tokens, and a fixed key must still work.
            _ => format!("{name}-at-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 60),
        };
        let mut guard = CreateGuard(&ebs.creations, Some(name));
        let sent = send(ebs, params, &hex::encode(Sha256::digest(seed))).await;
        if sent.as_ref().is_err_and(|error| !may_have_worked(error)) {
            guard.1 = None;
        }
        drop(guard);
        match sent.tolerate("IdempotentParameterMismatch")? {
            Some(volume) if !is_gone(&volume) => {
                if volume.state() == Some(&VolumeState::Creating) {
                    ebs.recent_writes.created.insert(volume.volume_id().unwrap_or_default());
                }
                return Ok(volume);
            }
            Some(_) if round < TOKENS => {}
            _ => {
                if let Some(volume) =
                    volume_of_used_token(ebs, name).await.map_err(|e| of_unknown_outcome(&e))?
                {
                    return Ok(volume);
                }
                continue;
            }
        }
        if let Some(volume) = ebs.named(name).await? {
            return Ok(volume);
        }
    }
    let hint = params.key.map(|key| format!("; check the KMS key {key}")).unwrap_or_default();
    Err(Error::unready(format!(
        "many volumes of this name were created and then disappeared{hint}"
    )))
}

/// The volume that used a token of this name, unless it is gone. Waits out the read lag.
async fn volume_of_used_token(ebs: &Ebs, name: &str) -> Result<Option<Volume>> {
    let started = Instant::now();
    let first = started + ebs.recent_writes.read_lag;
    let shown_at = *ebs.creations.used_tokens.lock().entry(name.into()).or_insert(first);
    loop {
        let is_last = Instant::now() >= shown_at;
        match ebs.named(name).await? {
            None if !is_last => pause(started).await,
            found => return Ok(found),
        }
    }
}

async fn send(ebs: &Ebs, params: &CreateParams<'_>, token: &str) -> Result<Volume> {
    /// The fields that CreateVolume and CopyVolumes share.
    macro_rules! with_params {
        ($builder:expr) => {
            $builder
                .client_token(token)
                .set_size(signed(params.gib.try_into().ok()))
                .volume_type(VolumeType::from(params.kind))
                .set_iops(params.iops)
                .set_throughput(params.throughput)
                .set_multi_attach_enabled(params.shared)
                .set_encrypted(params.encrypted)
                .set_kms_key_id(params.key.map(Into::into))
                .tag_specifications(params.tags.clone())
        };
    }
    let snapshot = match params.content {
        Content::Cloned(id) => {
            let copied = ebs.ec2.call("CopyVolumes", |c| {
                with_params!(c.copy_volumes()).source_volume_id(id).send()
            });
            return copied
                .await?
                .volumes
                .into_iter()
                .flatten()
                .next()
                .ok_or_else(|| Error::transient("CopyVolumes made no volume"));
        }
        Content::Restored(id) => Some(id.clone()),
        _ => None,
    };
    let made = ebs.ec2.call("CreateVolume", |c| {
        with_params!(c.create_volume())
            .set_availability_zone(params.place.zone.clone())
            .set_availability_zone_id(params.place.zone_id.clone())
            .set_outpost_arn(params.place.outpost.clone())
            .set_volume_initialization_rate(
                params.initialization_rate.filter(|_| snapshot.is_some()),
            )
            .set_snapshot_id(snapshot.clone())
            .send()
    });
    let made = made.await?;
    let volume =
        Volume::builder().set_volume_id(made.volume_id).set_state(made.state).set_size(made.size);
    let volume =
        volume.set_availability_zone(made.availability_zone).set_outpost_arn(made.outpost_arn);
    Ok(volume
        .set_snapshot_id(made.snapshot_id)
        .set_multi_attach_enabled(made.multi_attach_enabled)
        .build())
}

pub(super) async fn await_available(
    ebs: &Ebs,
    name: &str,
    mut volume: Volume,
    key: Option<&str>,
) -> Result<Volume> {
    let started = Instant::now();
    let id = disk(&volume).id;
    let mut seen = started;
    let mut read = started;
    let retryable = |error: Error| of_unknown_outcome(&error);
    loop {
        let why = match volume.state() {
            Some(VolumeState::Available | VolumeState::InUse) => {
                ebs.creations.used_tokens.lock().remove(name);
                return Ok(volume);
            }
            // Its id was never returned to the provisioner, so no one else would delete it.
            Some(VolumeState::Error) => {
                ebs.delete(&id).await.map_err(retryable)?;
                "failed"
            }
            _ if read > seen + ebs.recent_writes.read_lag + VANISHED => "vanished",
            _ if started.elapsed() > DEADLINE + ebs.recent_writes.read_lag => {
                return Err(Error::transient(format!("{id} is still being created")));
            }
            _ => "",
        };
        if !why.is_empty() {
            ebs.creations.used_tokens.lock().insert(name.into(), Instant::now());
            let key = key
                .map_or("the account's default EBS key".into(), |key| format!("the KMS key {key}"));
            let message = format!(
                "{id} {why} after EC2 had accepted it, as happens when {key} is disabled or may not be used"
            );
            return Err(Error::unready(message));
        }
        pause(started).await;
        read = Instant::now();
        let shown = ebs.volume(&id).await.map_err(retryable)?;
        if let Some(newer) = shown.filter(|shown| !is_gone(shown)) {
            volume = newer;
            seen = Instant::now();
        }
    }
}
