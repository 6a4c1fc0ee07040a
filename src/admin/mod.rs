//! How other programs ask a running daemon about itself.

pub mod control;
mod hub;
mod metrics;
pub mod port;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

pub use self::hub::{AdminCommand, AdminRequest, Hub};
use crate::{
    base::{Fault, lock},
    calls::Calls,
    config::{Address, Settings},
    login::LocalAccess,
    pool::Pool,
    route::borrowers::INVITATION_PATH,
    telemetry::{Snapshot, StatusStore},
};

/// What may be asked about one running target.
pub struct Target {
    /// With the real port.
    pub address: Address,
    pub status_store: Arc<StatusStore>,
    pub calls: Arc<Calls>,
    pub pool: Arc<Pool>,
    /// The listener's certificate as PEM, where it is our own.
    pub certificate: Mutex<Option<String>>,
    pub local: Option<Arc<LocalAccess>>,
    pub settings: Mutex<Settings>,
}

/// What a client of a target needs. It holds a secret, so it goes only over the control socket.
#[derive(Serialize, Deserialize)]
pub struct Handout {
    pub address: Address,
    pub is_plaintext_only: bool,
    pub local_token: Option<String>,
    /// The CLI's config folder for this target.
    pub logins: Option<PathBuf>,
    pub certificate: Option<String>,
    /// The one that the target was given, if any.
    pub kubeconfig: Option<PathBuf>,
}

impl Target {
    pub fn handout(&self) -> Handout {
        Handout {
            address: self.address.clone(),
            is_plaintext_only: self.status_store.read(|status| status.plaintext_only),
            local_token: self.local.as_ref().map(|access| access.token.clone()),
            logins: self.calls.credentials.logins.get().map(|logins| logins.folder.clone()),
            certificate: lock(&self.certificate).clone(),
            kubeconfig: lock(&self.settings).cluster.kubeconfig.clone(),
        }
    }

    /// The path at which a browser should begin.
    fn invite(&self) -> Result<String, Fault> {
        self.local.as_ref().map_or(Ok("/".to_owned()), |access| Ok(format!("{INVITATION_PATH}?{}", access.invite()?)))
    }
}

/// What `status --json` prints.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Every target is ready.
    pub ready: bool,
    pub targets: Vec<Snapshot>,
}

impl Report {
    pub fn new(targets: Vec<Snapshot>) -> Self {
        Self { ready: !targets.is_empty() && targets.iter().all(|target| target.ready), targets }
    }
}
