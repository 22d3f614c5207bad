//! Authenticates a caller by its client certificate, directly or through a trusted front proxy.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::x509::AttributeTypeAndValue;

use crate::cli::{ServingFlags, given};
use crate::kubernetes::explain;

const CONFIG_MAP: &str = "extension-apiserver-authentication";

type Verifier = Arc<dyn ClientCertVerifier>;

pub(super) struct Authorities {
    either: Option<Verifier>,
    clients: Option<Verifier>,
    proxies: Option<Verifier>,
    proxy_names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Authorities {
    /// Each CA comes from its flag, else from the ConfigMap that the API server publishes.
    pub async fn load(flags: &ServingFlags, client: &Client) -> Result<Self> {
        let published = published(flags, client).await?;
        let pem = |flag: &Option<String>, key: &str| match given(flag) {
            Some(path) => {
                std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
            }
            None => Ok(published.get(key).cloned().unwrap_or_default()),
        };
        let clients = pem(&flags.client_ca_file, "client-ca-file")?;
        let proxies = pem(&flags.requestheader_client_ca_file, "requestheader-client-ca-file")?;
        let list = |flag: &[String], key: &str| -> Result<Vec<String>> {
            let json =
                published.get(key).filter(|_| given(&flags.requestheader_client_ca_file).is_none());
            let mut items = match json {
                Some(json) => serde_json::from_str::<Option<_>>(json)
                    .context(key.to_owned())?
                    .unwrap_or_default(),
                None => flag.to_vec(),
            };
            items.retain(|item: &String| !item.is_empty());
            Ok(items)
        };
        Ok(Self {
            either: verifier(&format!("{clients}\n{proxies}"))?,
            clients: verifier(&clients)?,
            proxies: verifier(&proxies)?,
            proxy_names: list(&flags.requestheader_allowed_names, "requestheader-allowed-names")?,
            user_headers: list(
                &flags.requestheader_username_headers,
                "requestheader-username-headers",
            )?,
            uid_headers: list(&flags.requestheader_uid_headers, "requestheader-uid-headers")?,
            group_headers: list(&flags.requestheader_group_headers, "requestheader-group-headers")?,
            extra_prefixes: list(
                &flags.requestheader_extra_headers_prefix,
                "requestheader-extra-headers-prefix",
            )?,
        })
    }

    /// Accepts a handshake with no client certificate, or with one signed by either CA.
    pub fn handshake(&self) -> Verifier {
        self.either.clone().unwrap_or_else(WebPkiClientVerifier::no_client_auth)
    }

    /// The user for a certificate chain whose key the handshake has verified.
    pub fn user(&self, chain: &[CertificateDer<'_>], headers: &HeaderMap) -> Option<UserInfo> {
        let (leaf, rest) = chain.split_first()?;
        let signed_by = |authority: &Option<Verifier>| {
            authority
                .as_ref()
                .is_some_and(|a| a.verify_client_cert(leaf, rest, UnixTime::now()).is_ok())
        };
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
        let name = certificate.subject().iter_common_name().last().and_then(text)?;
        let may_proxy = self.proxy_names.is_empty() || self.proxy_names.contains(&name);
        if may_proxy
            && signed_by(&self.proxies)
            && let Some(user) = self.proxied(headers)
        {
            return Some(user);
        }
        let mut groups: Vec<_> =
            certificate.subject().iter_organization().filter_map(text).collect();
        groups.push(AUTHENTICATED.into());
        signed_by(&self.clients).then(|| UserInfo {
            username: Some(name),
            groups: Some(groups),
            ..UserInfo::default()
        })
    }

    fn proxied(&self, headers: &HeaderMap) -> Option<UserInfo> {
        let values = |names: &[String]| -> Vec<String> {
            let values = names.iter().flat_map(|name| headers.get_all(name.trim()));
            values
                .filter_map(|value| value.to_str().ok())
                .filter(|v| !v.is_empty())
                .map(Into::into)
                .collect()
        };
        let mut extra = BTreeMap::new();
        for (name, prefix) in
            headers.keys().flat_map(|name| self.extra_prefixes.iter().map(move |p| (name, p)))
        {
            if let Some(key) = name.as_str().strip_prefix(&prefix.to_lowercase()) {
                let key = percent_encoding::percent_decode_str(key).decode_utf8_lossy();
                extra.insert(key.into_owned(), values(&[name.to_string()]));
            }
        }
        Some(UserInfo {
            username: Some(values(&self.user_headers).into_iter().next()?),
            uid: values(&self.uid_headers).into_iter().next(),
            groups: Some([values(&self.group_headers), vec![AUTHENTICATED.into()]].concat()),
            extra: Some(extra),
        })
    }
}

const AUTHENTICATED: &str = "system:authenticated";

async fn published(flags: &ServingFlags, client: &Client) -> Result<BTreeMap<String, String>> {
    if flags.authentication_skip_lookup {
        return Ok(BTreeMap::new());
    }
    match Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get_opt(CONFIG_MAP).await {
        Ok(found) => Ok(found.and_then(|map| map.data).unwrap_or_default()),
        Err(_) if flags.authentication_tolerate_lookup_failure => Ok(BTreeMap::new()),
        Err(error) => Err(explain(error)).with_context(|| {
            format!(
                "cannot read the ConfigMap kube-system/{CONFIG_MAP} (bind the Role \
                 {CONFIG_MAP}-reader, or pass --authentication-skip-lookup)"
            )
        }),
    }
}

fn verifier(pem: &str) -> Result<Option<Verifier>> {
    if pem.trim().is_empty() {
        return Ok(None);
    }
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    let built = WebPkiClientVerifier::builder_with_provider(
        roots.into(),
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .allow_unauthenticated()
    .build();
    built.map(Some).context("a client CA bundle holds no PEM certificate")
}
