//! Signs requests with an account's key: Shared Key, and an account SAS for the source of a copy.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use base64::prelude::*;
use cloud_api::{Error, Result, Values};
use jiff::{SignedDuration, Timestamp};
use url::Url;

use super::VERSION;
use crate::storage::AccountKey;

/// A copy of one file has to end within this time.
const SAS_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

pub(in crate::storage) struct Signer {
    account: String,
    key: hmac::Key,
}

impl Signer {
    pub(in crate::storage) fn new(account: &str, key: &AccountKey) -> Result<Self> {
        let bytes = BASE64_STANDARD.decode(key.expose());
        let bytes =
            bytes.map_err(|_| Error::invalid(format!("the key of {account} is not base64")))?;
        Ok(Self { account: account.into(), key: hmac::Key::new(hmac::HMAC_SHA256, &bytes) })
    }

    fn sign(&self, text: &str) -> String {
        BASE64_STANDARD.encode(hmac::sign(&self.key, text.as_bytes()))
    }

    /// The `Authorization` of a request without a body, whose `x-ms-` headers are given.
    pub(super) fn authorization(
        &self,
        method: &http::Method,
        url: &Url,
        headers: &Values,
    ) -> String {
        // Eleven standard headers follow the method, and all of them are empty here.
        let mut text = format!("{method}{}", "\n".repeat(12));
        let mut headers: Vec<_> = headers.iter().collect();
        // Azure's sort order ignores hyphens, and puts underscores before digits.
        headers.sort_by_cached_key(|(name, _)| name.replace('-', "").replace('_', " "));
        for (name, value) in headers {
            text += &format!("{name}:{value}\n");
        }
        text += &format!("/{}{}", self.account, url.path());
        for (name, value) in url.query_pairs().collect::<BTreeMap<_, _>>() {
            text += &format!("\n{name}:{value}");
        }
        format!("SharedKey {}:{}", self.account, self.sign(&text))
    }

    /// Adds a SAS that allows reading the account's files. The URL is then a secret.
    pub(super) fn allow_reading(&self, url: &mut Url) {
        let end = Timestamp::now().checked_add(SAS_LIFETIME).unwrap_or(Timestamp::MAX);
        let end = end.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let signature =
            self.sign(&format!("{}\nr\nf\no\n\n{end}\n\n\n{VERSION}\n\n", self.account));
        let fields = [("sv", VERSION), ("sp", "r"), ("ss", "f"), ("srt", "o"), ("se", &end)];
        url.query_pairs_mut().extend_pairs(fields).append_pair("sig", &signature);
    }
}
