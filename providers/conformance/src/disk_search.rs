//! Searches the crash points of each method of `Disks`.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Attachment, Content, Disks, Result, Size, Values};
use cloud_mocks::cloud::Machine;
use cloud_mocks::storage::{MockStorage, StoredDisk};
use cloud_mocks::tap::Tap;

use crate::Rig;
use crate::disks::{connect, request};
use crate::search::{LAG, Trial, Violation, crash_points};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Create,
    Attach,
    Detach,
    Grow,
    Snapshot,
    Restore,
    Clone,
    DeleteSnapshot,
    Delete,
}

/// Searches every method. `rig` creates a rig on a paused clock whose reads lag by [`LAG`].
pub fn search<C: MockStorage>(rig: impl AsyncFn() -> Rig<C>) {
    use Verb::*;
    for verb in [Create, Attach, Detach, Grow, Snapshot, Restore, Clone, DeleteSnapshot, Delete] {
        print!("disks, {verb:?}: ");
        crash_points(&DiskTrial { verb, rig: &rig });
    }
}

struct DiskTrial<F> {
    verb: Verb,
    rig: F,
}

struct World<C> {
    rig: Rig<C>,
    disks: Arc<dyn Disks>,
    machine: Machine,
    /// The disk under test, and a snapshot of it.
    subject: String,
    snapshot: String,
    /// Another disk on the same machine, which must stay as it is.
    bystander: StoredDisk,
}

impl<C: MockStorage> World<C> {
    async fn perform(&self, verb: Verb) -> Result<()> {
        let (disks, id, node) = (&self.disks, &self.subject, self.rig.cloud.node_id(&self.machine));
        let mut new = request("pvc-new", 3, &self.machine);
        new.content = match verb {
            Verb::Restore => Content::Restored(self.snapshot.clone()),
            Verb::Clone => Content::Cloned(id.clone()),
            _ => Content::Blank,
        };
        match verb {
            Verb::Create | Verb::Restore | Verb::Clone => disks.create(&new).await.map(drop),
            Verb::Attach => disks.attach(&Attachment::new(id, node)).await.map(drop),
            Verb::Detach => disks.detach(id, &node).await,
            Verb::Grow => disks.grow(id, Size::at_least(5)).await.map(drop),
            Verb::Snapshot => disks.snapshot("snapshot-new", id, &Values::new()).await.map(drop),
            Verb::DeleteSnapshot => disks.delete_snapshot(&self.snapshot).await,
            Verb::Delete => disks.delete(id).await,
        }
    }
}

impl<C: MockStorage, F: AsyncFn() -> Rig<C>> Trial for DiskTrial<F> {
    type World = World<C>;

    async fn prepare(&self) -> World<C> {
        let rig = (self.rig)().await;
        let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
        let other = disks.create(&request("pvc-other", 1, &machine)).await.unwrap().id;
        tokio::time::sleep(LAG).await;
        disks.attach(&Attachment::new(other, rig.cloud.node_id(&machine))).await.unwrap();
        let bystander = rig.cloud.disks().remove(0);
        let subject = disks.create(&request("pvc-subject", 2, &machine)).await.unwrap().id;
        let snapshot = disks.snapshot("snapshot-old", &subject, &Values::new()).await.unwrap().id;
        let world = World { rig, disks, machine, subject, snapshot, bystander };
        if self.verb == Verb::Detach {
            world.perform(Verb::Attach).await.unwrap();
        }
        tokio::time::sleep(LAG).await;
        world
    }

    fn tap(&self, world: &World<C>) -> Tap {
        world.rig.cloud.tap().clone()
    }

    async fn attempt(&self, world: &mut World<C>) -> Result<(), String> {
        world.perform(self.verb).await.map_err(|error| error.to_string())
    }

    async fn restart(&self, world: &mut World<C>) {
        world.disks = connect(&world.rig).await;
    }

    fn state(&self, world: &World<C>) -> Result<BTreeSet<String>, Violation> {
        let disks = world.rig.cloud.disks();
        if !disks.contains(&world.bystander) {
            return Err(Violation::new(3, format!("another disk has changed: {disks:#?}")));
        }
        let fact =
            |disk: &StoredDisk| format!("{:?}", StoredDisk { id: String::new(), ..disk.clone() });
        let mut facts: Vec<_> = disks.iter().map(fact).collect();
        facts.sort();
        // The lines are numbered, so that the set keeps a duplicate.
        Ok(facts.iter().enumerate().map(|(n, fact)| format!("{n}: {fact}")).collect())
    }
}
