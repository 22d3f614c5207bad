//! The endpoints of Resource Manager, sign-in and storage.

use cloud_api::{Error, Result, Setup};
use serde_json::Value;
use url::Url;

use super::{Document, keys};
use crate::arm::Json;
use crate::transport::{self, Transport};

pub(super) const STACK_CLOUD: &str = "azurestackcloud";
const PUBLIC_STORAGE_SUFFIX: &str = "core.windows.net";
const BUILT_IN: [&str; 6] = [
    "",
    "azurecloud",
    "azurepubliccloud",
    "azurechinacloud",
    "azureusgovernment",
    "azureusgovernmentcloud",
];
const ENVIRONMENT_FILE: &str = "AZURE_ENVIRONMENT_FILEPATH";

pub(crate) struct Endpoints {
    pub manager: Url,
    pub login: Url,
    /// The DNS suffix of storage accounts.
    pub storage_suffix: String,
    audience: String,
}

impl Endpoints {
    /// The built-in cloud, overridden by discovery and then by the environment file.
    pub(crate) async fn resolve(
        document: &Document,
        setup: &Setup,
        transport: &dyn Transport,
    ) -> Result<Self> {
        let cloud = cloud_name(document)?;
        let file = setup.var(ENVIRONMENT_FILE).filter(|_| cloud == STACK_CLOUD);
        let file = file.map(read_environment).transpose()?;
        let mut endpoints = Self::built_in(&cloud)?;
        if let Some(problem) = unknown_cloud(document, &cloud).filter(|_| file.is_none()) {
            tracing::warn!("{problem}");
        }

        if let Some(address) = document.read(&keys::MANAGER_ENDPOINT, |text| web_url(text).ok())? {
            let path = format!("{}/metadata/endpoints", address.path().trim_end_matches('/'));
            let url = transport::at(&address, &path, Some("api-version=2019-05-01"));
            let clouds = transport::get_json(transport, http::Request::get(url.as_str())).await;
            let clouds = clouds.map_err(|e| e.context(keys::MANAGER_ENDPOINT.name))?;
            let named = |entry: &&Value| cloud.is_empty() || entry.is("name", &cloud);
            match clouds.as_array().into_iter().flatten().find(named) {
                Some(entry) => {
                    endpoints.manager =
                        entry.filled("resourceManager").map_or(Ok(address), web_url)?;
                    endpoints.login = web_url(entry.text("authentication/loginEndpoint"))?;
                    endpoints.use_storage_suffix(entry.filled("suffixes/storage"));
                    let audience = entry.texts("authentication/audiences").next();
                    endpoints.audience = audience.unwrap_or(endpoints.manager.as_str()).to_owned();
                }
                None => tracing::warn!(%url, cloud, "discovery does not list this cloud"),
            }
        }
        if let Some(file) = file {
            let url = |text| web_url(text).map_err(|e| e.context(ENVIRONMENT_FILE));
            let manager = file.filled("resourcemanagerendpoint");
            if let Some((manager, audience)) = manager.zip(file.filled("tokenaudience")) {
                endpoints.manager = url(manager)?;
                endpoints.audience = audience.to_owned();
            }
            endpoints.use_storage_suffix(file.filled("storageendpointsuffix"));
            if let Some(login) = file.filled("activedirectoryendpoint") {
                endpoints.login = url(login)?;
            }
        }
        Ok(endpoints)
    }

    fn use_storage_suffix(&mut self, suffix: Option<&str>) {
        if let Some(suffix) = suffix {
            self.storage_suffix = suffix.to_owned();
        }
    }

    pub(crate) fn built_in(cloud: &str) -> Result<Self> {
        let (manager, login, storage) = match cloud {
            "azurechinacloud" => {
                ("management.chinacloudapi.cn", "login.chinacloudapi.cn", "core.chinacloudapi.cn")
            }
            "azureusgovernment" | "azureusgovernmentcloud" => (
                "management.usgovcloudapi.net",
                "login.microsoftonline.us",
                "core.usgovcloudapi.net",
            ),
            _ => ("management.azure.com", "login.microsoftonline.com", PUBLIC_STORAGE_SUFFIX),
        };
        let audience = format!("https://{manager}");
        Ok(Self {
            manager: web_url(&audience)?,
            login: web_url(&format!("https://{login}"))?,
            storage_suffix: storage.into(),
            audience,
        })
    }

    /// The OAuth scope of tokens.
    pub(crate) fn scope(&self) -> String {
        format!("{}/.default", self.audience.trim_end_matches('/'))
    }
}

pub(super) fn cloud_name(document: &Document) -> Result<String> {
    Ok(document.read(&keys::CLOUD, |text| Some(text.to_lowercase()))?.unwrap_or_default())
}

/// The warning for a cloud that is neither built in nor discovered.
fn unknown_cloud(document: &Document, cloud: &str) -> Option<Error> {
    let problem = format!(
        "{cloud:?} is not AzurePublicCloud, AzureChinaCloud or AzureUSGovernmentCloud, so public \
         Azure is used, as in Go; for another cloud set resourceManagerEndpoint"
    );
    let is_known = BUILT_IN.contains(&cloud) || document.is_set(&keys::MANAGER_ENDPOINT);
    (!is_known).then(|| document.error(&keys::CLOUD, problem))
}

fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::invalid(format!("{text:?} is not an http or https URL")))
}

/// The file's keys, lower-cased.
fn read_environment(path: &str) -> Result<Value> {
    let bad = |why: String| Error::invalid(format!("{ENVIRONMENT_FILE}: {path}: {why}"));
    let text = std::fs::read_to_string(path).map_err(|e| bad(e.to_string()))?;
    let keys: serde_json::Map<String, Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|e| bad(e.to_string()))?;
    Ok(keys.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warning(config: &str) -> Option<String> {
        let mut setup = Setup::new("prod");
        setup.config = Some(cloud_api::ConfigFile::new("azure.json", config));
        let document = Document::parse(&setup).unwrap();
        unknown_cloud(&document, &cloud_name(&document).unwrap()).map(|error| error.to_string())
    }

    #[test]
    fn a_cloud_that_is_neither_built_in_nor_discovered_is_named_with_its_line() {
        let mistyped = warning("cloud: AzureChina").unwrap();
        assert!(mistyped.starts_with(r#"azure.json: line 1: cloud: "azurechina" is not"#));
        assert_eq!(warning("cloud: AzureChinaCloud"), None);
        assert_eq!(warning("cloud: Mine\nresourceManagerEndpoint: http://127.0.0.1"), None);
    }
}
