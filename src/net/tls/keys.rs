//! Certificates and keys from PEM text, as Go's `tls.X509KeyPair` reads them.

use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer},
    sign::CertifiedKey,
};

use super::verify;

/// Go passes over a block that it cannot decode, so each is parsed alone.
fn blocks(text: &[u8]) -> impl Iterator<Item = pem::Pem> {
    let starts: Vec<_> = memchr::memmem::find_iter(text, "-----BEGIN ").chain([text.len()]).collect();
    (1..starts.len()).filter_map(move |next| pem::parse(&text[starts[next - 1]..starts[next]]).ok())
}

pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = blocks(pem).filter(|block| block.tag() == "CERTIFICATE");
    let found: Vec<_> = found.map(|block| block.into_contents().into()).collect();
    if found.is_empty() { Err("it holds no PEM certificate".to_owned()) } else { Ok(found) }
}

/// Pairs a chain with its key. The key's format is told from its content, since tools often mislabel it.
pub fn certified_key(certificate_pem: &[u8], key_pem: &[u8]) -> Result<CertifiedKey, String> {
    let chain = certificates(certificate_pem)?;
    let block = blocks(key_pem).find(|block| block.tag().ends_with("PRIVATE KEY"));
    let block = block.ok_or("the key is not a PEM private key")?;
    if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
        return Err("the key is encrypted".to_owned());
    }
    let key = {
        let leaf = verify::parse(&chain[0]).map_err(|problem| format!("the certificate {problem}"))?;
        if let Some(weak) = verify::short_rsa_key(&leaf) {
            return Err(format!("it has {weak}"));
        }
        let key = PrivateKeyDer::try_from(block.into_contents()).ok();
        let key = key.and_then(|key| super::provider().key_provider.load_private_key(key).ok());
        let key =
            key.ok_or("the key is none of two-prime RSA of 2048 to 8192 bits, P-256, P-384, P-521 and Ed25519")?;
        let bits = &leaf.public_key().subject_public_key.data;
        if key.public_key().is_some_and(|public| !public.ends_with(bits)) {
            return Err("the key does not belong to the certificate".to_owned());
        }
        key
    };
    Ok(CertifiedKey::new(chain, key))
}
