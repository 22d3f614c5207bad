//! The certificate authorities that calls to AWS trust.

use aws_sdk_ec2::config::SharedHttpClient;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Connector, proxy::ProxyConfig};
use aws_smithy_runtime_api::client::http::{SharedHttpConnector, http_client_fn};
use cloud_api::{Error, Result, Setup};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Where Linux distributions keep their CA bundles.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The SDK panics on a certificate that it cannot use, so each is validated here first.
fn read_bundle(path: &str) -> Result<Vec<u8>, String> {
    let pem = std::fs::read(path).map_err(|error| error.to_string())?;
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        let certificate = certificate.map_err(|error| error.to_string())?;
        roots.add(certificate).map_err(|error| error.to_string())?;
    }
    if roots.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(pem) }
}

/// `None` if the SDK's default trust store is to be used.
fn trust_store(setup: &Setup) -> Result<Option<TrustStore>> {
    if let Some(path) = setup.var("AWS_CA_BUNDLE") {
        let pem = read_bundle(path)
            .map_err(|why| Error::invalid(format!("AWS_CA_BUNDLE: {path}: {why}")))?;
        return Ok(Some(TrustStore::empty().with_pem_certificate(pem)));
    }
    let Some(missing) = setup.var("SSL_CERT_FILE").filter(|path| std::fs::metadata(path).is_err())
    else {
        return Ok(None);
    };
    tracing::warn!("SSL_CERT_FILE: there is no {missing}; trusting the system's authorities");
    let system = SYSTEM_BUNDLES.iter().filter_map(|path| read_bundle(path).ok()).take(1);
    Ok(Some(system.fold(TrustStore::empty(), TrustStore::with_pem_certificate)))
}

/// An HTTP client that trusts the CA bundle named in the environment, if there is one.
pub(super) fn http_client(setup: &Setup) -> Result<Option<SharedHttpClient>> {
    let Some(store) = trust_store(setup)? else { return Ok(None) };
    let context = TlsContext::builder().with_trust_store(store).build();
    let connector = Connector::builder()
        .proxy_config(ProxyConfig::from_env())
        .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
        .tls_context(context.map_err(|error| Error::invalid(super::causes(&error)))?);
    let connector = SharedHttpConnector::new(connector.build());
    Ok(Some(http_client_fn(move |_, _| connector.clone())))
}
