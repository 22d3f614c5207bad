//! Classifies Azure Resource Manager (ARM) errors by what the caller should do.

use cloud_api::{Error, ErrorKind};
use serde_json::Value;

use super::Json;
use crate::resource::Id;

const STALE: &str = "PreconditionFailed";
const BUSY: [&str; 5] = [
    "RetryableError",
    "RetryableErrorDueToAnotherOperation",
    "AnotherOperationInProgress",
    "OperationPreempted",
    "Conflict",
];
const STORAGE_BUSY: [&str; 3] =
    ["StorageAccountOperationInProgress", "StorageAccountIsNotProvisioned", "ShareBeingDeleted"];
const SUPERSEDED: [&str; 2] = ["Canceled", "CanceledAndSupersededDueToAnotherOperation"];
const MISSING: [&str; 7] = [
    "ResourceNotFound",
    "ShareNotFound",
    "ShareSnapshotNotFound",
    "StorageAccountNotFound",
    "NotFound",
    "ParentResourceNotFound",
    "ResourceGroupNotFound",
];

/// Parses the error in a response body. For a failed async operation, `status` is 200.
pub(super) fn from_body(status: u16, body: &Value) -> Error {
    let error = body.at("error");
    let details = error.items("details");
    let any_of = |codes: &[&str]| {
        details.iter().chain([error]).any(|part| codes.contains(&part.text("code")))
    };
    let mut code = error.filled("code").map_or_else(|| format!("HTTP {status}"), str::to_owned);
    let mut message = format!("{code}: {}", error.filled("message").unwrap_or("no reason given"));
    for detail in details {
        message += &format!(" ({}: {})", detail.text("code"), detail.text("message"));
    }
    let quota = ["Quota", "LimitReached", "LimitExceeded", "ExceedsAccountLimit"]
        .iter()
        .any(|word| code.contains(word));
    let kind = match status {
        _ if code == "OperationNotAllowed" && message.contains("maximum number of data disks") => {
            ErrorKind::Exhausted
        }
        _ if status == 412 || any_of(&SUPERSEDED) || body.is("status", "Canceled") => {
            code = STALE.into();
            ErrorKind::Busy
        }
        _ if any_of(&BUSY) => {
            code = BUSY[0].into();
            ErrorKind::Busy
        }
        _ if any_of(&STORAGE_BUSY) => ErrorKind::Busy,
        429 => ErrorKind::Busy,
        401 | 403 => ErrorKind::Denied,
        _ if quota => ErrorKind::Exhausted,
        408 | 500.. => ErrorKind::Transient,
        _ if code.starts_with("Internal") => ErrorKind::Transient,
        _ => ErrorKind::Unready,
    };
    // A VMSS returns this for an instance that it no longer has.
    if status == 400 && message.contains("not an active Virtual Machine Scale Set VM") {
        code = MISSING[0].into();
    }
    Error::new(kind, message).with_code(code)
}

/// Whether the resource changed since it was read (a stale ETag): read it again and replan.
pub(crate) fn is_stale(error: &Error) -> bool {
    error.code() == Some(STALE)
}

/// Whether another operation is running on the resource. That is not throttling.
pub(super) fn is_busy(error: &Error) -> bool {
    error.code() == Some(BUSY[0])
}

/// Whether Azure says that there is no such resource. A bare 404 may not come from Azure.
pub(crate) fn is_missing(error: &Error) -> bool {
    error.code().is_some_and(|code| MISSING.contains(&code))
}

/// Whether a write was rejected for its content, so that a part of it might succeed.
pub(crate) fn is_content_error(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unready | ErrorKind::Exhausted)
        || matches!(error.code(), Some("LinkedAuthorizationFailed" | "RequestDisallowedByPolicy"))
}

/// Whether Azure RBAC forbids the call itself.
pub(crate) fn is_forbidden(error: &Error) -> bool {
    error.code() == Some("AuthorizationFailed")
}

pub(super) fn is_bad_token(error: &Error) -> bool {
    error.code().is_some_and(|code| code.contains("AuthenticationToken"))
}

/// Whether a 429 comes from ARM's subscription limit, and not from one resource provider.
pub(super) fn is_subscription_throttle(error: &Error) -> bool {
    error.code().is_some_and(|code| code.ends_with("RequestsThrottled"))
}

/// The referenced resource whose provisioning state blocked a write. Only the message names it.
pub(crate) fn blocker(error: &Error) -> Option<Id> {
    let message =
        (error.code()? == "ReferencedResourceNotProvisioned").then(|| error.to_string())?;
    let id = message.split_whitespace().find(|word| word.starts_with("/subscriptions/"))?;
    Some(id.split('/').take(9).collect::<Vec<_>>().join("/").into())
}
