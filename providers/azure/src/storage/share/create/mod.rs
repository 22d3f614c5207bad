//! Provisions a volume: finds the share of an earlier attempt, or makes it.

mod place;
mod volume;

use cloud_api::{Disk, DiskRequest, Error, ErrorKind, Result};

use super::source::{self, Source};
use super::{LARGEST_GIB, Shares, has_holders, holder_key};
use crate::arm::{Json, is_forbidden};
use crate::placement::{self, GROUP, Placement, SUBSCRIPTION};
use crate::storage::account::{Candidate, Wanted};
use crate::storage::api::{ShareApi, ShareProperties, ShareState};
use crate::storage::class::Class;
use crate::storage::secret::for_another_account;
use crate::storage::share_id::ShareId;
use crate::storage::{AccountRequest, AccountSku, parameters};

const DEFAULT_GIB: u64 = 100;

/// For a failure once the share may exist. After a final error the provisioner would leak it.
fn retryable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Busy | ErrorKind::Transient => error,
        _ => Error::transient(error.to_string()),
    }
}

pub(super) struct Claim<'a> {
    shares: &'a Shares,
    request: &'a DiskRequest,
    class: Class,
    folder: Option<String>,
    /// Its account is empty if the driver has to choose.
    id: ShareId,
    /// `None` if a Secret gives the account.
    wanted: Option<Wanted>,
}

impl<'a> Claim<'a> {
    /// Validates the request, without calling Azure.
    pub(super) fn new(shares: &'a Shares, request: &'a DiskRequest) -> Result<Self> {
        let class = Class::read(&request.parameters, &request.attributes)?;
        let given = &class.parameters;
        let connection = &shares.controller.connection;
        let of_secret = shares.secret.as_ref().map(|secret| secret.account.clone());
        if let (Some(named), Some(other)) = (&class.account, &of_secret)
            && named != other
        {
            return Err(for_another_account(named));
        }
        let volume = request.name.replace('#', "-");
        let mut id = ShareId {
            group: parameters::name(given, &GROUP)?.unwrap_or_else(|| connection.group.clone()),
            account: of_secret.or(class.account.clone()).unwrap_or_default(),
            share: class.share_name(&request.name)?,
            volume: if class.names_the_share() { volume } else { String::new() },
            subscription: parameters::name(given, &SUBSCRIPTION)?
                .filter(|other| *other != connection.subscription)
                .unwrap_or_default(),
            ..ShareId::default()
        };
        id.secret_namespace = id.secret(given).namespace;
        let folder = parameters::folder(given)?;
        let mut claim = Self { shares, request, class, folder, id, wanted: None };
        claim.properties(claim.class.sku, None)?;
        if shares.secret.is_none() {
            claim.wanted = Some(claim.wanted_account()?);
        }
        Ok(claim)
    }

    fn wanted_account(&self) -> Result<Wanted> {
        let class = &self.class;
        let config = &self.shares.pool()?.cloud().config;
        let place = Placement::read(&class.parameters, config)?;
        let sku = class.sku.unwrap_or_default();
        let request = AccountRequest {
            prefix: "f".into(),
            kind: sku.kind_for_shares(),
            sku,
            location: Some(place.location),
            resource_group: Some(place.group),
            subscription: Some(place.subscription),
            tags: placement::user_tags(&class.parameters, &self.shares.controller.tags)?,
            match_tags: class.match_tags,
            ..AccountRequest::default()
        };
        let mut features = class.features.clone();
        features.only_for = class.create_account.then(|| self.request.name.clone());
        Wanted::new(request, features, config)
    }

    fn suffix(&self) -> Option<&str> {
        self.class.mounting.suffix.as_deref()
    }

    fn id_in(&self, account: &str) -> ShareId {
        ShareId { account: account.into(), ..self.id.clone() }
    }

    pub(super) async fn provision(mut self) -> Result<Disk> {
        let shares = self.shares;
        let _lock = shares.controller.locks.lock(&self.id.share).await;
        let mut candidates = Vec::new();
        if let Some(wanted) = &mut self.wanted {
            let pool = shares.pool()?;
            wanted.subnets = pool.subnets(&wanted.features.network).await?;
            if self.id.account.is_empty() {
                candidates = pool.candidates(wanted).await?;
            }
        }
        let (id, gib) = match self.find(&candidates).await? {
            Some((id, share)) => self.adopt(id, share).await?,
            None => self.make(candidates).await?,
        };
        self.describe(&id, gib).await.map_err(retryable)
    }

    async fn look_in(&self, account: &str) -> Result<Option<(ShareId, ShareState)>> {
        let id = self.id_in(account);
        let share = self.shares.api(&id, self.suffix())?.get(&id.share, None).await?;
        Ok(share.map(|share| (id, share)))
    }

    async fn find(&self, candidates: &[Candidate]) -> Result<Option<(ShareId, ShareState)>> {
        if !self.id.account.is_empty() {
            return self.look_in(&self.id.account).await;
        }
        for Candidate { account, available } in candidates {
            // In an account that is not available to us, a share named `data`, say, may be someone
            // else's.
            let ours = |(id, share): &(ShareId, _)| id.volume.is_empty() || has_holders(share);
            let found = self.look_in(&account.name).await?.filter(|it| *available || ours(it));
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Finishes an earlier attempt, or adds this volume to a named share that other volumes use.
    async fn adopt(&self, id: ShareId, mut share: ShareState) -> Result<(ShareId, u64)> {
        if !self.request.size.admits(share.gib) || share.nfs != self.class.mounting.nfs {
            let protocol = if share.nfs { "NFS" } else { "SMB" };
            let message = format!("the share {} has {} GiB, for {protocol}", id.share, share.gib);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        let content = &self.request.content;
        let named = !id.volume.is_empty();
        let unfilled = source::is_unfilled(&share, content, named)?;
        let api = self.shares.api(&id, self.suffix())?;
        if named
            && has_holders(&share)
            && share.metadata.insert(holder_key(&id.volume), "true".into()).is_none()
        {
            api.set_metadata(&id.share, &share.metadata).await.map_err(retryable)?;
        }
        if unfilled {
            let source = Source::open(self.shares, content, &self.class).await;
            if source.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                // The source is gone, so the copy can never finish, and no PV refers to its share
                // yet.
                self.shares.release(&id, api.as_ref()).await.map_err(retryable)?;
                return source.map(|_| (id, share.gib));
            }
            self.fill(&id, source.map_err(retryable)?.as_ref(), true).await?;
        }
        Ok((id, share.gib))
    }

    async fn fill(&self, id: &ShareId, source: Option<&Source>, resumes: bool) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        let target = self.shares.files(id, self.suffix()).await.map_err(retryable)?;
        source.fill(&target, &id.share, resumes).await.map_err(retryable)
    }

    async fn make(&self, candidates: Vec<Candidate>) -> Result<(ShareId, u64)> {
        let source = Source::open(self.shares, &self.request.content, &self.class).await?;
        let share = self.properties(self.sku().await?, source.as_ref())?;
        let id = match &self.wanted {
            Some(wanted) if self.id.account.is_empty() => {
                let beside = source.as_ref().map(|source| source.id.account.as_str());
                self.place(wanted, candidates, beside, &share).await?
            }
            wanted => {
                if let Some(wanted) = wanted.as_ref().filter(|_| self.class.create_account) {
                    let account = wanted.account(&self.id.account);
                    self.shares.pool()?.create_named(wanted, &account).await?;
                    self.prepare(wanted, &account).await?;
                }
                self.create(&self.id, &share).await.map(|()| self.id.clone())?
            }
        };
        self.fill(&id, source.as_ref(), false).await?;
        Ok((id, share.gib.unwrap_or_default()))
    }

    /// The class's sku, or that of the account that it names, if that may be read.
    async fn sku(&self) -> Result<Option<AccountSku>> {
        let (None, Some(name), Some(wanted)) = (self.class.sku, &self.class.account, &self.wanted)
        else {
            return Ok(self.class.sku);
        };
        match self.shares.pool()?.management.reading().await?.get(&wanted.account(name).id).await {
            Err(error) if is_forbidden(&error) => Ok(None),
            account => Ok(account?.and_then(|account| account.text("sku/name").parse().ok())),
        }
    }

    /// The share's properties. Those of a V2 sku default to what Azure recommends for the size.
    fn properties(
        &self,
        sku: Option<AccountSku>,
        source: Option<&Source>,
    ) -> Result<ShareProperties> {
        let family = sku.and_then(|sku| sku.as_str().split('_').next());
        let smallest = match family {
            Some("Premium") => 100,
            Some("PremiumV2" | "StandardV2") => 32,
            _ => 1,
        };
        let smallest = source.map_or(smallest, |source| source.gib.max(smallest));
        let gib = self.request.size.choose(DEFAULT_GIB, smallest..=LARGEST_GIB)?;
        let (iops, bandwidth) = match family {
            Some("PremiumV2") => Some(((3000 + gib).min(102_400), 100 + gib.div_ceil(10))),
            Some("StandardV2") => Some((1000 + gib.div_ceil(5), 60 + gib.div_ceil(50))),
            _ => None,
        }
        .unzip();
        let given = self.class.share.clone();
        Ok(ShareProperties {
            gib: Some(gib),
            iops: given.iops.or(iops),
            bandwidth: given.bandwidth.or(bandwidth),
            ..given
        })
    }

    /// An error that is not retryable means that the share is not there.
    async fn create(&self, id: &ShareId, share: &ShareProperties) -> Result<()> {
        let mut metadata = source::metadata(&self.request.content)?;
        metadata.insert("createdBy".into(), self.shares.controller.driver_name.clone());
        if !id.volume.is_empty() {
            metadata.insert(holder_key(&id.volume), "true".into());
        }
        let api: Box<dyn ShareApi> = if self.class.data_plane {
            Box::new(self.shares.files(id, self.suffix()).await?)
        } else {
            self.shares.api(id, self.suffix())?
        };
        let Err(error) = api.create(&id.share, share, &metadata).await else { return Ok(()) };
        // The error may come from a retry, after a request that succeeded and whose reply was lost.
        match self.look_in(&id.account).await {
            Ok(None) => Err(error),
            Ok(Some(_)) | Err(_) => Err(Error::transient(error.to_string())),
        }
    }
}
