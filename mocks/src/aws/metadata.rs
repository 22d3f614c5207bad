//! The instance metadata service.

use super::MockAws;
use super::account::{Account, REGION};
use super::query::respond;
use crate::tap::Fault;
use crate::wire::{Request, Response};

const TOKEN: &str = "made-up-metadata-token";
const ROLE_CREDENTIALS: &str = r#"{"Code": "Success", "AccessKeyId": "instance-key",
    "SecretAccessKey": "made-up-secret", "Token": "made-up", "Expiration": "2100-01-01T00:00:00Z"}"#;
const LIFETIME: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// Which versions of the metadata service a process can use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Metadata {
    /// Version 2 alone: every request needs a token.
    #[default]
    TokenRequired,
    /// Version 1 alone, as behind a proxy that does not support tokens.
    NoTokens,
    /// Both, but the token response is dropped in transit, as with a hop limit of 1.
    TokenDropped,
}

impl MockAws {
    /// Sets how the metadata service answers.
    pub fn set_metadata(&self, metadata: Metadata) {
        self.wire.state().metadata = metadata;
        if metadata == Metadata::TokenDropped {
            self.wire.tap().fail("/latest/api/token", usize::MAX, Fault::Hang);
        }
    }
}

impl Account {
    /// Describes the instance `id`, or else the first one.
    pub(super) fn metadata(
        &self,
        request: &Request,
        id: Option<&String>,
        mode: Metadata,
    ) -> Option<Response> {
        let (path, headers) = (request.uri().path(), request.headers());
        if path == "/latest/api/token" {
            if mode == Metadata::NoTokens {
                return Some(respond(404, String::new()));
            }
            let mut response = respond(200, TOKEN.into());
            response.headers_mut().insert(LIFETIME, headers.get(LIFETIME)?.clone());
            return Some(response);
        }
        let token = headers.get("x-aws-ec2-metadata-token");
        if token.map_or(mode == Metadata::TokenRequired, |token| token != TOKEN) {
            return Some(respond(401, String::new()));
        }
        let id = id.or(self.instances.keys().next())?;
        let text = match path.strip_prefix("/latest/meta-data/")? {
            "instance-id" => id,
            "instance-type" => self.instances[id].hardware.instance_type,
            "placement/region" => REGION,
            "placement/availability-zone" => self.instances[id].zone,
            "network/interfaces/macs/" => "02:00:00:00:00:01/",
            // The instance was launched with one volume from the user and one from a CSI driver.
            "block-device-mapping/" => "ami\nebs1\nebs2\nroot",
            "block-device-mapping/ebs1" => "sdf",
            "block-device-mapping/ebs2" => "xvdaa",
            "iam/security-credentials/" => "node-role",
            "iam/security-credentials/node-role" => ROLE_CREDENTIALS,
            "outpost-arn" => return Some(respond(404, String::new())),
            _ => return None,
        };
        Some(respond(200, text.into()))
    }
}
