//! Writes a shared resource once for many Services, and finds the one that Azure refuses.

use std::collections::BTreeMap;

use cloud_api::{Change, Error, Result, Uid};
use serde_json::Value;

use super::Round;
use crate::arm::{Edit, Halving, Json, MAX_REPLANS, is_about_content, is_stale};
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::plan::security_group::{self, Stage};
use crate::load_balancers::plan::{Merged, Side, balancer};

#[derive(Clone, Copy)]
pub(super) enum Target {
    Balancer(Side, balancer::Stage),
    Security(Stage),
}

impl Target {
    fn observed(self, snapshot: &Snapshot) -> Option<&Value> {
        match self {
            Self::Balancer(side, _) => snapshot.balancer(side),
            Self::Security(_) => snapshot.security_group.as_ref(),
        }
    }

    fn store(self, snapshot: &mut Snapshot, resource: Option<Value>) {
        match (self, resource) {
            (Self::Balancer(side, _), Some(resource)) => {
                drop(snapshot.balancers.insert(side, resource))
            }
            (Self::Balancer(side, _), None) => drop(snapshot.balancers.remove(&side)),
            (Self::Security(_), resource) => snapshot.security_group = resource,
        }
    }
}

impl Round<'_> {
    pub(super) async fn write(&mut self, snapshot: &mut Snapshot, target: Target, uids: Vec<Uid>) {
        let id = match target {
            Target::Balancer(side, _) => side.balancer_id(&self.cloud.config),
            Target::Security(_) => self.cloud.config.security_group_id.clone().unwrap_or_default(),
        };
        let (mut groups, mut replans) = (Halving::new(uids), 0);
        while let Some(group) = groups.next() {
            let Merged { edit, changes, errors } = self.plan(snapshot, target, &group);
            errors.into_iter().for_each(|(uid, error)| self.fail(&uid, error));
            let Some(edit) = edit else { continue };
            let writers: Vec<_> = changes.keys().cloned().collect();
            // A security entry may go only if no load balancing rule relies on it.
            if let (Target::Security(Stage::Close), Some(doubt)) = (target, self.doubt.clone()) {
                return writers.iter().for_each(|uid| self.fail(uid, doubt.clone()));
            }
            let Err(error) = self.commit(snapshot, target, &id, edit, &writers).await else {
                groups.passed();
                self.record(changes);
                continue;
            };
            let again = is_stale(&error) && replans < MAX_REPLANS;
            let text = error.to_string().to_lowercase();
            let named = |uid: &Uid| text.contains(&uid.cloud_name());
            // A failed operation changes the etag too.
            let reread = again || is_about_content(&error);
            let read = match reread {
                true => {
                    self.cloud.arm.get_settled(&id).await.map(|now| target.store(snapshot, now))
                }
                false => Err(error.clone()),
            };
            if read.is_err() && matches!(target, Target::Balancer(..)) {
                self.doubt = Some(error.clone());
            }
            if read.is_ok() && again {
                replans += 1;
                groups.repeat(group);
            } else if read.is_err() || !groups.split(&writers, named) {
                writers.iter().for_each(|uid| self.fail(uid, error.clone()));
            }
        }
    }

    /// The write that left a load balancer `Failed` may have been for a Service that has since
    /// turned to the other one. It does not depend on the outcome, and so is not held to it.
    pub(super) async fn mend_other_side(&self, snapshot: &Snapshot) {
        let sides = Vec::from_iter(self.tasks().iter().filter_map(|t| Some(t.spec()?.side)));
        for (side, balancer) in snapshot.balancers.iter().filter(|_| !sides.is_empty()) {
            if sides.contains(side)
                || !balancer.in_state("Failed")
                || balancer.is("sku/name", "Basic")
            {
                continue;
            }
            let again = Edit::PutAndForget(balancer.clone());
            let written = self.cloud.arm.commit(self.mode, balancer.id(), Some(balancer), again);
            if let Err(error) = written.await {
                tracing::warn!("a load balancer stays in the state Failed: {error}");
            }
        }
    }

    pub(super) fn record(&mut self, changes: BTreeMap<Uid, Vec<Change>>) {
        for (uid, changes) in changes {
            self.entries.entry(uid).and_modify(|entry| entry.job.changes.extend(changes));
        }
    }

    pub(super) fn plan(&self, snapshot: &Snapshot, target: Target, group: &[Uid]) -> Merged {
        let entries = group.iter().filter_map(|uid| self.entries.get(uid));
        let tasks: Vec<_> = entries.filter(|e| !e.job.is_abandoned()).map(|e| &e.task).collect();
        match target {
            _ if tasks.is_empty() => Merged::default(),
            Target::Balancer(side, stage) => {
                balancer::plan(self.facts(snapshot), side, stage, &tasks)
            }
            Target::Security(stage) => {
                security_group::plan(self.facts(snapshot), &self.former, stage, &tasks)
            }
        }
    }

    async fn commit(
        &mut self,
        snapshot: &mut Snapshot,
        target: Target,
        id: &str,
        edit: Edit,
        writers: &[Uid],
    ) -> Result<(), Error> {
        if let (Edit::Delete, Some(balancer)) = (&edit, target.observed(snapshot)) {
            self.empty_pools(balancer, writers).await?;
        }
        let written = self.cloud.arm.commit(self.mode, id, target.observed(snapshot), edit).await?;
        target.store(snapshot, written);
        Ok(())
    }
}
