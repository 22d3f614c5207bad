//! The directories, files and links of a share, and server-side copies of files.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use quick_xml::escape::escape;
use tokio::time::Instant;

use super::document::{Outcome, Refused, key, last, require, text, with};
use super::files::{address, answer};
use super::manager::{Manager, header};
use super::shares::snapshot_id;
use super::{MockAzure, login, shared_key};
use crate::wire::{Request, Response};

/// What an [`Entry`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// A directory.
    Directory,
    /// A file.
    Regular,
    /// A symbolic link, which only an NFS share has.
    SymLink,
}

/// Something in a share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it is.
    pub kind: EntryKind,
    /// A file's content, or a link's target.
    pub content: String,
    /// Its owner, group and mode, which only an NFS share shows.
    pub access: [String; 3],
    /// When the server-side copy into this file ends, if there is one.
    copied: Option<Instant>,
}

impl Entry {
    /// An entry that belongs to root.
    pub fn new(kind: EntryKind, content: &str) -> Self {
        let access = ["0", "0", "0755"].map(String::from);
        Self { kind, content: content.into(), access, copied: None }
    }

    fn is_filling(&self, now: Instant) -> bool {
        self.copied.is_some_and(|end| end > now)
    }

    fn take_access(&mut self, request: &Request) {
        for (name, slot) in ACCESS.iter().zip(&mut self.access) {
            if let Some(value) = header(request, name) {
                *slot = value.into();
            }
        }
    }

    fn describe(&self, nfs: bool, now: Instant) -> Response {
        let mut response = answer(200, "");
        if nfs {
            response = with(response, "x-ms-file-file-type", format!("{:?}", self.kind));
            for (name, value) in ACCESS.into_iter().zip(&self.access) {
                response = with(response, name, value);
            }
        }
        if self.copied.is_some() {
            let status = if self.is_filling(now) { "pending" } else { "success" };
            response = with(response, "x-ms-copy-status", status);
        }
        response
    }
}

/// Entries by their path. The root's path is empty.
pub(super) type Tree = BTreeMap<String, Entry>;

const ACCESS: [&str; 3] = ["x-ms-owner", "x-ms-group", "x-ms-mode"];
const NFS_ONLY: [&str; 2] = ["x-ms-file-mode-copy-mode", "x-ms-file-owner-copy-mode"];

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn refused(status: u16, code: &'static str) -> Refused {
    Refused(status, code, "The request on the path cannot go on.".into())
}

fn listed(path: &str, entry: &Entry) -> String {
    let element = if entry.kind == EntryKind::Directory { "Directory" } else { "File" };
    let name = last(path);
    let name = if name.contains(['\u{fffe}', '\u{ffff}']) {
        format!("<Name Encoded=\"true\">{}</Name>", utf8_percent_encode(name, NON_ALPHANUMERIC))
    } else {
        format!("<Name>{}</Name>", escape(name))
    };
    format!("<{element}>{name}<Properties /></{element}>")
}

impl Manager {
    pub(super) fn serve_tree(
        &mut self,
        operation: &str,
        share: &str,
        path: &str,
        request: &Request,
        now: Instant,
    ) -> Outcome<Option<Response>> {
        let time = login::query(request).remove("sharesnapshot");
        let share = self.share(share, time.as_deref())?;
        require(time.is_none() || request.method().is_safe(), "InvalidQueryParameterValue", path)?;
        let nfs = share["properties"]["enabledProtocols"] == "NFS";
        let foreign =
            if nfs { vec!["x-ms-file-attributes"] } else { [&ACCESS[..], &NFS_ONLY].concat() };
        require(foreign.iter().all(|it| header(request, it).is_none()), "UnsupportedHeader", path)?;
        let keeps_dots = header(request, "x-ms-allow-trailing-dot") == Some("true");
        let path = if keeps_dots || nfs { path } else { path.trim_end_matches('.') };

        let copy = (operation == "PUT file").then(|| self.copy(request, now)).transpose()?;
        let tree = self.files.tree(&key(&share));
        if tree.get(parent(path)).is_none_or(|it| it.kind != EntryKind::Directory) {
            return Err(refused(404, "ParentNotFound"));
        }
        let of_directory = operation.contains(" directory");
        let found = tree.get(path).filter(|it| (it.kind == EntryKind::Directory) == of_directory);
        let found = found.cloned().ok_or(refused(404, "ResourceNotFound"));
        let (mut entry, status) = match (operation, copy) {
            ("GET directory" | "HEAD directory" | "HEAD file", _) => {
                return Ok(Some(found?.describe(nfs, now)));
            }
            ("GET directory list", _) => {
                found?;
                let inside = tree.iter().filter(|(it, _)| !it.is_empty() && parent(it) == path);
                let items = inside.map(|(path, entry)| listed(path, entry)).collect();
                return Ok(Some(self.page("Entries", items, request)));
            }
            ("GET symboliclink", _) => {
                let target = utf8_percent_encode(&found?.content, NON_ALPHANUMERIC).to_string();
                return Ok(Some(with(answer(200, ""), "x-ms-link-text", target)));
            }
            ("PUT directory" | "PUT symboliclink", _) if tree.contains_key(path) => {
                return Err(refused(409, "ResourceAlreadyExists"));
            }
            ("PUT directory", _) => (Entry::new(EntryKind::Directory, ""), 201),
            ("PUT directory properties", _) => (found?, 200),
            ("PUT symboliclink", _) if nfs => {
                let target = percent_decode_str(header(request, "x-ms-link-text").unwrap_or(""));
                (Entry::new(EntryKind::SymLink, &target.decode_utf8_lossy()), 201)
            }
            (_, Some(_)) if found.is_ok_and(|old| old.is_filling(now)) => {
                return Err(refused(409, "PendingCopyOperation"));
            }
            (_, Some(copy)) => (copy, 202),
            _ => return Ok(None),
        };
        entry.take_access(request);
        let mut response = entry.describe(nfs, now);
        *response.status_mut() = status.try_into().unwrap();
        tree.insert(path.into(), entry);
        Ok(Some(response))
    }

    /// The entry that Copy File creates from its source. A source in another account needs a SAS.
    fn copy(&mut self, request: &Request, now: Instant) -> Outcome<Entry> {
        let unverified = |status| refused(status, "CannotVerifyCopySource");
        let url = header(request, "x-ms-copy-source").and_then(|url| url::Url::parse(url).ok());
        let url = url.ok_or(refused(400, "MissingRequiredHeader"))?;
        let [account, share, path] = address(url.path()).ok_or(unverified(404))?;
        let query = login::pairs(url.query().unwrap_or_default().as_bytes());
        let allowed = if query.contains_key("sig") {
            let keys = self.keys(&account);
            keys.iter().any(|it| shared_key::allows_reading(&query, &account, text(&it["value"])))
        } else {
            address(request.uri().path()).is_some_and(|[own, ..]| own == account)
        };
        let account = self.account_named(&account).filter(|_| allowed).ok_or(unverified(403))?;
        let mut id = format!("{}/fileServices/default/shares/{share}", key(account));
        if let Some(time) = query.get("sharesnapshot") {
            id = snapshot_id(&id, time);
        }
        let source = self.files.trees.get(&id.to_lowercase()).and_then(|tree| tree.get(&path));
        let source = source.filter(|it| it.kind == EntryKind::Regular).ok_or(unverified(404))?;
        let mut copy = Entry::new(EntryKind::Regular, &source.content);
        copy.copied = Some(now + self.operation_time);
        if NFS_ONLY.iter().all(|name| header(request, name) == Some("source")) {
            copy.access = source.access.clone();
        }
        Ok(copy)
    }

    fn tree_of(&mut self, account: &str, share: &str) -> Option<&mut Tree> {
        let id =
            format!("{}/fileServices/default/shares/{share}", key(self.account_named(account)?));
        self.store.find(&id)?;
        Some(self.files.tree(&id))
    }
}

impl MockAzure {
    /// Puts an entry into a share as a Pod would, with the directories above it.
    pub fn write_entry(&self, account: &str, share: &str, path: &str, entry: Entry) {
        let mut state = self.state();
        let tree = state.tree_of(account, share).expect("the share exists");
        for (end, _) in path.match_indices('/') {
            tree.entry(path[..end].into()).or_insert_with(|| Entry::new(EntryKind::Directory, ""));
        }
        tree.insert(path.into(), entry);
    }

    /// What a Pod would see in a share, by path, if there is such a share. A file is empty until
    /// its copy has ended.
    pub fn entries(&self, account: &str, share: &str) -> Option<BTreeMap<String, Entry>> {
        let mut tree = self.state().tree_of(account, share)?.clone();
        for entry in tree.values_mut() {
            if entry.is_filling(Instant::now()) {
                entry.content.clear();
            }
            entry.copied = None;
        }
        Some(tree)
    }
}
