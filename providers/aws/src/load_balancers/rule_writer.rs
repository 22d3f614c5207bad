//! Writes the rules of security groups. Edits of one group that wait together share a call.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Error, ErrorKind, Result};
use cloud_kit::{MergedWrite, Observed, Writer};

use super::groups::{self, Group, RuleEdit, Rules};
use super::memory::{Memory, Read};
use super::node_rules::balancer_of;
use crate::account::Account;
use crate::api::may_have_worked;

/// A call that takes longer than this holds up no other Service's edit.
const PATIENCE: Duration = Duration::from_secs(1);

type Request = (Arc<Read>, Arc<RuleEdit>);

pub(super) struct RuleWriter(Writer<Request, ()>);

impl RuleWriter {
    pub fn new() -> Self {
        Self(Writer::default().with_patience(PATIENCE))
    }

    pub async fn submit(
        &self,
        account: &Account,
        memory: &Memory,
        read: &Arc<Read>,
        edit: RuleEdit,
    ) -> Result<()> {
        let group = edit.group.clone();
        self.0.submit(&group, (read.clone(), Arc::new(edit)), &Calls { account, memory }).await
    }
}

struct Calls<'a> {
    account: &'a Account,
    memory: &'a Memory,
}

impl MergedWrite<Request, ()> for Calls<'_> {
    async fn write(&self, _group: &str, requests: &[Request]) -> Result<Vec<Result<()>>> {
        let mut answers = vec![Ok(()); requests.len()];
        for action in [Action::Create, Action::Update, Action::Delete] {
            let (mut merged, mut group) = (Rules::new(), None);
            for ((read, edit), answer) in requests.iter().zip(&mut answers) {
                if edit.action == action {
                    *answer = self.still_needed(read, edit).map(|(seen, rules)| {
                        group = seen;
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
    /// Another Service may have written the same rules, or come to need them, since the plan.
    fn still_needed(&self, read: &Read, edit: &RuleEdit) -> Result<(Option<Arc<Group>>, Rules)> {
        let Some(seen) = self.memory.outcomes(read, &[]).into_iter().next() else {
            return Ok((None, Rules::new()));
        };
        let Some(group) = seen.groups.get(&edit.group) else { return Ok((None, Rules::new())) };
        let mut rules = edit.rules.clone();
        if edit.action == Action::Create {
            let is_written = |rule: &groups::Rule| {
                let (own, key) = (&self.memory.rules, (group.id.clone(), rule.clone()));
                own.view(&key, None, read.began).settled().is_some()
                    && !own.ended_before(&key, read.began)
            };
            rules.retain(|rule, _| !is_written(rule));
        } else if edit.action == Action::Update {
            rules.retain(|rule, new| group.rules.get(rule).is_some_and(|old| old != new));
        } else if let Some(request) = &edit.request {
            let surplus = request.surplus(&self.account.site, group, &seen.others);
            rules.retain(|rule, _| surplus.contains_key(rule));
        } else {
            rules.retain(|rule, description| group.rules.get(rule) == Some(description));
        }
        for rule in rules.keys() {
            let key = (group.id.clone(), rule.clone());
            if let Observed::Writing { new, .. } = self.memory.rules.view(&key, None, read.began)
                && new.is_some() == (edit.action == Action::Delete)
                && self.memory.rules.is_under_way(&key)
            {
                let why = format!("a slow call is still writing {rule} in {}", group.id);
                return Err(Error::new(ErrorKind::Busy, why));
            }
        }
        Ok((Some(group.clone()), rules))
    }

    /// EC2 fails a whole call if one of its rules is as asked already. Halving gets the rest done.
    async fn send(&self, action: Action, group: &Group, rules: Rules) -> Result<()> {
        let is_done = |error: &Error| match error.code() {
            Some("InvalidPermission.Duplicate" | "InvalidPermission.NotFound") => true,
            code => action == Action::Delete && code == Some("InvalidGroup.NotFound"),
        };
        let stored = |description: &String| (action != Action::Delete).then(|| description.clone());
        let key = |rule: &groups::Rule| (group.id.clone(), rule.clone());
        let begin = |(rule, note)| (rule, self.memory.rules.begin(key(rule), stored(note)));
        let mut pending: std::collections::BTreeMap<_, _> = rules.iter().map(begin).collect();
        let call = |some: Vec<_>| groups::edit(&self.account.apis, action, group, some);
        let mut outcomes =
            cloud_kit::bisect(rules.clone().into_iter().collect(), call, is_done).await;
        // If the first call was refused for another reason, it is the only one.
        let doubtful = outcomes.len() > 1;
        let mut result = Ok(());
        for (some, outcome) in outcomes.drain(..) {
            let is_absent =
                outcome.as_ref().is_err_and(|e| e.code() == Some("InvalidPermission.NotFound"));
            if is_absent {
                let names = some.iter().filter_map(|(_, description)| balancer_of(description));
                names.for_each(|name| self.memory.missed.record(name.into(), Some(())));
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
