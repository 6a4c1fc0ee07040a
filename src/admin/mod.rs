//! How other programs ask a running daemon about itself.

pub mod control_socket;
mod http;
mod hub;
mod metrics;
pub mod port;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use jiff::Timestamp;

pub use self::hub::{AdminCommand, AdminRequest, Hub};
use crate::{
    auth::{LocalAccess, StoredLogin},
    backend::Pool,
    base::{Fault, lock},
    calls::Calls,
    config::{Address, Settings},
    control::ClientConfig,
    kube::kubeconfig::Pinned,
    route::{detour::Detour, local_auth::INVITATION_PATH},
    telemetry::{Snapshot, StatusStore},
};

/// What may be asked about one running target.
pub struct TargetHandle {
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

impl TargetHandle {
    pub fn client_config(&self) -> ClientConfig {
        let settings = lock(&self.settings).clone();
        ClientConfig {
            address: self.address.clone(),
            is_plaintext_only: settings.is_plaintext_only,
            local_token: self.local.loan.map(|_| self.local.token.clone()),
            login_token: self.has_stored_login().then(|| self.local.token.clone()),
            loan: self.local.loan.unwrap_or_default(),
            listening_since: self.listening_since,
            logins: self.calls.credentials.logins.get().map(|logins| logins.folder.clone()),
            certificate: lock(&self.certificate).clone(),
            kubeconfig: settings.cluster.kubeconfig,
        }
    }

    /// Until the target has been found, this is a guess. It lets a shell be prepared while offline.
    fn has_stored_login(&self) -> bool {
        if let Some(logins) = self.calls.credentials.logins.get() {
            return StoredLogin::exists_in(&logins.folder);
        }
        let settings = lock(&self.settings);
        let likely =
            |pinned: &Pinned| StoredLogin::likely_folder(&pinned.server_text(), &pinned.context, &settings.wanted);
        let folder = match self.pool.search.cluster() {
            Some(cluster) => likely(&cluster.pinned),
            None => likely_login(&settings, &Snapshot::default()),
        };
        settings.lending.is_none() && folder.is_some()
    }

    /// The path at which a browser should begin.
    pub fn invite(&self) -> Result<String, Fault> {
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
