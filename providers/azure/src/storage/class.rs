//! Parses and validates a StorageClass, without calling Azure.

use cloud_api::{Error, Parameters, Result, Setting, Values};
use sha2::{Digest, Sha256};

use super::AccountSku;
use super::account::{Features, NetworkAccess, VirtualNetwork, is_account_name};
use super::api::ShareProperties;
use super::parameters::*;
use super::share_id::is_share_name;
use crate::placement;
use crate::resource::id::is_name;

const LONGEST_SHARE_NAME: usize = 63;
const SMALLEST_ACCOUNT_QUOTA: u64 = 100;

pub(super) struct Class {
    pub parameters: Parameters,
    pub mounting: Mounting,
    /// `None` if the class sets neither a SKU nor NFS.
    pub sku: Option<AccountSku>,
    pub account: Option<String>,
    pub create_account: bool,
    pub match_tags: bool,
    pub spread: bool,
    pub account_quota: Option<u64>,
    pub features: Features,
    /// All but the size.
    pub share: ShareProperties,
    pub data_plane: bool,
    pub store_key: bool,
}

impl Class {
    pub(super) fn read(given: &Values, attributes: &Values) -> Result<Self> {
        let parameters =
            Parameters::strict(given, CLASS)?.overlaid(Parameters::strict(attributes, ATTRIBUTES)?);
        let mounting = Mounting::read(&parameters)?;
        let sku = |key| parameters.parse(key, |text| text.parse::<AccountSku>().ok());
        let tier =
            |key| parameters.choice(key, &["TransactionOptimized", "Hot", "Cool", "Premium"]);
        let squash =
            parameters.choice(&ROOT_SQUASH, &["NoRootSquash", "RootSquash", "AllSquash"])?;
        let quota = |text: &str| text.parse().ok().filter(|gib| *gib >= SMALLEST_ACCOUNT_QUOTA);
        name(&parameters, &SECRET_NAMESPACE)?;
        name(&parameters, &SECRET)?;
        let class = Self {
            sku: sku(&SKU)?
                .or(sku(&ACCOUNT_TYPE)?)
                .or(mounting.nfs.then_some(AccountSku::PremiumLrs)),
            account: parameters
                .parse(&ACCOUNT, |name| is_account_name(name).then(|| name.into()))?,
            create_account: is_on(&parameters, &CREATE_ACCOUNT)?,
            match_tags: is_on(&parameters, &MATCH_TAGS)?,
            spread: is_on(&parameters, &SPREAD)?,
            // As in Go, the smallest value stands for no limit.
            account_quota: parameters
                .parse(&ACCOUNT_QUOTA, quota)?
                .filter(|gib| *gib > SMALLEST_ACCOUNT_QUOTA),
            features: features(&parameters, mounting.nfs)?,
            share: ShareProperties {
                protocol: mounting.nfs.then_some("NFS"),
                tier: tier(&SHARE_TIER)?.or(tier(&TIER)?),
                root_squash: squash.filter(|_| mounting.nfs),
                ..performance(&parameters)?
            },
            data_plane: uses_data_plane(&parameters)?,
            store_key: switch(&parameters, &STORE_KEY)?.unwrap_or(true) && !mounting.nfs,
            mounting,
            parameters,
        };
        class.check_combinations()?;
        Ok(class)
    }

    fn check_combinations(&self) -> Result<()> {
        let standard = self.sku.is_some_and(|sku| sku.as_str().starts_with("Standard"));
        let multichannel = self.features.multichannel == Some(true);
        let keyless = self.features.shared_keys == Some(false);
        let problem = if self.mounting.nfs && standard {
            "protocol: nfs needs a Premium skuName"
        } else if multichannel && (standard || self.mounting.nfs) {
            "enableMultichannel needs a Premium skuName and protocol: smb"
        } else if keyless && self.store_key {
            "allowSharedKeyAccess: false needs storeAccountKey: false"
        } else if keyless && self.data_plane {
            "useDataPlaneAPI: true needs allowSharedKeyAccess"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    pub(super) fn names_the_share(&self) -> bool {
        self.parameters.text(&SHARE).is_some()
    }

    pub(super) fn share_name(&self, volume: &str) -> Result<String> {
        let parameters = &self.parameters;
        let (key, name): (Option<&Setting>, _) =
            match (parameters.text(&SHARE), parameters.text(&PREFIX)) {
                (Some(name), _) => (Some(&SHARE), placement::fill(name, parameters)),
                (None, Some(prefix)) => {
                    (Some(&PREFIX), format!("{prefix}-{volume}").replace("--", "-"))
                }
                (None, None) if self.mounting.nfs => (None, volume.replacen("pvc", "pvcn", 1)),
                (None, None) => (None, volume.to_owned()),
            };
        let mut short = name.to_lowercase();
        // Add a hash: truncating alone would give one share to two PVCs whose names start alike.
        if short.len() > LONGEST_SHARE_NAME {
            let tail = digest(&short, 16);
            short.truncate(short.floor_char_boundary(LONGEST_SHARE_NAME - tail.len()));
            short += &tail;
        }
        match key {
            _ if is_share_name(&short) => Ok(short),
            Some(key) => Err(key.refuse(&name)),
            None => Ok(format!("pvc-{}", digest(&name, LONGEST_SHARE_NAME - 4))),
        }
    }
}

/// The first hex digits of the text's SHA-256.
pub(super) fn digest(text: &str, digits: usize) -> String {
    hex::encode(Sha256::digest(text)).chars().take(digits).collect()
}

/// What a VolumeAttributesClass can set.
pub(super) fn performance(parameters: &Parameters) -> Result<ShareProperties> {
    Ok(ShareProperties {
        iops: parameters.number(&IOPS)?.map(u64::from),
        bandwidth: parameters.number(&BANDWIDTH)?.map(u64::from),
        ..ShareProperties::default()
    })
}

fn features(parameters: &Parameters, nfs: bool) -> Result<Features> {
    Ok(Features {
        nfs,
        network: network(parameters, nfs)?,
        public_network: parameters
            .choice(&PUBLIC_NETWORK, &["Enabled", "Disabled", "SecuredByPerimeter"])?,
        tier: parameters.choice(&ACCOUNT_TIER, &["Hot", "Cool", "Cold", "Premium"])?,
        large_shares: switch(parameters, &LARGE_SHARES)?,
        blob_access: switch(parameters, &BLOB_ACCESS)?,
        shared_keys: switch(parameters, &SHARED_KEYS)?,
        cross_tenant: switch(parameters, &CROSS_TENANT)?,
        infra_encryption: switch(parameters, &INFRA_ENCRYPTION)?,
        retention: switch(parameters, &NO_RETENTION)?.map(|disabled| !disabled),
        multichannel: switch(parameters, &MULTICHANNEL)?,
        only_for: None,
    })
}

fn network(parameters: &Parameters, nfs: bool) -> Result<NetworkAccess> {
    let list = |text: &str| {
        text.split(',').map(str::trim).map(|name| is_name(name).then(|| name.into())).collect()
    };
    let network = VirtualNetwork {
        group: name(parameters, &VNET_GROUP)?,
        name: name(parameters, &VNET)?,
        subnets: parameters.parse(&SUBNETS, list)?.unwrap_or_default(),
    };
    let link = name(parameters, &VNET_LINK)?;
    let dns_group = name(parameters, &DNS_GROUP)?;
    match parameters.choice(&ENDPOINT_TYPE, &["privateEndpoint", "serviceEndpoint"])? {
        Some("privateEndpoint") if network.subnets.len() > 1 => {
            Err(Error::invalid("subnetName must be one subnet for a private endpoint"))
        }
        Some("privateEndpoint") => Ok(NetworkAccess::Private { network, link, dns_group }),
        _ if dns_group.is_some() => Err(Error::invalid(
            "privateDNSZoneResourceGroup needs networkEndpointType: privateEndpoint",
        )),
        None if !nfs => Ok(NetworkAccess::Open),
        _ => Ok(NetworkAccess::Subnets(network)),
    }
}
