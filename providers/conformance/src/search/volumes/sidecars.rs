//! Simulates the CSI sidecars and the kubelet: takes each volume through its steps, with retries.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use cloud_api::{
    Attachment, Content, Disks, DriverOptions, Error, Records, Result, Size, Source, Values, Volume,
};
use cloud_mocks::storage::{MockStorage, device_tree};
use tokio::time::{Instant, sleep, timeout};

use super::World;
use super::history::{self, COPY, SIZES, STORM, Step};
use crate::disks::request;
use crate::search::{Violation, exemptions};

/// How long a step may go on failing once all faults have ended.
const WAIT_LIMIT: Duration = Duration::from_secs(45 * 60);

/// What Kubernetes has stored about a volume.
#[derive(Clone, Default)]
pub(super) struct Progress {
    step: usize,
    pub id: String,
    pub copy: String,
    pub snapshot: String,
    /// The machine of its VolumeAttachment, with the publish context once there is one.
    pub attachment: Option<(usize, Option<Values>)>,
}

/// How a call ended, unless it broke an invariant.
type Judged = Result<Result<()>, Violation>;

impl<C: MockStorage> World<'_, C> {
    pub(super) async fn live(&self, disks: &dyn Disks, volume: usize) -> Result<(), Violation> {
        loop {
            let number = self.volumes[volume].borrow().step;
            let Some(&step) = self.history.volumes[volume].get(number) else { return Ok(()) };
            let repeated = self.repeat(disks, volume, step).await;
            repeated.map_err(|violation| violation.during(format!("volume {volume}, {step:?}")))?;
            self.volumes[volume].borrow_mut().step += 1;
        }
    }

    async fn repeat(&self, disks: &dyn Disks, volume: usize, step: Step) -> Result<(), Violation> {
        let (calm, tap) = (self.began + STORM, self.rig.cloud.tap());
        let (last_chance, mut backoff) =
            (calm.max(Instant::now()) + WAIT_LIMIT, Duration::from_secs(1));
        loop {
            let deadline = {
                let rng = &mut *self.rng.borrow_mut();
                let expires =
                    Instant::now() < calm && rng.u8(..100) < self.history.deadline_percent;
                if expires { history::span(rng, 60) } else { WAIT_LIMIT }
            };
            tap.note(format!("volume {volume}: {step:?} begins"));
            let attempt = timeout(deadline, self.attempt(disks, volume, step)).await;
            let outcome = attempt.unwrap_or(Ok(Err(Error::transient("the deadline expired"))))?;
            tap.note(format!("volume {volume}: {step:?} ends in {outcome:?}"));
            let Err(error) = outcome else { return Ok(()) };
            if self.gives_up(step) {
                return Ok(());
            }
            if Instant::now() > last_chance {
                return Err(Violation::new(2, format!("retries do not cure: {error}")));
            }
            sleep(backoff).await;
            backoff = (backoff * 2).min(Duration::from_secs(120));
        }
    }

    fn gives_up(&self, step: Step) -> bool {
        match step {
            Step::AttachOnce(_) => true,
            Step::Attach(machine)
            | Step::AttachAndDelete(machine, _)
            | Step::AttachAndGrow(machine, _) => {
                let health = self.health.borrow()[machine];
                exemptions::cannot_take_disks(health.has_ended, health.is_broken)
            }
            _ => false,
        }
    }

    async fn attempt(&self, disks: &dyn Disks, volume: usize, step: Step) -> Judged {
        let (stored, began) = (self.volumes[volume].borrow().clone(), Instant::now());
        let id = &stored.id;
        let outcome = match step {
            Step::Create => return self.create(disks, volume, Content::Blank).await,
            Step::Restore => {
                return self.create(disks, volume, Content::Restored(stored.snapshot)).await;
            }
            Step::Clone => return self.create(disks, volume, Content::Cloned(stored.id)).await,
            Step::Snapshot => return self.snapshot(disks, volume).await,
            Step::Attach(machine) | Step::AttachOnce(machine) => {
                return self.attach(disks, volume, machine).await;
            }
            Step::AttachAndDelete(machine, delay) => {
                return self.attach_and_delete(disks, volume, machine, delay).await;
            }
            Step::AttachAndGrow(machine, gib) => {
                let grow = Box::pin(self.attempt(disks, volume, Step::Grow(gib)));
                let (attached, grown) =
                    tokio::try_join!(self.attach(disks, volume, machine), grow)?;
                return Ok(attached.and(grown));
            }
            Step::Stage(machine) => return self.stage(volume, machine).await,
            Step::Detach(machine) => {
                self.volumes[volume].borrow_mut().attachment = Some((machine, None));
                let detached = disks.detach(id, &self.node_id(machine)).await;
                detached.inspect(|()| self.volumes[volume].borrow_mut().attachment = None)
            }
            Step::Grow(gib) => disks.grow(id, Size::at_least(gib)).await.map(drop),
            Step::Modify(kind) => disks.modify(id, &self.attributes(kind)).await,
            Step::Delete => disks.delete(id).await,
            Step::DeleteCopy => disks.delete(&stored.copy).await,
            Step::DeleteSnapshot => disks.delete_snapshot(&stored.snapshot).await,
            Step::Wait(length) => {
                sleep(length).await;
                Ok(())
            }
        };
        match &outcome {
            Ok(()) => self.judge_done(&stored, step)?,
            Err(error) => self.judge_error(error, began)?,
        }
        Ok(outcome)
    }

    fn node_id(&self, machine: usize) -> String {
        self.rig.cloud.node_id(&self.machines[machine])
    }

    async fn create(&self, disks: &dyn Disks, volume: usize, content: Content) -> Judged {
        let is_copy = content != Content::Blank;
        let gib = (volume as u64 + 1) * SIZES + if is_copy { COPY } else { 0 };
        let mut wanted = request(&format!("pvc-{gib}"), gib, &self.machines[0]);
        wanted.content = content;
        let began = Instant::now();
        let outcome = disks.create(&wanted).await.map(|disk| disk.id);
        let mut made = self.rig.cloud.disks();
        made.retain(|disk| !disk.is_snapshot && (gib..gib + COPY).contains(&disk.gib));
        let stored = &mut *self.volumes[volume].borrow_mut();
        let id = if is_copy { &mut stored.copy } else { &mut stored.id };
        self.judge_creation(&outcome, &made, id, began)?;
        Ok(outcome.map(|new| *id = new))
    }

    async fn snapshot(&self, disks: &dyn Disks, volume: usize) -> Judged {
        let (source, began) = (self.volumes[volume].borrow().id.clone(), Instant::now());
        let outcome = disks.snapshot(&format!("snapshot-{volume}"), &source, &Values::new()).await;
        let is_ready = outcome.as_ref().is_ok_and(|snapshot| snapshot.ready);
        let outcome = outcome.map(|snapshot| snapshot.id);
        let mut made = self.rig.cloud.disks();
        made.retain(|disk| disk.is_snapshot && disk.source == Some(source.to_lowercase()));
        let id = &mut self.volumes[volume].borrow_mut().snapshot;
        self.judge_creation(&outcome, &made, id, began)?;
        let pending = Error::transient("the snapshot is not ready");
        Ok(outcome.map(|new| *id = new).and(is_ready.then_some(()).ok_or(pending)))
    }

    fn records(&self, volume: usize) -> BTreeMap<String, Records> {
        let mut all = vec![Records::default(); self.machines.len()];
        for (number, stored) in self.volumes.iter().enumerate() {
            if let Some((machine, context)) = stored.borrow().attachment.clone() {
                all[machine].holds_this_disk |= number == volume;
                all[machine].others.extend(context.filter(|_| number != volume));
            }
        }
        all.into_iter().enumerate().map(|(machine, it)| (self.node_id(machine), it)).collect()
    }

    async fn attach(&self, disks: &dyn Disks, volume: usize, machine: usize) -> Judged {
        self.volumes[volume].borrow_mut().attachment.get_or_insert((machine, None));
        let id = self.volumes[volume].borrow().id.clone();
        let mut attachment = Attachment::new(&id, self.node_id(machine));
        attachment.records = self.history.has_records.then(|| self.records(volume));
        let began = Instant::now();
        let outcome = disks.attach(&attachment).await;
        self.judge_attach(&outcome, &id, machine, began)?;
        Ok(outcome.map(|context| {
            self.volumes[volume].borrow_mut().attachment = Some((machine, Some(context)))
        }))
    }

    async fn attach_and_delete(
        &self,
        disks: &dyn Disks,
        volume: usize,
        machine: usize,
        delay: Duration,
    ) -> Judged {
        let (id, has_failed) = (self.volumes[volume].borrow().id.clone(), Cell::new(false));
        let attach = async {
            let outcome = self.attach(disks, volume, machine).await?;
            has_failed.set(outcome.is_err());
            Ok(outcome)
        };
        // Terminating the machine would detach the disk.
        let ends = |&(_, number, trouble): &_| {
            number == machine && matches!(trouble, history::Trouble::End)
        };
        let is_doomed = self.history.troubles.iter().any(ends);
        let delete = async {
            sleep(delay).await;
            if has_failed.get() || is_doomed {
                return Ok(());
            }
            let outcome = disks.delete(&id).await;
            self.judge_early_delete(&outcome, &id)
        };
        tokio::try_join!(attach, delete).map(|(outcome, ())| outcome)
    }

    async fn stage(&self, volume: usize, machine: usize) -> Judged {
        let stored = self.volumes[volume].borrow().clone();
        let Some((_, Some(context))) = stored.attachment else { return Ok(Ok(())) };
        let _alone = self.on_a_node.lock().await;
        if self.health.borrow()[machine].has_ended {
            return Ok(Ok(()));
        }
        let root = device_tree(&*self.rig.cloud, &self.machines[machine]);
        let (mut setup, mut options) = (self.rig.setup.clone(), DriverOptions::default());
        options.root = root.path().into();
        // Some nodes have no credentials.
        setup.config = setup.config.filter(|_| machine != 0);
        let host = self.rig.driver("disk").host(&setup, &options).await;
        let mut wanted = Volume::new(&stored.id);
        wanted.attachment = context;
        let found = async { host?.locate(&wanted).await };
        match found.await {
            Ok(Some(Source::Device(device))) => self.judge_device(&device.path, &stored.id).map(Ok),
            Ok(_) => Ok(Err(Error::transient("the device has not shown up"))),
            Err(error) => Ok(Err(error)),
        }
    }
}
