//! The ids of volumes and snapshots, which are stored in users' clusters. They match the Go
//! driver's.

use std::fmt;

use cloud_api::{Parameters, SecretName};
use jiff::Timestamp;

use super::StorageAccount;
use super::account::{ACCOUNTS, is_account_name};
use super::parameters::{SECRET, SECRET_NAMESPACE};
use crate::config::Config;
use crate::resource::id::{is_name, resource_id};

/// `<resource group>#<account>#<share>#<VHD>#<volume>#<secret namespace>`, and `#<subscription>` if
/// that is not the cluster's. Older ids end sooner. An empty part stands for its default: for the
/// account, that is the one in the Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct ShareId {
    pub group: String,
    pub account: String,
    pub share: String,
    pub vhd: String,
    /// The volume's name, if the class named the share, which several volumes may then use.
    pub volume: String,
    pub secret_namespace: String,
    pub subscription: String,
    /// Whether Kubernetes made it for an in-tree volume, as
    /// `<resource group>#<account>#<share>#<PersistentVolume>#<secret namespace>`. The account is
    /// then only its guess from the Secret's name.
    pub migrated: bool,
}

pub(super) fn is_share_name(name: &str) -> bool {
    (3..=63).contains(&name.len())
        && name.split('-').all(|part| {
            !part.is_empty() && part.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
        })
}

impl ShareId {
    /// The parts as they are, unchecked.
    pub fn split(id: &str) -> Self {
        let part = |index| id.split('#').nth(index).unwrap_or_default().to_owned();
        let is_vhd = part(3).ends_with(".vhd");
        let migrated = id.split('#').count() == 5 && !part(3).is_empty() && !is_vhd;
        Self {
            group: part(0),
            account: part(1),
            share: part(2),
            vhd: if is_vhd { part(3) } else { String::new() },
            volume: if migrated { String::new() } else { part(4) },
            secret_namespace: part(if migrated { 4 } else { 5 }),
            subscription: part(6),
            migrated,
        }
    }

    /// Whether it is valid, ignoring its account.
    pub fn names_a_share(&self) -> bool {
        let optional = |name: &str| name.is_empty() || is_name(name);
        is_share_name(&self.share) && optional(&self.group) && optional(&self.subscription)
    }

    pub fn is_valid(&self) -> bool {
        is_account_name(&self.account) && self.names_a_share()
    }

    pub fn storage_account(&self, config: &Config) -> StorageAccount {
        self.storage_account_in(&config.subscription, &config.group)
    }

    /// Its account, given the defaults.
    pub fn storage_account_in(&self, subscription: &str, group: &str) -> StorageAccount {
        let subscription =
            if self.subscription.is_empty() { subscription } else { &self.subscription };
        let group = if self.group.is_empty() { group } else { &self.group };
        StorageAccount {
            id: resource_id(subscription, group, ACCOUNTS, &self.account),
            name: self.account.clone(),
        }
    }

    /// Where the account's key is kept.
    pub fn secret(&self, parameters: &Parameters) -> SecretName {
        let stored = Some(self.secret_namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let namespace =
            parameters.text(&SECRET_NAMESPACE).or(stored).or(parameters.metadata("pvc/namespace"));
        let usual = format!("azure-storage-account-{}-secret", self.account);
        SecretName::new(namespace.unwrap_or("default"), parameters.text(&SECRET).unwrap_or(&usual))
    }
}

impl fmt::Display for ShareId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, account, share, vhd, volume, secret_namespace, subscription, .. } = self;
        write!(f, "{group}#{account}#{share}#{vhd}#{volume}#{secret_namespace}")?;
        if subscription.is_empty() { Ok(()) } else { write!(f, "#{subscription}") }
    }
}

/// The timestamp that identifies a snapshot within its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SnapshotTime(pub Timestamp);

impl SnapshotTime {
    pub fn parse(text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }
}

/// With seven decimals, the only form that Azure takes.
impl fmt::Display for SnapshotTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}.{:07}Z",
            self.0.strftime("%Y-%m-%dT%H:%M:%S"),
            self.0.subsec_nanosecond() / 100
        )
    }
}

/// Reads `<the volume's id>#<time>#<subscription>`. Older ids lack the subscription.
pub(super) fn split_snapshot_id(id: &str) -> Option<(ShareId, SnapshotTime)> {
    let parts: Vec<_> = id.split('#').collect();
    let mut later = parts.iter().enumerate().skip(3);
    let (index, time) =
        later.find_map(|(index, part)| Some((index, SnapshotTime::parse(part)?)))?;
    let mut share = ShareId::split(&parts[..index].join("#"));
    if let Some(subscription) = parts.get(index + 1).filter(|part| !part.is_empty()) {
        share.subscription = (*subscription).into();
    }
    Some((share, time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_of_every_length_are_read_and_written_back() {
        for id in ["rg#f123#pvc-1###default", "rg#f123#data##pvc-1#team#sub"] {
            assert_eq!(ShareId::split(id).to_string(), id);
        }
        assert!(ShareId::split("#f123#pvc-1").is_valid());
        assert!(
            !ShareId::split("rg#f123#../x").is_valid() && !ShareId::split("fake-id").is_valid()
        );
    }
}
