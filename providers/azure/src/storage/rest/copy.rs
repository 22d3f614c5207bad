//! Copies a share or a snapshot into another share, by server-side copy.

use std::time::Duration;

use cloud_api::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;

use super::{Call, FileService, Reply, unless};
use crate::storage::share_id::SnapshotTime;

const FILES_AT_ONCE: usize = 32;
const FIRST_POLL: Duration = Duration::from_millis(250);
const SLOWEST_POLL: Duration = Duration::from_secs(10);
const NO_ENTRY: &[&str] = &["ResourceNotFound", "ParentNotFound"];
const COPY_STATUS: &str = "x-ms-copy-status";

pub(in crate::storage) struct ShareCopy<'a> {
    pub source: &'a FileService,
    pub source_share: &'a str,
    pub snapshot: Option<SnapshotTime>,
    pub target: &'a FileService,
    pub target_share: &'a str,
    pub nfs: bool,
    /// Whether an earlier attempt may have copied some files.
    pub resumes: bool,
}

/// Copies the named headers of a reply to a call.
fn copy_headers(call: Call, original: &Reply, names: &[&str]) -> Call {
    let present = names.iter().filter_map(|name| Some((name, original.header(name)?)));
    present.fold(call, |call, (name, value)| call.header(name, value))
}

// Below, a path is empty for the root, and otherwise starts with a slash.
impl ShareCopy<'_> {
    /// Returns once everything has been copied.
    pub(in crate::storage) async fn run(&self) -> Result<()> {
        let mut directories = vec![String::new()];
        while let Some(directory) = directories.pop() {
            self.copy_directory(&directory, &mut directories).await?;
        }
        Ok(())
    }

    fn on_source(&self, method: Method, path: &str) -> Call {
        self.source.call_on_entry(method, &format!("{}{path}", self.source_share)).at(self.snapshot)
    }

    fn on_target(&self, method: Method, path: &str) -> Call {
        self.target.call_on_entry(method, &format!("{}{path}", self.target_share))
    }

    /// `None` for a file that a Pod has meanwhile deleted from a live share. Snapshots cannot
    /// change.
    fn unless_deleted<T>(&self, result: Result<T>) -> Result<Option<T>> {
        unless(if self.snapshot.is_none() { NO_ENTRY } else { &[] }, result)
    }

    async fn read_source(&self, call: Call) -> Result<Option<Reply>> {
        self.unless_deleted(self.source.send(call).await)
    }

    /// Copies a directory with its files, and adds the directories in it to `later`.
    async fn copy_directory(&self, path: &str, later: &mut Vec<String>) -> Result<()> {
        let source = self.on_source(Method::GET, path).query("restype", "directory");
        let target = self.on_target(Method::PUT, path).query("restype", "directory");
        if !path.is_empty() {
            unless(&["ResourceAlreadyExists"], self.target.send(target.clone()).await)?;
        }
        let mut marker = Some(String::new());
        while let Some(from) = marker {
            let page = self.source.page(&source, "Entries", &from).await;
            let Some((entries, next)) = self.unless_deleted(page)? else { return Ok(()) };
            let mut files = Vec::new();
            for entry in entries {
                let name = entry.text_of("Name");
                if matches!(name, "" | "." | "..") || name.contains('/') {
                    return Err(Error::transient(format!(
                        "Azure lists the name {name:?} in {path}"
                    )));
                }
                let list = if entry.name == "Directory" { &mut *later } else { &mut files };
                list.push(format!("{path}/{name}"));
            }
            let copies = stream::iter(files).map(|file| self.copy_file(file));
            copies.buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await?;
            marker = next;
        }
        if self.nfs
            && let Some(original) = self.read_source(source).await?
        {
            let call = target.query("comp", "properties");
            self.target
                .send(copy_headers(call, &original, &["x-ms-owner", "x-ms-group", "x-ms-mode"]))
                .await?;
        }
        Ok(())
    }

    async fn copy_file(&self, path: String) -> Result<()> {
        let path = path.as_str();
        if self.resumes && self.is_copied(path).await? {
            return Ok(());
        }
        let mut call = self.on_target(Method::PUT, path);
        let kept: &[_] = if self.nfs {
            let Some(original) = self.read_source(self.on_source(Method::HEAD, path)).await? else {
                return Ok(());
            };
            match original.header("x-ms-file-file-type") {
                Some("SymLink") => return self.copy_link(path, &original).await,
                Some("Regular") | None => {}
                Some(kind) => {
                    tracing::warn!(path, kind, "a special file is not copied");
                    return Ok(());
                }
            }
            &["x-ms-file-mode-copy-mode", "x-ms-file-owner-copy-mode"]
        } else {
            &["x-ms-file-attributes"]
        };
        for name in kept.iter().chain(&["x-ms-file-creation-time", "x-ms-file-last-write-time"]) {
            call = call.header(name, "source");
        }
        let mut url = self.on_source(Method::GET, path).url;
        self.source.signer.allow_reading(&mut url);
        call = call.header("x-ms-copy-source", url.as_str());
        call = call.header("x-ms-source-allow-trailing-dot", "true");

        // The pending copy is our own, from a request whose reply was lost.
        match unless(&["PendingCopyOperation"], self.target.send(call).await) {
            Ok(Some(reply)) if reply.header(COPY_STATUS) == Some("success") => Ok(()),
            Ok(_) if self.is_copied(path).await? => Ok(()),
            Ok(_) => Err(Error::transient(format!("Azure's copy of {path} failed"))),
            Err(error) if error.code() == Some("CannotVerifyCopySource") || is_no_entry(&error) => {
                let original = self.read_source(self.on_source(Method::HEAD, path)).await?;
                original.map_or(Ok(()), |_| Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// Waits for a pending copy to the path, and returns whether the file was copied.
    async fn is_copied(&self, path: &str) -> Result<bool> {
        let mut pause = FIRST_POLL;
        loop {
            let file =
                unless(NO_ENTRY, self.target.send(self.on_target(Method::HEAD, path)).await)?;
            match file.as_ref().and_then(|file| file.header(COPY_STATUS)) {
                Some("pending") => {}
                status => return Ok(status == Some("success")),
            }
            tokio::time::sleep(pause).await;
            pause = SLOWEST_POLL.min(pause * 2);
        }
    }

    async fn copy_link(&self, path: &str, original: &Reply) -> Result<()> {
        let source = self.on_source(Method::GET, path).query("restype", "symboliclink");
        let Some(link) = self.read_source(source).await? else { return Ok(()) };
        let call = self.on_target(Method::PUT, path).query("restype", "symboliclink");
        let call = copy_headers(call, original, &["x-ms-owner", "x-ms-group"]);
        let made = self.target.send(copy_headers(call, &link, &["x-ms-link-text"])).await;
        unless(&["ResourceAlreadyExists"], made).map(drop)
    }
}

fn is_no_entry(error: &Error) -> bool {
    error.code().is_some_and(|code| NO_ENTRY.contains(&code))
}
