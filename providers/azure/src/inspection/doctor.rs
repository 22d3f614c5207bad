//! What the subscription must look like for load balancers and routes to work.

use cloud_api::Severity::{Problem, Warning};
use cloud_api::{Finding, Severity, Survey};
use serde_json::Value;

use crate::Cloud;
use crate::arm::Json;
use crate::resource::Id;
use crate::resource::id::name_of;

/// Every rule counts against each NIC in the pool, which is a lower limit than the load
/// balancer's own.
const RULE_QUOTA: usize = 300;
const FRONTEND_QUOTA: usize = 600;
const SECURITY_RULE_QUOTA: usize = 1000;
const ROUTE_QUOTA: usize = 400;

struct Checks<'a> {
    cloud: &'a Cloud,
    findings: Vec<Finding>,
}

impl Checks<'_> {
    fn note(&mut self, severity: Severity, subject: &str, message: String, remedy: String) {
        self.findings.push(Finding::new(severity, subject, message, remedy));
    }

    /// Reads a resource that the config names under `keys`. `if_missing` is how much it matters.
    async fn resource(
        &mut self,
        kind: &str,
        keys: &str,
        id: Option<&Id>,
        if_missing: Severity,
    ) -> Option<Value> {
        let Some(id) = id else {
            self.note(Problem, kind, "the cloud config names none".into(), format!("set {keys}"));
            return None;
        };
        match self.cloud.arm.get(id).await {
            Ok(Some(resource)) => {
                self.findings.push(Finding::ok(kind, format!("{} exists", name_of(id))));
                return Some(resource);
            }
            Ok(None) => self.note(
                if_missing,
                kind,
                format!("{id} does not exist"),
                format!("create it, or correct {keys}"),
            ),
            Err(error) => self.findings.push(Finding::failure(kind, &error)),
        }
        None
    }

    /// Warns unless the subnet refers to `resource` at `path`.
    fn attached(&mut self, kind: &str, resource: &Value, subnet: Option<&Value>, path: &str) {
        if let Some(subnet) = subnet.filter(|subnet| !subnet.is(path, resource.id())) {
            let message =
                format!("{} is not attached to the subnet {}", resource.name(), subnet.name());
            self.note(
                Warning,
                kind,
                message,
                "attach it, unless the Nodes are in another subnet or have it on their NICs".into(),
            );
        }
    }

    fn quota(&mut self, what: &str, resource: &str, used: usize, limit: usize) {
        self.findings.push(Finding::quota(format!("{what} of {resource}"), used, limit));
    }
}

pub(super) async fn diagnose(cloud: &Cloud, survey: &Survey) -> Vec<Finding> {
    let (config, mut checks) = (&cloud.config, Checks { cloud, findings: Vec::new() });
    checks
        .resource(
            "virtual network",
            "vnetName and vnetResourceGroup",
            config.vnet_id.as_ref(),
            Problem,
        )
        .await;
    let subnet = checks
        .resource("subnet", "subnetName", config.subnet_id(None).ok().as_ref(), Problem)
        .await;
    let keys = "securityGroupName and securityGroupResourceGroup";
    if let Some(group) =
        checks.resource("security group", keys, config.security_group_id.as_ref(), Problem).await
    {
        checks.attached(
            "security group",
            &group,
            subnet.as_ref(),
            "properties/networkSecurityGroup/id",
        );
        checks.quota(
            "rules",
            group.name(),
            group.items("properties/securityRules").len(),
            SECURITY_RULE_QUOTA,
        );
    }
    // A missing table is created, though not attached.
    if !survey.cluster_cidrs.is_empty()
        && let Some(table) = checks
            .resource("route table", "routeTableName", config.route_table_id.as_ref(), Warning)
            .await
    {
        checks.attached("route table", &table, subnet.as_ref(), "properties/routeTable/id");
        checks.quota("routes", table.name(), table.items("properties/routes").len(), ROUTE_QUOTA);
    }
    match super::Inventory::read(cloud).await {
        Ok(inventory) => {
            for balancer in inventory.balancers {
                if balancer.is_basic() {
                    let message = format!("{} has the retired Basic sku", balancer.name);
                    checks.note(Problem, "load balancer", message, "upgrade it to Standard".into());
                }
                checks.quota("rules", &balancer.name, balancer.rules.iter().len(), RULE_QUOTA);
                checks.quota(
                    "frontends",
                    &balancer.name,
                    balancer.frontends.iter().len(),
                    FRONTEND_QUOTA,
                );
            }
        }
        Err(error) => {
            checks.findings.push(Finding::failure("load balancers and public IPs", &error))
        }
    }
    checks.findings
}
