//! An account's name and key in a Kubernetes Secret.

use cloud_api::{Error, Result, Secrets, Values};

use super::account::{AccountKey, is_account_name};

const NAME: [&str; 2] = ["azurestorageaccountname", "accountname"];
const KEY: [&str; 2] = ["azurestorageaccountkey", "accountkey"];

/// The trimmed value of the first of `names` that is there, in any case.
pub(super) fn field<'a>(values: &'a Values, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| {
        let (_, value) = values.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    })
}

pub(super) fn account_in(secrets: &Secrets) -> Option<String> {
    field(secrets.expose(), &NAME).map(str::to_lowercase)
}

pub(super) fn key_in(secrets: &Secrets) -> Option<AccountKey> {
    field(secrets.expose(), &KEY).map(AccountKey::new)
}

/// A storage account's name and key, from a StorageClass's Secret.
#[derive(Clone)]
pub(super) struct AccountSecret {
    pub account: String,
    pub key: AccountKey,
}

impl AccountSecret {
    /// `None` if the Secret has neither field. No error shows its values.
    pub(super) fn read(secrets: &Secrets) -> Result<Option<Self>> {
        match (account_in(secrets), key_in(secrets)) {
            (None, None) => Ok(None),
            (Some(account), Some(key)) if is_account_name(&account) => {
                Ok(Some(Self { account, key }))
            }
            _ => Err(Error::invalid(format!(
                "the Secret needs the name of a storage account in {}, and its key in {}",
                NAME[0], KEY[0]
            ))),
        }
    }

    pub(super) fn into_secrets(self) -> Secrets {
        Secrets::new(Values::from([
            (NAME[0].into(), self.account),
            (KEY[0].into(), self.key.expose().into()),
        ]))
    }
}

/// A share of the same name in another account holds other data, so do not guess which is meant.
pub(super) fn for_another_account(volume: &str) -> Error {
    Error::invalid(format!("the Secret's {} is not the volume's account, {volume}", NAME[0]))
}
