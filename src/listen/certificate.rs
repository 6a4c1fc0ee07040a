//! The listener's certificate: the user's own, or a self-signed one that is kept so that it is trusted only once.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use crate::base::{Fault, files, text, tls};

/// Three months before it expires.
const RENEW_AFTER: Duration = Duration::from_secs(730 * 24 * 3600);

/// Also returns the certificate as PEM, if it is the self-signed one.
pub fn acceptor(
    own: Option<&(PathBuf, PathBuf)>,
    allowed_hosts: &[String],
) -> Result<(TlsAcceptor, Option<String>), Fault> {
    let pair = match own {
        Some((certificate, key)) => users_own(certificate, key)?,
        None => self_signed(allowed_hosts)?,
    };
    let pem =
        pair.cert.first().filter(|_| own.is_none()).map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec())));
    Ok((tls::acceptor(pair).map_err(|error| Fault::config(error, "give another certificate with --tls-cert"))?, pem))
}

fn users_own(certificate: &Path, key: &Path) -> Result<CertifiedKey, Fault> {
    let remedy = "give --tls-cert a PEM certificate and --tls-key its unencrypted PEM key";
    let read = |path: &Path| {
        files::read_pem(path).map_err(|error| Fault::config(format!("cannot read {}: {error}", path.display()), remedy))
    };
    tls::certified_key(&read(certificate)?, &read(key)?).map_err(|problem| {
        Fault::config(format!("cannot use {} with {}: {problem}", certificate.display(), key.display()), remedy)
    })
}

/// Each set of names has a certificate of its own, so that adding a host never replaces one that is trusted.
fn self_signed(allowed_hosts: &[String]) -> Result<CertifiedKey, Fault> {
    let host = |allowed: &String| {
        Some(allowed.parse::<http::uri::Authority>().ok()?.host().trim_matches(['[', ']']).to_owned())
    };
    let mut names: Vec<_> =
        allowed_hosts.iter().filter_map(host).chain(["localhost", "127.0.0.1", "::1"].map(str::to_owned)).collect();
    names.sort();
    names.dedup();
    let file_name = if names.len() == 3 {
        "localhost.pem".to_owned()
    } else {
        format!("localhost-{}.pem", text::digest(&names.join(" ")))
    };
    let path = files::state_folder().map(|folder| folder.join(file_name));
    if let Some(kept) = path.as_deref().ok().and_then(read_kept) {
        return Ok(kept);
    }
    let unusable = |problem: String| {
        Fault::config(format!("cannot make a certificate: {problem}"), "give your own with --tls-cert and --tls-key")
    };
    let (certificate, key) = tls::self_signed(names).map_err(|error| unusable(error.to_string()))?;
    match path.and_then(|path| keep(&path, &certificate, &key)) {
        Ok(Some(kept)) => return Ok(kept),
        Ok(None) => {}
        Err(error) => warn!(
            "the certificate will change at each start, as it cannot be kept ({error}); set XDG_STATE_HOME to a writable folder"
        ),
    }
    tls::certified_key(certificate.as_bytes(), key.as_bytes()).map_err(unusable)
}

fn read_kept(path: &Path) -> Option<CertifiedKey> {
    let age = path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
    let pem = files::read_text(path).ok().filter(|_| age < RENEW_AFTER)?;
    tls::certified_key(pem.as_bytes(), pem.as_bytes()).ok()
}

/// Returns what is in the file afterwards: of two daemons that start together, the first to write wins.
fn keep(path: &Path, certificate: &str, key: &str) -> std::io::Result<Option<CertifiedKey>> {
    let both = format!("{certificate}{key}");
    if files::create_private(path, both.as_bytes()).is_err() {
        if let Some(theirs) = read_kept(path) {
            return Ok(Some(theirs));
        }
        files::write_private(path, both.as_bytes())?;
    }
    // The copy without the key is the one to hand to clients.
    files::write_private(&path.with_extension("crt"), certificate.as_bytes())?;
    Ok(None)
}
