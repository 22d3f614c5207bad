//! The port's certificate and TLS settings.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::{ServerConfig, SupportedCipherSuite};

use crate::cli::{ServingFlags, given};

/// Where the certificate and its key are.
pub(super) enum Identity {
    Files { certificate: PathBuf, key: PathBuf },
    Memory { certificate: String, key: String },
}

impl Identity {
    pub fn new(flags: &ServingFlags) -> Result<Self> {
        match (given(&flags.tls_cert_file), given(&flags.tls_private_key_file)) {
            (Some(certificate), Some(key)) => {
                return Ok(Self::Files { certificate: certificate.into(), key: key.into() });
            }
            (None, None) => {}
            _ => bail!("set both --tls-cert-file and --tls-private-key-file, or neither"),
        }
        let made = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])?;
        let certificate_pem = made.cert.pem();
        let key_pem = made.signing_key.serialize_pem();
        let Some(folder) = given(&flags.cert_dir).map(Path::new) else {
            return Ok(Self::Memory { certificate: certificate_pem, key: key_pem });
        };
        let stem = folder.join("cloud-controller-manager");
        let certificate = stem.with_extension("crt");
        let key = stem.with_extension("key");
        if !certificate.exists() && !key.exists() {
            let store = || {
                fs::create_dir_all(folder)?;
                let mut file =
                    OpenOptions::new().write(true).create_new(true).mode(0o600).open(&key)?;
                file.write_all(key_pem.as_bytes())?;
                fs::write(&certificate, &certificate_pem)
            };
            store().with_context(|| format!("--cert-dir: cannot write to {}", folder.display()))?;
        }
        Ok(Self::Files { certificate, key })
    }

    fn load(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let read =
            |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let (certificate, key) = match self {
            Self::Files { certificate, key } => (read(certificate)?, read(key)?),
            Self::Memory { certificate, key } => (certificate.clone().into(), key.clone().into()),
        };
        let chain = CertificateDer::pem_slice_iter(&certificate).collect::<Result<_, _>>();
        let key = PrivateKeyDer::from_pem_slice(&key).ok();
        Ok((
            chain.context("the serving certificate is not PEM")?,
            key.context("the serving key is not PEM")?,
        ))
    }
}

pub(super) fn config(
    flags: &ServingFlags,
    identity: &Identity,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<ServerConfig> {
    let (chain, key) = identity.load()?;
    let builder = ServerConfig::builder_with_provider(Arc::new(algorithms(flags)?));
    let builder = builder.with_safe_default_protocol_versions()?.with_client_cert_verifier(clients);
    let mut config =
        builder.with_single_cert(chain, key).context("the serving certificate is unusable")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config.alpn_protocols.retain(|protocol| !(flags.disable_http2_serving && protocol == b"h2"));
    Ok(config)
}

/// As in Go, the list of suites does not apply to TLS 1.3.
fn algorithms(flags: &ServingFlags) -> Result<CryptoProvider> {
    let items = |list: &[String]| -> Vec<String> {
        list.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect()
    };
    let suites = items(&flags.tls_cipher_suites);
    let groups = items(&flags.tls_curve_preferences);
    if let Some(odd) = suites.iter().find(|name| !name.starts_with("TLS_")) {
        bail!("--tls-cipher-suites: {odd:?} is not the name of a cipher suite");
    }
    let only_13 = flags.tls_min_version.as_deref() == Some("VersionTLS13");
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites.retain(|suite| {
        let name = suite.suite().as_str().unwrap_or_default();
        // Go also knows the ChaCha20 suites without their hash.
        let listed = |given: &String| name == given || name == format!("{given}_SHA256");
        matches!(suite, SupportedCipherSuite::Tls13(_))
            || (!only_13 && (suites.is_empty() || suites.iter().any(listed)))
    });
    provider
        .kx_groups
        .retain(|group| groups.is_empty() || groups.contains(&u16::from(group.name()).to_string()));
    ensure!(!provider.kx_groups.is_empty(), "--tls-curve-preferences names no supported group");
    Ok(provider)
}
