//! Which of the planned writes are safe now, and what each of AWS's refusals leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Action, Error, ErrorKind};

use super::groups::{DEFAULT_RULE_QUOTA, Groups};
use super::steps::{Plan, Planned, Stage, Write};
use super::{classic, network, own_group};

/// How long the interfaces of a deleted load balancer may hold its security group.
const GROUP_RELEASE: Duration = Duration::from_secs(600);
/// How long AWS may refuse a write because it has not caught up with the one before.
const CATCH_UP: Duration = Duration::from_secs(30);

/// What follows from a refusal, if not just the Service's failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    /// It passes by itself, and is a failure only if it lasts longer than this.
    Wait(Duration),
    /// The Service works without the write. It gets a Warning.
    Skip,
    /// A quota or a port is used up, and a removal that is planned for later may make room.
    Full,
}

/// The refusals in this sync, by [`Write::resource`].
pub(super) type Setbacks = BTreeMap<String, (Setback, Error)>;

/// `write` is `None` for a read.
pub(super) fn setback(write: Option<&Write>, error: &Error, read_lag: Duration) -> Option<Setback> {
    use own_group::Write::Delete;
    let code = error.code()?;
    let missing = code.ends_with("NotFound") || code == "InvalidSecurityGroup";
    let Some(write) = write else {
        return missing.then_some(Setback::Wait(read_lag + CATCH_UP));
    };
    Some(match (write, code) {
        (
            Write::Group(Delete { .. }) | Write::SharedGroup(Delete { .. }),
            "DependencyViolation",
        ) => Setback::Wait(GROUP_RELEASE),
        // The group exists, and only a read can tell its ID.
        (_, "InvalidGroup.Duplicate") => Setback::Wait(read_lag + CATCH_UP),
        (Write::Network(network::Write::DeleteTargetGroup(_)), "ResourceInUse") => {
            Setback::Wait(CATCH_UP)
        }
        (_, "RulesPerSecurityGroupLimitExceeded" | "TooManyTargets" | "TooManyListeners")
        | (Write::Classic(_), "DuplicateListener") => Setback::Full,
        (_, "CertificateNotFound") => return None,
        _ if missing => Setback::Wait(CATCH_UP),
        (Write::Network(network::Write::InheritAttributes(..)), _)
            if error.kind() == ErrorKind::Unready =>
        {
            Setback::Skip
        }
        _ => return None,
    })
}

/// The writes of the first stage that has any. One that was refused holds back all later stages,
/// but for a removal that makes room for it.
pub(super) fn safe_now(
    mut left: Vec<Planned>,
    setbacks: &Setbacks,
    groups: &Groups,
) -> Vec<Planned> {
    let setback =
        |planned: &Planned| setbacks.get(&planned.write.resource()).map(|(kind, _)| *kind);
    left.retain(|planned| setback(planned) != Some(Setback::Skip));
    let first = left.iter().map(|planned| planned.stage).min().unwrap_or(Stage::Tag);
    let mut now = Vec::new();
    for planned in left.iter().filter(|planned| planned.stage == first) {
        match setback(planned) {
            None => now.push(planned),
            Some(Setback::Full) => {
                let fits = fits_afterwards(&planned.write, &left, groups);
                now.extend(left.iter().filter(|it| fits && makes_room(&it.write, &planned.write)));
            }
            Some(_) => {}
        }
    }
    now.into_iter().filter(|planned| setback(planned).is_none()).cloned().collect()
}

/// One plan from those for each possible outcome of earlier writes. While one of them waits for
/// targets, the others take nothing away: it may be what the waiting one still relies on.
pub(super) fn merge(plans: Vec<Plan>) -> Plan {
    let waits = |plan: &Plan| plan.holds_listener || plan.holds_member;
    let any_waits = plans.iter().any(waits);
    let safe_part = |mut plan: Plan| {
        if any_waits && !waits(&plan) {
            plan.writes.retain(|planned| planned.stage < Stage::Leave);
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

/// The process before this one may have removed what reads still show. So before a write that
/// relies on the other paths of traffic, those are written again. `distrusted` is the plan for
/// [`Seen::distrust`](super::seen::Seen::distrust).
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
            // If a listener is as wanted already, this works, and it is not deleted to make room.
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

/// Old rules go first only if the new ones are sure to fit once all of those have gone.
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
        for (new, setback, expected) in [
            (60, None, vec![Stage::Admit]),
            (60, Some(Setback::Full), vec![Stage::Detach]),
            (61, Some(Setback::Full), vec![]),
            (60, Some(Setback::Wait(CATCH_UP)), vec![]),
            (60, Some(Setback::Skip), vec![Stage::Detach]),
        ] {
            let admit = edit(Stage::Admit, Action::Create, rules(100..100 + new));
            let refusal = |kind| (admit.write.resource(), (kind, Error::transient("refused")));
            let setbacks = setback.map(refusal).into_iter().collect();
            let left = vec![edit(Stage::Detach, Action::Delete, rules(0..40)), admit];

            let now = safe_now(left, &setbacks, &groups);

            let stages: Vec<_> = now.iter().map(|planned| planned.stage).collect();
            assert_eq!(stages, expected, "{new} rules after {setback:?}");
        }
    }
}
