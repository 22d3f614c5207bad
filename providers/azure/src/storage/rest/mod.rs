//! The Files REST API of one account, which needs its key and no other credential.

mod copy;
mod shares;
mod sign;
mod xml;

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Fence, Result, Values};
use cloud_kit::{Failure, Retry};
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

pub(super) use self::copy::ShareCopy;
pub(super) use self::sign::Signer;
use self::xml::Element;
use super::share_id::SnapshotTime;
use crate::transport::{self, Transport};

/// The first version that serves the files of NFS shares.
const VERSION: &str = "2025-05-05";
const RETRY: Retry = Retry::new(5, Duration::from_millis(500), Duration::from_secs(30));
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub(super) struct FileService {
    pub root: Url,
    pub signer: Signer,
    pub transport: Arc<dyn Transport>,
    pub fence: Fence,
    pub user_agent: String,
}

/// A request. None of ours has a body.
#[derive(Clone)]
struct Call {
    method: Method,
    url: Url,
    /// By lower-cased name. All start with `x-ms-`.
    headers: Values,
}

impl Call {
    fn query(mut self, name: &str, value: &str) -> Self {
        self.url.query_pairs_mut().append_pair(name, value);
        self
    }

    fn at(self, snapshot: Option<SnapshotTime>) -> Self {
        match snapshot {
            Some(time) => self.query("sharesnapshot", &time.to_string()),
            None => self,
        }
    }

    fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.to_lowercase(), value.trim().into());
        self
    }

    fn failed(&self, error: Error) -> Error {
        let host = self.url.host_str().unwrap_or_default();
        error.context(format!("{} {host}{}", self.method, self.url.path()))
    }
}

struct Reply(http::Response<Vec<u8>>);

impl Reply {
    fn header(&self, name: &str) -> Option<&str> {
        self.0.headers().get(name)?.to_str().ok()
    }

    fn into_error(self) -> Error {
        let status = self.0.status().as_u16();
        let body = Element::parse(self.0.body()).unwrap_or_default();
        let code =
            self.header("x-ms-error-code").map_or_else(|| format!("HTTP {status}"), Into::into);
        let kind = match (status, code.as_str()) {
            (_, "ShareHasSnapshots") => ErrorKind::InUse,
            (412 | 429 | 503, _) | (_, "ShareBeingDeleted" | "ShareSnapshotInProgress") => {
                ErrorKind::Busy
            }
            (401 | 403, _) => ErrorKind::Denied,
            (408 | 500.., _) => ErrorKind::Transient,
            _ if code.contains("Limit") => ErrorKind::Exhausted,
            _ => ErrorKind::Unready,
        };
        // The other lines and elements can quote the request, and with it a SAS.
        let reason = body.text_of("Message").lines().next().unwrap_or("no reason given");
        Error::new(kind, format!("{code}: {reason}")).with_code(code)
    }
}

/// `None` in place of an error that has one of the codes.
fn unless<T>(codes: &[&str], result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code().is_some_and(|code| codes.contains(&code)) => Ok(None),
        result => result.map(Some),
    }
}

impl FileService {
    /// A request for `<share>/<path>`, or with an empty path for the account.
    fn call(&self, method: Method, path: &str) -> Call {
        let root = self.root.path().trim_end_matches('/');
        let path = format!("{root}/{}", utf8_percent_encode(path, ESCAPED));
        Call { method, url: transport::at(&self.root, &path, None), headers: Values::new() }
    }

    /// A request for a directory or a file, whose name may end in a dot.
    fn call_on_entry(&self, method: Method, path: &str) -> Call {
        self.call(method, path).header("x-ms-allow-trailing-dot", "true")
    }

    fn call_on_directory(&self, method: Method, path: &str) -> Call {
        self.call_on_entry(method, path).query("restype", "directory")
    }

    /// Makes a call, with retries.
    async fn send(&self, call: Call) -> Result<Reply> {
        let attempt = || async {
            self.send_once(call.clone()).await.map_err(|error| match error.kind() {
                ErrorKind::Busy | ErrorKind::Transient => Failure::Retryable(error),
                _ => Failure::Final(error),
            })
        };
        RETRY.run(attempt).await
    }

    async fn send_once(&self, call: Call) -> Result<Reply> {
        let date = jiff::Timestamp::now().strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
        let call = call.header("x-ms-date", &date).header("x-ms-version", VERSION);
        let mut head = http::Request::builder()
            .method(&call.method)
            .uri(call.url.as_str())
            .header("user-agent", &self.user_agent)
            .header(
                "authorization",
                self.signer.authorization(&call.method, &call.url, &call.headers),
            );
        for (name, value) in &call.headers {
            head = head.header(name, value);
        }
        if !call.method.is_safe() {
            self.fence.check()?;
            head = head.header("content-length", "0");
        }
        let response = transport::exchange(self.transport.as_ref(), head, Vec::new()).await;
        let reply = Reply(response.map_err(|error| call.failed(error))?);
        let status = reply.0.status();
        tracing::debug!(method = %call.method, path = call.url.path(), %status, "called Azure Files");
        if status.is_success() { Ok(reply) } else { Err(call.failed(reply.into_error())) }
    }

    /// The items of one page of a listing, and the marker of the next.
    async fn page(
        &self,
        call: &Call,
        items: &str,
        marker: &str,
    ) -> Result<(Vec<Element>, Option<String>)> {
        let mut paged = call.clone().query("comp", "list");
        if !marker.is_empty() {
            paged = paged.query("marker", marker);
        }
        let malformed = || call.failed(Error::transient("the listing is malformed"));
        let page = Element::parse(self.send(paged).await?.0.body()).ok_or_else(malformed)?;
        let next = Some(page.text_of("NextMarker").to_owned()).filter(|next| !next.is_empty());
        let list = page.children.into_iter().find(|child| child.name == items);
        match list {
            Some(list) if next.as_deref() != Some(marker) => Ok((list.children, next)),
            _ => Err(malformed()),
        }
    }

    /// Creates a folder and its parents, like `mkdir -p`.
    pub(super) async fn ensure_folder(&self, share: &str, folder: &str) -> Result<()> {
        let whole = self.call_on_directory(Method::GET, &format!("{share}/{folder}"));
        if unless(&["ResourceNotFound", "ParentNotFound"], self.send(whole).await)?.is_some() {
            return Ok(());
        }
        let mut path = share.to_owned();
        for part in folder.split('/') {
            path = format!("{path}/{part}");
            let made = self.send(self.call_on_directory(Method::PUT, &path)).await;
            unless(&["ResourceAlreadyExists"], made)?;
        }
        Ok(())
    }
}
