//! The writes that add: the security group's new entries, and the load balancers.

use cloud_api::Uid;

use super::merged_write::Target;
use super::{Entry, Round};
use crate::arm::Json;
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::plan::balancer::Stage;
use crate::load_balancers::plan::security_group::Stage as Security;
use crate::load_balancers::plan::{Merged, Side, frontend};

impl Round<'_> {
    /// Security rules come before the load balancing rules that they guard.
    pub(super) async fn make(&mut self, snapshot: &mut Snapshot) {
        let facts = self.facts(snapshot);
        let unplaced = self.uids(|task| {
            task.spec().is_some_and(|spec| {
                let unknown = |stack| frontend::wanted_address(facts, task, spec, stack).is_none();
                spec.access.deny_others && spec.stacks.iter().any(unknown)
            })
        });
        self.write(snapshot, Target::Balancer(Side::Internal, Stage::Reserve), unplaced).await;
        let open = Target::Security(Security::Open);
        let Merged { edit, changes, errors } = self.plan(snapshot, open, &self.uids(|_| true));
        let is_settled = edit.is_none() && errors.is_empty();
        let only_newcomers = errors.is_empty() && changes.keys().all(|uid| self.is_newcomer(uid));
        let group = snapshot.security_group.as_ref();
        let group = group.filter(|group| only_newcomers && !group.in_state("Failed"));
        let Some((edit, group)) = edit.zip(group).map(|(edit, group)| (edit, group.clone())) else {
            if !is_settled {
                self.write(snapshot, open, self.uids(|_| true)).await;
            }
            return self.serve(snapshot).await;
        };
        let cloud = self.cloud;
        let write = cloud.arm.commit(self.mode, group.id(), Some(&group), edit);
        match tokio::join!(write, self.serve(snapshot)).0 {
            Ok(written) => {
                snapshot.security_group = written;
                self.record(changes);
            }
            // The usual way finds out whose fault it was.
            Err(_) => self.write(snapshot, open, self.uids(|_| true)).await,
        }
    }

    /// Whether the Service is public, has no client yet and denies nobody. Azure's default rules
    /// keep it shut until it is admitted, so its two writes need no order.
    fn is_newcomer(&self, uid: &Uid) -> bool {
        self.entries.get(uid).is_some_and(|Entry { task, .. }| {
            task.spec().is_some_and(|spec| spec.side == Side::Public && !spec.access.deny_others)
                && self.former.get(&task.prefix).is_none_or(|former| former.ports.is_empty())
        })
    }

    async fn serve(&mut self, snapshot: &mut Snapshot) {
        for side in Side::BOTH {
            self.write(snapshot, Target::Balancer(side, Stage::Serve), self.uids(|_| true)).await;
        }
    }
}
