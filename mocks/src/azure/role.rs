//! Azure's role-based access control: actions, the scopes that they apply to, and linked actions.

use std::collections::BTreeSet;

use http::Method;
use serde_json::Value;

use super::document::{Outcome, Refused, full_type, list, references, text, top};
use super::{GROUP, SUBSCRIPTION};
use crate::wire::Request;

/// What OpenShift and AKS grant cloud-provider-azure for standalone VMs.
const GO: [(&str, &[&str]); 12] = [
    ("Compute/virtualMachines", &["read"]),
    ("Network/applicationSecurityGroups", &["joinNetworkSecurityRule/action"]),
    ("Network/loadBalancers", &["read", "write", "delete", "inboundNatRules/join/action"]),
    ("Network/loadBalancers/backendAddressPools", &["join/action"]),
    ("Network/natGateways", &["join/action"]),
    ("Network/networkInterfaces", &["read", "write"]),
    ("Network/networkSecurityGroups", &["read", "write", "join/action"]),
    ("Network/privateLinkServices", &["read", "write", "delete"]),
    ("Network/publicIPAddresses", &["read", "write", "delete", "join/action"]),
    ("Network/publicIPPrefixes", &["join/action"]),
    ("Network/routeTables", &["read", "write", "join/action"]),
    ("Network/virtualNetworks/subnets", &["read", "write", "join/action"]),
];

/// What Go needs for uniform scale sets as well. It reads an instance's NIC by its ID.
const GO_SCALE_SETS: [(&str, &[&str]); 3] = [
    ("Compute/virtualMachineScaleSets", &["read", "write"]),
    ("Compute/virtualMachineScaleSets/virtualMachines", &["read", "write"]),
    ("Compute/virtualMachineScaleSets/virtualMachines/networkInterfaces", &["read"]),
];

/// The role assignments of the identity that signs in.
#[derive(Clone, Debug, Default)]
pub struct Role {
    /// Lower-cased scopes, each with its lower-cased actions.
    grants: Vec<(String, BTreeSet<String>)>,
}

impl Role {
    /// `deploy/azure/role.json` on the cluster's resource group.
    pub fn controller() -> Self {
        Self::default().with_definition(include_str!("../../../deploy/azure/role.json"))
    }

    /// `deploy/azure/storage-role.json` on the cluster's resource group.
    pub fn storage() -> Self {
        Self::default().with_definition(include_str!("../../../deploy/azure/storage-role.json"))
    }

    /// No more than Go needs with `vmType: standard`, on the cluster's resource group.
    pub fn go() -> Self {
        Self::default().with_table(&GO)
    }

    /// No more than Go needs with `vmType: vmss`, on the cluster's resource group.
    pub fn go_with_scale_sets() -> Self {
        Self::go().with_table(&GO_SCALE_SETS)
    }

    /// Combines the assignments of both roles.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.grants.extend(other.grants);
        self
    }

    /// The same actions on the whole subscription.
    #[must_use]
    pub fn on_subscription(mut self) -> Self {
        for (scope, _) in &mut self.grants {
            *scope = format!("/subscriptions/{SUBSCRIPTION}/");
        }
        self
    }

    /// The same assignments, and one more action on the cluster's resource group.
    #[must_use]
    pub fn with(self, action: &str) -> Self {
        self.with_actions([action.to_owned()].into_iter())
    }

    /// The same assignments, less one action.
    #[must_use]
    pub fn without(mut self, action: &str) -> Self {
        for (_, actions) in &mut self.grants {
            actions.remove(&action.to_lowercase());
        }
        self
    }

    fn with_definition(self, json: &str) -> Self {
        let definition: Value = serde_json::from_str(json).expect("a role definition is JSON");
        self.with_actions(list(&definition["Actions"]).iter().map(|action| text(action).into()))
    }

    fn with_table(self, table: &[(&str, &[&str])]) -> Self {
        self.with_actions(table.iter().flat_map(|(kind, verbs)| {
            verbs.iter().map(move |verb| format!("Microsoft.{kind}/{verb}"))
        }))
    }

    fn with_actions(mut self, actions: impl Iterator<Item = String>) -> Self {
        let scope = format!("/subscriptions/{SUBSCRIPTION}/resourcegroups/{GROUP}/");
        self.grants.push((scope, actions.map(|action| action.to_lowercase()).collect()));
        self
    }

    fn allows(&self, action: &str, path: &str) -> bool {
        let (action, path) = (action.to_lowercase(), path.to_lowercase());
        self.grants.iter().any(|(scope, all)| path.starts_with(scope) && all.contains(&action))
    }

    /// Refuses a request that needs an action which the role lacks on the resource, or on one
    /// that the body refers to.
    pub(super) fn check(&self, request: &Request, body: &Value) -> Outcome {
        let path = request.uri().path();
        let kind = full_type(path);
        // Roles that work for Go grant no action on a resource provider's metadata or operations.
        let is_operation = kind.to_lowercase().ends_with("operations")
            || kind == "Microsoft.Network/locations/operationResults";
        if !kind.contains('/') || is_operation {
            return Ok(());
        }
        let verb = match *request.method() {
            Method::GET => "read",
            Method::DELETE => "delete",
            Method::POST => "action",
            _ => "write",
        };
        let action = format!("{kind}/{verb}");
        if !self.allows(&action, path) {
            let message = format!("The client may not perform {action} over scope {path}.");
            return Err(Refused(403, "AuthorizationFailed", message));
        }
        let mut targets = Vec::new();
        references(&body["properties"], &mut targets);
        for target in targets {
            if let Some(linked) = linked_action(path, &target).filter(|a| !self.allows(a, &target))
            {
                let message = format!(
                    "The client may perform {action}, but not {linked} on the linked scope {target}."
                );
                return Err(Refused(403, "LinkedAuthorizationFailed", message));
            }
        }
        Ok(())
    }
}

/// The action that a write of `path` needs on a `target` that it refers to. Read-only references,
/// such as those to IP configurations, need none.
fn linked_action(path: &str, target: &str) -> Option<String> {
    let read_only = target.contains("/ipconfigurations/")
        || (path.contains("/publicIPAddresses/") && !target.contains("/publicipprefixes/"))
        // Go creates private link services under roles that grant no action on a frontend.
        || (path.contains("/privateLinkServices/") && target.contains("/loadbalancers/"));
    if read_only
        || !target.contains("/microsoft.network/")
        || top(target) == top(path).to_lowercase()
    {
        return None;
    }
    let kind = full_type(target);
    let verb = match kind.rsplit('/').next()? {
        "subnets" if path.contains("/storageAccounts/") => "joinViaServiceEndpoint",
        "virtualnetworks" if path.contains("/privateDnsZones/") => "join",
        "virtualnetworks" => "joinLoadBalancer",
        "applicationsecuritygroups" if path.contains("/networkSecurityGroups/") => {
            "joinNetworkSecurityRule"
        }
        "applicationsecuritygroups" => "joinIpConfiguration",
        _ => "join",
    };
    Some(format!("{kind}/{verb}/action"))
}
