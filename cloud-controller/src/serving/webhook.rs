//! The admission webhook that gives a new Pod the readiness gates of the Services that select it.
//!
//! It reads them from the Services, so every replica can answer, whichever one leads.

use std::collections::{BTreeMap, BTreeSet};

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::PodReadinessGate;
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connections;
use crate::kubernetes::readiness_gates;

pub(super) const PATH: &str = "/inject-readiness-gates";
/// The API server's limit on the size of an object.
const MAX_BYTES: usize = 3 << 20;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    namespace: String,
    object: Pod,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(default)]
    readiness_gates: Vec<PodReadinessGate>,
}

/// An error leaves it to the webhook's `failurePolicy` whether the Pod is made without gates.
pub(super) async fn answer(client: Client, body: Incoming) -> Response<String> {
    let body = Limited::new(body, MAX_BYTES).collect().await.map(|body| body.to_bytes());
    let review = body.and_then(|bytes| Ok(serde_json::from_slice::<Review>(&bytes)?));
    let request = match review.map(|review| review.request) {
        Ok(request) if is_name(&request.namespace) => request,
        Ok(_) => {
            return connections::text(
                StatusCode::BAD_REQUEST,
                "the request's namespace is not a valid name".into(),
            );
        }
        Err(error) => {
            let why = format!("the body is not an AdmissionReview of a Pod: {error}");
            return connections::text(StatusCode::BAD_REQUEST, why);
        }
    };
    let labels = request.object.metadata.labels.iter().collect();
    match readiness_gates(client, &request.namespace, &labels).await {
        Ok(gates) => {
            let mut response = Response::new(admit(request, gates).to_string());
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            response
        }
        Err(error) => connections::text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}

/// Validates the namespace, since it goes into a URL path of the API server.
fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

fn admit(request: Request, mut new: BTreeSet<String>) -> Value {
    let mut gates = request.object.spec.readiness_gates;
    new.retain(|name| gates.iter().all(|authorizer| authorizer.condition_type != *name));
    let mut response = json!({"uid": request.uid, "allowed": true});
    if !new.is_empty() {
        gates.extend(new.into_iter().map(|condition_type| PodReadinessGate { condition_type }));
        let patch = json!([{"op": "add", "path": "/spec/readinessGates", "value": gates}]);
        response["patchType"] = json!("JSONPatch");
        response["patch"] = json!(ByteString(patch.to_string().into_bytes()));
    }
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}
