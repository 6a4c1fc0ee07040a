//! Provides `argocd-k8s-auth`, which argocd-server runs to reach EKS, GKE and AKS clusters.
//!
//! It is the `argocd` binary under another name, but the server's own `ARGOCD_BINARY_NAME` would outrank that name
//! (`cmd/main.go`). So the link on the server's PATH leads to argotether, which sets the variable and runs `argocd`.

use std::{
    ffi::OsString,
    io,
    path::Path,
    process::{Command, ExitCode},
};

use crate::base::platform;

const NAME: &str = "argocd-k8s-auth";
const PROGRAM_VARIABLE: &str = "ARGOTETHER_K8S_AUTH_PROGRAM";

/// Makes the link under `folder`, and returns the variables that the server needs for it.
pub fn provide(folder: &Path, argocd: &Path) -> io::Result<[(&'static str, OsString); 2]> {
    let bin = folder.join("bin");
    platform::create_private_folder(&bin)?;
    if bin.join(NAME).symlink_metadata().is_err() {
        platform::link_to_own_program(&bin.join(NAME))?;
    }
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([bin].into_iter().chain(std::env::split_paths(&inherited)));
    Ok([("PATH", path.map_err(io::Error::other)?), (PROGRAM_VARIABLE, argocd.into())])
}

/// `None` unless this process was started through that link.
pub fn run_if_called() -> Option<ExitCode> {
    let mut words = std::env::args_os();
    let argocd = std::env::var_os(PROGRAM_VARIABLE)?;
    words.next().filter(|own| Path::new(own).ends_with(NAME))?;
    let status = Command::new(&argocd).args(words).env("ARGOCD_BINARY_NAME", NAME).status();
    let status = status.inspect_err(|error| eprintln!("argotether: cannot run {}: {error}", argocd.display()));
    Some(status.map_or(1, platform::exit_code).into())
}
