//! What Kubernetes stores for a new volume: its id, its context and its Secret.

use cloud_api::{Disk, Result, Setting, Values};

use super::Claim;
use crate::placement;
use crate::storage::account::NetworkAccess;
use crate::storage::parameters::{FOLDER, PROTOCOL, SECRET, SECRET_NAMESPACE, SERVER, SHARE};
use crate::storage::secret::AccountSecret;
use crate::storage::share_id::ShareId;

impl Claim<'_> {
    pub(super) async fn describe(&self, id: &ShareId, gib: u64) -> Result<Disk> {
        let class = &self.class;
        let mut disk = Disk::new(id.to_string(), gib);
        disk.shareable = true;
        disk.context = self.context(id);
        if let Some(wanted) = self.wanted.as_ref().filter(|_| class.store_key) {
            let account = wanted.account(&id.account);
            let key = self.shares.pool()?.key(&account, class.mounting.latest_key).await?;
            let secret = AccountSecret { account: account.name, key };
            disk.secret = Some((id.secret(&class.parameters), secret.into_secrets()));
            disk.replaces_secret = class.parameters.text(&SECRET).is_none();
        }
        Ok(disk)
    }

    /// The class's parameters, and what the Go driver adds to them.
    fn context(&self, id: &ShareId) -> Values {
        let mut context = self.request.parameters.clone();
        let mut set = |setting: &Setting, value: &str| {
            let typed = context.keys().find(|key| key.eq_ignore_ascii_case(setting.name)).cloned();
            context.insert(typed.unwrap_or_else(|| setting.name.to_lowercase()), value.into());
        };
        set(&SECRET_NAMESPACE, &id.secret_namespace);
        if self.class.mounting.nfs {
            set(&PROTOCOL, "nfs");
        }
        if let Some(folder) = &self.folder {
            set(&FOLDER, folder);
        }
        let given = &self.class.parameters;
        if given.text(&SHARE).is_some_and(|name| placement::fill(name, given) != id.share) {
            set(&SHARE, &id.share);
        }
        if matches!(self.class.features.network, NetworkAccess::Private { .. }) {
            let suffix = self.shares.controller.connection.suffix(self.suffix());
            set(&SERVER, &format!("{}.privatelink.file.{suffix}", id.account));
        }
        context
    }
}
