//! Security groups as flat lists of rules, and the calls that read and edit them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use aws_sdk_ec2::types as ec2;
use cloud_api::{Action, Change, Error, Impact, Part, Result, Tags};

use super::node_rules::Request;
use crate::account::Account;
use crate::api::{Apis, filter, from_ec2_tags, text};

const ALL: &str = "-1";
/// How many inbound rules a group holds, unless the account has had that raised.
pub(super) const DEFAULT_RULE_QUOTA: usize = 60;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Range(String),
    Group(String),
    PrefixList(String),
}

/// One inbound rule with one source. AWS reports rules merged by protocol and ports; splitting them
/// lets one source be revoked without touching the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rule {
    pub protocol: String,
    /// For ICMP, the type and the code.
    pub ports: Option<(i32, i32)>,
    pub source: Source,
}

/// Rules with their descriptions, which are not part of a rule's identity.
pub(super) type Rules = BTreeMap<Rule, String>;

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    pub id: String,
    pub name: String,
    pub tags: Tags,
    pub rules: Rules,
    /// Those of `rules` that may be absent, because the outcome of a write is not known.
    pub unsure: BTreeSet<Rule>,
    /// Those of `rules` that we wrote before the read, and that it does not show. Either the read
    /// is stale, or someone has removed them since.
    pub unlisted: BTreeSet<Rule>,
    /// The owner account of each cross-account group that a rule references. EC2 needs it to find
    /// the rule again.
    pub owners: BTreeMap<String, String>,
}

impl Group {
    /// Whether the rule is sure to be there.
    pub fn has(&self, rule: &Rule) -> bool {
        self.rules.contains_key(rule) && !self.unsure.contains(rule)
    }

    /// The rules of `wanted` to send again before `going` is revoked. Someone may have edited an
    /// unlisted rule into one of `going`, which is then all that keeps its port open.
    pub fn to_reassert(&self, wanted: &Rules, going: &Rules) -> Rules {
        let is_at_stake = |rule: &Rule| {
            let opens = |(port, _)| going.keys().any(|going| going.opens(port));
            self.unlisted.contains(rule) && !rule.is_icmp() && rule.ports.is_some_and(opens)
        };
        let rules = wanted.iter().filter(|(rule, _)| is_at_stake(rule));
        rules.map(|(rule, note)| (rule.clone(), note.clone())).collect()
    }
}

/// Rules to add (`Create`), give a new description (`Update`) or remove (`Delete`) in one group.
#[derive(Clone, Debug)]
pub(super) struct RuleEdit {
    pub action: Action,
    pub group: String,
    pub rules: Rules,
    /// For rules that other Services may share: the request that decides whether they are unused.
    pub request: Option<Arc<Request>>,
}

impl RuleEdit {
    pub fn new(action: Action, group: &str, rules: Rules) -> Self {
        Self { action, group: group.into(), rules, request: None }
    }

    pub fn fold(&self, groups: &mut Groups) {
        let Some(group) = groups.get_mut(&self.group).map(Arc::make_mut) else { return };
        group.unsure.retain(|rule| !self.rules.contains_key(rule));
        group.unlisted.retain(|rule| !self.rules.contains_key(rule));
        group.rules.retain(|rule, _| !self.rules.contains_key(rule));
        if self.action != Action::Delete {
            group.rules.extend(self.rules.clone());
        }
    }

    /// One change for each rule. `group` is the group's display name.
    pub fn changes(&self, group: &str) -> Vec<Change> {
        let change = |(rule, description): (&Rule, &String)| {
            let change =
                Change::new(self.action, "security group rule", format!("{rule} in {group}"));
            match self.action {
                Action::Update => change.field("Description", "", description),
                Action::Delete if !rule.is_icmp() => {
                    change.part(Part::Firewall).impact(Impact::InterruptsTraffic)
                }
                _ => change.part(Part::Firewall),
            }
        };
        self.rules.iter().map(change).collect()
    }
}

/// The security groups of the VPC, by ID.
pub(super) type Groups = BTreeMap<String, Arc<Group>>;

impl Rule {
    pub fn port(protocol: &str, port: i32, range: &str) -> Self {
        Self::new(protocol, port, Source::Range(range.into()))
    }

    pub fn new(protocol: &str, port: i32, source: Source) -> Self {
        Self { protocol: protocol.into(), ports: Some((port, port)), source }
    }

    /// The ICMP rule for path MTU discovery. `None` if the source has no known IP family.
    pub fn path_mtu(source: &Source) -> Option<Self> {
        let Source::Range(range) = source else { return None };
        let (protocol, message) =
            if range.contains(':') { ("icmpv6", (2, 0)) } else { ("icmp", (3, 4)) };
        Some(Self { protocol: protocol.into(), ports: Some(message), source: source.clone() })
    }

    fn is_icmp(&self) -> bool {
        self.protocol.starts_with("icmp")
    }

    /// Whether it lets traffic of this protocol reach the port.
    pub fn covers(&self, protocol: &str, port: i32) -> bool {
        (self.protocol == ALL || self.protocol == protocol) && self.opens(port)
    }

    pub fn all_from(group: &str) -> Self {
        Self { protocol: ALL.into(), ports: None, source: Source::Group(group.into()) }
    }

    /// Whether it lets TCP or UDP traffic reach the port.
    pub fn opens(&self, port: i32) -> bool {
        !self.is_icmp() && self.ports.is_none_or(|(from, to)| (from..=to).contains(&port))
    }

    /// The source group, if this rule allows all traffic from a security group.
    pub fn trusted_group(&self) -> Option<&String> {
        match &self.source {
            Source::Group(id) if self.protocol == ALL => Some(id),
            _ => None,
        }
    }

    fn permission(&self, description: &str, group: &Group) -> ec2::IpPermission {
        let note = (!description.is_empty()).then(|| description.to_owned());
        let permission = ec2::IpPermission::builder()
            .ip_protocol(&self.protocol)
            .set_from_port(self.ports.map(|ports| ports.0))
            .set_to_port(self.ports.map(|ports| ports.1));
        match &self.source {
            Source::Range(range) if range.contains(':') => permission.ipv6_ranges(
                ec2::Ipv6Range::builder().cidr_ipv6(range).set_description(note).build(),
            ),
            Source::Range(range) => permission
                .ip_ranges(ec2::IpRange::builder().cidr_ip(range).set_description(note).build()),
            Source::Group(id) => permission.user_id_group_pairs(
                ec2::UserIdGroupPair::builder()
                    .group_id(id)
                    .set_user_id(group.owners.get(id).cloned())
                    .set_description(note)
                    .build(),
            ),
            Source::PrefixList(id) => permission.prefix_list_ids(
                ec2::PrefixListId::builder().prefix_list_id(id).set_description(note).build(),
            ),
        }
        .build()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Source::Range(source) | Source::Group(source) | Source::PrefixList(source)) =
            &self.source;
        match (self.protocol.as_str(), self.ports) {
            (ALL, _) => write!(f, "all traffic"),
            (icmp, Some((kind, code))) if self.is_icmp() => write!(f, "{icmp} {kind}/{code}"),
            (protocol, Some((from, to))) if from == to => write!(f, "{protocol} {from}"),
            (protocol, Some((from, to))) => write!(f, "{protocol} {from}-{to}"),
            (protocol, None) => write!(f, "protocol {protocol}"),
        }?;
        write!(f, " from {source}")
    }
}

/// All groups of the VPC: a Node's only group, or a half-created one of ours, may lack the tag.
pub(super) async fn list(account: &Account) -> Result<Groups> {
    let read = account.apis.ec2.list(
        "DescribeSecurityGroups",
        |c, token| {
            let request =
                c.describe_security_groups().filters(filter("vpc-id", &[&account.site.vpc]));
            request.max_results(1000).set_next_token(token).send()
        },
        |page| (page.security_groups().iter().map(group).collect(), page.next_token),
    );
    Ok(read.await?.into_iter().map(|group| (group.id.clone(), Arc::new(group))).collect())
}

fn group(group: &ec2::SecurityGroup) -> Group {
    let mut rules = Rules::new();
    let mut owners = BTreeMap::new();
    for permission in group.ip_permissions() {
        let protocol = text(permission.ip_protocol());
        let ports = permission.from_port.zip(permission.to_port).filter(|_| protocol != ALL);
        let mut add = |source: fn(String) -> Source, id, description| {
            let rule = Rule { protocol: protocol.clone(), ports, source: source(text(id)) };
            rules.insert(rule, text(description));
        };
        for range in permission.ip_ranges() {
            add(Source::Range, range.cidr_ip(), range.description());
        }
        for range in permission.ipv6_ranges() {
            add(Source::Range, range.cidr_ipv6(), range.description());
        }
        for pair in permission.user_id_group_pairs() {
            add(Source::Group, pair.group_id(), pair.description());
            let is_foreign = |owner: &String| Some(owner) != group.owner_id.as_ref();
            owners.extend(pair.group_id.clone().zip(pair.user_id.clone().filter(is_foreign)));
        }
        for list in permission.prefix_list_ids() {
            add(Source::PrefixList, list.prefix_list_id(), list.description());
        }
    }
    let id = text(group.group_id());
    let name = text(group.group_name());
    Group { id, name, tags: from_ec2_tags(group.tags()), rules, owners, ..Group::default() }
}

/// Authorizes (`Create`), describes (`Update`) or revokes (`Delete`) the rules atomically.
pub(super) async fn edit(
    apis: &Apis,
    action: Action,
    group: &Group,
    rules: Vec<(Rule, String)>,
) -> Result<()> {
    let describes = action != Action::Delete;
    let permission =
        |(rule, note): &(Rule, String)| rule.permission(if describes { note } else { "" }, group);
    let permissions = || Some(rules.iter().map(permission).collect());
    let outcome = if action == Action::Create {
        let call = apis.ec2.call("AuthorizeSecurityGroupIngress", |c| {
            c.authorize_security_group_ingress()
                .group_id(&group.id)
                .set_ip_permissions(permissions())
                .send()
        });
        call.await.map(drop)
    } else if describes {
        let call = apis.ec2.call("UpdateSecurityGroupRuleDescriptionsIngress", |c| {
            c.update_security_group_rule_descriptions_ingress()
                .group_id(&group.id)
                .set_ip_permissions(permissions())
                .send()
        });
        call.await.map(drop)
    } else {
        let call = apis.ec2.call("RevokeSecurityGroupIngress", |c| {
            c.revoke_security_group_ingress()
                .group_id(&group.id)
                .set_ip_permissions(permissions())
                .send()
        });
        // In a default VPC, EC2 reports a missing rule in the reply and not as an error.
        call.await.and_then(|reply| match reply.unknown_ip_permissions() {
            [] => Ok(()),
            _ => {
                Err(Error::unready("a rule was not found").with_code("InvalidPermission.NotFound"))
            }
        })
    };
    outcome.map_err(|error| error.context(&group.id))
}
