//! Finds the load balancers and target groups of external Services, which only their tags tell.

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
    /// The security groups of each, by ARN. Application load balancers count too.
    pub groups: BTreeMap<String, Vec<String>>,
    /// The stack of each network load balancer, by name.
    pub stacks: BTreeMap<String, Option<String>>,
    /// The external ones that have no security group, by stack.
    pub bare: BTreeMap<String, Network>,
    /// The ranges of the VPC. They are read only if one of those needs them.
    pub vpc_ranges: Vec<String>,
}

#[derive(Clone)]
struct Entry {
    first_read: Instant,
    /// Tags come with their resource, so a read that shows any shows ours.
    is_final: bool,
    stack: Option<String>,
    service_port: Option<i32>,
}

/// The tags of each resource are read once. Those that say whose it is do not change.
#[derive(Default)]
pub(in crate::load_balancers) struct Stacks(Mutex<HashMap<String, Entry>>);

impl Stacks {
    /// Fills in the stack of each listed resource. `groups` is [`Neighbours::groups`].
    pub async fn label(
        &self,
        account: &Account,
        balancers: &mut BTreeMap<String, Network>,
        target_groups: &mut [TargetGroup],
        groups: BTreeMap<String, Vec<String>>,
    ) -> Result<Neighbours> {
        let named = balancers.values().filter(|lb| !Uid::is_cloud_name(&lb.name));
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
        let bare = balancers.values().filter(|lb| lb.groups.is_empty());
        let bare: BTreeMap<_, _> =
            bare.filter_map(|lb| Some((lb.stack.clone()?, lb.clone()))).collect();
        let vpc_ranges = if bare.values().any(|lb| lb.internal) {
            vpc_ranges(account).await?
        } else {
            Vec::new()
        };
        let stacks = balancers.values().map(|lb| (lb.name.clone(), lb.stack.clone())).collect();
        Ok(Neighbours { groups, stacks, bare, vpc_ranges })
    }

    async fn read(&self, account: &Account, arns: Vec<&String>) -> Result<HashMap<String, Entry>> {
        let mut known = self.0.lock().clone();
        let is_due = |arn: &&&String| known.get(**arn).is_none_or(|entry| !entry.is_final);
        let due: Vec<_> = arns.iter().filter(is_due).map(|arn| (*arn).clone()).collect();
        let began = Instant::now();
        let found = &Mutex::new(Vec::new());
        for some in due.chunks(TAGGED_PER_CALL) {
            // One resource that has gone fails a whole call.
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
        // A listing may go back in time, so a young resource is kept though it is not listed.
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
