//! Reads one Service's resources, mostly from list calls that all Services share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cloud_api::{Cluster, Error, ErrorKind, Result, Service, Tags, Want, Warning};
use cloud_kit::{MergedWrite, SharedRead, Writer};
use futures::future::try_join_all;
use futures::try_join;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::classic::{self, Classic};
use super::external::{self, Neighbours, StackTagCache};
use super::groups::{self, Groups};
use super::network::{self, Network, TargetGroup};
use super::observed::{ObservedState, Uses};
use super::recent_writes::{Read, RecentWrites};
use super::spec::{Kind, Spec};
use super::subnets::{self, Subnet};
use crate::account::{Account, Site};
use crate::api::Tolerate;

pub(super) const TAGGED_PER_CALL: usize = 20;
/// The minimum time between two rounds of list calls, so that a burst of syncs shares them.
const SPACING: Duration = Duration::from_millis(250);

pub(super) struct Query {
    pub service: Arc<Service>,
    pub cluster: Arc<Cluster>,
    /// `None` if the settings need not be read.
    pub spec: Option<Arc<Spec>>,
    /// Only listings that began after this are recent enough.
    pub since: Instant,
}

struct Listings {
    classic: BTreeMap<String, Classic>,
    network: BTreeMap<String, Network>,
    target_groups: Vec<TargetGroup>,
    groups: Arc<Groups>,
    uses: Arc<BTreeMap<String, Uses>>,
    /// An error if IAM denies reading the tags that identify the external load balancers.
    neighbours: Result<Arc<Neighbours>>,
}

impl Listings {
    /// The Service's NLBs and their target groups. If it has both an `nlb` and an `external` one,
    /// that of its current type comes first, and the other's groups are included only for a
    /// deletion.
    fn network_of(&self, site: &Site, query: &Query, observed: &mut ObservedState) {
        let service = &*query.service;
        let stack = external::stack(&site.config, &query.cluster, service);
        let is_in_stack = |other: &Option<String>| other.is_some() && *other == stack;
        let tagged = self.network.values().find(|lb| is_in_stack(&lb.stack));
        let mut both = [self.network.get(&service.uid.cloud_name()), tagged];
        if external::is_selected(service) {
            both.reverse();
        }
        let mut both = both.into_iter().flatten().cloned();
        observed.network = both.next();
        observed.second_network = both.next();

        let is_free_or_ours = |group: &&TargetGroup| {
            let user = group.balancer.as_ref().and_then(|name| self.network.get(name));
            is_in_stack(&group.stack) && user.is_none_or(|lb| is_in_stack(&lb.stack))
        };
        observed.target_groups =
            network::of_service(site, &query.cluster, service, &self.target_groups);
        observed.target_groups.extend(self.target_groups.iter().filter(is_free_or_ours).cloned());
        if let Some(second) =
            observed.second_network.as_ref().filter(|_| service.want == Want::Present)
        {
            observed.target_groups.retain(|group| group.balancer.as_ref() != Some(&second.name));
        }
    }
}

pub(super) struct Observer {
    account: Arc<Account>,
    listings: SharedRead<Listings>,
    subnets: SharedRead<Vec<Subnet>>,
    stacks: StackTagCache,
    tags: Writer<String, Tags>,
    /// The user's tags as of each load balancer's last full sync. They are used if IAM denies
    /// reading the real tags.
    user_tags: Mutex<HashMap<String, Tags>>,
    warned_of_tags: AtomicBool,
}

impl Observer {
    pub fn new(account: Arc<Account>) -> Self {
        Self {
            account,
            listings: SharedRead::new(SPACING),
            subnets: SharedRead::new(SPACING),
            stacks: StackTagCache::default(),
            tags: Writer::default(),
            user_tags: Mutex::default(),
            warned_of_tags: AtomicBool::new(false),
        }
    }

    async fn list(&self) -> Result<Listings> {
        let account = &*self.account;
        let (classic, (mut network, attached), mut target_groups, groups) = try_join!(
            classic::list(&account.apis),
            network::list_all(&account.apis),
            network::list_target_groups(account),
            groups::list(account),
        )?;
        let mut neighbours = Ok(Arc::default());
        if account.site.config.serves_external {
            match self.stacks.label(account, &mut network, &mut target_groups, attached).await {
                Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
                labelled => neighbours = labelled.map(Arc::new),
            }
        }
        let mut uses = BTreeMap::<_, Uses>::new();
        for (name, lb) in &classic {
            uses.entry(name.clone()).or_default().groups.extend(lb.groups.iter().cloned());
        }
        for group in &target_groups {
            if let Some(name) = &group.balancer {
                uses.entry(name.clone()).or_default().add_probe(group);
            }
        }
        let groups = groups.into();
        let uses = uses.into();
        Ok(Listings { classic, network, target_groups, groups, uses, neighbours })
    }

    pub async fn read(&self, query: &Query, recent_writes: &RecentWrites) -> Result<Read> {
        let service = &*query.service;
        let name = query.service.uid.cloud_name();
        let is_wanted = service.want == Want::Present;
        let subnets = async {
            // The rules that other external Services want depend on their subnets.
            if !is_wanted && !self.account.site.config.serves_external {
                return Ok(Arc::default());
            }
            Ok(self.subnets.get(query.since, subnets::list(&self.account)).await?.value)
        };
        let mut read = Read {
            name: name.clone(),
            began: Instant::now(),
            observed: ObservedState::default(),
            uses: Arc::default(),
            tags_denied: false,
        };
        let (listings, subnets) =
            match try_join!(self.listings.get(query.since, self.list()), subnets) {
                // If another controller manages all load balancers, our role may not allow these
                // reads.
                Err(error)
                    if error.kind() == ErrorKind::Denied
                        && external::is_elsewhere(service, &self.account.site.config) =>
                {
                    return Ok(read);
                }
                both => both?,
            };
        let site = &self.account.site;
        let all = &listings.value;
        read.began = listings.began;
        read.uses = all.uses.clone();
        read.observed = ObservedState {
            classic: all.classic.get(&name).cloned(),
            neighbours: match &all.neighbours {
                Err(denied) if external::is_selected(service) => return Err(denied.clone()),
                neighbours => neighbours.clone().unwrap_or_default(),
            },
            groups: all.groups.clone(),
            subnets,
            ..ObservedState::default()
        };
        all.network_of(site, query, &mut read.observed);
        if !is_wanted {
            self.user_tags.lock().remove(&name);
        } else {
            let outcomes = recent_writes.outcomes(&read, &[]);
            self.read_parts(&mut read, &outcomes, query.spec.as_deref()).await?;
        }
        Ok(read)
    }

    /// Reads what the list calls do not return. `outcomes` include this process's writes, so a load
    /// balancer that it has just created needs no read.
    async fn read_parts(
        &self,
        read: &mut Read,
        outcomes: &[ObservedState],
        spec: Option<&Spec>,
    ) -> Result<()> {
        let Some(known) = outcomes.first() else { return Ok(()) };
        let apis = &self.account.apis;
        let existing = spec.and_then(|spec| match (spec.kind, &known.classic, &known.network) {
            (Kind::Classic, Some(_), _) if !known.is_new("CLB") => Some((spec, &read.name)),
            (Kind::Network, _, Some(lb)) if !known.is_new("NLB") => Some((spec, &lb.arn)),
            _ => None,
        });
        let settings = async {
            Ok(match existing {
                Some((spec, name)) if spec.kind == Kind::Classic => {
                    (Some(classic::attributes(apis, name).await?), Vec::new())
                }
                Some((spec, arn)) => {
                    let listeners = network::listeners(apis, arn, spec);
                    let both = try_join!(network::attributes(apis, arn), listeners)?;
                    (Some(both.0), both.1)
                }
                None => (None, Vec::new()),
            })
        };
        let tagged = existing.filter(|(spec, _)| !spec.user_tags.is_empty());
        let tags = async {
            let Some((spec, id)) = tagged else { return Ok(None) };
            self.tags.submit(&spec.kind.to_string(), id.clone(), self).await.if_permitted()
        };
        let groups: Vec<_> = known
            .target_groups
            .iter()
            .map(|group| self.target_group(group, outcomes, spec))
            .collect();
        let ((attributes, listeners), tags, groups) =
            try_join!(settings, tags, try_join_all(groups))?;
        read.tags_denied = tagged.is_some() && tags.is_none();
        read.observed.tags =
            tags.or_else(|| tagged.and(self.user_tags.lock().get(&read.name).cloned()));
        read.observed.attributes = attributes;
        let groups: BTreeMap<_, _> = groups.into_iter().map(|g| (g.arn.clone(), g)).collect();
        for listed in &mut read.observed.target_groups {
            *listed = groups.get(&listed.arn).unwrap_or(listed).clone();
        }
        read.observed.read_targets = groups.into();
        if let Some(lb) = &mut read.observed.network {
            lb.listeners = listeners;
        }
        Ok(())
    }

    /// Attributes are read if the Service sets some, or if a replacement may have to inherit them.
    async fn target_group(
        &self,
        group: &TargetGroup,
        outcomes: &[ObservedState],
        spec: Option<&Spec>,
    ) -> Result<TargetGroup> {
        let apis = &self.account.apis;
        let attributes = async {
            let read = network::target_attributes(apis, &group.arn);
            let is_obsolete =
                |g: &TargetGroup, spec: &Spec| !spec.listeners.iter().any(|l| g.serves(spec, l));
            match spec.filter(|spec| spec.kind == Kind::Network) {
                Some(spec) if !spec.target_attributes.is_empty() => read.await.map(Some),
                Some(spec)
                    if outcomes
                        .iter()
                        .flat_map(|observed| &observed.target_groups)
                        .any(|g| is_obsolete(g, spec)) =>
                {
                    read.await.if_permitted()
                }
                _ => Ok(None),
            }
        };
        let is_written = |observed: &ObservedState| observed.existence.contains_key(&group.name);
        match try_join!(network::targets(apis, group), attributes) {
            Ok((group, attributes)) => Ok(TargetGroup { attributes, ..group }),
            Err(error)
                if error.code() == Some("TargetGroupNotFound")
                    && outcomes.iter().any(is_written) =>
            {
                Ok(group.clone())
            }
            Err(error) => Err(error),
        }
    }

    pub fn note_tags(&self, name: &str, user_tags: &Tags) {
        self.user_tags.lock().insert(name.into(), user_tags.clone());
    }

    pub fn warn_of_tags(&self) -> Option<Warning> {
        let why = "elasticloadbalancing:DescribeTags is denied, so additional tags are written only \
                   when their annotation changes while the controller runs";
        let first = !self.warned_of_tags.swap(true, Ordering::Relaxed);
        first.then(|| Warning::new("PermissionMissing", why))
    }
}

/// Batches the tag reads of load balancers of one kind.
impl MergedWrite<String, Tags> for Observer {
    async fn write(&self, kind: &str, ids: &[String]) -> Result<Vec<Result<Tags>>> {
        let apis = &self.account.apis;
        let mut found = BTreeMap::new();
        for some in ids.chunks(TAGGED_PER_CALL) {
            if kind == Kind::Classic.to_string() {
                found.extend(classic::tags(apis, some).await?);
            } else {
                found.extend(network::tags(apis, some).await?);
            }
        }
        let silent = |id| Error::transient(format!("DescribeTags left {id} out"));
        Ok(ids.iter().map(|id| found.get(id).cloned().ok_or_else(|| silent(id))).collect())
    }

    fn is_refusal(&self, error: &Error) -> bool {
        error.code() == Some("LoadBalancerNotFound")
    }
}
