//! The token endpoint, discovery and the metadata service.

use std::collections::BTreeMap;

use base64::prelude::*;
use serde_json::{Value, json};

use super::document::{reply, text};
use super::manager::{Manager, header};
use super::{CLIENT, REGION, SECRET, SUBSCRIPTION, TENANT};
use crate::wire::{Request, Response};

const LIFETIME_SECONDS: i64 = 3600;

pub(super) fn pairs(encoded: &[u8]) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(encoded).into_owned().collect()
}

pub(super) fn query(request: &Request) -> BTreeMap<String, String> {
    pairs(request.uri().query().unwrap_or_default().as_bytes())
}

impl Manager {
    fn audience(&self) -> String {
        format!("{}/", self.origin)
    }

    pub(super) fn serve_login(&mut self, request: &Request) -> Option<Response> {
        let path = request.uri().path();
        if path == "/metadata/endpoints" {
            let authentication =
                json!({ "loginEndpoint": self.origin, "audiences": [self.audience()] });
            let cloud = json!({ "name": "FakeCloud", "resourceManager": self.origin, "authentication": authentication, "suffixes": { "storage": "storage.invalid" } });
            return Some(reply(200, &json!([cloud])));
        }
        if path.starts_with("/metadata/") {
            return self.serve_metadata(request);
        }
        // `az login` lists the subscriptions that its new token can see.
        if path == "/subscriptions" {
            let is_valid = self.tokens.contains(header(request, "authorization")?);
            let subscription = json!({ "id": format!("/subscriptions/{SUBSCRIPTION}"), "subscriptionId": SUBSCRIPTION, "tenantId": TENANT, "displayName": "fake", "state": "Enabled" });
            return is_valid.then(|| reply(200, &json!({ "value": [subscription] })));
        }
        let (tenant, rest) = path[1..].split_once('/')?;
        if rest.ends_with(".well-known/openid-configuration") {
            let base = format!("{}/{tenant}", self.origin);
            let (token, authorize) =
                (format!("{base}/oauth2/v2.0/token"), format!("{base}/oauth2/v2.0/authorize"));
            return Some(reply(
                200,
                &json!({ "token_endpoint": token, "authorization_endpoint": authorize, "issuer": format!("{base}/v2.0") }),
            ));
        }
        if !["oauth2/token", "oauth2/v2.0/token"].contains(&rest) {
            return None;
        }
        let form = pairs(request.body());
        let field = |name: &str| form.get(name).map_or("", String::as_str);
        let assertion = field("client_assertion");
        let kind = if field("client_secret") == SECRET {
            Some("secret")
        } else if !assertion.is_empty() && assertion == self.federated_token {
            Some("federated")
        } else {
            self.is_signed_by_the_certificate(assertion).then_some("certificate")
        };
        // With the tenant `adfs`, Microsoft's Go library skips discovery at the public login host.
        let known = [TENANT, "adfs"].contains(&tenant) && field("client_id") == CLIENT;
        let resource = field("scope")
            .split(' ')
            .find_map(|s| s.strip_suffix(".default"))
            .unwrap_or(field("resource"));
        let workload = self.workload_identities.get(field("client_id"));
        if tenant == TENANT && workload.is_some_and(|token| token == assertion) {
            let who = format!("workload {}", field("client_id"));
            return Some(self.issue(Some(who), resource, true));
        }
        Some(self.issue(kind.filter(|_| known).map(str::to_owned), resource, rest.contains("v2.0")))
    }

    /// The chain must start with the registered certificate. The signature is not verified.
    fn is_signed_by_the_certificate(&self, assertion: &str) -> bool {
        let decode =
            |part| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok();
        let parts: Vec<_> = assertion.split('.').collect();
        let [header, claims, _] = parts[..] else { return false };
        decode(header).zip(decode(claims)).is_some_and(|(header, claims)| {
            header["x5c"][0] == BASE64_STANDARD.encode(&self.certificate)
                && claims["sub"] == CLIENT
                && text(&claims["aud"]).starts_with(&self.origin)
        })
    }

    fn issue(&mut self, who: Option<String>, resource: &str, numeric: bool) -> Response {
        let Some(who) = who.filter(|_| resource.trim_end_matches('/') == self.origin) else {
            let description = "AADSTS7000215: The client, its credential or the resource is wrong.\r\n\
                               Trace ID: 0\r\nCorrelation ID: 0";
            return reply(
                401,
                &json!({ "error": "invalid_client", "error_description": description, "error_codes": [7_000_215] }),
            );
        };
        let token = format!("fake-access-token-{}", self.store.next());
        self.tokens.insert(format!("Bearer {token}"));
        self.sign_ins.push(who);
        let now = jiff::Timestamp::now().as_second();
        let lifetime =
            if numeric { json!(LIFETIME_SECONDS) } else { json!(LIFETIME_SECONDS.to_string()) };
        let mut body =
            json!({ "token_type": "Bearer", "access_token": token, "expires_in": lifetime });
        if !numeric {
            body["expires_on"] = (now + LIFETIME_SECONDS).to_string().into();
            body["resource"] = resource.into();
        }
        reply(200, &body)
    }

    fn serve_metadata(&mut self, request: &Request) -> Option<Response> {
        if request.headers().get("metadata").is_none_or(|value| value != "true") {
            return Some(reply(400, &json!({ "error": "The Metadata header is required." })));
        }
        let now = tokio::time::Instant::now();
        if self.rate_limited && !self.buckets.admit_to_metadata(now) {
            return Some(reply(429, &json!({ "error": "Too many requests." })));
        }
        let query = query(request);
        match request.uri().path() {
            "/metadata/identity/oauth2/token" => {
                let id = ["client_id", "msi_res_id"]
                    .iter()
                    .find_map(|name| Some(format!("{name}={}", query.get(*name)?)));
                let who = format!("managed {}", id.as_deref().unwrap_or("system"));
                Some(self.issue(Some(who), query.get("resource")?, false))
            }
            "/metadata/instance" => {
                let machine = self.store.find(self.local_machine.as_ref()?)?;
                let interface = self.store.find(text(
                    &machine["properties"]["networkProfile"]["networkInterfaces"][0]["id"],
                ))?;
                let address = |index: usize| {
                    let ip = &interface["properties"]["ipConfigurations"][index]["properties"]["privateIPAddress"];
                    json!({ "ipAddress": [{ "privateIpAddress": ip, "publicIpAddress": "" }] })
                };
                let data_disk = |disk: &Value| json!({ "lun": disk["lun"].to_string(), "managedDisk": disk["managedDisk"] });
                let written = self.disks_written.get(&super::document::key(machine));
                let listed = written.is_none_or(|at| *at + self.slow_states <= now);
                let data_disks = super::disks::data_disks(machine).iter().filter(|_| listed);
                let data_disks: Vec<_> = data_disks.map(data_disk).collect();
                let compute = json!({
                    "storageProfile": { "dataDisks": data_disks },
                    "resourceId": machine["id"], "name": machine["name"], "location": REGION,
                    "zone": text(&machine["zones"][0]), "platformFaultDomain": "0", "platformSubFaultDomain": "",
                    "vmScaleSetName": text(&machine["id"]).split_once("/virtualMachineScaleSets/").and_then(|(_, rest)| rest.split('/').next()).unwrap_or_default(),
                    "vmSize": machine["properties"]["hardwareProfile"]["vmSize"],
                });
                Some(reply(
                    200,
                    &json!({ "compute": compute, "network": { "interface": [{ "ipv4": address(0), "ipv6": address(1) }] } }),
                ))
            }
            "/metadata/loadbalancer" => {
                Some(reply(404, &json!({ "error": "No load balancer metadata is found." })))
            }
            _ => None,
        }
    }
}
