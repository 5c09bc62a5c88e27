//! Whom TLS trusts and what it presents, by the rules of Go's `crypto/tls`.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme, WantsVerifier,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use x509_cert::{
    Certificate,
    certificate::{TbsCertificate, Version},
    der::{
        self, Decode,
        oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH},
    },
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage},
};

use super::ecdsa;

/// rustls follows no more intermediates than this.
const LONGEST_CHAIN: usize = 6;

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far smaller"
    )]
    let ring = crypto::ring::default_provider();
    // Ours is not installed: the choice for the process is the embedder's.
    CryptoProvider::get_default().map_or(ring.into(), Arc::clone)
});

static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| ecdsa::added_to(PROVIDER.signature_verification_algorithms));

pub(super) struct Tls {
    builder: ConfigBuilder<ClientConfig, WantsVerifier>,
    verifier: Arc<Verifier>,
    identity: Option<Arc<CertifiedKey>>,
    /// Built anew after a change, so that no session of an old certificate is resumed.
    built: Option<Arc<ClientConfig>>,
}

impl Tls {
    /// Trusts the inline CAs, or the system's if there is no file of them either.
    pub fn new(config: &kube::Config) -> Result<Self> {
        let insecure = config.accept_invalid_certs;
        ensure!(
            !insecure || (config.root_cert.is_none() && config.root_cert_file.is_none()),
            "insecure-skip-tls-verify cannot be combined with a certificate-authority"
        );
        let roots = Vec::new();
        let mut tls = Self {
            builder: ClientConfig::builder_with_provider(PROVIDER.clone())
                .with_safe_default_protocol_versions()?,
            verifier: Arc::new(Verifier { roots, insecure }),
            identity: None,
            built: None,
        };
        if let Some(roots) = &config.root_cert {
            let roots = roots.iter().cloned().map(Into::into).collect();
            tls.trust(roots).context("certificate-authority-data")?;
        } else if config.root_cert_file.is_none() && !insecure {
            let trusted = tls.trust(rustls_native_certs::load_native_certs().certs);
            ensure!(
                trusted.is_ok() || config.cluster_url.scheme_str() == Some("http"),
                "no certificate-authority is given, and the system has no CA bundle"
            );
        }
        Ok(tls)
    }

    pub fn trust(&mut self, roots: Vec<CertificateDer<'static>>) -> Result<()> {
        if !roots.is_empty() && roots == self.verifier.roots {
            return Ok(());
        }
        let (usable, _) = RootCertStore::empty().add_parsable_certificates(roots.iter().cloned());
        ensure!(usable > 0, "it holds no certificate");
        let insecure = false;
        (self.verifier, self.built) = (Arc::new(Verifier { roots, insecure }), None);
        Ok(())
    }

    /// Both are PEM. The parsers' own errors could quote the key.
    pub fn present(&mut self, chain: &[u8], key: &[u8]) -> Result<()> {
        let chain = certificates(chain);
        if self.identity.as_ref().is_some_and(|old| old.cert == chain) {
            return Ok(());
        }
        let leaf = chain
            .first()
            .context("client-certificate holds no certificate")?;
        let key =
            blocks(key, "-----BEGIN ").find_map(|pem| PrivateKeyDer::from_pem_slice(pem).ok());
        let key = key.context("client-key holds no private key in PEM without a passphrase")?;
        let key = ecdsa::p521_key(&key)
            .or_else(|| PROVIDER.key_provider.load_private_key(key).ok())
            .context(
                "client-key is not RSA of 2048 to 4096 bits, P-256, P-384, P-521 or Ed25519",
            )?;
        // This catches a pair that is half replaced. rustls's check refuses certificates of version 1.
        ensure!(
            key.public_key()
                .is_none_or(|public| memmem::find(leaf, &public).is_some()),
            "client-key does not belong to client-certificate"
        );
        (self.identity, self.built) = (Some(Arc::new(CertifiedKey::new(chain, key))), None);
        Ok(())
    }

    pub fn present_nothing(&mut self) {
        if self.identity.take().is_some() {
            self.built = None;
        }
    }

    pub fn client_config(&mut self) -> Arc<ClientConfig> {
        let build = || {
            let builder = (self.builder.clone())
                .dangerous()
                .with_custom_certificate_verifier(self.verifier.clone());
            Arc::new(match self.identity.clone() {
                Some(key) => {
                    builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
                }
                None => builder.with_no_client_auth(),
            })
        };
        self.built.get_or_insert_with(build).clone()
    }
}

/// Passes over a damaged block, and over all that is no certificate.
pub(crate) fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    blocks(pem, "-----BEGIN CERTIFICATE-----")
        .filter_map(|block| CertificateDer::from_pem_slice(block).ok())
        .collect()
}

fn blocks<'a>(pem: &'a [u8], start: &'static str) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(pem, start).map(|at| &pem[at..])
}

#[derive(Debug)]
struct Verifier {
    roots: Vec<CertificateDer<'static>>,
    /// The kubeconfig says `insecure-skip-tls-verify`.
    insecure: bool,
}

impl Verifier {
    /// The roots that may sign a chain with this many intermediates. rustls would look at nothing
    /// but their names and keys.
    fn anchors(&self, intermediates: usize, now: UnixTime) -> RootCertStore {
        let signers = self.roots.iter().filter(|root| {
            verify_trusted(root, now)
                .is_ok_and(|root| may_sign(root.tbs_certificate(), intermediates) == Ok(true))
        });
        let mut anchors = RootCertStore::empty();
        anchors.add_parsable_certificates(signers.cloned());
        anchors
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.insecure {
            let parsed = ParsedCertificate::try_from(leaf)?;
            let verify = |count: usize| {
                let (anchors, chain) = (self.anchors(count, now), &intermediates[..count]);
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &anchors,
                    chain,
                    now,
                    ALGORITHMS.all,
                )
            };
            let mut shorter = (0..intermediates.len()).take(LONGEST_CHAIN);
            match verify(intermediates.len()) {
                // A server may send more than the way to our root takes.
                Err(_) if shorter.any(|count| verify(count).is_ok()) => {}
                // A certificate that is itself trusted needs no issuer, and may be a CA.
                Err(_) if self.roots.contains(leaf) => drop(verify_trusted(leaf, now)?),
                chained => chained?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.insecure {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, leaf, signed, &ALGORITHMS)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.insecure {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, leaf, signed, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}

/// Version 1 has no extensions, so it cannot say that it is a CA.
fn may_sign(root: &TbsCertificate, intermediates: usize) -> der::Result<bool> {
    let is_ca = match root.get_extension::<BasicConstraints>()? {
        Some((_, basic)) => {
            basic.ca
                && basic
                    .path_len_constraint
                    .is_none_or(|most| intermediates <= most.into())
        }
        None => root.version() == Version::V1,
    };
    let usage = root.get_extension::<KeyUsage>()?;
    Ok(is_ca && usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
}

/// The dates and the purpose of a certificate count even though it is trusted, byte for byte.
fn verify_trusted(der: &[u8], now: UnixTime) -> Result<Certificate, CertificateError> {
    let damaged = |_| CertificateError::BadEncoding;
    let certificate = Certificate::from_der(der).map_err(damaged)?;
    let fields = certificate.tbs_certificate();
    let usage = fields
        .get_extension::<ExtendedKeyUsage>()
        .map_err(damaged)?;
    let serves = |purpose| [ID_KP_SERVER_AUTH, ANY_EXTENDED_KEY_USAGE].contains(purpose);
    if now.as_secs() < fields.validity().not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity().not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else if usage
        .as_ref()
        .is_some_and(|(_, usage)| !usage.0.iter().any(serves))
    {
        Err(CertificateError::InvalidPurpose)
    } else {
        Ok(certificate)
    }
}
