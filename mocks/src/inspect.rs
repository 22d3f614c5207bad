//! What the fault search needs from a fake: its whole state, and out-of-band edits.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::cloud::{Balancer, MockCloud};

/// One line, `<resource>: <detail>`, for each thing that a cloud holds. Server-generated IDs and
/// addresses are replaced by names, and etags and the priorities of our rules are left out.
pub type Facts = BTreeSet<String>;

/// How list responses are paginated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Paging {
    /// As the cloud usually does.
    #[default]
    Usual,
    /// One item a page.
    Single,
    /// One item a page, after a first page that is empty.
    EmptyFirst,
}

impl Paging {
    /// The page size that a fake is given.
    pub(crate) fn size(self, usual: usize) -> usize {
        match self {
            Self::Usual => usual,
            Self::Single => 1,
            Self::EmptyFirst => 0,
        }
    }
}

/// An edit of a Service's resources by somebody else. It does nothing if they do not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tampering {
    /// Its listeners are deleted.
    DropListeners,
    /// Its backends are taken out.
    DropMembers,
    /// The firewall rules that admit its clients are deleted.
    Close,
    /// Those rules are opened to the internet.
    Open,
    /// A stray resource is created with the Service's name, where no provider looks for one.
    Litter,
    /// A firewall rule that [`Inspect::plant`] added is deleted.
    HarmStranger,
    /// The routes to the cluster's machines are deleted.
    DropRoutes,
}

/// A fake cloud that the fault search can run on.
pub trait Inspect: MockCloud {
    /// Its resources at one moment.
    type Saved;

    /// Copies the resources. No operation may be running.
    fn save(&self) -> Self::Saved;

    /// Replaces the resources by a copy.
    fn restore(&self, saved: &Self::Saved);

    /// All that it holds.
    fn facts(&self) -> Facts;

    /// The load balancer at each address of the Service with this UID.
    fn fronts(&self, uid: &str) -> Vec<Balancer>;

    /// The source range of health checks, if the firewalls have to allow it explicitly.
    fn probe_range(&self) -> Option<IpNet>;

    /// Adds resources that users and another cluster own, as similar to ours as possible. That
    /// cluster has a Service `default/web` too.
    fn plant(&self);

    /// Makes an outside edit that concerns the Service with this UID.
    fn tamper(&self, uid: &str, tampering: Tampering);

    /// Sets how list responses are paginated.
    fn set_paging(&self, paging: Paging);
}

/// The name prefix of the resources of the Service with this UID.
pub(crate) fn cloud_name(uid: &str) -> String {
    format!("a{}", uid.replace('-', "")).chars().take(32).collect()
}

/// The name prefix of the other cluster's Service.
pub(crate) const STRANGER: &str = "a5747a9e0000400080005747a9e00000";
