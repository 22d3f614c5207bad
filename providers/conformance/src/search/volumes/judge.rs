//! Checks each response of a driver against the true state of the fake.

use std::path::Path;

use cloud_api::{Error, ErrorKind, Result, Values};
use cloud_mocks::storage::{MockStorage, StoredDisk};
use tokio::time::Instant;

use super::World;
use super::history::Step;
use super::sidecars::Progress;
use crate::search::{Violation, exemptions};

type Verdict = Result<(), Violation>;

fn require(invariant: u8, holds: bool, otherwise: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(Violation::new(invariant, otherwise())) }
}

/// Whether the CSI server answers it with `UNAVAILABLE`. Every other code is final.
fn is_retryable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Busy | ErrorKind::Transient)
}

impl<C: MockStorage> World<'_, C> {
    fn stored(&self, id: &str) -> Option<StoredDisk> {
        self.rig.cloud.disks().into_iter().find(|disk| disk.id.eq_ignore_ascii_case(id))
    }

    pub(super) fn judge_device(&self, device: &Path, id: &str) -> Verdict {
        let holder = std::fs::read_to_string(device).unwrap();
        require(1, holder.eq_ignore_ascii_case(id), || {
            format!("{id} is given the device of {holder}")
        })
    }

    /// Every request in a history is valid, so every error must be retryable.
    pub(super) fn judge_error(&self, error: &Error, began: Instant) -> Verdict {
        let is_excused = matches!(error.kind(), ErrorKind::Denied | ErrorKind::Exhausted)
            && exemptions::repeats_an_injected_refusal(*self.refused.lock(), began);
        require(2, is_retryable(error) || is_excused, || format!("a final error: {error:?}"))
    }

    /// `made` is all that the cloud holds for the name, and `earlier` the previous response, if
    /// any.
    pub(super) fn judge_creation(
        &self,
        outcome: &Result<String>,
        made: &[StoredDisk],
        earlier: &str,
        began: Instant,
    ) -> Verdict {
        require(4, made.len() <= 1, || format!("one name has several: {made:?}"))?;
        match outcome {
            Ok(id) => {
                require(1, earlier.is_empty() || earlier == id, || {
                    format!("{earlier} has become {id}")
                })?;
                let exists = made.iter().any(|disk| disk.id.eq_ignore_ascii_case(id));
                require(2, exists, || format!("OK with {id}, but there is {made:?}"))
            }
            Err(error) => {
                let forgotten = || format!("a final error, though {made:?} exists: {error:?}");
                require(2, is_retryable(error) || made.is_empty(), forgotten)?;
                self.judge_error(error, began)
            }
        }
    }

    pub(super) fn judge_attach(
        &self,
        outcome: &Result<Values>,
        id: &str,
        number: usize,
        began: Instant,
    ) -> Verdict {
        let (machine, has_ended) = (&self.machines[number], self.health.borrow()[number].has_ended);
        let context = match outcome {
            _ if has_ended => return Ok(()),
            Ok(context) => context,
            Err(error) => return self.judge_error(error, began),
        };
        let attached = self.stored(id).unwrap_or_default().attached;
        let is_there = attached.iter().any(|(node, slot)| {
            *node == machine.node_name && context.values().any(|value| value == slot)
        });
        require(2, is_there, || format!("OK with {context:?}, but {id} is at {attached:?}"))?;
        let is_in_transit = self.rig.cloud.is_in_transit(&id.to_lowercase(), machine);
        require(2, !is_in_transit, || format!("OK, but {id} is not fully attached"))
    }

    pub(super) fn judge_early_delete(&self, outcome: &Result<()>, id: &str) -> Verdict {
        let is_kept = outcome.is_err() && self.stored(id).is_some();
        require(3, is_kept, || format!("deleting {id}, which is in use, ends in {outcome:?}"))
    }

    /// Checks a step that returned OK.
    pub(super) fn judge_done(&self, stored: &Progress, step: Step) -> Verdict {
        let disk = self.stored(match step {
            Step::DeleteCopy => &stored.copy,
            Step::DeleteSnapshot => &stored.snapshot,
            _ => &stored.id,
        });
        let is_done = match (step, &disk) {
            (Step::Delete | Step::DeleteCopy | Step::DeleteSnapshot, disk) => disk.is_none(),
            (_, None) => false,
            (Step::Detach(_), Some(disk)) => disk.attached.is_empty(),
            (Step::Grow(gib), Some(disk)) => disk.gib >= gib,
            (Step::Modify(kind), Some(disk)) => disk.kind == self.target.kinds.1[kind],
            _ => true,
        };
        require(2, is_done, || format!("OK, but the cloud has {disk:?}"))
    }

    pub(super) fn judge_the_end(&self) -> Verdict {
        let left = self.rig.cloud.disks();
        require(4, left.is_empty(), || format!("after the last delete there is {left:?}"))
    }
}
