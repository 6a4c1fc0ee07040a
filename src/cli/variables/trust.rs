//! Lets the CLI verify the listener's certificate, so that it needs no `--insecure`.
//!
//! That option also turns off the check of the identity provider's certificate (`tlsConfig` in Argo CD's
//! `pkg/apiclient/apiclient.go`). `--server-crt` is no way out, since `login`, `relogin` and `logout` ignore it.

use std::{collections::BTreeSet, path::PathBuf};

use crate::base::{files, platform, text};

/// Go's variable for the trusted roots. It has an effect only on Linux and the BSDs.
pub const VARIABLE: &str = "SSL_CERT_FILE";

/// A file with the roots that are trusted now, and this certificate. `None` where that cannot work.
pub fn roots_with(certificate: &str, server: &str) -> Option<PathBuf> {
    let is_named = ["localhost:", "127.0.0.1:", "[::1]:"].iter().any(|host| server.starts_with(host));
    if cfg!(any(target_os = "macos", windows)) || !is_named {
        return None;
    }
    let encode = |der: &[u8]| {
        pem::encode_config(
            &pem::Pem::new("CERTIFICATE", der),
            pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
        )
    };
    let mut roots: BTreeSet<_> = rustls_native_certs::load_native_certs().certs.iter().map(|der| encode(der)).collect();
    roots.insert(encode(pem::parse(certificate).ok()?.contents()));
    let bundle = String::from_iter(roots);
    let folder = files::state_folder().ok()?.join("roots");
    // Named by its content, so that a command which is still running keeps the one that it was given.
    let path = folder.join(format!("{}.pem", text::digest(&bundle)));
    if !path.exists() {
        platform::create_private_folder(&folder).and_then(|()| files::write_private(&path, bundle.as_bytes())).ok()?;
    }
    Some(path)
}
