//! Evaluates IAM policies: actions, resource types, conditions on tags, and linked actions.

use std::collections::BTreeMap;

use serde_json::Value;

use super::account::{Account, REGION};
use super::ec2::like;
use super::query::{Query, Tags};

const ELB: &str = "elasticloadbalancing";

/// One thing that a request must be allowed to do.
pub(super) struct Permission {
    pub action: String,
    resource: String,
    /// The values of the condition keys.
    context: BTreeMap<String, String>,
}

/// A field that is one string or a list of them.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().map(|item| item.as_str().expect("the policy has a string here"))
}

fn matches(patterns: &Value, text: &str) -> bool {
    strings(patterns).any(|pattern| like(pattern.as_bytes(), text.as_bytes()))
}

impl Permission {
    fn new(action: &str, resource: &str) -> Self {
        Self { action: action.into(), resource: resource.into(), context: BTreeMap::new() }
    }

    fn with(mut self, key: &str, value: &str) -> Self {
        self.context.insert(key.into(), value.into());
        self
    }

    fn with_tags(self, prefix: &str, tags: &Tags) -> Self {
        tags.iter().fold(self, |all, (key, value)| all.with(&format!("{prefix}/{key}"), value))
    }

    fn meets(&self, operator: &str, key: &str, values: &Value) -> bool {
        let actual = self.context.get(key);
        match operator {
            "StringEquals" => actual.is_some_and(|actual| strings(values).any(|v| v == actual)),
            "StringLike" => actual.is_some_and(|actual| matches(values, actual)),
            "Null" => strings(values).any(|v| v == actual.is_none().to_string()),
            _ => panic!("the fake does not know the condition {operator}"),
        }
    }

    fn is_covered_by(&self, statement: &Value) -> bool {
        let mut conditions = statement["Condition"].as_object().into_iter().flatten();
        matches(&statement["Action"], &self.action)
            && matches(&statement["Resource"], &self.resource)
            && conditions.all(|(operator, keys)| {
                let mut keys = keys.as_object().into_iter().flatten();
                keys.all(|(key, values)| self.meets(operator, key, values))
            })
    }

    pub fn is_granted_by(&self, statements: &[Value]) -> bool {
        let any = |effect: &str| {
            statements.iter().any(|s| s["Effect"] == effect && self.is_covered_by(s))
        };
        any("Allow") && !any("Deny")
    }
}

fn arn(service: &str, kind: &str, id: &str) -> String {
    format!("arn:aws:{service}:{REGION}:123456789012:{kind}/{id}")
}

/// The ARN of what a parameter names.
fn arn_of(id: &str) -> String {
    let kind = match id.split_once('-').map(|(prefix, _)| prefix) {
        _ if id.starts_with("arn:") => return id.into(),
        Some("i") => "instance",
        Some("sg") => "security-group",
        Some("vol") => "volume",
        Some("snap") => "snapshot",
        Some("rtb") => "route-table",
        Some("eni") => "network-interface",
        _ => return arn(ELB, "loadbalancer", id),
    };
    arn("ec2", kind, id)
}

/// The kind of resource that the action makes.
fn made_by(action: &str) -> Option<&'static str> {
    Some(match action {
        "CreateSecurityGroup" => "security-group",
        "CreateVolume" | "CopyVolumes" => "volume",
        "CreateSnapshot" => "snapshot",
        "CreateLoadBalancer" => "loadbalancer",
        "CreateTargetGroup" => "targetgroup",
        "CreateListener" => "listener",
        _ => return None,
    })
}

/// The existing resources that the request acts on.
fn subjects(action: &str, q: &Query) -> Vec<String> {
    let names: &[_] = match action {
        "CreateLoadBalancer" | "CreateListener" => &[],
        "CreateRoute" | "DeleteRoute" => &["RouteTableId"],
        _ => &[
            "GroupId",
            "InstanceId",
            "NetworkInterfaceId",
            "VolumeId",
            "SourceVolumeId",
            "SnapshotId",
            "LoadBalancerName",
            "LoadBalancerArn",
            "TargetGroupArn",
            "ListenerArn",
        ],
    };
    let lists =
        ["ResourceId", "SourceSnapshotId", "ResourceArns.member", "LoadBalancerNames.member"];
    let single = names.iter().filter_map(|name| q.get(name).map(str::to_owned));
    single.chain(lists.iter().flat_map(|name| q.list(name))).collect()
}

impl Account {
    /// Every permission that a request needs, including actions that AWS takes on the caller's
    /// behalf.
    pub(super) fn permissions(&self, api: &str, action: &str, q: &Query) -> Vec<Permission> {
        let (service, tagging) = if api == "ec2" { (api, "CreateTags") } else { (ELB, "AddTags") };
        let name = format!("{service}:{action}");
        if action.starts_with("Describe") {
            return vec![Permission::new(&name, "*")];
        }
        let tags = ["TagSpecification.1.Tag", "Tags.member", "Tag"].map(|at| q.pairs(at)).concat();
        let on = |action: &str, resource: &str| {
            Permission::new(action, resource).with_tags("aws:RequestTag", &tags)
        };
        let mut needed = Vec::new();
        for id in subjects(action, q) {
            let held = self.tags_of(&id);
            let permission = on(&name, &arn_of(&id)).with_tags("aws:ResourceTag", &held);
            needed.push(permission.with_tags(&format!("{service}:ResourceTag"), &held));
        }
        if let Some(kind) = made_by(action) {
            let new = arn(service, kind, "new");
            needed.push(on(&name, &new));
            if !tags.is_empty() {
                let tagging = on(&format!("{service}:{tagging}"), &new);
                needed.push(tagging.with(&format!("{service}:CreateAction"), action));
            }
        }
        if action == "CreateLoadBalancer" && !self.has_elb_role {
            let role = Permission::new("iam:CreateServiceLinkedRole", "*");
            needed.push(role.with("iam:AWSServiceName", "elasticloadbalancing.amazonaws.com"));
            needed.push(Permission::new("ec2:DescribeAccountAttributes", "*"));
            needed.push(Permission::new("ec2:DescribeInternetGateways", "*"));
        }
        if needed.is_empty() {
            needed.push(Permission::new(&name, "*"));
        }
        needed
    }
}
