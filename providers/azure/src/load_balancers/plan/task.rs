//! A Service that is being synced: its goal, and how its own resources differ from that.

use std::collections::BTreeSet;

use cloud_api::{Error, Report, Result, Scope, Service, State, Uid, Want};
use cloud_kit::Pass;
use tokio::time::Instant;

use super::footprint::Path;
use super::placing::{Placed, Placer};
use super::rule::Route;
use super::view::View;
use super::{balancer, frontend, moving, order, public_ip};
use crate::load_balancers::Wanted;
use crate::load_balancers::placement::Placement;
use crate::load_balancers::spec::Spec;
use crate::resource::network::PublicIp;
use crate::resource::{Id, Name};

#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    Serve(&'a Spec),
    /// All its resources are deleted.
    Delete,
    /// It is removed because a public IP must be recreated, and is served again once that is
    /// deleted.
    Recreate,
    /// Its settings stay, and only its members are synced.
    MembersOnly,
}

pub(super) struct Task<'a> {
    pub service: &'a Service,
    pub wanted: &'a Wanted,
    pub scope: Scope,
    pub since: Instant,
    pub goal: Goal<'a>,
    /// Its load balancer, once that has been chosen.
    placed: Option<Placed<'a>>,
    /// The error that limits it to [`Goal::MembersOnly`].
    pub error: Option<Error>,
    /// Whether a write for it has failed.
    pub has_failed: bool,
    /// The public IPs that it is to keep, in the order of its stacks.
    pub public_ips: Vec<Id>,
    /// The public IPs that it owns, whether it keeps them or not.
    pub held_ips: BTreeSet<Id>,
    /// Its own addresses where they are certain, in the order of its stacks.
    pub addresses: Vec<Option<String>>,
    /// The paths that its spec asks for.
    pub paths: Vec<Path>,
    /// What is left to do on each version of each load balancer.
    pub diffs: Vec<(Placement, balancer::Diff)>,
}

impl<'a> Task<'a> {
    pub(super) fn new(due: &'a cloud_kit::Task<Wanted>, pass: &Pass<Wanted>) -> Self {
        let has_failed = pass.has_failed(&due.service.uid);
        let (goal, error) = match (due.service.want, &due.wanted.spec) {
            _ if due.scope == Scope::Members || has_failed => (Goal::MembersOnly, None),
            (Want::Absent, _) => (Goal::Delete, None),
            (_, Ok(spec)) => (Goal::Serve(spec), None),
            (_, Err(error)) => (Goal::MembersOnly, Some(error.clone())),
        };
        Self {
            service: &due.service,
            wanted: &due.wanted,
            scope: due.scope,
            since: due.since,
            goal,
            placed: None,
            error,
            has_failed,
            public_ips: Vec::new(),
            held_ips: BTreeSet::new(),
            addresses: Vec::new(),
            paths: Vec::new(),
            diffs: Vec::new(),
        }
    }

    /// Computes the diffs. On any error the Service keeps its current settings.
    pub(super) fn examine(&mut self, view: &View, placer: &mut Placer) {
        if !self.is_members_only()
            && let Err(error) = self.compare(view, placer)
        {
            self.goal = Goal::MembersOnly;
            self.error = Some(error);
            self.placed = None;
            self.paths.clear();
            self.diffs.clear();
        }
    }

    fn compare(&mut self, view: &View, placer: &mut Placer) -> Result<()> {
        self.held_ips = public_ip::held(view, self);
        for id in &view.footprint(self.prefix()).attached_ips {
            view.state.check_read(id, self.since)?;
        }
        if let Some(spec) = self.asked() {
            if !spec.access.is_empty() && view.nsg().is_none() {
                let id = view.config.security_group_id.as_deref();
                let id = id.unwrap_or("(securityGroupName is not set)");
                return Err(Error::unready(format!(
                    "the network security group {id} does not exist"
                )));
            }
            self.public_ips = public_ip::choose_all(view, self, spec)?;
            let placed = placer.place(view, self, spec)?;
            order::check_without_nodes(view, self, &placed)?;
            let outdated = public_ip::outdated(view, self, spec)?;
            if outdated.is_empty() {
                self.add_paths(view, &placed);
                self.placed = Some(placed);
            } else {
                self.public_ips.retain(|id| !outdated.contains(id));
                self.goal = Goal::Recreate;
            }
        }
        for placement in &view.placements {
            for version in view.state.versions(&placement.id) {
                let diff = balancer::Diff::new(view, self, placement, version)?;
                self.diffs.extend((!diff.is_empty()).then(|| (placement.clone(), diff)));
            }
        }
        self.spec().map_or(Ok(()), |spec| moving::check_address_release(view, self, spec))
    }

    fn add_paths(&mut self, view: &View, spec: &Placed) {
        for (index, stack) in spec.stacks.iter().enumerate() {
            let address = match self.public_ips.get(index) {
                // A public IP that is being deleted will be recreated with another address.
                Some(id) => view.state.newest::<PublicIp>(id).and(view.public_ip_address(id)),
                None => frontend::private_address(view, self, spec, stack),
            };
            self.paths.extend(spec.listeners.iter().map(|listener| Path {
                placement: spec.placement.clone(),
                local: spec.local.clone(),
                address: address.clone(),
                route: Route::wanted(spec, stack, listener),
            }));
            self.addresses.push(address);
        }
    }

    pub(super) fn uid(&self) -> &'a Uid {
        &self.service.uid
    }

    pub(super) fn prefix(&self) -> &'a Name {
        &self.wanted.prefix
    }

    /// The spec that is to be served, with its load balancer. `None` until it has been examined.
    pub(super) fn spec(&self) -> Option<&Placed<'a>> {
        self.placed.as_ref()
    }

    /// The spec that is to be served, whether or not a load balancer has been chosen.
    pub(super) fn asked(&self) -> Option<&'a Spec> {
        match self.goal {
            Goal::Serve(spec) => Some(spec),
            _ => None,
        }
    }

    pub(super) fn is_served_on(&self, placement: &Placement) -> bool {
        self.spec().is_some_and(|spec| spec.placement == *placement)
    }

    pub(super) fn leaves(&self) -> bool {
        matches!(self.goal, Goal::Delete | Goal::Recreate)
    }

    pub(super) fn is_members_only(&self) -> bool {
        matches!(self.goal, Goal::MembersOnly)
    }

    /// Whether it has no address in its status yet, and so no clients.
    pub(super) fn is_new(&self) -> bool {
        self.service.ingress.is_empty() && !self.leaves() && self.scope == Scope::Everything
    }

    pub(super) fn wants(&self, path: &Path) -> bool {
        path.address.is_some() && self.paths.contains(path)
    }

    pub(super) fn report(&self, state: Result<State>) -> Report {
        let mut report = Report::new(state);
        if self.scope == Scope::Everything && self.service.want == Want::Present {
            report.warnings.clone_from(&self.wanted.warnings);
        }
        report
    }
}
