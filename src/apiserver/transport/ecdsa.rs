//! The ECDSA that Go has and ring lacks: the curve P-521, and SHA-512 on the other curves.

use std::sync::Arc;

use p521::{
    SecretKey,
    ecdsa::{
        DerSignature,
        signature::{self, Signer as _, hazmat::PrehashVerifier},
    },
    pkcs8::DecodePrivateKey,
};
use ring::digest::{self, SHA256, SHA384, SHA512, SHA512_OUTPUT_LEN};
use rustls::{
    SignatureAlgorithm,
    SignatureScheme::{self, ECDSA_NISTP521_SHA512},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer,
        alg_id::{ECDSA_P256, ECDSA_P384, ECDSA_P521, ECDSA_SHA256, ECDSA_SHA384, ECDSA_SHA512},
    },
    sign::{Signer, SigningKey, public_key_to_spki},
};

type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

/// TLS 1.3 uses only the first.
static WITH_SHA512: Algorithms = &[
    &Ecdsa(Curve::P521, ECDSA_SHA512, &SHA512),
    &Ecdsa(Curve::P384, ECDSA_SHA512, &SHA512),
    &Ecdsa(Curve::P256, ECDSA_SHA512, &SHA512),
];
static WITH_SHORTER_HASHES: Algorithms = &[
    &Ecdsa(Curve::P521, ECDSA_SHA256, &SHA256),
    &Ecdsa(Curve::P521, ECDSA_SHA384, &SHA384),
];

/// Leaks its lists, so it is called once.
pub(super) fn added_to(base: WebPkiSupportedAlgorithms) -> WebPkiSupportedAlgorithms {
    WebPkiSupportedAlgorithms {
        all: [base.all, WITH_SHA512, WITH_SHORTER_HASHES].concat().leak(),
        mapping: [base.mapping, &[(ECDSA_NISTP521_SHA512, WITH_SHA512)]]
            .concat()
            .leak(),
    }
}

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
struct Ecdsa(Curve, AlgorithmIdentifier, &'static digest::Algorithm);

impl Ecdsa {
    fn verify(&self, key: &[u8], message: &[u8], der: &[u8]) -> signature::Result<()> {
        // The library wants at least half of the curve's width. Zeros in front keep the number.
        let (digest, mut hash) = (digest::digest(self.2, message), [0; SHA512_OUTPUT_LEN]);
        hash[SHA512_OUTPUT_LEN - self.2.output_len()..].copy_from_slice(digest.as_ref());
        match self.0 {
            Curve::P256 => p256::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p256::ecdsa::Signature::from_der(der)?),
            Curve::P384 => p384::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p384::ecdsa::Signature::from_der(der)?),
            Curve::P521 => p521::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p521::ecdsa::Signature::from_der(der)?),
        }
    }
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        der: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.verify(key, message, der).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => ECDSA_P256,
            Curve::P384 => ECDSA_P384,
            Curve::P521 => ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

/// `None` for any other kind of key.
pub(super) fn p521_key(key: &PrivateKeyDer<'_>) -> Option<Arc<dyn SigningKey>> {
    let secret = match key {
        PrivateKeyDer::Sec1(_) => SecretKey::from_sec1_der(key.secret_der()).ok(),
        _ => SecretKey::from_pkcs8_der(key.secret_der()).ok(),
    };
    Some(Arc::new(P521Key(secret?.into())))
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let signer = || Box::new(self.clone()) as Box<dyn Signer>;
        offered.contains(&self.scheme()).then(signer)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let point = self.0.verifying_key().to_sec1_point(false);
        Some(public_key_to_spki(&ECDSA_P521, point))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signed: signature::Result<DerSignature> = self.0.try_sign(message);
        let signed = signed.map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(signed.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        ECDSA_NISTP521_SHA512
    }
}
