//! Our conditions in the status of Services and Nodes.

use cloud_controller_core::services::Condition;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::boolean;

/// An entry of `status.conditions`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Stored {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

pub(super) fn find(all: &[Stored], kind: &str) -> Option<Condition> {
    let Stored { status, reason, message, .. } = all.iter().find(|it| it.r#type == kind)?;
    Some(Condition { status: boolean(status), reason: reason.clone(), message: message.clone() })
}

/// The entry of a strategic merge patch that turns `old` into `new`, if they differ.
pub(super) fn patch(kind: &str, old: Option<&Condition>, new: Option<&Condition>) -> Option<Value> {
    if old == new {
        return None;
    }
    let Some(new) = new else { return Some(json!({"type": kind, "$patch": "delete"})) };
    let status = match new.status {
        Some(true) => "True",
        Some(false) => "False",
        None => "Unknown",
    };
    let mut patch =
        json!({"type": kind, "status": status, "reason": new.reason, "message": new.message});
    if old.is_none_or(|old| old.status != new.status) {
        patch["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    Some(patch)
}
