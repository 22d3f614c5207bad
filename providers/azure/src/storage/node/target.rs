//! Which share and folder a volume is, by its id, its context and its Secret.

use std::collections::BTreeMap;

use cloud_api::{Error, ErrorKind, Parameters, Result, SecretName, Volume};

use crate::placement::{self, GROUP, SUBSCRIPTION};
use crate::storage::account::is_account_name;
use crate::storage::parameters::*;
use crate::storage::secret::{account_in, for_another_account};
use crate::storage::share_id::{ShareId, is_share_name};

pub(super) struct Target {
    /// Its account may be empty until the Secret has been read.
    pub id: ShareId,
    pub folder: Option<String>,
    pub mounting: Mounting,
    pub context: Parameters,
}

impl Target {
    /// A statically provisioned volume can have any id, and names its share in its context.
    pub(super) fn read(volume: &Volume) -> Result<Self> {
        let context = read_context(volume)?;
        let mounting = Mounting::read(&context)?;
        let mut id = ShareId::split(&volume.id);
        if !id.vhd.is_empty() {
            return Err(refuse_vhd(&id.vhd));
        }
        if volume.inline || !id.names_a_share() {
            id = ShareId::default();
        }
        if !is_account_name(&id.account) {
            id.account.clear();
        }
        for (part, key) in [(&mut id.group, &GROUP), (&mut id.subscription, &SUBSCRIPTION)] {
            if let Some(name) = name(&context, key)? {
                *part = name;
            }
        }
        let lower = |text: &str| Some(text.to_lowercase()).filter(|name| is_account_name(name));
        let named = context.parse(&ACCOUNT, lower)?;
        let of_id = id.share.clone();
        let inner = read_share_name(&context, &mut id)?;
        // If the context names another share, the id only happens to look like one of ours.
        let guessed = named.is_none() && (id.migrated || id.share != of_id);
        id.account = named.unwrap_or(id.account);
        match account_in(&volume.secrets) {
            Some(account) if id.account.is_empty() || guessed => id.account = account,
            Some(account) if account != id.account => return Err(for_another_account(&id.account)),
            _ => {}
        }

        let folders: Vec<_> = inner.into_iter().chain(folder(&context)?).collect();
        let folder = Some(folders.join("/")).filter(|path| !path.is_empty());
        if id.share.is_empty() {
            let message = format!("{:?} and its context name no share", volume.id);
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        if volume.inline && mounting.nfs {
            return Err(Error::invalid("protocol: an inline volume cannot be an NFS share"));
        }
        // mount.cifs puts the folder among the options that it gives to the kernel.
        if let Some(path) = folder.as_ref().filter(|path| volume.inline && path.contains(',')) {
            return Err(FOLDER.refuse(path));
        }
        Ok(Self { id, folder, mounting, context })
    }

    /// Whether the mount needs the account's key.
    pub(super) fn wants_key(&self) -> bool {
        !self.mounting.nfs || (self.mounting.create_folder && self.folder.is_some())
    }

    /// An inline volume can have a Secret only from its Pod's namespace.
    pub(super) fn secret(&self, inline: bool) -> Option<SecretName> {
        let mut secret = self.id.secret(&self.context);
        if inline {
            secret.namespace = self.context.metadata("pod.namespace")?.into();
        }
        (self.context.text(&SECRET).is_some() || !self.id.account.is_empty()).then_some(secret)
    }
}

/// Rejects a key given in two spellings with different values. Go would pick one at random.
fn read_context(volume: &Volume) -> Result<Parameters> {
    let mut seen = BTreeMap::new();
    for (key, value) in &volume.context {
        if seen.insert(key.to_lowercase(), value).is_some_and(|other| other != value) {
            return Err(Error::invalid(format!("the volume's context has {key:?} twice")));
        }
    }
    Ok(Parameters::lenient(&volume.context, &[CLASS, CONTEXT_ONLY].concat()))
}

/// Puts the context's share into `id`. Gives the folder of a name such as `share/folder`.
fn read_share_name(context: &Parameters, id: &mut ShareId) -> Result<Option<String>> {
    let Some(template) = context.text(&SHARE) else { return Ok(None) };
    let filled = placement::fill(template, context);
    let path = filled.trim_matches('/');
    let (share, inner) = path.split_once('/').map_or((path, None), |(a, b)| (a, Some(b)));
    let share = share.to_lowercase();
    if is_share_name(&share) && inner.is_none_or(|it| is_folder(it) && !it.contains("${")) {
        id.share = share;
        Ok(inner.map(str::to_owned))
    } else if inner.is_none() && !id.volume.is_empty() {
        // `shareName` is a class's template, and the id already has the expanded name.
        Ok(None)
    } else {
        Err(SHARE.refuse(&filled))
    }
}
