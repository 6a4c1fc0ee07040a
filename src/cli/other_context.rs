//! Warns where a command could reach another cluster than the target's.
//!
//! `argocd admin` and `argocd --core` talk to Kubernetes, through the kubeconfig's current context. No variable of
//! ours redirects them.

use std::{ffi::OsString, path::Path};

use crate::{kube::kubeconfig::Pinned, telemetry::Snapshot};

pub fn warning(target: &Snapshot) -> Option<String> {
    // For a URL, not even this reads a kubeconfig.
    if target.by_url || target.server.is_empty() {
        return None;
    }
    let current = Pinned::ambient()?;
    let server = current.server_text();
    (current.context != target.context || server != target.server).then(|| {
        format!(
            "`argocd admin` and kubectl follow the kubeconfig to context {} ({server}), not to this target's {} ({}); \
             give them --context",
            current.context, target.context, target.server
        )
    })
}

/// A shell or a script may run anything.
pub fn may_follow_kubeconfig(command: &[OsString]) -> bool {
    let words: Vec<_> = command.iter().skip(1).map(|word| word.to_string_lossy()).collect();
    let has = |names: &[&str]| words.iter().filter_map(|word| word.split('=').next()).any(|it| names.contains(&it));
    match command.first().and_then(|program| Path::new(program).file_stem()?.to_str()) {
        Some("argocd") => has(&["admin", "--core"]) && !has(&["--context", "--kube-context", "--kubeconfig"]),
        Some("terraform" | "tofu" | "curl") => false,
        _ => true,
    }
}
