//! The TLS pieces that our clients and listeners share.

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, tz::TimeZone};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WantsClientCert, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Apple's systems refuse a certificate that lasts longer than 825 days.
const LIFETIME_DAYS: u32 = 820;

/// Which server certificates to accept.
#[derive(Debug)]
pub enum Trust {
    Any,
    /// Those signed by one of these, or equal to one: Go accepts a server's own certificate as its authority.
    Roots(Vec<CertificateDer<'static>>, Option<Arc<WebPkiServerVerifier>>),
}

impl Trust {
    pub fn roots(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(store.into(), default_provider().into()).build();
        Self::Roots(certificates, chains.ok())
    }
}

#[derive(Debug)]
struct Verifier(Arc<Trust>, WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &*self.0 {
            Trust::Any => Ok(ServerCertVerified::assertion()),
            Trust::Roots(given, _) if given.contains(leaf) => Ok(ServerCertVerified::assertion()),
            Trust::Roots(_, Some(chains)) => chains.verify_server_cert(leaf, intermediates, name, ocsp, now),
            Trust::Roots(_, None) => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds without cmake and is kube's choice"
)]
fn default_provider() -> CryptoProvider {
    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
    // The first is the one that we offer a key for, and ring takes milliseconds for each step on P-384.
    CryptoProvider { kx_groups: vec![X25519, SECP256R1, SECP384R1], ..rustls::crypto::ring::default_provider() }
}

/// Makes ring the process's provider. Calling it again does nothing.
pub fn install_provider() {
    let _ = default_provider().install_default();
}

pub fn acceptor(pair: CertifiedKey) -> Result<tokio_rustls::TlsAcceptor, Error> {
    let builder =
        rustls::ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    let mut config =
        builder.with_no_client_auth().with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(pair)));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

#[expect(deprecated, reason = "the installed provider is ring, and this way of saying so cannot fail")]
pub fn client(trust: Arc<Trust>) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let verifier = Verifier(trust, default_provider().signature_verification_algorithms);
    ClientConfig::builder().dangerous().with_custom_certificate_verifier(Arc::new(verifier))
}

pub fn with_alpn(mut config: ClientConfig, protocols: &[&str]) -> tokio_rustls::TlsConnector {
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    Arc::new(config).into()
}

pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err("it holds no PEM certificate".to_owned()),
    }
}

/// Pairs a chain with its key. The certificate need not parse: rustls refuses the v1 ones that some clusters issue.
pub fn certified_key(certificate_pem: &[u8], key_pem: &[u8]) -> Result<CertifiedKey, String> {
    let chain = certificates(certificate_pem)?;
    let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| "the key is not an unencrypted PEM private key")?;
    let key = default_provider().key_provider.load_private_key(key).map_err(|error| error.to_string())?;
    let pair = CertifiedKey::new(chain, key);
    match pair.keys_match() {
        Err(Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch)) => {
            Err("the key does not belong to the certificate".to_owned())
        }
        _ => Ok(pair),
    }
}

/// A certificate and its key, as PEM.
pub fn self_signed(names: Vec<String>) -> Result<(String, String), rcgen::Error> {
    let date = |time: Timestamp| {
        let day = time.to_zoned(TimeZone::UTC).date();
        rcgen::date_time_ymd(day.year().into(), day.month().cast_unsigned(), day.day().cast_unsigned())
    };
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, "argotether");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.not_before = date(Timestamp::now() - DAY);
    params.not_after = date(Timestamp::now() + DAY * LIFETIME_DAYS);
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}
