//! One call at a time for each share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// Several volumes and snapshots change one share's metadata, and Azure has no conditional write
/// for those.
#[derive(Default)]
pub(super) struct Locks(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Locks {
    /// Keyed by the share's name alone, since a new volume's account is not known yet.
    pub(super) async fn lock(&self, share: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(share).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(share.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
