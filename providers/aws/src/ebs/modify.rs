//! Expands and modifies volumes. EC2 limits how often a volume can be modified, so a resize and a
//! change of attributes that arrive together are merged into one request.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aws_sdk_ec2::types::{Tag, Volume, VolumeModificationState as State, VolumeType};
use cloud_api::{Error, Parameters, Result, Size, Values};
use cloud_kit::{Observed, Overlay};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::class::{self, Performance};
use super::parameters::{ATTRIBUTES, UNTAG};
use super::recent_writes::{Recent, pause};
use super::{Ebs, gib, signed, tags};
use crate::api::{ec2_tags, filter, from_ec2_tags, may_have_worked, text};

const MERGE_WINDOW: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(5 * 60);

/// The merged changes that the calls in flight request for one volume.
#[derive(Default)]
struct Wanted {
    gib: u64,
    performance: Performance,
}

/// A volume as this process knows it.
#[derive(Clone)]
struct KnownVolume {
    volume: Volume,
    /// Whether it is certainly current. Otherwise it comes from a read that may be stale.
    is_current: bool,
    /// What this process's last modification has set, whatever reads show.
    applied: Performance,
}

pub(super) struct Modifications {
    wanted: parking_lot::Mutex<HashMap<String, Weak<Mutex<Wanted>>>>,
    /// Each volume as this process's last modification left it.
    own: Overlay<String, KnownVolume>,
    retagged: Recent,
}

impl Modifications {
    pub fn new(read_lag: Duration) -> Self {
        let own = Overlay::new(read_lag);
        let retagged = Recent::new(read_lag);
        Self { wanted: parking_lot::Mutex::default(), own, retagged }
    }

    fn wanted_of(&self, id: &str) -> Arc<Mutex<Wanted>> {
        let mut all = self.wanted.lock();
        all.retain(|_, wanted| wanted.strong_count() > 0);
        let wanted = all.get(id).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(id.to_owned(), Arc::downgrade(&wanted));
        wanted
    }
}

fn kind(volume: &Volume) -> &str {
    volume.volume_type().map_or("", VolumeType::as_str)
}

/// A read of the volume, corrected with this process's recent modifications.
async fn observe(ebs: &Ebs, id: &str) -> Result<KnownVolume> {
    let began = Instant::now();
    let volume = ebs.existing(id).await?;
    let is_current = match ebs.modifications.own.view(&id.into(), None, began) {
        Observed::Settled(mut own) => {
            own.volume.tags = volume.tags;
            return Ok(own);
        }
        Observed::Absent => {
            ebs.recent_writes.shows_former_writes(id, ebs.recent_writes.started, began)
        }
        _ => false,
    };
    Ok(KnownVolume { volume, is_current, applied: Performance::default() })
}

pub(super) async fn grow(ebs: &Ebs, id: &str, size: Size) -> Result<u64> {
    let volume = observe(ebs, id).await?.volume;
    let present = gib(volume.size);
    let largest = *class::sizes(kind(&volume)).end();
    let gib =
        if size.least > Some(present) { size.choose(present, present..=largest)? } else { present };
    merge(ebs, id, |wanted| wanted.gib = gib).await.map(|()| gib)
}

pub(super) async fn modify(ebs: &Ebs, id: &str, attributes: &Values) -> Result<()> {
    let attributes = Parameters::strict(attributes, ATTRIBUTES)?;
    let performance = Performance::read(&attributes)?;
    let mut wanted = ebs.tags.of_user(&attributes)?;
    wanted.extend(tags::of_ratio(&performance));
    attributes.all(&UNTAG).try_for_each(tags::check)?;

    let began = Instant::now();
    let KnownVolume { volume, is_current, .. } = observe(ebs, id).await?;
    let new_kind = performance.kind.unwrap_or(kind(&volume));
    if performance.iops.is_some()
        && class::has_fixed_iops(new_kind)
        && (is_current || performance.kind.is_some())
    {
        return Err(Error::invalid(format!("iops cannot be set for {new_kind}")));
    }
    let mut unwanted: Vec<_> = attributes.all(&UNTAG).collect();
    if is_current && !ebs.modifications.retagged.contains(id, began) {
        let present = from_ec2_tags(volume.tags());
        wanted.retain(|key, value| present.get(key) != Some(value));
        unwanted.retain(|key| present.contains_key(*key));
    }
    if !wanted.is_empty() {
        ebs.modifications.retagged.insert(id);
        let tags = Some(ec2_tags(&wanted));
        ebs.ec2
            .call("CreateTags", |c| c.create_tags().resources(id).set_tags(tags.clone()).send())
            .await?;
    }
    if !unwanted.is_empty() {
        ebs.modifications.retagged.insert(id);
        let tags = Some(
            unwanted.into_iter().map(|key| Tag::builder().key(key).build()).collect::<Vec<_>>(),
        );
        ebs.ec2
            .call("DeleteTags", |c| c.delete_tags().resources(id).set_tags(tags.clone()).send())
            .await?;
    }
    merge(ebs, id, |wanted| wanted.performance = performance).await
}

/// Adds to the volume's requested changes, waits for another call to add its own, and applies them
/// all. The second call to get the lock finds nothing left to do.
async fn merge(ebs: &Ebs, id: &str, add: impl FnOnce(&mut Wanted)) -> Result<()> {
    let wanted = ebs.modifications.wanted_of(id);
    add(&mut *wanted.lock().await);
    sleep(MERGE_WINDOW).await;
    let wanted = wanted.lock().await;
    // An earlier modification may have outlived the call that asked for it.
    await_modification(ebs, id, None).await?;
    let started = Instant::now();
    loop {
        let KnownVolume { volume, is_current, applied } = observe(ebs, id).await?;
        let change = Change::of(ebs, &volume, &wanted).await;
        let changed = change.applied_to(&volume);
        if changed != volume {
            let after =
                KnownVolume { volume: changed, is_current, applied: wanted.performance.clone() };
            // A stale read may show too small a size, and EC2 then rejects the request as a shrink.
            return send(ebs, id, &change, after).await.map_err(|error| match error.code() {
                Some("InvalidParameterValue") if !is_current => Error::transient(error.to_string()),
                _ => error,
            });
        }
        // A size never shrinks, but a stale read may show a type or IOPS that has since changed.
        if is_current || [applied, Performance::default()].contains(&wanted.performance) {
            return Ok(());
        }
        pause(started).await;
    }
}

/// The fields of one ModifyVolume.
struct Change {
    size: Option<i32>,
    kind: Option<VolumeType>,
    iops: Option<i32>,
    throughput: Option<i32>,
}

impl Change {
    async fn of(ebs: &Ebs, volume: &Volume, wanted: &Wanted) -> Self {
        let grows = wanted.gib > gib(volume.size);
        let size = wanted.gib.max(gib(volume.size));
        let new_kind = wanted.performance.kind.unwrap_or(kind(volume));
        let iops_per_gib = tags::kept_ratio(&from_ec2_tags(volume.tags())).filter(|_| grows);
        let performance = Performance { iops_per_gib, raise_iops: true, ..Performance::default() }
            .overlaid(wanted.performance.clone());
        let iops =
            performance.iops_for(new_kind, size).or(performance.iops.filter(|&iops| iops > 0));
        Self {
            size: signed(size.try_into().ok()).filter(|_| grows),
            kind: wanted.performance.kind.map(VolumeType::from),
            iops: signed(ebs.allowed_iops(new_kind, iops, volume.availability_zone()).await),
            throughput: signed(performance.throughput),
        }
    }

    fn applied_to(&self, volume: &Volume) -> Volume {
        let mut changed = volume.clone();
        changed.size = self.size.or(volume.size);
        changed.volume_type = self.kind.clone().or(changed.volume_type);
        changed.iops = self.iops.or(volume.iops);
        changed.throughput = self.throughput.or(volume.throughput);
        changed
    }
}

async fn send(ebs: &Ebs, id: &str, change: &Change, after: KnownVolume) -> Result<()> {
    let pending = ebs.modifications.own.begin(id.into(), Some(after.clone()));
    let sent = ebs.ec2.call("ModifyVolume", |c| {
        let modify = c.modify_volume().volume_id(id).set_size(change.size);
        let modify = modify.set_volume_type(change.kind.clone()).set_iops(change.iops);
        modify.set_throughput(change.throughput).send()
    });
    let reply = match sent.await {
        Ok(reply) => reply,
        Err(error) => {
            if !may_have_worked(&error) {
                pending.refused();
            }
            return Err(error);
        }
    };
    let began = reply.volume_modification.and_then(|record| record.start_time);
    if let Some(why) =
        await_modification(ebs, id, Some(began.map_or(0, |time| time.secs()))).await?
    {
        return Err(Error::transient(format!("the modification of {id} failed: {why}")));
    }
    pending.stored(Some(after));
    Ok(())
}

/// Waits until the volume's last modification is in effect, and returns the reason if it failed.
/// With `began`, in seconds by EC2's clock, it waits for that modification: its record may appear
/// late, and reads may show an older one until then.
async fn await_modification(ebs: &Ebs, id: &str, began: Option<i64>) -> Result<Option<String>> {
    let started = Instant::now();
    while started.elapsed() < DEADLINE + ebs.recent_writes.read_lag {
        let modifications = ebs.ec2.list(
            "DescribeVolumesModifications",
            |c, token| {
                c.describe_volumes_modifications()
                    .filters(filter("volume-id", &[id]))
                    .set_next_token(token)
                    .send()
            },
            |page| (page.volumes_modifications.unwrap_or_default(), page.next_token),
        );
        let last = modifications.await?.into_iter().max_by_key(|record| record.start_time);
        // The reply and the record may round the time differently.
        let last = last.filter(|last| last.start_time.map(|time| time.secs() + 1) >= began);
        match last.as_ref().map(|last| (last.modification_state(), last.status_message())) {
            Some((Some(State::Modifying), _)) => {}
            Some((Some(State::Failed), why)) => return Ok(Some(text(why))),
            None if began.is_some() => {}
            _ => return Ok(None),
        }
        pause(started).await;
    }
    Err(Error::transient(format!("{id} is still being modified")))
}
