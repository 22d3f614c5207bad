//! The node side of the file driver: what to mount, and with which key.

mod mount;
mod target;

use async_trait::async_trait;
use cloud_api::{
    DiskHost, Error, Host, Parameters, Result, SecretName, Secrets, Source, Values, Volume,
};
use serde_json::Value;

use self::mount::UserOptions;
use self::target::Target;
use super::AccountKey;
use super::account::is_account_name;
use super::connection::Connection;
use super::options::{INLINE_IDENTITY, NodeOptions};
use super::parameters::{CLASS, CLIENT, SECRET_ONLY, WITH_POD_TOKEN, is_on};
use super::secret::{field, key_in};
use crate::credentials::Identity;
use crate::resource::id::is_name;

/// Where the kubelet puts a Pod's tokens, in the context or among the secrets.
const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";
const AUDIENCE: &str = "api://AzureADTokenExchange";

pub(super) struct ShareHost {
    pub connection: Connection,
    pub options: NodeOptions,
    pub node_id: String,
}

impl ShareHost {
    async fn key(&self, volume: &Volume, target: &Target) -> Result<AccountKey> {
        if let Some(client) = &target.mounting.client {
            return self.key_as_pod(volume, target, client).await;
        }
        match key_in(&volume.secrets) {
            Some(key) => Ok(key),
            None => {
                let step = format!("no Secret holds the key of {}", target.id.account);
                self.key_as_node(volume, target).await.map_err(|error| error.context(step))
            }
        }
    }

    async fn key_as_node(&self, volume: &Volume, target: &Target) -> Result<AccountKey> {
        let mounting = &target.mounting;
        if is_on(&target.context, &SECRET_ONLY)? {
            return Err(Error::unready(format!("{} allows no other source", SECRET_ONLY.name)));
        }
        if volume.inline && !self.options.inline_identity {
            let flag = INLINE_IDENTITY.name;
            return Err(Error::unready(format!(
                "an inline volume needs a Secret, unless --{flag} is set"
            )));
        }
        // A Pod's spec must not make the node authenticate with the key to a server of its choice.
        if volume.inline && (mounting.server.is_some() || mounting.suffix.is_some()) {
            return Err(Error::unready(
                "an inline volume with server or storageEndpointSuffix needs a Secret",
            ));
        }
        let cloud = self.connection.cloud.clone()?;
        let path = target.id.storage_account(&cloud.config).keys_path();
        AccountKey::pick(&cloud.arm.post(&path).await?, mounting.latest_key)
    }

    /// Never falls back to another source: the volume is only for Pods with this identity.
    async fn key_as_pod(
        &self,
        volume: &Volume,
        target: &Target,
        client: &str,
    ) -> Result<AccountKey> {
        let connection = &self.connection;
        let tokens =
            field(volume.secrets.expose(), &[TOKENS]).or(field(&volume.context, &[TOKENS]));
        let tokens: Value = serde_json::from_str(tokens.unwrap_or_default()).unwrap_or_default();
        let token = tokens[AUDIENCE]["token"].as_str().ok_or_else(|| {
            Error::unready(format!(
                "clientID needs the Pod's token: add {AUDIENCE} to the CSIDriver's tokenRequests"
            ))
        })?;
        let lacks = |key| Error::invalid(format!("without a cloud config, clientID needs {key}"));
        let tenant = target.mounting.tenant.as_ref().or(connection.tenant.as_ref());
        let identity = Identity::of_pod(tenant.ok_or_else(|| lacks("tenantID"))?, client, token);
        let account = target.id.storage_account_in(&connection.subscription, &connection.group);
        if account.id.contains("//") {
            return Err(lacks("subscriptionID and resourceGroup"));
        }
        let keys = connection.arm_as(identity)?.post(&account.keys_path()).await?;
        AccountKey::pick(&keys, target.mounting.latest_key)
    }

    async fn create_folder(
        &self,
        volume: &Volume,
        target: &Target,
        key: &AccountKey,
    ) -> Result<()> {
        let Some(folder) = target.folder.as_ref().filter(|_| target.mounting.create_folder) else {
            return Ok(());
        };
        // A Pod's spec must not choose where the node sends requests.
        let suffix = target.mounting.suffix.as_deref().filter(|_| !volume.inline);
        let files = self.connection.files(&target.id.account, key, suffix)?;
        files.ensure_folder(&target.id.share, folder).await
    }
}

#[async_trait]
impl DiskHost for ShareHost {
    async fn describe(&self) -> Result<Host> {
        Ok(Host::new(&self.node_id))
    }

    fn secret_of(&self, volume: &Volume) -> Option<SecretName> {
        let target = Target::read(volume).ok().filter(|target| target.mounting.client.is_none())?;
        let secret = target.secret(volume.inline).filter(|_| target.wants_key());
        secret.filter(|secret| is_name(&secret.namespace) && is_name(&secret.name))
    }

    fn needs_pod(&self, volume: &Volume) -> bool {
        // Also for a volume that we then reject, since the Go driver has staged nothing for it.
        let context = Parameters::lenient(&volume.context, CLASS);
        context.text(&CLIENT).is_some() || is_on(&context, &WITH_POD_TOKEN) == Ok(true)
    }

    async fn locate(&self, volume: &Volume) -> Result<Option<Source>> {
        let target = Target::read(volume)?;
        let user = UserOptions::read(volume, &target)?;
        let account = &target.id.account;
        let mounting = &target.mounting;
        if !is_account_name(account) {
            return Err(Error::unready(
                "neither the volume's id, its storageAccount nor its Secret names a storage account",
            ));
        }
        let suffix = self.connection.suffix(mounting.suffix.as_deref());
        let server = mounting.server.clone().unwrap_or_else(|| format!("{account}.file.{suffix}"));
        let mut share = mount::plan(&target, &server, &user, volume.group, &self.options);
        if target.wants_key() {
            let key = self.key(volume, &target).await;
            if !mounting.nfs {
                // mount.cifs reads the password from this variable.
                let password = key.clone()?.expose().to_owned();
                share.environment = Secrets::new(Values::from([("PASSWD".into(), password)]));
            }
            // Best effort, as in Go: the folder may already exist, and otherwise the mount fails.
            let made = async { self.create_folder(volume, &target, &key?).await };
            if let Err(error) = made.await {
                tracing::warn!("createFolderIfNotExist: {error}");
            }
        }
        Ok(Some(Source::Share(share)))
    }
}
