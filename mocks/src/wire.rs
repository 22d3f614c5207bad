//! Serves a fake: over HTTP with wiremock, or in the caller's own process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;
use wiremock::{Mock, MockServer, ResponseTemplate, matchers};

use crate::tap::{Call, Fault, Refusal, Tap};

/// A request with its whole body.
pub type Request = http::Request<Vec<u8>>;
/// An answer with its whole body.
pub type Response = http::Response<Vec<u8>>;

const NEVER: Duration = Duration::from_secs(24 * 3600);

/// A description of a request that a fake does not recognise.
#[derive(Debug)]
pub struct Unknown(pub String);

/// A cloud as a state machine. It has no clock and does no I/O.
pub trait Fake: Send + 'static {
    /// Says what `request` is, without acting on it.
    fn classify(&self, request: &Request) -> Call;

    /// Acts on `request`.
    fn handle(&mut self, request: &Request, now: Instant) -> Result<Response, Unknown>;

    /// Answers `request` with the cloud's own form of `refusal`.
    fn refuse(&mut self, request: &Request, refusal: Refusal, now: Instant) -> Response;
}

/// A fake with its [`Tap`]. Clones share their state.
pub struct Wire<F> {
    fake: Arc<Mutex<F>>,
    tap: Tap,
}

impl<F> Clone for Wire<F> {
    fn clone(&self) -> Self {
        Self { fake: self.fake.clone(), tap: self.tap.clone() }
    }
}

impl<F: Fake> Wire<F> {
    /// Wraps `fake`.
    pub fn new(fake: F) -> Self {
        Self { fake: Arc::new(Mutex::new(fake)), tap: Tap::default() }
    }

    /// The fake itself, to set up or to look at. Calls wait while this is held.
    pub fn state(&self) -> MutexGuard<'_, F> {
        self.fake.lock()
    }

    /// The tap that records its calls and injects faults.
    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    /// Makes a call without a socket, on tokio's clock, which may be paused.
    pub async fn call(&self, request: Request) -> Response {
        let (response, delay) = self.answer(&request);
        tokio::time::sleep(delay).await;
        response
    }

    /// Serves the fake on a loopback port for as long as the result is kept.
    pub async fn serve(&self) -> Server {
        let server = MockServer::builder().disable_request_recording().start().await;
        let wire = self.clone();
        let respond = move |incoming: &wiremock::Request| {
            let mut request = Request::new(incoming.body.clone());
            *request.method_mut() = incoming.method.clone();
            *request.uri_mut() = incoming.url.as_str().parse().expect("a URL is a URI");
            *request.headers_mut() = incoming.headers.clone();
            let (response, delay) = wire.answer(&request);
            let (head, body) = response.into_parts();
            ResponseTemplate::new(head.status)
                .set_body_bytes(body)
                .append_headers(head.headers.iter().map(|(k, v)| (k.clone(), v.clone())))
                .set_delay(delay)
        };
        Mock::given(matchers::any()).respond_with(respond).mount(&server).await;
        Server { server, tap: self.tap.clone() }
    }

    fn answer(&self, request: &Request) -> (Response, Duration) {
        let now = Instant::now();
        let mut call = self.state().classify(request);
        let (fault, latency) = self.tap.fate(&call, request);
        let refuse = |refusal| self.state().refuse(request, refusal, now);
        let (response, delay) = match fault {
            None => (self.act(request, now), latency),
            Some(Fault::Slow(extra)) => (self.act(request, now), latency + extra),
            Some(Fault::Refuse(refusal)) => (refuse(refusal), latency),
            Some(Fault::RetryAfter(seconds)) => {
                let mut response = refuse(Refusal::Throttled);
                response.headers_mut().insert("retry-after", seconds.into());
                (response, latency)
            }
            Some(Fault::Hang) => (refuse(Refusal::Internal), NEVER),
            Some(Fault::LoseReply) => {
                self.act(request, now);
                (refuse(Refusal::Internal), latency)
            }
        };
        call.status = response.status().as_u16();
        self.tap.record(call);
        (response, delay)
    }

    fn act(&self, request: &Request, now: Instant) -> Response {
        let handled = self.state().handle(request, now);
        handled.unwrap_or_else(|Unknown(what)| {
            let mut response = Response::new(format!("not in the fake: {what}").into_bytes());
            *response.status_mut() = http::StatusCode::NOT_IMPLEMENTED;
            self.tap.surprise(what);
            response
        })
    }
}

/// A fake that listens on loopback. Dropping it fails the test if the fake met a request that it
/// did not know.
pub struct Server {
    server: MockServer,
    tap: Tap,
}

impl Server {
    /// Its address, as `http://127.0.0.1:<port>`.
    pub fn url(&self) -> String {
        self.server.uri()
    }

    /// Its socket address.
    pub fn address(&self) -> std::net::SocketAddr {
        *self.server.address()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let surprises = self.tap.surprises();
            assert!(surprises.is_empty(), "requests that the fake does not know: {surprises:#?}");
        }
    }
}
