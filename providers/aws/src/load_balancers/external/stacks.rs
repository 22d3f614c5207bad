//! Finds the load balancers and target groups of external Services, which only tags identify.

use std::collections::{BTreeMap, HashMap};

use cloud_api::{Error, Result, Uid};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::names;
use crate::account::Account;
use crate::api::text;
use crate::load_balancers::network::{self, Network, TargetGroup};
use crate::load_balancers::observe::TAGGED_PER_CALL;

/// What an external Service has to know of the other load balancers.
#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Neighbours {
    /// False if external Services are not served, or if the reads are denied.
    pub are_known: bool,
    /// The security groups of each, by ARN. Application load balancers count too.
    pub groups: BTreeMap<String, Vec<String>>,
    /// The stack tag (`namespace/name`) of each NLB, by name.
    pub stacks: BTreeMap<String, Option<String>>,
    /// The external NLBs that have no security group, by stack tag.
    pub without_groups: BTreeMap<String, Network>,
    /// The CIDR ranges of the VPC. They are read only if an internal NLB without a group needs
    /// them.
    pub vpc_ranges: Vec<String>,
}

#[derive(Clone)]
struct Entry {
    first_read: Instant,
    /// Whether the tags need no further read. Ours are set at creation, so a read with any has
    /// them.
    is_final: bool,
    stack: Option<String>,
    service_port: Option<i32>,
}

/// A cache of each resource's ownership tags, which never change and so are read once.
#[derive(Default)]
pub(in crate::load_balancers) struct StackTagCache(Mutex<HashMap<String, Entry>>);

impl StackTagCache {
    /// Fills in the stack of each listed resource. `groups` is [`Neighbours::groups`].
    pub async fn label(
        &self,
        account: &Account,
        balancers: &mut BTreeMap<String, Network>,
        target_groups: &mut [TargetGroup],
        groups: BTreeMap<String, Vec<String>>,
    ) -> Result<Neighbours> {
        // The tags hold no UID, and a cluster in another VPC may have our name.
        let here = balancers.values().filter(|lb| lb.vpc == account.site.vpc);
        let named = here.filter(|lb| !Uid::is_cloud_name(&lb.name));
        let may_be_external = |group: &&TargetGroup| {
            group.name.starts_with("k8s-")
                && !group.protocol.starts_with("HTTP")
                && group.balancer.as_deref().is_none_or(|name| !Uid::is_cloud_name(name))
        };
        let targets = target_groups.iter().filter(may_be_external).map(|group| &group.arn);
        let known = self.read(account, named.map(|lb| &lb.arn).chain(targets).collect()).await?;
        for lb in balancers.values_mut() {
            lb.stack = known.get(&lb.arn).and_then(|entry| entry.stack.clone());
        }
        for group in target_groups {
            if let Some(entry) = known.get(&group.arn) {
                group.stack.clone_from(&entry.stack);
                group.service_port = entry.service_port;
            }
        }
        let without_groups = balancers.values().filter(|lb| lb.groups.is_empty());
        let without_groups: BTreeMap<_, _> =
            without_groups.filter_map(|lb| Some((lb.stack.clone()?, lb.clone()))).collect();
        let vpc_ranges = if without_groups.values().any(|lb| lb.internal) {
            vpc_ranges(account).await?
        } else {
            Vec::new()
        };
        let stacks = balancers.values().map(|lb| (lb.name.clone(), lb.stack.clone())).collect();
        Ok(Neighbours { are_known: true, groups, stacks, without_groups, vpc_ranges })
    }

    async fn read(&self, account: &Account, arns: Vec<&String>) -> Result<HashMap<String, Entry>> {
        let mut known = self.0.lock().clone();
        let is_due = |arn: &&&String| known.get(**arn).is_none_or(|entry| !entry.is_final);
        let due: Vec<_> = arns.iter().filter(is_due).map(|arn| (*arn).clone()).collect();
        let began = Instant::now();
        let found = &Mutex::new(Vec::new());
        for some in due.chunks(TAGGED_PER_CALL) {
            // One deleted resource fails a whole call.
            let is_gone = |error: &Error| error.code().is_some_and(|it| it.ends_with("NotFound"));
            let read = |arns: Vec<String>| async move {
                network::tags(&account.apis, &arns).await.map(|tags| found.lock().extend(tags))
            };
            let outcomes = cloud_kit::bisect(some.to_vec(), read, is_gone).await;
            let mut errors = outcomes.into_iter().filter_map(|(_, outcome)| outcome.err());
            errors.find(|error| !is_gone(error)).map_or(Ok(()), Err)?;
        }
        for (arn, tags) in std::mem::take(&mut *found.lock()) {
            let first_read = known.get(&arn).map_or(began, |entry| entry.first_read);
            let entry = Entry {
                first_read,
                is_final: !tags.is_empty() || began > first_read + account.read_lag,
                stack: names::stack_of(&account.site, &tags).cloned(),
                service_port: names::service_port(&tags),
            };
            known.insert(arn, entry);
        }
        // Lists are eventually consistent, so a new resource is kept even if it is not listed.
        known.retain(|arn, it| arns.contains(&arn) || it.first_read.elapsed() < account.read_lag);
        self.0.lock().clone_from(&known);
        Ok(known)
    }
}

async fn vpc_ranges(account: &Account) -> Result<Vec<String>> {
    let call = account
        .apis
        .ec2
        .call("DescribeVpcs", |c| c.describe_vpcs().vpc_ids(&account.site.vpc).send());
    let mut ranges = Vec::new();
    for vpc in call.await?.vpcs() {
        let v4 = vpc
            .cidr_block_association_set()
            .iter()
            .map(|it| (it.cidr_block(), it.cidr_block_state()));
        let v6 = vpc.ipv6_cidr_block_association_set().iter();
        let v6 = v6.map(|it| (it.ipv6_cidr_block(), it.ipv6_cidr_block_state()));
        for (range, state) in v4.chain(v6) {
            let is_in_use =
                state.and_then(|it| it.state()).is_some_and(|it| it.as_str() == "associated");
            ranges.extend(is_in_use.then(|| text(range)));
        }
    }
    Ok(ranges)
}
