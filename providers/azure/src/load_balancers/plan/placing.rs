//! Chooses the load balancer for a Service.
//!
//! The choice is stored only in Azure: a Service stays where its frontend is, for as long as that
//! load balancer accepts it. Until a write has placed it, each plan chooses again.

use std::collections::BTreeMap;
use std::ops::Deref;

use cloud_api::{Error, Result};

use super::frontend;
use super::task::Task;
use super::view::View;
use crate::config::Entry;
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::spec::Spec;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::{Id, Name};

/// A spec, and the load balancer that is to serve it.
#[derive(Clone)]
pub(super) struct Placed<'a> {
    spec: &'a Spec,
    pub placement: Placement,
    /// The other load balancers that may have one of its addresses. An address can be on only one
    /// frontend, so these must release it first.
    pub old_holders: Vec<Placement>,
}

impl Deref for Placed<'_> {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        self.spec
    }
}

impl Placed<'_> {
    pub(super) fn pools(&self) -> PoolSet {
        PoolSet { placement: self.placement.clone(), local: self.local.clone() }
    }
}

/// Places the Services of one plan, counting those that it has already placed.
#[derive(Default)]
pub(super) struct Placer {
    /// By load balancer, how many rules the newly placed Services will add.
    coming: BTreeMap<Id, usize>,
    /// The load balancer chosen for each requested address or public IP.
    claims: BTreeMap<Name, Placement>,
}

impl Placer {
    /// The task's public IPs must have been chosen.
    pub(super) fn place<'a>(
        &mut self,
        view: &View,
        task: &Task,
        spec: &'a Spec,
    ) -> Result<Placed<'a>> {
        let side: Vec<_> = view.side(spec.internal).collect();
        if let [only] = side[..]
            && !view.config.has_several_balancers()
        {
            return Ok(Placed { spec, placement: only.clone(), old_holders: Vec::new() });
        }
        let has_address = |placement: &&Placement| {
            let mut versions = view.state.versions::<LoadBalancer>(&placement.id).into_iter();
            versions.any(|it| it.is_some_and(|it| !frontend::held(view, task, spec, it).is_empty()))
        };
        let mut holders: Vec<_> = side.iter().copied().filter(has_address).cloned().collect();
        let placement = self.choose(view, task, spec, &side, &holders)?;
        if !view.footprint(task.prefix()).is_on(&placement) {
            let rules = spec.listeners.len() * spec.stacks.len();
            *self.coming.entry(placement.id.clone()).or_default() += rules;
        }
        for address in requested(task, spec) {
            self.claims.entry(address).or_insert_with(|| placement.clone());
        }
        holders.retain(|holder| *holder != placement);
        Ok(Placed { spec, placement, old_holders: holders })
    }

    /// `side` are the public or the internal load balancers, and `holders` those of them that have
    /// one of the Service's addresses.
    fn choose(
        &self,
        view: &View,
        task: &Task,
        spec: &Spec,
        side: &[&Placement],
        holders: &[Placement],
    ) -> Result<Placement> {
        let footprint = view.footprint(task.prefix());
        let used: Vec<_> =
            view.placements.iter().filter(|it| footprint.is_on(it)).map(|it| it.entry).collect();
        let entries = eligible(view, task, spec, &used)?;
        let eligible = side.iter().copied().filter(|it| entries.contains(&it.entry));

        let claimed = || requested(task, spec).iter().find_map(|it| self.claims.get(it));
        if let Some(home) = holders.first().or_else(claimed).filter(|_| spec.pins_address()) {
            if !entries.contains(&home.entry) {
                return Err(Error::unready(format!(
                    "the address that it asks for is on the load balancer {}, whose selectors or \
                     allowServicePlacement do not let this Service on",
                    home.id.last()
                )));
            }
            return Ok(home.clone());
        }
        // The lowest rank wins, and on a tie the first in the config.
        let rank = |placement: &&Placement| {
            let balancer = view.balancer(placement);
            let present = balancer.map_or(0, |it| it.rules.iter().len());
            let rules = present + self.coming.get(&placement.id).copied().unwrap_or_default();
            let is_new_to = [
                !holders.contains(placement),
                !footprint.is_on(placement),
                !used.contains(&placement.entry),
            ];
            (is_new_to, rules, balancer.is_none())
        };
        eligible.min_by_key(rank).cloned().ok_or_else(|| {
            Error::unready("each load balancer that it matches has allowServicePlacement: false")
        })
    }
}

/// The public IPs or private addresses that the Service requests, which others may share.
fn requested(task: &Task, spec: &Spec) -> Vec<Name> {
    if !spec.pins_address() {
        return Vec::new();
    }
    let private = spec.stacks.iter().filter_map(|stack| stack.address).filter(|_| spec.internal);
    private.map(|ip| ip.to_string().into()).chain(task.public_ips.iter().cloned()).collect()
}

/// The config entries that the Service may be placed on. `used` are those that it is on now.
fn eligible(view: &View, task: &Task, spec: &Spec, used: &[usize]) -> Result<Vec<usize>> {
    let is = |index: &usize, test: fn(&Entry) -> bool| {
        view.config.balancers.get(*index).is_some_and(test)
    };
    let is_open = |index: &usize| used.contains(index) || is(index, |it| it.allows_placement);
    let open = spec.candidates.iter().filter(|candidate| is_open(&candidate.entry));
    let mut entries: Vec<_> = open.clone().map(|candidate| candidate.entry).collect();
    if !open.clone().all(|candidate| candidate.is_sure) {
        entries.retain(|index| used.contains(index));
        if entries.is_empty() {
            return Err(Error::unready(format!(
                "its load balancer depends on the labels of the Namespace {}, which are not \
                 known. Check that the controller may list and watch namespaces",
                task.service.namespace
            )));
        }
    } else if entries.iter().any(|index| is(index, Entry::selects_services)) {
        // An entry without selectors is for the Services that no selector matches.
        entries.retain(|index| is(index, Entry::selects_services));
    }
    Ok(entries)
}
