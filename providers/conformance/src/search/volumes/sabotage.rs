//! Drivers with one deliberate bug each, to test that the judge catches it.

use std::sync::Arc;

use cloud_api::{
    Attachment, Disk, DiskRequest, Disks, Error, Result, Size, Snapshot, Values, async_trait,
};
use parking_lot::Mutex;

/// What a sabotaged driver does wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It points every node to the first device name or LUN that it assigned.
    MixesUpDevices,
    /// It returns OK for a detach without calling the cloud.
    SkipsDetaches,
    /// Its create calls fail with non-retryable errors.
    GivesUp,
    /// It detaches a disk in order to delete it.
    DeletesByForce,
    /// It makes a second disk for each name.
    CreatesTwice,
}

pub(super) struct Flawed {
    inner: Arc<dyn Disks>,
    flaw: Flaw,
    first_context: Mutex<Option<Values>>,
    attachments: Mutex<Vec<Attachment>>,
}

impl Flawed {
    pub fn new(inner: Arc<dyn Disks>, flaw: Flaw) -> Self {
        Self { inner, flaw, first_context: Mutex::default(), attachments: Mutex::default() }
    }
}

#[async_trait]
impl Disks for Flawed {
    async fn create(&self, request: &DiskRequest) -> Result<Disk> {
        let disk = self.inner.create(request).await?;
        let mut twin = request.clone();
        twin.name.push_str("-again");
        match self.flaw {
            Flaw::GivesUp => Err(Error::unready("the disk does not show")),
            Flaw::CreatesTwice => self.inner.create(&twin).await.map(|_| disk),
            _ => Ok(disk),
        }
    }

    async fn find(&self, id: &str) -> Result<Disk> {
        self.inner.find(id).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let attachments = self.attachments.lock().clone();
        for attachment in
            attachments.iter().filter(|it| self.flaw == Flaw::DeletesByForce && it.disk == id)
        {
            self.inner.detach(id, &attachment.node).await?;
        }
        self.inner.delete(id).await
    }

    async fn grow(&self, id: &str, size: Size) -> Result<u64> {
        self.inner.grow(id, size).await
    }

    async fn attach(&self, attachment: &Attachment) -> Result<Values> {
        let context = self.inner.attach(attachment).await?;
        self.attachments.lock().push(attachment.clone());
        if self.flaw != Flaw::MixesUpDevices {
            return Ok(context);
        }
        // The real slot stays under another key, so that only the node's device reveals the bug.
        let mut mixed = self.first_context.lock().get_or_insert(context.clone()).clone();
        mixed.extend(context.into_values().map(|slot| ("true slot".into(), slot)));
        Ok(mixed)
    }

    async fn detach(&self, id: &str, node: &str) -> Result<()> {
        match self.flaw {
            Flaw::SkipsDetaches => Ok(()),
            _ => self.inner.detach(id, node).await,
        }
    }

    async fn modify(&self, id: &str, attributes: &Values) -> Result<()> {
        self.inner.modify(id, attributes).await
    }

    async fn snapshot(&self, name: &str, id: &str, parameters: &Values) -> Result<Snapshot> {
        self.inner.snapshot(name, id, parameters).await
    }

    async fn delete_snapshot(&self, id: &str) -> Result<()> {
        self.inner.delete_snapshot(id).await
    }
}
