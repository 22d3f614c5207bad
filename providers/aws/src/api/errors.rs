//! What AWS's error codes mean for the caller.

use std::time::Duration;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use cloud_api::{Error, ErrorKind, Result};

const LONGEST_RETRY_AFTER: u64 = 900;

const THROTTLED: &[&str] = &[
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "DependencyThrottle",
    "PriorRequestNotComplete",
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "RequestThrottled",
    "RequestThrottledException",
    "ThrottledException",
    "TooManyRequestsException",
];

/// These come with status 400, but are retryable.
const TIMED_OUT: &[&str] = &["RequestTimeout", "RequestTimeoutException"];

const DENIED: &[&str] = &["UnauthorizedOperation", "AccessDenied", "AccessDeniedException"];

const BAD_CREDENTIALS: &[&str] =
    &["AuthFailure", "ExpiredToken", "InvalidClientTokenId", "RequestExpired"];

/// Errors that mean a stale read or eventual consistency.
const STALE: &[&str] = &[
    "DependencyViolation",
    "DuplicateListener",
    "DuplicateLoadBalancerName",
    "DuplicateTargetGroupName",
    "InvalidGroup.Duplicate",
    "InvalidGroup.NotFound",
    "InvalidInstance",
    "InvalidPermission.Duplicate",
    "InvalidPermission.NotFound",
    "InvalidSecurityGroup",
    "InvalidTarget",
    "ListenerNotFound",
    "LoadBalancerNotFound",
    "PolicyNotFound",
    "ResourceInUse",
    "RouteAlreadyExists",
    "TargetGroupNotFound",
];

/// Whether a write may have taken effect despite the error.
pub(crate) fn may_have_worked(error: &Error) -> bool {
    error.kind() == ErrorKind::Transient
}

/// The same error as transient, for a write that an earlier attempt may have applied.
pub(crate) fn of_unknown_outcome(error: &Error) -> Error {
    let unsure = Error::transient(error.to_string());
    error.code().into_iter().fold(unsure, Error::with_code)
}

/// An error and its sources in one line. Unlike the SDK's own report, it holds no raw response.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        text = format!("{text}: {cause}");
    }
    text
}

/// One attempt that failed.
#[derive(Default)]
pub(super) struct Failure {
    code: Option<String>,
    message: String,
    credentials: bool,
    pub status: Option<u16>,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn of<E: ProvideErrorMetadata + std::error::Error + 'static>(error: &SdkError<E>) -> Self {
        let response = error.raw_response();
        let seconds = response.and_then(|r| r.headers().get("retry-after")?.parse::<u64>().ok());
        let chain = std::iter::successors(std::error::Error::source(error), |e| e.source());
        Self {
            code: error.code().map(str::to_owned),
            message: error.message().map_or_else(|| causes(error), str::to_owned),
            credentials: chain
                .filter_map(|cause| cause.downcast_ref::<CredentialsError>())
                .any(|cause| !matches!(cause, CredentialsError::ProviderTimedOut(_))),
            status: response.map(|response| response.status().as_u16()),
            retry_after: seconds.map(|s| Duration::from_secs(s.min(LONGEST_RETRY_AFTER))),
        }
    }

    pub fn timed_out(deadline: Duration) -> Self {
        Self { message: format!("no answer within {deadline:?}"), ..Self::default() }
    }

    fn is(&self, codes: &[&str]) -> bool {
        self.code.as_deref().is_some_and(|code| codes.contains(&code))
    }

    pub fn throttled(&self) -> bool {
        self.is(THROTTLED) || self.status == Some(429)
    }

    /// Whether the same request may succeed on a retry.
    pub fn is_retryable(&self) -> bool {
        let refused = self.status.is_some_and(|status| (300..500).contains(&status));
        self.throttled() || self.is(TIMED_OUT) || !(refused || self.credentials)
    }

    pub fn explain(&self, iam: &str, operation: &str) -> Error {
        let code = self.code.as_deref().unwrap_or_default();
        let kind = if self.throttled() || self.is(STALE) {
            ErrorKind::Busy
        } else if self.is(DENIED) || self.is(BAD_CREDENTIALS) || self.credentials {
            ErrorKind::Denied
        } else if code.starts_with("TooMany") || code.ends_with("LimitExceeded") {
            ErrorKind::Exhausted
        } else if self.is_retryable() {
            ErrorKind::Transient
        } else {
            ErrorKind::Unready
        };
        let error = Error::new(kind, &self.message);
        let error = if code.is_empty() { error } else { error.context(code).with_code(code) };
        error.context(format!("{iam}:{operation}"))
    }
}

/// Turns expected errors into `None`.
pub(crate) trait Tolerate<T> {
    /// Accepts the error with this code.
    fn tolerate(self, code: &str) -> Result<Option<T>>;

    /// Accepts a missing permission, though not bad credentials.
    fn if_permitted(self) -> Result<Option<T>>;
}

impl<T> Tolerate<T> for Result<T> {
    fn tolerate(self, code: &str) -> Result<Option<T>> {
        match self {
            Err(error) if error.code() == Some(code) => Ok(None),
            other => other.map(Some),
        }
    }

    fn if_permitted(self) -> Result<Option<T>> {
        match self {
            Err(error) if error.code().is_some_and(|code| DENIED.contains(&code)) => Ok(None),
            other => other.map(Some),
        }
    }
}
