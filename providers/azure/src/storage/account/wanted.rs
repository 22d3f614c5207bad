//! The desired storage account: which existing ones match, and how a new one is created.

use cloud_api::{Error, Result};
use serde_json::{Value, json};

use super::{
    ACCOUNTS, AccessTier, AccountRequest, Features, NetworkAccess, StorageAccount, is_account_name,
};
use crate::arm::Json;
use crate::config::{Config, region};
use crate::resource::id::{is_name, resource_id};
use crate::storage::class::digest;

const NAME_LENGTH: usize = 23;

/// A request with its defaults filled in.
pub(in crate::storage) struct Wanted {
    pub request: AccountRequest,
    pub features: Features,
    /// The IDs of the subnets that it must admit.
    pub subnets: Vec<String>,
    location: String,
    /// The ID of an account without its name.
    pub collection: String,
}

impl Wanted {
    pub(in crate::storage) fn new(
        request: AccountRequest,
        features: Features,
        config: &Config,
    ) -> Result<Self> {
        let AccountRequest { kind, sku, .. } = request;
        if !kind.allows(sku) {
            return Err(Error::invalid(format!(
                "a storage account of kind {kind} cannot have the sku {sku}"
            )));
        }
        let subscription = request.subscription.clone().unwrap_or(config.subscription.clone());
        let group = request.resource_group.clone().unwrap_or(config.group.clone());
        let wanted = Self {
            location: region(request.location.as_ref().unwrap_or(&config.location)),
            collection: resource_id(&subscription, &group, ACCOUNTS, "")
                .trim_end_matches('/')
                .into(),
            subnets: Vec::new(),
            request,
            features,
        };
        let name = wanted.request.name.clone().unwrap_or_else(|| wanted.generated(0).name);
        if !is_account_name(&name)
            || wanted.request.prefix.len() > 8
            || !is_name(&subscription)
            || !is_name(&group)
        {
            return Err(Error::invalid(format!(
                "{name:?} in {subscription:?}, {group:?} cannot name a storage account"
            )));
        }
        Ok(wanted)
    }

    pub(in crate::storage) fn account(&self, name: &str) -> StorageAccount {
        StorageAccount { id: format!("{}/{name}", self.collection), name: name.to_owned() }
    }

    pub(super) fn has_kind_sku_and_location(&self, account: &Value) -> bool {
        account.is("kind", self.request.kind.as_str())
            && account.is("sku/name", self.request.sku.as_str())
            && region(account.text("location")) == self.location
    }

    /// Whether an existing account matches the request. A list does not show an account's file
    /// service settings, so a request with such settings matches none.
    pub(super) fn matches(&self, account: &Value) -> bool {
        let request = &self.request;
        let properties = account.at("properties");
        let has_tag = |(key, value): (&String, &String)| account.tag(key) == Some(value);
        let private = matches!(self.features.network, NetworkAccess::Private { .. });
        self.has_kind_sku_and_location(account)
            && self.features.is_reachable(properties)
            && self.features.has_options(properties)
            && self.features.file_service().is_empty()
            && (!private || !properties.items("privateEndpointConnections").is_empty())
            && request.access_tier.is_none_or(|tier| properties.is("accessTier", tier.as_str()))
            && (!request.match_tags || request.tags.iter().all(has_tag))
    }

    /// Whether a matching account can be given new shares.
    pub(super) fn is_available(&self, account: &Value) -> bool {
        let rules = account.items("properties/networkAcls/virtualNetworkRules");
        account.in_state("Succeeded")
            && account.tag("skip-matching").is_none()
            && self.subnets.iter().all(|subnet| rules.iter().any(|rule| rule.is("id", subnet)))
    }

    /// Whether an account with a generated name is usable.
    ///
    /// # Errors
    ///
    /// If a policy has changed its access settings. Further new accounts would be changed too.
    pub(super) fn accepts_generated(&self, account: &Value) -> Result<bool> {
        if !self.has_kind_sku_and_location(account) || account.tag("skip-matching").is_some() {
            Ok(false)
        } else if !account.in_state("Succeeded") {
            Err(Error::transient(format!("the storage account {} is not ready", account.name())))
        } else if self.features.is_reachable(account.at("properties")) {
            Ok(self.is_available(account))
        } else {
            Err(Error::unready(format!(
                "the network rules or the access settings of the storage account {} are not those \
                 that it was created with; restore them, or tag it skip-matching",
                account.name()
            )))
        }
    }

    /// Equal requests get the same names, so two processes, or a retry after a lost reply, use the
    /// same account.
    pub(super) fn generated(&self, round: u32) -> StorageAccount {
        let AccountRequest { prefix, kind, sku, access_tier, tags, match_tags, .. } = &self.request;
        let mut seed = json!([
            self.collection.to_lowercase(),
            self.location,
            kind.as_str(),
            sku.as_str(),
            access_tier.map(AccessTier::as_str),
            match_tags.then_some(tags),
            round
        ]);
        if self.features != Features::default() {
            seed = json!([seed, self.features]);
        }
        let digits = NAME_LENGTH.saturating_sub(prefix.len());
        self.account(&format!("{prefix}{}", digest(&seed.to_string(), digits)))
    }

    pub(super) fn body(&self) -> Value {
        let request = &self.request;
        let mut body = json!({
            "kind": request.kind.as_str(),
            "sku": { "name": request.sku.as_str() },
            "location": self.location,
            "tags": request.tags,
            "properties": self.features.properties(&self.subnets),
        });
        body.set("tags/k8s-azure-created-by", "azure");
        if let Some(tier) = request.access_tier {
            body.set("properties/accessTier", tier.as_str());
        }
        body
    }
}
