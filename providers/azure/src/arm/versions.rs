//! The API version of each request.
//!
//! They match cloud-provider-azure's. A GET and a PUT at an older version would reset the fields
//! that the older version lacks.

use crate::resource::id::{kind_of, scale_set_of, segment};

/// The query of every request for the path.
pub(super) fn query(endpoint: &url::Url, path: &str, read: bool) -> &'static str {
    let in_china = endpoint.domain().is_some_and(|host| host.ends_with(".chinacloudapi.cn"));
    let kind = kind_of(path).to_lowercase();
    let by_id = path.matches('/').count().is_multiple_of(2);
    match (segment(path, "providers").to_lowercase().as_str(), kind.as_str()) {
        (_, "providers" | "tags") => "api-version=2021-04-01",
        ("microsoft.compute", "networkinterfaces" | "publicipaddresses") => {
            "api-version=2018-10-01"
        }
        // Roles made for Go allow this, and not a GET of `instanceView` itself.
        ("microsoft.compute", "virtualmachines")
            if read && (by_id || scale_set_of(path).is_some()) =>
        {
            "api-version=2025-04-01&$expand=instanceView"
        }
        ("microsoft.compute", "disks" | "snapshots") => "api-version=2025-01-02",
        ("microsoft.storage", _) if in_china => "api-version=2023-05-01",
        ("microsoft.storage", _) => "api-version=2025-01-01",
        ("microsoft.network", "privatednszones" | "virtualnetworklinks") => {
            "api-version=2024-06-01"
        }
        ("microsoft.compute", _) => "api-version=2025-04-01",
        _ => "api-version=2025-05-01",
    }
}
