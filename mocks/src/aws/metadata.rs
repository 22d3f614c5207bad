//! The instance metadata service, version 2.

use super::account::{Account, REGION};
use super::query::respond;
use crate::wire::{Request, Response};

const TOKEN: &str = "made-up-metadata-token";
const LIFETIME: &str = "x-aws-ec2-metadata-token-ttl-seconds";

impl Account {
    /// Describes the instance `id`, or else the first one.
    pub(super) fn metadata(&self, request: &Request, id: Option<&String>) -> Option<Response> {
        let (path, headers) = (request.uri().path(), request.headers());
        if path == "/latest/api/token" {
            let mut response = respond(200, TOKEN.into());
            response.headers_mut().insert(LIFETIME, headers.get(LIFETIME)?.clone());
            return Some(response);
        }
        if headers.get("x-aws-ec2-metadata-token").is_none_or(|token| token != TOKEN) {
            return Some(respond(401, String::new()));
        }
        let id = id.or(self.instances.keys().next())?;
        let text = match path.strip_prefix("/latest/meta-data/")? {
            "instance-id" => id,
            "instance-type" => "m5.large",
            "placement/region" => REGION,
            "placement/availability-zone" => self.instances[id].zone,
            "network/interfaces/macs/" => "02:00:00:00:00:01/",
            // It was started with one disk of the user's and one of a CSI driver's.
            "block-device-mapping/" => "ami\nebs1\nebs2\nroot",
            "block-device-mapping/ebs1" => "sdf",
            "block-device-mapping/ebs2" => "xvdaa",
            "outpost-arn" => return Some(respond(404, String::new())),
            _ => return None,
        };
        Some(respond(200, text.into()))
    }
}
