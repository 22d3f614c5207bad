//! Which of the planned writes are safe now, and how each AWS error is handled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Action, Error, ErrorKind};

use super::groups::{DEFAULT_RULE_QUOTA, Groups};
use super::steps::{Plan, Planned, Stage, Write};
use super::{classic, network, own_group};

/// How long the ENIs of a deleted load balancer may still use its security group.
const GROUP_RELEASE: Duration = Duration::from_secs(600);
/// How long AWS may reject a write because the previous one has not propagated yet.
const CATCH_UP: Duration = Duration::from_secs(30);

/// How an AWS error is handled, if it does not simply fail the Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    /// It is temporary, and fails the Service only if it lasts longer than this.
    Wait(Duration),
    /// The Service works without the write. It gets a Warning.
    Skip,
    /// A quota or a port is used up, and a removal that is planned for a later stage may free it.
    Full,
}

/// The rejected calls of this sync, by [`Write::resource`].
pub(super) type Rejections = BTreeMap<String, (Rejection, Error)>;

/// `write` is `None` for a read.
pub(super) fn rejection(
    write: Option<&Write>,
    error: &Error,
    read_lag: Duration,
) -> Option<Rejection> {
    use own_group::Write::Delete;
    let code = error.code()?;
    let missing = code.ends_with("NotFound") || code == "InvalidSecurityGroup";
    let Some(write) = write else {
        return missing.then_some(Rejection::Wait(read_lag + CATCH_UP));
    };
    Some(match (write, code) {
        (
            Write::Group(Delete { .. }) | Write::SharedGroup(Delete { .. }),
            "DependencyViolation",
        ) => Rejection::Wait(GROUP_RELEASE),
        // The group exists, and only a read can tell its ID.
        (_, "InvalidGroup.Duplicate") => Rejection::Wait(read_lag + CATCH_UP),
        (Write::Network(network::Write::DeleteTargetGroup(_)), "ResourceInUse") => {
            Rejection::Wait(CATCH_UP)
        }
        (_, "RulesPerSecurityGroupLimitExceeded" | "TooManyTargets" | "TooManyListeners")
        | (Write::Classic(_), "DuplicateListener") => Rejection::Full,
        (_, "CertificateNotFound") => return None,
        _ if missing => Rejection::Wait(CATCH_UP),
        (Write::Network(network::Write::InheritAttributes(..)), _)
            if error.kind() == ErrorKind::Unready =>
        {
            Rejection::Skip
        }
        _ => return None,
    })
}

/// The writes of the first stage that has any. A rejected write blocks all later stages, except a
/// removal that makes room for it.
pub(super) fn safe_now(
    mut left: Vec<Planned>,
    rejections: &Rejections,
    groups: &Groups,
) -> Vec<Planned> {
    let rejection =
        |planned: &Planned| rejections.get(&planned.write.resource()).map(|(kind, _)| *kind);
    left.retain(|planned| rejection(planned) != Some(Rejection::Skip));
    let first = left.iter().map(|planned| planned.stage).min().unwrap_or(Stage::Tag);
    let mut now = Vec::new();
    for planned in left.iter().filter(|planned| planned.stage == first) {
        match rejection(planned) {
            None => now.push(planned),
            Some(Rejection::Full) => {
                let fits = fits_afterwards(&planned.write, &left, groups);
                now.extend(left.iter().filter(|it| fits && makes_room(&it.write, &planned.write)));
            }
            Some(_) => {}
        }
    }
    now.into_iter().filter(|planned| rejection(planned).is_none()).cloned().collect()
}

/// Merges the plans for each possible outcome of earlier writes. While one of them waits for
/// targets, the others remove nothing: the waiting one may still rely on it.
pub(super) fn merge(plans: Vec<Plan>) -> Plan {
    let waits = |plan: &Plan| plan.holds_listener || plan.holds_member;
    let any_waits = plans.iter().any(waits);
    let safe_part = |mut plan: Plan| {
        if any_waits && !waits(&plan) {
            plan.writes.retain(|planned| planned.stage < Stage::Deregister);
        }
        plan
    };
    let merged = plans.into_iter().map(safe_part).reduce(|mut all, plan| {
        all.writes.extend(plan.writes);
        all.holds_listener |= plan.holds_listener;
        all.holds_member |= plan.holds_member;
        all
    });
    merged.unwrap_or_default()
}

/// The previous process may have removed something that stale reads still show. So before a write
/// that relies on the other traffic paths, those are written again. `distrusted` is the plan for
/// [`ObservedState::distrust`](super::observed::ObservedState::distrust).
pub(super) fn reassert(left: &mut Vec<Planned>, distrusted: impl FnOnce() -> Vec<Planned>) {
    use network::Write::{ModifyListener, Register};
    let relies =
        |write: &Write| is_removal(write) || matches!(write, Write::Network(ModifyListener { .. }));
    if !left.iter().any(|planned| relies(&planned.write)) {
        return;
    }
    for Planned { stage, write, .. } in distrusted() {
        let stage = match &write {
            Write::Rules(edit) if edit.action == Action::Create => stage,
            Write::Classic(classic::Write::Register(_)) | Write::Network(Register(..)) => stage,
            Write::Network(ModifyListener { new, old_target }) if new.target == *old_target => {
                stage
            }
            // Creating an identical listener succeeds, so it need not be deleted first.
            Write::Classic(classic::Write::Listen(_)) => Stage::Reassert,
            _ => continue,
        };
        left.push(Planned { stage, write, changes: Vec::new() });
    }
}

/// Whether the write takes away a rule, a member or a listener.
pub(super) fn is_removal(write: &Write) -> bool {
    use network::Write::{Deregister, Unlisten};
    match write {
        Write::Rules(edit) => edit.action == Action::Delete,
        Write::Classic(write) => {
            matches!(write, classic::Write::Unlisten(_) | classic::Write::Deregister(_))
        }
        _ => matches!(write, Write::Network(Deregister(..) | Unlisten(_))),
    }
}

/// Old rules are removed first only if the new ones are then certain to fit.
fn fits_afterwards(refused: &Write, left: &[Planned], groups: &Groups) -> bool {
    let Write::Rules(new) = refused else { return true };
    let mut going = BTreeSet::new();
    for planned in left.iter().filter(|planned| makes_room(&planned.write, refused)) {
        if let Write::Rules(old) = &planned.write {
            going.extend(old.rules.keys());
        }
    }
    let held = groups.get(&new.group).map_or(0, |group| group.rules.len());
    held + new.rules.len() <= held.max(DEFAULT_RULE_QUOTA) + going.len()
}

fn makes_room(removal: &Write, refused: &Write) -> bool {
    use network::Write::{Deregister, Listen, Register, Unlisten};
    match (removal, refused) {
        (Write::Rules(old), Write::Rules(new)) => {
            old.action == Action::Delete && old.group == new.group
        }
        (Write::Network(Deregister(old, _)), Write::Network(Register(new, _))) => old == new,
        (Write::Network(Unlisten(_)), Write::Network(Listen(..))) => true,
        (
            Write::Classic(classic::Write::Unlisten(_)),
            Write::Classic(classic::Write::Listen(_)),
        ) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::load_balancers::groups::{Group, Rule, RuleEdit, Rules};

    fn rules(ports: std::ops::Range<i32>) -> Rules {
        ports.map(|port| (Rule::port("tcp", port, "0.0.0.0/0"), String::new())).collect()
    }

    #[test]
    fn old_rules_go_before_the_new_only_if_the_group_is_full_and_that_makes_room() {
        let group = Group { rules: rules(0..40), ..Group::default() };
        let groups = Groups::from([("sg-1".into(), Arc::new(group))]);
        let edit = |stage, action, rules| Planned {
            stage,
            write: Write::Rules(RuleEdit::new(action, "sg-1", rules)),
            changes: Vec::new(),
        };
        for (new, rejection, expected) in [
            (60, None, vec![Stage::AllowSources]),
            (60, Some(Rejection::Full), vec![Stage::Detach]),
            (61, Some(Rejection::Full), vec![]),
            (60, Some(Rejection::Wait(CATCH_UP)), vec![]),
            (60, Some(Rejection::Skip), vec![Stage::Detach]),
        ] {
            let admit = edit(Stage::AllowSources, Action::Create, rules(100..100 + new));
            let refusal = |kind| (admit.write.resource(), (kind, Error::transient("refused")));
            let rejections = rejection.map(refusal).into_iter().collect();
            let left = vec![edit(Stage::Detach, Action::Delete, rules(0..40)), admit];

            let now = safe_now(left, &rejections, &groups);

            let stages: Vec<_> = now.iter().map(|planned| planned.stage).collect();
            assert_eq!(stages, expected, "{new} rules after {rejection:?}");
        }
    }
}
