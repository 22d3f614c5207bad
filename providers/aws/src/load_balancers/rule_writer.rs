//! Writes security group rules. Concurrent edits of one group are batched into one call.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Error, ErrorKind, Result};
use cloud_kit::{MergedWrite, Observed, Writer};

use super::groups::{self, Group, RuleEdit, Rules};
use super::node_rules::balancer_of;
use super::recent_writes::{Read, RecentWrites};
use crate::account::Account;
use crate::api::may_have_worked;

/// A call that takes longer than this no longer blocks other Services' edits.
const SLOW_CALL: Duration = Duration::from_secs(1);

type Request = (Arc<Read>, Arc<RuleEdit>);

pub(super) struct RuleWriter(Writer<Request, ()>);

impl RuleWriter {
    pub fn new() -> Self {
        Self(Writer::default().with_patience(SLOW_CALL))
    }

    pub async fn submit(
        &self,
        account: &Account,
        recent_writes: &RecentWrites,
        read: &Arc<Read>,
        edit: RuleEdit,
    ) -> Result<()> {
        let group = edit.group.clone();
        self.0
            .submit(&group, (read.clone(), Arc::new(edit)), &Calls { account, recent_writes })
            .await
    }
}

struct Calls<'a> {
    account: &'a Account,
    recent_writes: &'a RecentWrites,
}

impl MergedWrite<Request, ()> for Calls<'_> {
    async fn write(&self, _group: &str, requests: &[Request]) -> Result<Vec<Result<()>>> {
        let mut answers = vec![Ok(()); requests.len()];
        for action in [Action::Create, Action::Update, Action::Delete] {
            let mut merged = Rules::new();
            let mut group = None;
            for ((read, edit), answer) in requests.iter().zip(&mut answers) {
                if edit.action == action {
                    *answer = self.still_needed(read, edit).map(|(observed, rules)| {
                        group = observed;
                        for (rule, description) in rules {
                            merged.entry(rule).or_insert(description);
                        }
                    });
                }
            }
            if let Some(group) = group.filter(|_| !merged.is_empty()) {
                self.send(action, &group, merged).await?;
            }
        }
        Ok(answers)
    }

    fn is_refusal(&self, error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Unready | ErrorKind::Denied)
            || error.code() == Some("InvalidGroup.NotFound")
    }
}

impl Calls<'_> {
    /// Rechecks an edit: since the plan, another Service may have written or come to need its
    /// rules.
    fn still_needed(&self, read: &Read, edit: &RuleEdit) -> Result<(Option<Arc<Group>>, Rules)> {
        let Some(observed) = self.recent_writes.outcomes(read, &[]).into_iter().next() else {
            return Ok((None, Rules::new()));
        };
        let Some(group) = observed.groups.get(&edit.group) else { return Ok((None, Rules::new())) };
        let mut rules = edit.rules.clone();
        if edit.action == Action::Create {
            let is_written = |rule: &groups::Rule| {
                let own = &self.recent_writes.rules;
                let key = (group.id.clone(), rule.clone());
                own.view(&key, None, read.began).settled().is_some()
                    && !own.ended_before(&key, read.began)
            };
            rules.retain(|rule, _| !is_written(rule));
        } else if edit.action == Action::Update {
            rules.retain(|rule, new| group.rules.get(rule).is_some_and(|old| old != new));
        } else if let Some(request) = &edit.request {
            let surplus = request.surplus(&self.account.site, group, &observed.others);
            rules.retain(|rule, _| surplus.contains_key(rule));
        } else {
            rules.retain(|rule, description| group.rules.get(rule) == Some(description));
        }
        for rule in rules.keys() {
            let key = (group.id.clone(), rule.clone());
            if let Observed::Writing { new, .. } =
                self.recent_writes.rules.view(&key, None, read.began)
                && new.is_some() == (edit.action == Action::Delete)
                && self.recent_writes.rules.is_under_way(&key)
            {
                let why = format!("a slow call is still writing {rule} in {}", group.id);
                return Err(Error::new(ErrorKind::Busy, why));
            }
        }
        Ok((Some(group.clone()), rules))
    }

    /// EC2 fails a whole call if one of its rules needs no change, so the batch is bisected.
    async fn send(&self, action: Action, group: &Group, rules: Rules) -> Result<()> {
        let is_done = |error: &Error| match error.code() {
            Some("InvalidPermission.Duplicate" | "InvalidPermission.NotFound") => true,
            code => action == Action::Delete && code == Some("InvalidGroup.NotFound"),
        };
        let stored = |description: &String| (action != Action::Delete).then(|| description.clone());
        let key = |rule: &groups::Rule| (group.id.clone(), rule.clone());
        let begin = |(rule, note)| (rule, self.recent_writes.rules.begin(key(rule), stored(note)));
        let mut pending: std::collections::BTreeMap<_, _> = rules.iter().map(begin).collect();
        let call = |some: Vec<_>| groups::edit(&self.account.apis, action, group, some);
        let mut outcomes =
            cloud_kit::bisect(rules.clone().into_iter().collect(), call, is_done).await;
        // One outcome means no bisection: the first call succeeded or failed for another reason.
        let doubtful = outcomes.len() > 1;
        let mut result = Ok(());
        for (some, outcome) in outcomes.drain(..) {
            let is_absent =
                outcome.as_ref().is_err_and(|e| e.code() == Some("InvalidPermission.NotFound"));
            if is_absent {
                let names = some.iter().filter_map(|(_, description)| balancer_of(description));
                names.for_each(|name| self.recent_writes.missed.record(name.into(), Some(())));
            }
            let outcome =
                outcome.or_else(|error| if is_done(&error) { Ok(()) } else { Err(error) });
            for (rule, description) in some {
                match (pending.remove(&rule), &outcome) {
                    (Some(write), Ok(())) => {
                        write.stored(stored(&description).filter(|_| !is_absent))
                    }
                    (Some(write), Err(error)) if !doubtful && !may_have_worked(error) => {
                        write.refused()
                    }
                    _ => {}
                }
            }
            result = result.and(outcome);
        }
        result
    }
}
