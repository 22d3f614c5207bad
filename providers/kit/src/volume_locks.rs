//! Keeps a volume from being deleted while a call is attaching it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use cloud_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::RwLock;

/// A lock for each volume. The cloud blocks a deletion only once it has received the attach
/// request, and an attach may be queued here for long before that.
#[derive(Debug, Default)]
pub struct VolumeLocks(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl VolumeLocks {
    /// Runs `attach`, after any deletion of the volume that is under way.
    pub async fn attaching<T>(&self, id: &str, attach: impl Future<Output = T>) -> T {
        let _shared = self.lock_of(id).read_owned().await;
        attach.await
    }

    /// Runs `delete`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InUse`] if the volume is being attached, and those of `delete`.
    pub async fn deleting(&self, id: &str, delete: impl Future<Output = Result<()>>) -> Result<()> {
        let in_use = |_| Error::new(ErrorKind::InUse, format!("{id} is being attached"));
        let _alone = self.lock_of(id).try_write_owned().map_err(in_use)?;
        delete.await
    }

    fn lock_of(&self, id: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
