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
    login::{CliToken, Loan, LocalAccess, cli_token, join_tokens},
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
    /// What that token is for.
    #[serde(default)]
    pub loan: Loan,
    #[serde(default)]
    pub is_by_url: bool,
    /// The CLI's config folder for this target.
    pub logins: Option<PathBuf>,
    pub certificate: Option<String>,
    /// The one that the target was given, if any.
    pub kubeconfig: Option<PathBuf>,
}

impl Handout {
    pub fn lends_login(&self) -> bool {
        self.local_token.is_some() && self.loan == Loan::Login
    }

    /// The token that the CLI would send to this target by itself.
    pub fn users_token(&self) -> Option<CliToken> {
        cli_token(self.logins.as_deref(), &self.address.to_string(), self.is_by_url)
    }

    /// What a client has to send, if `own` is its Argo CD token.
    pub fn token_for(&self, own: Option<&str>) -> Option<String> {
        match &self.local_token {
            Some(local) => Some(join_tokens(local, own.filter(|_| !self.lends_login()))),
            None => own.map(str::to_owned),
        }
    }
}

impl Target {
    pub fn handout(&self) -> Handout {
        Handout {
            address: self.address.clone(),
            is_plaintext_only: self.status_store.read(|status| status.plaintext_only),
            local_token: self.local.as_ref().map(|access| access.token.clone()),
            loan: self.local.as_ref().map(|access| access.loan).unwrap_or_default(),
            is_by_url: self.status_store.read(|status| status.by_url),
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
