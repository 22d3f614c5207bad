//! The flags of the HTTPS port.

use std::net::IpAddr;
use std::time::Duration;

use clap::Args;

use super::go_syntax::duration;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "HTTPS port")]
pub(crate) struct ServingFlags {
    /// The port for health checks and metrics; 0 for none
    #[arg(long, value_name = "PORT", default_value_t = 10258)]
    pub secure_port: u16,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    pub bind_address: IpAddr,
    /// Listen with SO_REUSEPORT
    #[arg(long, default_value = "false")]
    pub permit_port_sharing: bool,
    /// Serve HTTP/1.1 only
    #[arg(long, default_value = "false")]
    pub disable_http2_serving: bool,
    /// The most streams on one HTTP/2 connection; 0 for 100
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub http2_max_streams_per_connection: u32,
    /// Serve the admission webhook /inject-readiness-gates, to callers without credentials too
    #[arg(long, default_value = "false")]
    pub inject_readiness_gates: bool,

    /// The serving certificate with its chain, in PEM; a self-signed one if not given
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<String>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_private_key_file: Option<String>,
    /// Where a self-signed certificate is kept; in memory if not given
    #[arg(long, value_name = "FOLDER")]
    pub cert_dir: Option<String>,
    /// The oldest TLS version to accept. Nothing older than 1.2 is ever accepted
    #[arg(long, value_name = "VERSION", hide_possible_values = true)]
    #[arg(value_parser = ["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    pub tls_min_version: Option<String>,
    /// The TLS 1.2 cipher suites to allow. Only those with ECDHE and GCM or ChaCha20 are offered
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub tls_cipher_suites: Vec<String>,
    /// The key exchange groups to allow, by IANA number
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub tls_curve_preferences: Vec<String>,

    /// The kubeconfig for TokenReviews
    #[arg(long, value_name = "FILE")]
    pub authentication_kubeconfig: Option<String>,
    /// Do not read CAs from the ConfigMap kube-system/extension-apiserver-authentication
    #[arg(long, default_value = "false")]
    pub authentication_skip_lookup: bool,
    /// Start even if that ConfigMap cannot be read
    #[arg(long, default_value = "false")]
    pub authentication_tolerate_lookup_failure: bool,
    /// How long the answer to a TokenReview is cached
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub authentication_token_webhook_cache_ttl: Duration,
    /// The CA of client certificates
    #[arg(long, value_name = "FILE")]
    pub client_ca_file: Option<String>,
    /// The CA of proxies that may name the user in headers
    #[arg(long, value_name = "FILE")]
    pub requestheader_client_ca_file: Option<String>,
    /// The common names that such a proxy may have; any if not given
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub requestheader_allowed_names: Vec<String>,
    /// The headers that hold the user's name
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-user")]
    pub requestheader_username_headers: Vec<String>,
    /// The headers that hold the user's UID
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub requestheader_uid_headers: Vec<String>,
    /// The headers that hold the user's groups
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-group")]
    pub requestheader_group_headers: Vec<String>,
    /// The prefixes of headers that hold more about the user
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-extra-")]
    pub requestheader_extra_headers_prefix: Vec<String>,

    /// The kubeconfig for SubjectAccessReviews
    #[arg(long, value_name = "FILE")]
    pub authorization_kubeconfig: Option<String>,
    /// The paths that anyone may read; a final `*` matches the rest
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "/healthz,/readyz,/livez")]
    pub authorization_always_allow_paths: Vec<String>,
    /// How long an authorization is cached
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub authorization_webhook_cache_authorized_ttl: Duration,
    /// How long a denial is cached
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub authorization_webhook_cache_unauthorized_ttl: Duration,
}
