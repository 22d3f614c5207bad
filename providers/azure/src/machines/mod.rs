//! The VMs behind Nodes, read in batches.

mod id;
mod locate;

use std::sync::Arc;

use cloud_api::{Error, Lookup, Node, Result};

pub(crate) use self::id::{MachineId, SCALE_SETS};
pub(crate) use self::locate::{
    GROUP_LABEL, MANAGED_LABEL, by_provider_id, is_opted_out, is_unmanaged, locate,
};
use crate::Cloud;
use crate::config::region;
use crate::resource::Resource;
use crate::resource::vm::Vm;

/// A VM's ID, with the details that the caller selected.
pub(crate) struct Machine<T> {
    pub id: MachineId,
    pub details: T,
}

/// The machines that were found.
pub(crate) fn found<T>(
    answers: &[Result<Lookup<Machine<T>>>],
) -> impl Iterator<Item = &Machine<T>> {
    answers.iter().filter_map(|answer| match answer {
        Ok(Lookup::Found(machine)) => Some(machine),
        _ => None,
    })
}

/// Applies `next` to the VM of a lookup result, if one was found.
pub(crate) fn and_then<M, T>(
    answer: &Result<Lookup<M>>,
    next: impl FnOnce(&M) -> Result<T>,
) -> Result<Lookup<T>> {
    match answer.as_ref().map_err(Error::clone)? {
        Lookup::Found(machine) => next(machine).map(Lookup::Found),
        Lookup::Gone => Ok(Lookup::Gone),
        Lookup::Unmanaged => Ok(Lookup::Unmanaged),
    }
}

impl Cloud {
    /// The VM of each Node, reduced with `keep`. Details may come from a stale list, but `Gone` is
    /// always confirmed.
    pub(crate) async fn machines<T: Clone>(
        &self,
        nodes: &[Arc<Node>],
        keep: impl Fn(Resource<Vm>) -> T,
    ) -> Vec<Result<Lookup<Machine<T>>>> {
        let ids = locate(self, nodes).await;
        let wanted: Vec<_> = ids.iter().flatten().flatten().map(MachineId::id).collect();
        let ours = &self.config.location;
        let if_local = |vm: Resource<Vm>| match region(vm.location.as_deref().unwrap_or_default()) {
            theirs if theirs == *ours => Ok(keep(vm)),
            theirs => Err(format!("{} is in {theirs}, and the cluster in {ours}", vm.name)),
        };
        let fetched = self.arm.get_many(wanted, if_local).await;
        let answer = |id: Result<Option<MachineId>>| {
            let Some(id) = id? else { return Ok(Lookup::Unmanaged) };
            let Some(details) = fetched.get(&id.id())? else { return Ok(Lookup::Gone) };
            Ok(Lookup::Found(Machine { id, details: details.clone().map_err(Error::invalid)? }))
        };
        ids.into_iter().map(answer).collect()
    }
}
