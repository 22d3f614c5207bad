//! Delegated authentication and authorization: the API server says who may read a path.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use http::header::AUTHORIZATION;
use http::{Request, StatusCode};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use super::authorities::Authorities;
use crate::cli::ServingFlags;
use crate::failures::Failures;
use crate::kubernetes::explain;

const MAX_CACHED_REVIEWS: usize = 256;

/// The status and body of a refusal.
type Refusal = (StatusCode, String);

/// A TTL cache of the API server's review results.
struct ReviewCache<T>(Mutex<HashMap<String, (T, Instant)>>);

impl<T: Clone> ReviewCache<T> {
    fn get(&self, key: &str) -> Option<T> {
        let answers = self.0.lock();
        answers
            .get(key)
            .filter(|(_, until)| Instant::now() < *until)
            .map(|(answer, _)| answer.clone())
    }

    fn keep(&self, key: String, answer: T, life: Duration) -> T {
        let mut answers = self.0.lock();
        if answers.len() >= MAX_CACHED_REVIEWS {
            answers.clear();
        }
        answers.insert(key, (answer.clone(), Instant::now() + life));
        answer
    }
}

pub(super) struct Authorizer {
    flags: ServingFlags,
    tokens: Api<TokenReview>,
    access: Api<SubjectAccessReview>,
    users: ReviewCache<Option<UserInfo>>,
    verdicts: ReviewCache<bool>,
    failures: Mutex<Failures<&'static str>>,
}

impl Authorizer {
    pub fn new(flags: &ServingFlags, authentication: Client, authorization: Client) -> Self {
        Self {
            flags: flags.clone(),
            tokens: Api::all(authentication),
            access: Api::all(authorization),
            users: ReviewCache(Mutex::default()),
            verdicts: ReviewCache(Mutex::default()),
            failures: Mutex::default(),
        }
    }

    pub async fn admit(
        &self,
        request: &Request<()>,
        authorities: &Authorities,
        chain: &[CertificateDer<'_>],
    ) -> Result<(), Refusal> {
        let user = match (authorities.user(chain, request.headers()), bearer(request)) {
            (Some(user), _) => user,
            (None, Some(token)) => {
                let user = self.authenticate(token).await;
                user.ok_or((StatusCode::UNAUTHORIZED, "the token was not accepted".to_owned()))?
            }
            (None, None) => UserInfo {
                username: Some("system:anonymous".into()),
                groups: Some(vec!["system:unauthenticated".into()]),
                ..UserInfo::default()
            },
        };
        let path = request.uri().path();
        let is_open = self.flags.authorization_always_allow_paths.iter().any(|open| {
            let open = open.trim().trim_start_matches('/');
            let path = path.trim_start_matches('/');
            open.strip_suffix('*').map_or(open == path, |prefix| path.starts_with(prefix))
        });
        let is_master = user.groups.iter().flatten().any(|group| group == "system:masters");
        let name = user.username.clone().unwrap_or_default();
        if is_open || is_master || self.authorize(user, path).await {
            return Ok(());
        }
        Err((StatusCode::FORBIDDEN, format!("{name:?} may not get {path:?}")))
    }

    async fn authenticate(&self, token: &str) -> Option<UserInfo> {
        if let Some(user) = self.users.get(token) {
            return user;
        }
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer = self.tokens.create(&PostParams::default(), &review).await;
        let status = self.noted("TokenReview", answer)?.status;
        let user = status.filter(|status| status.authenticated == Some(true)).and_then(|s| s.user);
        self.users.keep(token.into(), user, self.flags.authentication_token_webhook_cache_ttl)
    }

    async fn authorize(&self, user: UserInfo, path: &str) -> bool {
        let key = format!("{path} {user:?}");
        if let Some(allowed) = self.verdicts.get(&key) {
            return allowed;
        }
        let attributes =
            NonResourceAttributes { path: Some(path.into()), verb: Some("get".into()) };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(attributes),
            resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let answer = self.access.create(&PostParams::default(), &review).await;
        let Some(review) = self.noted("SubjectAccessReview", answer) else { return false };
        let allowed = review.status.is_some_and(|status| status.allowed);
        let life = if allowed {
            self.flags.authorization_webhook_cache_authorized_ttl
        } else {
            self.flags.authorization_webhook_cache_unauthorized_ttl
        };
        self.verdicts.keep(key, allowed, life)
    }

    fn noted<T>(&self, kind: &'static str, answer: kube::Result<T>) -> Option<T> {
        let subject = format!("a caller of the HTTPS port is refused, since a {kind} failed");
        answer.map_err(|error| self.failures.lock().note(kind, subject, &explain(error))).ok()
    }
}

fn bearer(request: &Request<()>) -> Option<&str> {
    let (scheme, token) =
        request.headers().get(AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
