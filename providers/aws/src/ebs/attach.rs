//! Attaches and detaches volumes.
//!
//! On Xen the device name is the only way to identify a volume, and a stale read may show a name
//! that the volume had minutes ago. So a name is trusted only if EC2 has accepted it from this
//! process, or if the read is certain to be newer than every write.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use aws_sdk_ec2::types::{
    Instance, Volume, VolumeAttachment, VolumeAttachmentState as State, VolumeStatusName,
};
use cloud_api::{Error, ErrorKind, Result};
use cloud_kit::{Observed, Overlay};
use tokio::time::Instant;

use super::recent_writes::pause;
use super::{Ebs, device_names, is_id};
use crate::api::{may_have_worked, text};

/// An attachment that takes this long is stuck, and only a detach frees it.
const STUCK: Duration = Duration::from_secs(90);
/// How long a device name that got stuck on an instance is avoided there.
const STUCK_NAME_TTL: Duration = Duration::from_secs(3600);
const DEADLINE: Duration = Duration::from_secs(5 * 60);
/// The tolerance, in seconds, between the attach time in a reply and in a read.
const TIME_SLACK: i64 = 5;
/// What EC2 answers if there is nothing to detach.
const NOT_ATTACHED: [&str; 4] = [
    "IncorrectState",
    "InvalidAttachment.NotFound",
    "InvalidInstanceID.NotFound",
    "InvalidVolume.NotFound",
];

/// An instance, and a volume or a device name.
type Key = (String, String);

/// An attachment that this process has requested or adopted.
#[derive(Clone, Default, PartialEq)]
struct OwnAttachment {
    device: String,
    /// When it began, in seconds by EC2's clock.
    began: Option<i64>,
    /// Whether no stale read can show an earlier attachment to this instance.
    is_first: bool,
    is_attached: bool,
}

impl OwnAttachment {
    fn is(&self, shown: &VolumeAttachment) -> bool {
        let times = self.began.zip(shown.attach_time());
        shown.device() == Some(&self.device)
            && times.is_none_or(|(own, shown)| shown.secs() + TIME_SLACK >= own)
    }
}

struct InstanceRead {
    instance: Instance,
    began: Instant,
}

pub(super) struct Attachments {
    own: Overlay<Key, OwnAttachment>,
    stuck_names: Overlay<Key, ()>,
    /// The time of the first call. Until then another replica may have served the attacher.
    took_over: OnceLock<Instant>,
}

impl Attachments {
    pub fn new(read_lag: Duration) -> Self {
        let stuck_names = Overlay::new(STUCK_NAME_TTL);
        Self { own: Overlay::new(read_lag), stuck_names, took_over: OnceLock::new() }
    }

    /// This process's last write, if a read that started at `began` may not show it.
    fn recent(&self, key: &Key, began: Instant) -> Option<Observed<OwnAttachment>> {
        let unwritten = Observed::Settled(OwnAttachment::default());
        Some(self.own.view(key, Some(OwnAttachment::default()), began))
            .filter(|own| *own != unwritten)
    }

    fn free_name(&self, node: &str, read: &InstanceRead, refused: &[String]) -> Result<String> {
        let instance = &read.instance;
        let of_node = (node.to_owned(), String::new())..(node.to_owned(), "~".to_owned());
        let own = self.own.view_all(of_node.clone(), BTreeMap::new(), read.began);
        let stuck = self.stuck_names.view_all(of_node, BTreeMap::new(), Instant::now());
        let used =
            (instance.block_device_mappings().iter().filter_map(|entry| entry.device_name()))
                .chain(own.values().flat_map(Observed::versions).map(|slot| slot.device.as_str()))
                .chain(stuck.keys().map(|(_, name)| name.as_str()))
                .chain(refused.iter().map(String::as_str));
        let full = || Error::new(ErrorKind::Exhausted, format!("{node} has no free device name"));
        device_names::first_free(used).ok_or_else(full)
    }
}

pub(super) fn attachments(volume: &Volume) -> impl Iterator<Item = &VolumeAttachment> {
    volume.attachments().iter().filter(|attachment| attachment.state() != Some(&State::Detached))
}

fn attachment<'a>(volume: &'a Volume, instance: &str) -> Option<&'a VolumeAttachment> {
    attachments(volume).find(|attachment| attachment.instance_id() == Some(instance))
}

/// Whether a read that started at `began` is certain to show the current attachment.
fn is_current(ebs: &Ebs, key: &Key, began: Instant) -> bool {
    let took_over = *ebs.attachments.took_over.get_or_init(|| began);
    ebs.recent_writes.shows_former_writes(&key.1, took_over, began)
        && ebs.attachments.recent(key, began).is_none()
}

/// Returns the device name.
pub(super) async fn attach(ebs: &Ebs, id: &str, node: &str) -> Result<String> {
    let key = (node.to_owned(), id.to_owned());
    let started = Instant::now();
    let mut began = started;
    let (mut volume, instance) = tokio::try_join!(ebs.existing(id), ebs.instance(node))?;
    let instance = InstanceRead { instance, began };
    let mut has_asked = false;
    let slot = loop {
        let shown = attachment(&volume, node);
        let is_current = is_current(ebs, &key, began);
        let unsure = match (ebs.attachments.recent(&key, began), shown) {
            (Some(Observed::Settled(slot)), _) => break slot,
            (Some(Observed::Writing { new: Some(slot), .. }), Some(shown))
                if slot.is_first && slot.is(shown) =>
            {
                break slot;
            }
            (None, Some(shown)) if is_current && shown.state() != Some(&State::Detaching) => {
                let is_attached = shown.state() == Some(&State::Attached);
                break OwnAttachment {
                    device: text(shown.device()),
                    is_attached,
                    ..OwnAttachment::default()
                };
            }
            (Some(Observed::Writing { new, .. }), _) => new,
            _ => None,
        };
        if let Some(holder) = other_holder(ebs, &volume, node, began) {
            return Err(Error::new(ErrorKind::InUse, format!("{id} is attached to {holder}")));
        }
        if !has_asked && (shown.is_none() || ebs.attachments.recent(&key, began).is_some()) {
            has_asked = true;
            if let Some(slot) = request(ebs, &key, &instance, unsure, is_current).await? {
                break slot;
            }
        } else if (has_asked && started.elapsed() > STUCK / 6) || started.elapsed() > DEADLINE {
            let message = format!(
                "{id} is in use, and EC2's reads may still be too stale to show where; a \
                     retry will tell"
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        pause(started).await;
        began = Instant::now();
        volume = ebs.existing(id).await?;
    };
    if !slot.is_attached {
        await_attached(ebs, &key, &slot).await?;
        ebs.attachments.own.record(key, Some(OwnAttachment { is_attached: true, ..slot.clone() }));
    }
    Ok(slot.device)
}

/// The other instance that the volume is certainly attached to, unless it is multi-attach.
fn other_holder(ebs: &Ebs, volume: &Volume, node: &str, began: Instant) -> Option<String> {
    let holds = |other: &String| {
        let key = (other.clone(), text(volume.volume_id()));
        let own = ebs.attachments.recent(&key, began);
        is_current(ebs, &key, began) || own.is_some_and(|own| own.settled().is_some())
    };
    let staying = attachments(volume).filter(|other| other.state() != Some(&State::Detaching));
    let mut others = staying.map(|other| text(other.instance_id())).filter(|other| other != node);
    others.find(holds).filter(|_| volume.multi_attach_enabled() != Some(true))
}

/// Requests the attachment under the first device name that EC2 accepts. `None` if the volume is in
/// use, which may be caused by the `unsure` request, whose reply was lost.
async fn request(
    ebs: &Ebs,
    key: &Key,
    read: &InstanceRead,
    mut unsure: Option<OwnAttachment>,
    is_first: bool,
) -> Result<Option<OwnAttachment>> {
    let (node, id) = key;
    let mut refused = Vec::new();
    loop {
        let slot = match unsure.take() {
            Some(slot) => slot,
            None => {
                let device = ebs.attachments.free_name(node, read, &refused)?;
                OwnAttachment { device, is_first, ..OwnAttachment::default() }
            }
        };
        let pending = ebs.attachments.own.begin(key.clone(), Some(slot.clone()));
        let instance_type = read.instance.instance_type().map_or("", |kind| kind.as_str());
        let card = device_names::card(instance_type, &slot.device);
        let sent = ebs.ec2.call("AttachVolume", |c| {
            let attach = c.attach_volume().volume_id(id).instance_id(node).device(&slot.device);
            attach.set_ebs_card_index(card).send()
        });
        let error = match sent.await {
            Ok(reply) => {
                let slot =
                    OwnAttachment { began: reply.attach_time().map(|time| time.secs()), ..slot };
                pending.stored(Some(slot.clone()));
                return Ok(Some(slot));
            }
            Err(error) => error,
        };
        let is_unsure = may_have_worked(&error);
        if !is_unsure {
            pending.refused();
        }
        match error.code() {
            Some("InvalidParameterValue") if error.to_string().contains("already in use") => {
                if is_unsure {
                    return Err(error);
                }
                refused.push(slot.device);
            }
            Some("VolumeInUse") => return Ok(None),
            _ => return Err(error),
        }
    }
}

async fn await_attached(ebs: &Ebs, key: &Key, slot: &OwnAttachment) -> Result<()> {
    let (node, id) = key;
    let started = Instant::now();
    loop {
        pause(started).await;
        let volume = ebs.volume(id).await?;
        let shown = volume.as_ref().and_then(|volume| attachment(volume, node));
        match shown.filter(|shown| slot.is(shown)).and_then(VolumeAttachment::state) {
            Some(State::Attached) => return Ok(()),
            Some(State::Detaching) => {
                return Err(Error::transient(format!("{id} is being detached")));
            }
            Some(State::Attaching) if started.elapsed() > STUCK => {
                ebs.attachments.stuck_names.record((node.clone(), slot.device.clone()), Some(()));
                detach(ebs, id, node).await?;
                let message = format!(
                    "{id} was stuck attaching as {}, and has been detached again",
                    slot.device
                );
                return Err(Error::transient(message));
            }
            _ if started.elapsed() > STUCK + ebs.recent_writes.read_lag => {
                return Err(Error::transient(format!("{id} has not been attached")));
            }
            _ => {}
        }
    }
}

/// Waits until a restored volume holds all of its snapshot's blocks.
pub(super) async fn await_initialized(ebs: &Ebs, id: &str) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < DEADLINE {
        let is_filled = ebs.status(id).await?.is_some_and(|status| {
            !status.details().iter().any(|detail| {
                detail.name() == Some(&VolumeStatusName::InitializationState)
                    && detail.status() == Some("initializing")
            })
        });
        if is_filled {
            return Ok(());
        }
        pause(started).await;
    }
    Err(Error::transient(format!("{id} is attached, and still being initialized")))
}

/// Always sends DetachVolume, since a read that shows no attachment may be stale.
pub(super) async fn detach(ebs: &Ebs, id: &str, node: &str) -> Result<()> {
    if !is_id("vol", id) || !is_id("i", node) {
        return Ok(());
    }
    let key = (node.to_owned(), id.to_owned());
    let started = Instant::now();
    let is_old = is_current(ebs, &key, started);
    let mut was_attached = send_detach(ebs, &key).await?;
    while started.elapsed() < DEADLINE {
        let volume = ebs.volume(id).await?;
        if volume.as_ref().and_then(|volume| attachment(volume, node)).is_none() {
            // The read may predate a recent attach. Detach again: an error from EC2 is never stale.
            was_attached = was_attached && !is_old && send_detach(ebs, &key).await?;
            if !was_attached {
                return Ok(());
            }
        }
        pause(started).await;
    }
    Err(Error::transient(format!("{id} is still attached to {node}")))
}

/// Returns whether there was anything to detach.
async fn send_detach(ebs: &Ebs, key: &Key) -> Result<bool> {
    let (node, id) = key;
    let pending = ebs.attachments.own.begin(key.clone(), None);
    let sent =
        ebs.ec2.call("DetachVolume", |c| c.detach_volume().volume_id(id).instance_id(node).send());
    match sent.await {
        Err(error) if !error.code().is_some_and(|code| NOT_ATTACHED.contains(&code)) => {
            if !may_have_worked(&error) {
                pending.refused();
            }
            Err(error)
        }
        outcome => {
            pending.stored(None);
            Ok(outcome.is_ok())
        }
    }
}
