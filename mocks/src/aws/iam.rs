//! Who calls: signatures, STS, and the policy that existing clusters have.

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
    /// Denies all that the IAM policy published for the Go controller does not allow.
    pub fn enforce_published_policy(&self) {
        let lists = [("ec2", PUBLISHED_EC2), ("elasticloadbalancing", PUBLISHED_ELB)];
        self.allow_only(lists.into_iter().flat_map(|(service, actions)| {
            actions.split_whitespace().map(move |action| format!("{service}:{action}"))
        }));
    }

    /// Denies all that this IAM policy does not allow. Its actions must be spelled out.
    pub fn enforce_policy(&self, document: &str) {
        let document: Value = serde_json::from_str(document).unwrap();
        let statements = document["Statement"].as_array().unwrap().iter();
        let actions = statements.filter(|s| s["Effect"] == "Allow").flat_map(|s| {
            s["Action"].as_array().map_or(std::slice::from_ref(&s["Action"]), Vec::as_slice)
        });
        self.allow_only(actions.map(|action| action.as_str().unwrap().into()));
    }

    /// Adds a role, with the key `role-key`, that trusts callers who name this source.
    pub fn add_role(&self, arn: &str, source_account: &str, source_arn: &str) {
        self.wire.state().role = Some([arn, source_account, source_arn].map(str::to_owned));
    }

    /// Who has signed requests since this was last asked, as in `made-up-key us-east-1 ec2`.
    pub fn take_signers(&self) -> Vec<String> {
        std::mem::take(&mut self.wire.state().signers).into_iter().collect()
    }
}
