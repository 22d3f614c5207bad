//! Attaches and detaches volumes, and chooses their device names.

use std::collections::HashSet;
use std::time::Duration;

use aws_sdk_ec2::types::{Volume, VolumeAttachment, VolumeAttachmentState as State};
use cloud_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Ebs;
use crate::api::{READ_LAG, text};

const POLL: Duration = Duration::from_millis(500);
/// An attachment that takes this long is stuck, and only a detachment frees it.
const STUCK: Duration = Duration::from_secs(90);
const DETACH_DEADLINE: Duration = Duration::from_secs(5 * 60);
/// What EC2 answers if there is nothing to detach.
const NOT_ATTACHED: [&str; 4] = [
    "IncorrectState",
    "InvalidAttachment.NotFound",
    "InvalidInstanceID.NotFound",
    "InvalidVolume.NotFound",
];

/// Device names in order of preference. Those that people and images use come last.
pub(super) fn device_names() -> impl Iterator<Item = String> {
    let run = |prefix: &'static str, first, last| {
        (first..=last).map(move |c: char| format!("/dev/{prefix}{c}"))
    };
    let runs = [
        run("xvda", 'a', 'z'),
        run("xvdb", 'a', 'z'),
        run("xvdd", 'a', 'x'),
        run("xvd", 'b', 'z'),
        run("sd", 'b', 'z'),
    ];
    runs.into_iter().flatten().chain(["/dev/sda2".into()])
}

/// The instance and device name of each attachment that EC2 may not list yet.
#[derive(Default)]
pub(super) struct Reservations(Mutex<HashSet<(String, String)>>);

struct Reserved<'a>(&'a Reservations, (String, String));

impl Reservations {
    fn take(&self, instance: &str, device: &str) -> Option<Reserved<'_>> {
        let slot = (instance.to_owned(), device.to_owned());
        let is_free = self.0.lock().insert(slot.clone());
        is_free.then(|| Reserved(self, slot))
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

fn attachments(volume: &Volume) -> impl Iterator<Item = &VolumeAttachment> {
    volume.attachments().iter().filter(|attachment| attachment.state() != Some(&State::Detached))
}

fn attachment<'a>(volume: &'a Volume, instance: &str) -> Option<&'a VolumeAttachment> {
    attachments(volume).find(|attachment| attachment.instance_id() == Some(instance))
}

/// Returns the device name.
pub(super) async fn attach(ebs: &Ebs, id: &str, node: &str) -> Result<String> {
    let (mut volume, instance) = tokio::try_join!(ebs.existing(id), ebs.instance(node))?;
    let mut _reserved = None;
    if attachment(&volume, node).is_none() {
        if let Some(other) =
            attachments(&volume).next().filter(|_| volume.multi_attach_enabled() != Some(true))
        {
            return Err(Error::new(
                ErrorKind::InUse,
                format!("{id} is attached to {}", text(other.instance_id())),
            ));
        }
        // EC2 takes /dev/sdf and /dev/xvdf for one name.
        let letters = |name: &str| {
            name.trim_start_matches("/dev/")
                .trim_start_matches("xvd")
                .trim_start_matches("sd")
                .to_owned()
        };
        let used: HashSet<_> = instance
            .block_device_mappings()
            .iter()
            .filter_map(|m| m.device_name().map(letters))
            .collect();
        let free = device_names().filter(|name| !used.contains(&letters(name)));
        _reserved = Some(request(ebs, id, node, free).await?);
    }
    let started = Instant::now();
    loop {
        match attachment(&volume, node).map(|attachment| (attachment.state(), attachment.device()))
        {
            Some((Some(State::Attached), Some(device))) => return Ok(device.to_owned()),
            Some((Some(State::Detaching), _)) => {
                return Err(Error::transient(format!("{id} is still being detached")));
            }
            Some((Some(State::Attaching), _)) if started.elapsed() > STUCK => {
                detach(ebs, id, node).await?;
                return Err(Error::transient(format!(
                    "{id} was stuck attaching, and has been detached again"
                )));
            }
            _ if started.elapsed() > STUCK => {
                return Err(Error::transient(format!("{id} has not been attached")));
            }
            _ => sleep(POLL).await,
        }
        volume = ebs.existing(id).await?;
    }
}

/// Asks for the attachment under the first name that EC2 accepts.
async fn request<'a>(
    ebs: &'a Ebs,
    id: &str,
    node: &str,
    names: impl Iterator<Item = String>,
) -> Result<Reserved<'a>> {
    for name in names {
        let Some(reserved) = ebs.names.take(node, &name) else { continue };
        let send = |c: &aws_sdk_ec2::Client| {
            c.attach_volume().volume_id(id).instance_id(node).device(&name).send()
        };
        let Err(error) = ebs.ec2.call("AttachVolume", send).await else { return Ok(reserved) };
        match error.code() {
            Some("InvalidParameterValue") if error.to_string().contains("already in use") => {}
            // It may be our own request that got through, with its reply lost.
            Some("VolumeInUse") => {
                sleep(READ_LAG).await;
                let is_ours = attachment(&ebs.existing(id).await?, node).is_some();
                return if is_ours {
                    Ok(reserved)
                } else {
                    Err(Error::new(ErrorKind::InUse, error.to_string()))
                };
            }
            _ => return Err(error),
        }
    }
    Err(Error::new(ErrorKind::Exhausted, format!("{node} has no free device name")))
}

pub(super) async fn detach(ebs: &Ebs, id: &str, node: &str) -> Result<()> {
    let (started, mut asked) = (Instant::now(), false);
    while started.elapsed() < DETACH_DEADLINE {
        let volume = ebs.volume(id).await?;
        let Some(attachment) = volume.as_ref().and_then(|volume| attachment(volume, node)) else {
            return Ok(());
        };
        if !asked && attachment.state() != Some(&State::Detaching) {
            let sent = ebs
                .ec2
                .call("DetachVolume", |c| c.detach_volume().volume_id(id).instance_id(node).send());
            match sent.await {
                Err(error) if !error.code().is_some_and(|code| NOT_ATTACHED.contains(&code)) => {
                    return Err(error);
                }
                _ => asked = true,
            }
        }
        sleep(POLL).await;
    }
    Err(Error::transient(format!("{id} is still attached to {node}")))
}
