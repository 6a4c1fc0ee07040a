//! How other programs ask a running daemon about itself.

pub mod control;
mod hub;
mod metrics;
pub mod port;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::hub::{AdminCommand, AdminRequest, Hub};
use crate::{
    base::{Fault, lock},
    calls::Calls,
    config::{Address, Settings},
    discover::kubeconfig::Pinned,
    login::{CliToken, Loan, LocalAccess, StoredLogin, cli_token, has_own_credentials, join_tokens},
    pool::Pool,
    route::{borrowers::INVITATION_PATH, detour::Detour},
    telemetry::{Snapshot, StatusStore},
};

/// What may be asked about one running target.
pub struct Target {
    /// With the real port.
    pub address: Address,
    pub listening_since: Timestamp,
    pub status_store: Arc<StatusStore>,
    pub calls: Arc<Calls>,
    pub pool: Arc<Pool>,
    /// The listener's certificate as PEM, where it is our own.
    pub certificate: Mutex<Option<String>>,
    pub local: Arc<LocalAccess>,
    pub detour: Arc<Detour>,
    pub settings: Mutex<Settings>,
}

/// What a client of a target needs. It holds a secret, so it goes only over the control socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct Handout {
    pub address: Address,
    pub is_plaintext_only: bool,
    /// Present where every client needs it.
    pub local_token: Option<String>,
    /// The local token, where it borrows the login of `argotether login`.
    #[serde(default)]
    pub login_token: Option<String>,
    /// What that token is for.
    #[serde(default)]
    pub loan: Loan,
    /// From when on the address has led to this target.
    pub listening_since: Timestamp,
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

    /// The local token, if this environment's clients are to borrow a login with it.
    pub fn borrowing_token(&self) -> Option<&String> {
        let stored = self.login_token.as_ref().filter(|_| !has_own_credentials());
        self.local_token.as_ref().filter(|_| self.lends_login()).or(stored)
    }

    /// The token that the CLI would send to this target.
    pub fn users_token(&self) -> Option<CliToken> {
        let origin = if self.lends_login() { "the lent credentials" } else { "`argotether login`" };
        let lent = self.borrowing_token().map(|value| CliToken { value: value.clone(), origin: origin.into() });
        lent.or_else(|| cli_token(self.logins.as_deref(), &self.address.to_string(), self.listening_since))
    }

    /// What a client has to send, if `own` is its Argo CD token.
    pub fn token_for(&self, own: Option<&str>) -> Option<String> {
        match &self.local_token {
            Some(local) => Some(join_tokens(local, own.filter(|own| !self.lends_login() && own != local))),
            None => own.map(str::to_owned),
        }
    }
}

impl Target {
    pub fn handout(&self) -> Handout {
        Handout {
            address: self.address.clone(),
            is_plaintext_only: self.status_store.read(|status| status.plaintext_only),
            local_token: self.local.loan.map(|_| self.local.token.clone()),
            login_token: self.has_stored_login().then(|| self.local.token.clone()),
            loan: self.local.loan.unwrap_or_default(),
            listening_since: self.listening_since,
            logins: self.calls.credentials.logins.get().map(|logins| logins.folder.clone()),
            certificate: lock(&self.certificate).clone(),
            kubeconfig: lock(&self.settings).cluster.kubeconfig.clone(),
        }
    }

    /// Until the target has been found, this is a guess. It lets a shell be prepared while offline.
    fn has_stored_login(&self) -> bool {
        if let Some(logins) = self.calls.credentials.logins.get() {
            return StoredLogin::exists_in(&logins.folder);
        }
        let settings = lock(&self.settings);
        settings.lending.is_none() && likely_login(&settings, &self.status_store.snapshot()).is_some()
    }

    /// The path at which a browser should begin.
    fn invite(&self) -> Result<String, Fault> {
        if self.local.loan.is_none() && !self.has_stored_login() {
            return Ok("/".to_owned());
        }
        Ok(format!("{INVITATION_PATH}?{}", self.local.invite()?))
    }
}

/// The folder with the login of a target that has not been found.
pub fn likely_login(settings: &Settings, status: &Snapshot) -> Option<PathBuf> {
    let (server, context) = match &settings.gateway {
        Some(gateway) => (gateway.url(), String::new()),
        None if status.server.is_empty() => {
            Pinned::load(&settings.cluster).map(|it| (it.server_text(), it.context)).ok()?
        }
        None => (status.server.clone(), status.context.clone()),
    };
    StoredLogin::likely_folder(&server, &context, &settings.wanted)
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
