//! Which identity the config and the environment select.

use std::path::{Path, PathBuf};

use azure_core::credentials::Secret;
use azure_identity::UserAssignedId;
use cloud_api::{Error, Result, Setting, Setup};

use super::assertion::CertificateFile;
use crate::config::{Document, keys};

pub(crate) struct Identity {
    /// May be empty for a managed identity and for the CLI.
    pub(super) tenant: String,
    /// Empty for those two.
    pub(super) client: String,
    pub(super) network_tenant: Option<String>,
    pub(super) method: Method,
}

pub(super) enum Method {
    TokenFile(PathBuf),
    Token(Secret),
    Managed(Option<UserAssignedId>),
    /// A managed identity if this machine has it, and otherwise `az login`.
    ManagedOrCli(Option<UserAssignedId>),
    Cli,
    Secret(Secret),
    Certificate(CertificateFile),
}

impl Identity {
    /// The workload identity that a Pod's service account token stands for.
    pub(crate) fn of_pod(tenant: &str, client: &str, token: &str) -> Self {
        let method = Method::Token(Secret::new(token.to_owned()));
        Self { tenant: tenant.into(), client: client.into(), network_tenant: None, method }
    }

    /// The first kind that is configured wins; a failing one never falls back to the next. A
    /// person's command uses `az login` in place of a kind that this machine does not have.
    pub(crate) fn new(document: &Document, setup: &Setup) -> Result<Self> {
        if setup.profile.is_some() {
            return Err(Error::invalid("--profile is for AWS; on Azure, use `az login`"));
        }
        let needs_cli = |file: &str| setup.interactive && !Path::new(file).exists();
        let either = |variable, key: &Setting| {
            let text = setup.var(variable).map(str::to_owned).or(document.text(key)?);
            Ok::<_, Error>(text.map(|text| text.trim().to_owned()))
        };
        let on = |key| Ok::<_, Error>(document.switch(key)?.unwrap_or(false));
        let token_variable = "AZURE_FEDERATED_TOKEN_FILE";

        let method = if setup.var(token_variable).is_some() || on(&keys::USE_WORKLOAD_IDENTITY)? {
            let path = either(token_variable, &keys::TOKEN_FILE)?;
            if needs_cli(path.as_deref().unwrap_or_default()) {
                Method::Cli
            } else {
                Method::TokenFile(document.required(&keys::TOKEN_FILE, path)?.into())
            }
        } else if on(&keys::USE_MANAGED_IDENTITY)? {
            let id = document.read(&keys::ASSIGNED_IDENTITY, |id| Some(assigned(id)))?;
            if setup.interactive { Method::ManagedOrCli(id) } else { Method::Managed(id) }
        } else if let Some(secret) = either("AZURE_CLIENT_SECRET", &keys::CLIENT_SECRET)? {
            Method::Secret(Secret::new(secret))
        } else if let Some(path) = document.text(&keys::CERTIFICATE)?.filter(|it| !needs_cli(it)) {
            let password = document.text(&keys::CERTIFICATE_PASSWORD)?.unwrap_or_default();
            let file = CertificateFile { path: path.into(), password: Secret::new(password) };
            file.load().map_err(|why| document.error(&keys::CERTIFICATE, why))?;
            Method::Certificate(file)
        } else if setup.interactive {
            Method::Cli
        } else if document.is_set(&keys::DATA_PLANE_IDENTITY) {
            let problem = "data-plane identities are not supported";
            return Err(document.error(&keys::DATA_PLANE_IDENTITY, problem));
        } else {
            let problem = "is missing, and so is every other credential: a federated token file, \
                           useManagedIdentityExtension and aadClientCertPath";
            return Err(document.error(&keys::CLIENT_SECRET, problem));
        };

        let tenant = either("AZURE_TENANT_ID", &keys::TENANT)?;
        let foreign =
            |other: &String| !tenant.as_ref().is_some_and(|t| t.eq_ignore_ascii_case(other));
        let network_tenant = document.name(&keys::NETWORK_TENANT)?.filter(foreign);
        let is_managed = matches!(method, Method::Managed(_) | Method::ManagedOrCli(_));
        if is_managed && network_tenant.is_some() {
            let problem = "a managed identity cannot sign in to another tenant";
            return Err(document.error(&keys::NETWORK_TENANT, problem));
        }
        if is_managed || matches!(method, Method::Cli) {
            let tenant = tenant.unwrap_or_default();
            return Ok(Self { tenant, client: String::new(), network_tenant, method });
        }
        let tenant = document.required(&keys::TENANT, tenant)?;
        if tenant.eq_ignore_ascii_case("adfs") {
            return Err(document.error(&keys::TENANT, "AD FS is not supported"));
        }
        let client = either("AZURE_CLIENT_ID", &keys::CLIENT_ID)?;
        let client = document.required(&keys::CLIENT_ID, client)?;
        Ok(Self { tenant, client, network_tenant, method })
    }
}

fn assigned(id: &str) -> UserAssignedId {
    if id.to_lowercase().contains("/subscriptions/") {
        UserAssignedId::ResourceId(id.to_owned())
    } else {
        UserAssignedId::ClientId(id.to_owned())
    }
}
