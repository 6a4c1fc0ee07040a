//! What a client needs to know of a target to call it.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    auth::{Access, CliToken, cli_token, has_own_credentials, join_tokens},
    base::Fault,
    config::Address,
};

/// What a client of a target needs. It holds a secret, so it goes only over the control socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClientConfig {
    pub address: Address,
    pub is_plaintext_only: bool,
    pub local_token: String,
    /// What that token is for.
    pub access: Access,
    /// The target takes that token again after a restart, so whoever has the port in between should not get it.
    pub is_token_lasting: bool,
    /// Whether there is a login of `argotether login`, which that token borrows.
    pub has_login: bool,
    /// From when on the address has led to this target.
    pub listening_since: Timestamp,
    /// The CLI's config folder for this target.
    pub logins: Option<PathBuf>,
    pub certificate: Option<String>,
    /// The one that the target was given, if any.
    pub kubeconfig: Option<PathBuf>,
}

impl ClientConfig {
    /// Where a client on this machine finds it.
    pub fn server(&self) -> Result<String, Fault> {
        match &self.address {
            Address::Unix(_) => Err(Fault::config(
                format!("{} is a socket, which this client cannot use", self.address),
                "listen on a port",
            )),
            Address::Ip(address) if address.ip().is_unspecified() => Ok(format!("localhost:{}", address.port())),
            address => Ok(address.to_string()),
        }
    }

    /// Whether this environment's clients are to borrow a login with the local token.
    pub fn borrows_login(&self) -> bool {
        self.access == Access::Login || (self.has_login && !has_own_credentials())
    }

    /// The token that the CLI would send to this target.
    pub fn users_token(&self) -> Option<CliToken> {
        self.users_token_at(&self.address, self.listening_since)
    }

    /// The same, where the CLI has known this target under another listener's address from `since` on.
    pub fn users_token_at(&self, address: &Address, since: Timestamp) -> Option<CliToken> {
        if !self.borrows_login() {
            return cli_token(self.logins.as_deref(), &address.to_string(), since);
        }
        let origin = if self.access == Access::Login { "the lent credentials" } else { "`argotether login`" };
        Some(CliToken { value: self.local_token.clone(), origin: origin.into() })
    }

    /// What a client has to send, if `own` is its Argo CD token.
    pub fn token_for(&self, own: Option<&str>) -> Option<String> {
        match self.access {
            Access::Open => own.map(str::to_owned),
            Access::Login => Some(self.local_token.clone()),
            Access::Gateway | Access::ChildProcesses => {
                Some(join_tokens(&self.local_token, own.filter(|own| *own != self.local_token)))
            }
        }
    }
}
