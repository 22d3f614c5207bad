//! The kinds and SKUs of storage accounts, and their valid combinations.

use std::fmt;
use std::str::FromStr;

use cloud_api::{Error, Result};

/// Declares an enum whose values have names in Azure, which are read in any case.
macro_rules! named {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* #[doc = concat!("`", $text, "`.")] $variant,)+
        }

        impl $name {
            /// Azure's name for it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let found = [$(Self::$variant),+].into_iter().find(|value| value.as_str().eq_ignore_ascii_case(text));
                found.ok_or_else(|| Error::invalid(format!("{text:?} is not one of {}", [$($text),+].join(", "))))
            }
        }
    };
}

named! {
    /// What a storage account can hold. Azure refuses to create one without it.
    AccountKind {
        #[default] StorageV2 = "StorageV2",
        FileStorage = "FileStorage",
        BlockBlobStorage = "BlockBlobStorage",
        Storage = "Storage",
        BlobStorage = "BlobStorage",
    }
}

named! {
    /// A storage account's performance tier and redundancy.
    AccountSku {
        #[default] StandardLrs = "Standard_LRS",
        StandardGrs = "Standard_GRS",
        StandardRagrs = "Standard_RAGRS",
        StandardZrs = "Standard_ZRS",
        StandardGzrs = "Standard_GZRS",
        StandardRagzrs = "Standard_RAGZRS",
        PremiumLrs = "Premium_LRS",
        PremiumZrs = "Premium_ZRS",
        StandardV2Lrs = "StandardV2_LRS",
        StandardV2Grs = "StandardV2_GRS",
        StandardV2Zrs = "StandardV2_ZRS",
        StandardV2Gzrs = "StandardV2_GZRS",
        PremiumV2Lrs = "PremiumV2_LRS",
        PremiumV2Zrs = "PremiumV2_ZRS",
    }
}

named! {
    /// The default tier of a storage account's blobs.
    AccessTier {
        #[default] Hot = "Hot",
        Cool = "Cool",
    }
}

impl AccountSku {
    /// The kind of account that holds file shares of this sku.
    pub fn kind_for_shares(self) -> AccountKind {
        if self.as_str().starts_with("Standard_") {
            AccountKind::StorageV2
        } else {
            AccountKind::FileStorage
        }
    }
}

impl AccountKind {
    /// Whether an account of this kind can have `sku`.
    pub fn allows(self, sku: AccountSku) -> bool {
        use AccountSku::*;
        match self {
            Self::StorageV2 => sku.kind_for_shares() == self || sku == PremiumLrs,
            Self::FileStorage => sku.kind_for_shares() == self,
            Self::BlockBlobStorage => matches!(sku, PremiumLrs | PremiumZrs),
            Self::Storage | Self::BlobStorage => {
                matches!(sku, StandardLrs | StandardGrs | StandardRagrs)
            }
        }
    }
}
