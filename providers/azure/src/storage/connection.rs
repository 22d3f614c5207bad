//! The Azure APIs that the file driver can reach. Without a cloud config, those are the Files REST
//! API, and Resource Manager with a Pod's workload identity.

use std::sync::Arc;

use cloud_api::{Error, Parameters, Result, Setup};
use url::Url;

use super::account::AccountKey;
use super::options;
use super::rest::FileService;
use crate::arm::{Arm, Caller};
use crate::config::{Config, Document, Endpoints, keys};
use crate::credentials::{Credentials, Identity};
use crate::transport::Transport;
use crate::{Azure, Cloud};

/// A URL under which each account's Files REST API is at `/<account>`, as on an emulator.
const FILES_ENDPOINT: &str = "AZURE_FILES_ENDPOINT";

pub(super) struct Connection {
    /// Resource Manager with the driver's own identity, or why that is unavailable.
    pub cloud: Result<Arc<Cloud>>,
    /// The cluster's subscription, resource group and tenant. Each may be empty.
    pub subscription: String,
    pub group: String,
    pub tenant: Option<String>,
    pub setup: Setup,
    pub endpoints: Endpoints,
    files_endpoint: Option<Url>,
    transport: Arc<dyn Transport>,
    user_agent: String,
}

impl Connection {
    pub(super) async fn open(azure: &Azure, setup: &Setup, flags: &Parameters) -> Result<Self> {
        let bad_url = |error| Error::invalid(format!("{FILES_ENDPOINT}: {error}"));
        let mut connection = Self {
            cloud: Err(Error::unready("there is no cloud config")),
            subscription: String::new(),
            group: String::new(),
            tenant: setup.var("AZURE_TENANT_ID").map(str::to_owned),
            setup: setup.clone(),
            endpoints: Endpoints::built_in("")?,
            files_endpoint: setup
                .var(FILES_ENDPOINT)
                .map(Url::parse)
                .transpose()
                .map_err(bad_url)?,
            transport: azure.transport(setup)?,
            user_agent: crate::user_agent(&options::user_agent(flags)?),
        };
        let document = setup.config.as_ref().map(|_| Document::for_storage(setup)).transpose()?;
        if let Some(document) = document.filter(|document| !document.is_empty()) {
            connection.configure(&document, flags).await?;
        }
        Ok(connection)
    }

    async fn configure(&mut self, document: &Document, flags: &Parameters) -> Result<()> {
        let mut config = Config::new(document, &self.setup)?;
        config.user_agent += &format!(" {}", options::user_agent(flags)?);
        self.user_agent = crate::user_agent(&config.user_agent);
        self.subscription = config.subscription.clone();
        self.group = config.group.clone();
        self.tenant = self.tenant.take().or(document.name(&keys::TENANT)?);
        self.endpoints = Endpoints::resolve(document, &self.setup, self.transport.as_ref()).await?;
        // A node's config often has no credentials, and a Secret needs none.
        self.cloud = match Identity::new(document, &self.setup) {
            Ok(identity) => Ok(Cloud::new(
                config,
                identity,
                &self.endpoints,
                self.transport.clone(),
                &self.setup,
            )?),
            Err(error) => {
                tracing::warn!("{error}; only Secrets and workload identities can open accounts");
                Err(Error::unready(error.to_string()))
            }
        };
        Ok(())
    }

    /// Resource Manager as another identity.
    pub(super) fn arm_as(&self, identity: Identity) -> Result<Arm> {
        let transport = self.transport.clone();
        let setup = &self.setup;
        let credentials = Credentials::new(identity, &self.endpoints, transport.clone(), setup)?;
        let caller = Caller {
            network_subscription: String::new(),
            group: self.group.clone(),
            user_agent: self.user_agent.clone(),
        };
        Ok(Arm::new(self.endpoints.manager.clone(), transport, credentials, caller, setup))
    }

    /// The storage suffix of a class or a context, or else the cloud's.
    pub(super) fn suffix<'a>(&'a self, given: Option<&'a str>) -> &'a str {
        given.unwrap_or(&self.endpoints.storage_suffix)
    }

    /// The Files REST API of an account, whose name has been checked.
    pub(super) fn files(
        &self,
        account: &str,
        key: &AccountKey,
        suffix: Option<&str>,
    ) -> Result<FileService> {
        let root = match &self.files_endpoint {
            Some(url) => format!("{}/{account}", url.as_str().trim_end_matches('/')),
            None => format!("https://{account}.file.{}", self.suffix(suffix)),
        };
        Ok(FileService {
            root: Url::parse(&root).map_err(|error| Error::invalid(format!("{root}: {error}")))?,
            signer: super::rest::Signer::new(account, key)?,
            transport: self.transport.clone(),
            fence: self.setup.fence.clone(),
            user_agent: self.user_agent.clone(),
        })
    }
}
