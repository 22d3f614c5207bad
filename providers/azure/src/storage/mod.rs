//! Storage accounts, and `file.csi.azure.com`, which keeps SMB shares in them.

mod accounts;
mod host;
mod kind;
mod parameters;
mod share_id;
mod shares;

pub use self::accounts::{AccountKey, AccountRequest, StorageAccount, StorageAccounts};
pub use self::kind::{AccessTier, AccountKind, AccountSku};
pub(crate) use self::shares::Driver;
