//! Security groups as flat lists of rules, and the calls that read and edit them.

use std::collections::BTreeMap;
use std::fmt;

use aws_sdk_ec2::types as ec2;
use cloud_api::{Action, Change, Impact, Result, Tags};

use crate::account::Account;
use crate::api::{Apis, filter, from_ec2_tags, text};

const ALL: &str = "-1";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Range(String),
    Group(String),
    PrefixList(String),
}

/// One inbound rule with one source. AWS reports rules merged by protocol and ports; taken apart,
/// one source can be revoked without touching the others.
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
}

/// The groups of the VPC by ID.
pub(super) type Groups = BTreeMap<String, Group>;

impl Rule {
    pub fn port(protocol: &str, port: i32, range: &str) -> Self {
        let source = Source::Range(range.into());
        Self { protocol: protocol.into(), ports: Some((port, port)), source }
    }

    /// ICMP "fragmentation needed", without which large packets vanish.
    pub fn path_mtu(source: Source) -> Self {
        Self { protocol: "icmp".into(), ports: Some((3, 4)), source }
    }

    pub fn all_from(group: &str) -> Self {
        Self { protocol: ALL.into(), ports: None, source: Source::Group(group.into()) }
    }

    /// The group from which this rule admits everything, if it is such a rule.
    pub fn trusted_group(&self) -> Option<&String> {
        match &self.source {
            Source::Group(id) if self.protocol == ALL => Some(id),
            _ => None,
        }
    }

    fn permission(&self, description: &str) -> ec2::IpPermission {
        let note = (!description.is_empty()).then(|| description.to_owned());
        let permission = ec2::IpPermission::builder()
            .ip_protocol(&self.protocol)
            .set_from_port(self.ports.map(|ports| ports.0))
            .set_to_port(self.ports.map(|ports| ports.1));
        match &self.source {
            Source::Range(range) if range.contains(':') => {
                permission.ipv6_ranges(ec2::Ipv6Range::builder().cidr_ipv6(range).build())
            }
            Source::Range(range) => permission
                .ip_ranges(ec2::IpRange::builder().cidr_ip(range).set_description(note).build()),
            Source::Group(id) => permission.user_id_group_pairs(
                ec2::UserIdGroupPair::builder().group_id(id).set_description(note).build(),
            ),
            Source::PrefixList(id) => {
                permission.prefix_list_ids(ec2::PrefixListId::builder().prefix_list_id(id).build())
            }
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
            ("icmp", Some((kind, code))) => write!(f, "icmp {kind}/{code}"),
            (protocol, Some((from, to))) if from == to => write!(f, "{protocol} {from}"),
            (protocol, Some((from, to))) => write!(f, "{protocol} {from}-{to}"),
            (protocol, None) => write!(f, "protocol {protocol}"),
        }?;
        write!(f, " from {source}")
    }
}

/// One change for each of `rules`.
pub(super) fn changes(action: Action, group: &str, rules: &Rules) -> Vec<Change> {
    let change =
        |rule: &Rule| {
            let cuts = action == Action::Delete && rule.protocol != "icmp";
            Change::new(action, "security group rule", format!("{rule} in {group}"))
                .impact(if cuts { Impact::InterruptsTraffic } else { Impact::None })
        };
    rules.keys().map(change).collect()
}

/// All groups of the VPC: a Node's only group, and a half-made one of ours, may lack the tag.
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
    Ok(read.await?.into_iter().map(|group| (group.id.clone(), group)).collect())
}

fn group(group: &ec2::SecurityGroup) -> Group {
    let mut rules = Rules::new();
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
        }
        for list in permission.prefix_list_ids() {
            add(Source::PrefixList, list.prefix_list_id(), list.description());
        }
    }
    let (id, name) = (text(group.group_id()), text(group.group_name()));
    Group { id, name, tags: from_ec2_tags(group.tags()), rules }
}

pub(super) async fn authorize(apis: &Apis, group: &str, rules: &Rules) -> Result<()> {
    let call = apis.ec2.call("AuthorizeSecurityGroupIngress", |c| {
        let permissions = rules.iter().map(|(rule, description)| rule.permission(description));
        let request = c.authorize_security_group_ingress().group_id(group);
        request.set_ip_permissions(Some(permissions.collect())).send()
    });
    call.await.map(drop).map_err(|error| error.context(group))
}

pub(super) async fn revoke(apis: &Apis, group: &str, rules: &Rules) -> Result<()> {
    let call = apis.ec2.call("RevokeSecurityGroupIngress", |c| {
        let permissions = rules.keys().map(|rule| rule.permission(""));
        let request = c.revoke_security_group_ingress().group_id(group);
        request.set_ip_permissions(Some(permissions.collect())).send()
    });
    call.await.map(drop).map_err(|error| error.context(group))
}
