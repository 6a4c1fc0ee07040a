//! Where in Kubernetes a target is.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What the user said about the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub in_cluster: bool,
}

/// What the user said about where argocd-server is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub namespace: Option<String>,
    pub service: Option<String>,
}
