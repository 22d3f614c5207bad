//! The storage account settings that a StorageClass requests, beyond kind, SKU and location.

use serde::Serialize;
use serde_json::{Value, json};

use crate::arm::Json;

/// `None` leaves a property to Azure, and lets an account with any value of it be reused. The
/// serialised form goes into generated names, so it must not change.
#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub(in crate::storage) struct Features {
    pub nfs: bool,
    pub network: NetworkAccess,
    pub public_network: Option<&'static str>,
    pub tier: Option<&'static str>,
    pub large_shares: Option<bool>,
    pub blob_access: Option<bool>,
    pub shared_keys: Option<bool>,
    pub cross_tenant: Option<bool>,
    pub infra_encryption: Option<bool>,
    pub retention: Option<bool>,
    pub multichannel: Option<bool>,
    /// The name of the volume, if it gets a storage account of its own.
    pub only_for: Option<String>,
}

/// From where an account can be reached.
#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub(in crate::storage) enum NetworkAccess {
    #[default]
    Open,
    /// From subnets, through their service endpoints.
    Subnets(VirtualNetwork),
    /// Through a private endpoint.
    Private { network: VirtualNetwork, link: Option<String>, dns_group: Option<String> },
}

/// What is not given comes from the cloud config.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub(in crate::storage) struct VirtualNetwork {
    pub group: Option<String>,
    pub name: Option<String>,
    pub subnets: Vec<String>,
}

impl Features {
    /// The requested properties: each one's path, its desired value, and Azure's value if it is
    /// absent.
    fn options(&self) -> Vec<(&'static str, Value, Value)> {
        let large_shares = self.large_shares.map(|on| if on { "Enabled" } else { "Disabled" });
        let mut options: Vec<(_, Value, Value)> = vec![
            ("publicNetworkAccess", self.public_network.into(), "Enabled".into()),
            ("accessTier", self.tier.into(), Value::Null),
            ("largeFileSharesState", large_shares.into(), "Disabled".into()),
            ("allowBlobPublicAccess", self.blob_access.into(), true.into()),
            ("allowSharedKeyAccess", self.shared_keys.into(), true.into()),
            ("allowCrossTenantReplication", self.cross_tenant.into(), false.into()),
            (INFRA_ENCRYPTION, self.infra_encryption.into(), false.into()),
        ];
        options.retain(|(_, wanted, _)| !wanted.is_null());
        options
    }

    pub(super) fn has_options(&self, properties: &Value) -> bool {
        self.options().iter().all(|(path, wanted, absent)| match properties.at(path) {
            Value::Null => wanted == absent,
            present => wanted == present,
        })
    }

    /// Whether the account's network and access settings allow exactly what the class needs.
    pub(super) fn is_reachable(&self, properties: &Value) -> bool {
        let firewalled = properties.is("networkAcls/defaultAction", "Deny");
        let private = !properties.items("privateEndpointConnections").is_empty();
        let public =
            self.public_network.is_some() || !properties.is("publicNetworkAccess", "Disabled");
        let on_unless_off = |path| *properties.at(path) != false;
        let network = match self.network {
            NetworkAccess::Open => public && !firewalled && !private,
            NetworkAccess::Subnets(_) => public && firewalled,
            NetworkAccess::Private { .. } => firewalled,
        };
        network
            && !properties.flag("isHnsEnabled")
            && on_unless_off("supportsHttpsTrafficOnly") != self.nfs
            && (on_unless_off("allowSharedKeyAccess") || self.shared_keys == Some(false))
    }

    /// The properties of a new account that admits `subnets`.
    pub(super) fn properties(&self, subnets: &[String]) -> Value {
        let mut properties = json!({
            "minimumTlsVersion": "TLS1_2",
            // Azure refuses NFS mounts of an account that requires HTTPS.
            "supportsHttpsTrafficOnly": !self.nfs,
            "allowBlobPublicAccess": false,
        });
        for (path, wanted, _) in self.options() {
            properties.set(path, wanted);
        }
        if self.infra_encryption.is_some() {
            properties.set("encryption/keySource", "Microsoft.Storage");
            properties.set("encryption/services/file/enabled", true);
            properties.set("encryption/services/blob/enabled", true);
        }
        if self.network != NetworkAccess::Open {
            let rules = subnets.iter().map(|id| json!({ "id": id, "action": "Allow" }));
            properties.set("networkAcls/defaultAction", "Deny");
            properties.set("networkAcls/virtualNetworkRules", rules.collect::<Value>());
        }
        properties
    }

    /// The switches of the account's file service that were asked for, by their path.
    pub(super) fn file_service(&self) -> Vec<(&'static str, bool)> {
        let switches = [
            ("properties/shareDeleteRetentionPolicy/enabled", self.retention),
            ("properties/protocolSettings/smb/multichannel/enabled", self.multichannel),
        ];
        switches.into_iter().filter_map(|(path, on)| Some((path, on?))).collect()
    }
}

const INFRA_ENCRYPTION: &str = "encryption/requireInfrastructureEncryption";
