//! Verifies the signatures of the storage REST APIs: Shared Key, and the account SAS.

use std::collections::BTreeMap;

use base64::prelude::*;
use sha2::{Digest, Sha256};

use super::login;
use super::manager::header;
use crate::wire::Request;

const STANDARD_HEADERS: [&str; 11] = [
    "content-encoding",
    "content-language",
    "content-length",
    "content-md5",
    "content-type",
    "date",
    "if-modified-since",
    "if-match",
    "if-none-match",
    "if-unmodified-since",
    "range",
];
/// The sort order of the characters in header names. Hyphens are ignored.
const COLLATION: &str = "_0123456789abcdefghijklmnopqrstuvwxyz";

/// HMAC-SHA256, as RFC 2104 defines it, for a key of at most one block.
fn signature(key: &str, message: &str) -> String {
    let mut block = BASE64_STANDARD.decode(key).expect("a key is base64");
    block.resize(64, 0);
    let padded = |pad: u8| block.iter().map(|byte| byte ^ pad).collect::<Vec<_>>();
    let inner = Sha256::new().chain_update(padded(0x36)).chain_update(message).finalize();
    BASE64_STANDARD.encode(Sha256::new().chain_update(padded(0x5c)).chain_update(inner).finalize())
}

/// Whether the request's `Authorization` was made with `key`.
pub(super) fn is_signed(request: &Request, account: &str, key: &str) -> bool {
    let mut lines = vec![request.method().to_string()];
    for name in STANDARD_HEADERS {
        let value = header(request, name).filter(|&value| (name, value) != ("content-length", "0"));
        lines.push(value.unwrap_or_default().into());
    }
    let mut names: Vec<_> = request.headers().keys().map(|name| name.as_str()).collect();
    names.retain(|name| name.starts_with("x-ms-"));
    names.sort_by_key(|name| name.chars().filter_map(|c| COLLATION.find(c)).collect::<Vec<_>>());
    for name in names {
        lines.push(format!("{name}:{}", header(request, name).unwrap_or_default().trim()));
    }
    lines.push(format!("/{account}{}", request.uri().path()));
    lines.extend(login::query(request).iter().map(|(name, value)| format!("{name}:{value}")));
    let expected = format!("SharedKey {account}:{}", signature(key, &lines.join("\n")));
    header(request, "authorization") == Some(&expected) && header(request, "x-ms-date").is_some()
}

/// Whether the query holds an account SAS, made with `key`, that allows files to be read now.
pub(super) fn allows_reading(query: &BTreeMap<String, String>, account: &str, key: &str) -> bool {
    let field = |name: &str| query.get(name).map_or("", String::as_str);
    let signed = ["sp", "ss", "srt", "st", "se", "sip", "spr", "sv", "ses"].map(field).join("\n");
    field("sig") == signature(key, &format!("{account}\n{signed}\n"))
        && [("sp", 'r'), ("ss", 'f'), ("srt", 'o')].iter().all(|&(name, c)| field(name).contains(c))
        && field("se").parse().is_ok_and(|end: jiff::Timestamp| end > jiff::Timestamp::now())
}
