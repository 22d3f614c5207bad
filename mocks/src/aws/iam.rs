//! Caller identity and permissions: signatures, STS, and the policy that existing clusters have.

use serde_json::{Value, json};

use super::MockAws;
use super::fake::FakeAws;
use super::query::{Answer, Problem, Query, require};
use crate::wire::Request;

const PUBLISHED_EC2: &str = "DescribeInstances DescribeInstanceTopology DescribeAvailabilityZones
    DescribeSubnets DescribeRouteTables DescribeSecurityGroups CreateSecurityGroup
    DeleteSecurityGroup CreateRoute DeleteRoute AuthorizeSecurityGroupIngress
    RevokeSecurityGroupIngress CreateTags ModifyInstanceAttribute";

const PUBLISHED_ELB: &str = "CreateLoadBalancer DeleteLoadBalancer CreateLoadBalancerListeners
    DeleteLoadBalancerListeners CreateListener DeleteListener CreateTargetGroup DeleteTargetGroup
    DescribeLoadBalancers DescribeLoadBalancerAttributes DescribeLoadBalancerPolicies
    DescribeListeners DescribeTargetGroups DescribeTargetHealth ModifyLoadBalancerAttributes
    ModifyListener ModifyTargetGroup RegisterTargets DeregisterTargets AddTags SetSecurityGroups
    ApplySecurityGroupsToLoadBalancer AttachLoadBalancerToSubnets DetachLoadBalancerFromSubnets
    ConfigureHealthCheck CreateLoadBalancerPolicy SetLoadBalancerPoliciesForBackendServer
    SetLoadBalancerPoliciesOfListener RegisterInstancesWithLoadBalancer
    DeregisterInstancesFromLoadBalancer";

fn published() -> impl Iterator<Item = String> {
    let lists = [("ec2", PUBLISHED_EC2), ("elasticloadbalancing", PUBLISHED_ELB)];
    lists.into_iter().flat_map(|(service, actions)| {
        actions.split_whitespace().map(move |action| format!("{service}:{action}"))
    })
}

fn allow(actions: impl IntoIterator<Item = String>, condition: Value) -> Value {
    let actions: Vec<_> = actions.into_iter().collect();
    json!({"Effect": "Allow", "Action": actions, "Resource": "*", "Condition": condition})
}

fn statements(document: &str) -> Vec<Value> {
    let document: Value = serde_json::from_str(document).unwrap();
    document["Statement"].as_array().unwrap().clone()
}

/// The policies that we ship for the controller and for the EBS driver.
pub(super) fn our_policies() -> Vec<Value> {
    let controller = include_str!("../../../deploy/aws/iam-policy.json");
    let driver = include_str!("../../../deploy/aws/ebs-policy.json");
    [statements(controller), statements(driver)].concat()
}

fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

/// The key, the region and the service of a request's signature, with spaces between them.
pub(super) fn signer(request: &Request) -> Option<String> {
    let (_, credential) = header(request, "authorization").split_once("Credential=")?;
    let [key, _date, region, service, ..] = Vec::from_iter(credential.split('/'))[..] else {
        return None;
    };
    Some(format!("{key} {region} {service}"))
}

impl FakeAws {
    pub(super) fn sts(&mut self, action: &str, request: &Request) -> Answer {
        if action != "AssumeRole" {
            return Err(Problem::Unknown(format!("sts {action}")));
        }
        let q = Query::of(request);
        q.need("RoleSessionName")?;
        let source = ["x-amz-source-account", "x-amz-source-arn"].map(|name| header(request, name));
        let asked = [&q.need("RoleArn")?, source[0], source[1]].map(str::to_owned);
        require(self.role.as_ref() == Some(&asked), "AccessDenied", "the role does not trust you")?;
        Ok(json!({"Credentials": {"AccessKeyId": "role-key", "SecretAccessKey": "role-secret",
            "SessionToken": "role-token", "Expiration": "2100-01-01T00:00:00Z"}}))
    }
}

impl MockAws {
    /// Denies all but these IAM actions, such as `ec2:CreateTags`.
    pub fn allow_only(&self, actions: impl IntoIterator<Item = String>) {
        self.wire.state().policy = Some(vec![allow(actions, Value::Null)]);
    }

    /// Denies all that the IAM policy published for the Go controller does not allow.
    pub fn enforce_published_policy(&self) {
        self.allow_only(published());
    }

    /// Allows the published actions under conditions like those in the kOps and EKS policies: only
    /// resources with the tag `key=value` may be changed, and new ones must get it at creation.
    pub fn enforce_tag_scoped_policy(&self, key: &str, value: &str) {
        let tagged = |prefix: &str| json!({"StringEquals": {format!("aws:{prefix}/{key}"): value}});
        let creates =
            ["CreateSecurityGroup", "CreateLoadBalancer", "CreateTargetGroup", "CreateListener"];
        let (reads, writes): (Vec<_>, Vec<_>) = published().partition(|a| a.contains(":Describe"));
        let creating = writes.iter().filter(|a| creates.iter().any(|name| a.ends_with(name)));
        let while_creating = |service: &str, action: &str| {
            let condition = json!({"StringEquals": {format!("{service}:CreateAction"): creates}});
            allow([format!("{service}:{action}")], condition)
        };
        self.wire.state().policy = Some(vec![
            allow(reads, Value::Null),
            allow(creating.cloned(), tagged("RequestTag")),
            allow(writes, tagged("ResourceTag")),
            while_creating("ec2", "CreateTags"),
            while_creating("elasticloadbalancing", "AddTags"),
        ]);
    }

    /// Denies all that this IAM policy does not allow.
    pub fn enforce_policy(&self, document: &str) {
        self.wire.state().policy = Some(statements(document));
    }

    /// Makes the account one that has never had a load balancer.
    pub fn remove_service_linked_role(&self) {
        self.wire.state().account.has_elb_role = false;
    }

    /// Adds a role, with the key `role-key`, that trusts callers who name this source.
    pub fn add_role(&self, arn: &str, source_account: &str, source_arn: &str) {
        self.wire.state().role = Some([arn, source_account, source_arn].map(str::to_owned));
    }

    /// Who has signed requests since the last call of this method, as in
    /// `made-up-key us-east-1 ec2`.
    pub fn take_signers(&self) -> Vec<String> {
        std::mem::take(&mut self.wire.state().signers).into_iter().collect()
    }
}
