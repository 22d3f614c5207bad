//! Operations that block a write: other clients', stuck ones, and those of failed VMs.

use std::time::Duration;

use tokio::time::Instant;

use super::document::{Refused, top};
use super::manager::Manager;
use super::store::{Ending, Operation};
use super::{MockAzure, disks, machine_key, network_id};
use crate::cloud::Machine;
use crate::wire::Response;

/// With this tag, AKS lets the instances of a scale set be written together.
const COORDINATED: &str = "aks-managed-coordination";

impl Manager {
    /// The error response for a write that conflicts with a running operation.
    pub(super) fn conflict(&mut self, id: &str) -> Option<Response> {
        let id = id.to_lowercase();
        if id.contains("/virtualmachines/") {
            self.store.preempt(&id);
        }
        let (status, code) = if !self.store.is_busy(&id) {
            let set = top(&id);
            let serial = set.contains("/virtualmachinescalesets/")
                && self.store.find(&set)?["tags"][COORDINATED] != "true";
            let meets = |other: String| top(&other) == set && !self.store.is_stuck(&other);
            (serial && self.store.busy().any(meets)).then_some((409, "Conflict"))?
        } else if id.contains("/microsoft.network/") {
            (429, "RetryableErrorDueToAnotherOperation")
        } else if id.contains("/microsoft.storage/") {
            (409, "StorageAccountOperationInProgress")
        } else {
            (409, "AnotherOperationInProgress")
        };
        Some(Refused(status, code, format!("Another operation holds {id}.")).response())
    }

    /// Whether the write that was just stored fails. A forced detach still succeeds.
    pub(super) fn is_broken(&self, id: &str) -> bool {
        let mut disks = self.store.find(id).into_iter().flat_map(disks::data_disks);
        self.broken.contains(&id.to_lowercase())
            && !disks.any(|entry| entry["detachOption"] == "ForceDetach")
    }
}

impl MockAzure {
    /// Starts somebody else's operation on a network resource such as `loadBalancers/prod`, or on
    /// any resource by its ID. A write of a machine pre-empts it. Other writes are refused.
    pub fn hold(&self, name: &str, length: Duration) {
        let ends = Instant::now() + length;
        self.state().store.begin(Operation {
            resource: network_id(name),
            ends,
            ending: Ending::Stuck,
        });
    }

    /// Puts a machine in the state `Failed`, in which its later operations fail too.
    pub fn break_machine(&self, machine: &Machine) {
        let mut state = self.state();
        state.store.set_state(&machine_key(machine), "Failed");
        state.broken.insert(machine_key(machine));
    }

    /// Leaves a resource in the state `Failed`, until it is written again.
    pub fn set_failed(&self, name: &str) {
        self.state().store.set_state(&network_id(name), "Failed");
    }

    /// Changes a resource without validation, for example a field that no write can change.
    pub fn force(&self, name: &str, edit: impl FnOnce(&mut serde_json::Value)) {
        edit(self.state().store.edit(&network_id(name)).expect("the resource exists"));
    }

    /// Removes a resource without validation, for example a disk that a VM still lists.
    pub fn lose(&self, name: &str) {
        self.state().store.remove(&network_id(name));
    }
}
