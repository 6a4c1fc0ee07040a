//! How other programs ask a running daemon about itself.

pub mod control_socket;
mod http;
mod hub;
mod metrics;
pub mod port;

use std::sync::{Arc, Mutex};

use jiff::Timestamp;

pub use self::hub::{AdminCommand, AdminRequest, Hub};
use crate::{
    auth::{Access, LocalSecrets, LoginFolder},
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
    pub local: Arc<LocalSecrets>,
    pub detour: Arc<Detour>,
    pub settings: Mutex<Settings>,
}

impl TargetHandle {
    pub fn client_config(&self) -> ClientConfig {
        let settings = lock(&self.settings).clone();
        let has_login = self.has_stored_login();
        ClientConfig {
            address: self.address.clone(),
            is_plaintext_only: settings.is_plaintext_only,
            local_token: self.local.token(),
            access: self.local.access,
            is_token_lasting: self.local.is_token_lasting(),
            has_login,
            listening_since: self.listening_since,
            logins: self.calls.credentials.logins.get().map(|logins| logins.folder.path().to_owned()),
            certificate: lock(&self.certificate).clone(),
            kubeconfig: settings.cluster.kubeconfig,
        }
    }

    /// Until the target has been found, this is a guess. It lets a shell be prepared while offline. It also takes up
    /// any logout, which would end whatever was handed out before that is known.
    fn has_stored_login(&self) -> bool {
        let settings = lock(&self.settings).clone();
        let folder = match (self.calls.credentials.logins.get(), self.pool.search.cluster()) {
            _ if settings.lending.is_some() => None,
            (Some(logins), _) => Some(logins.folder.clone()),
            (None, Some(cluster)) => {
                LoginFolder::likely(&cluster.pinned.server_text(), &cluster.pinned.context, &settings.wanted)
            }
            (None, None) => likely_login(&settings, &Snapshot::default()),
        };
        folder.is_some_and(|folder| self.local.look_at(&folder))
    }

    /// The path at which a browser should begin.
    pub fn invite(&self) -> Result<String, Fault> {
        if !self.has_stored_login() && self.local.access == Access::Open {
            return Ok("/".to_owned());
        }
        Ok(format!("{INVITATION_PATH}?{}", self.local.invite()?))
    }
}

/// The folder with the login of a target that has not been found.
pub fn likely_login(settings: &Settings, status: &Snapshot) -> Option<LoginFolder> {
    let (server, context) = match &settings.gateway {
        Some(gateway) => (gateway.url(), String::new()),
        None if status.server.is_empty() => {
            Pinned::load(&settings.cluster).map(|it| (it.server_text(), it.context)).ok()?
        }
        None => (status.server.clone(), status.context.clone()),
    };
    LoginFolder::likely(&server, &context, &settings.wanted)
}
