//! What a client needs to know of a target to call it.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    auth::{CliToken, Loan, cli_token, has_own_credentials, join_tokens},
    config::Address,
};

/// What a client of a target needs. It holds a secret, so it goes only over the control socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClientConfig {
    pub address: Address,
    pub is_plaintext_only: bool,
    /// Present where every client needs it.
    pub local_token: Option<String>,
    /// The local token, where it borrows the login of `argotether login`.
    pub login_token: Option<String>,
    /// What that token is for.
    pub loan: Loan,
    /// From when on the address has led to this target.
    pub listening_since: Timestamp,
    /// The CLI's config folder for this target.
    pub logins: Option<PathBuf>,
    pub certificate: Option<String>,
    /// The one that the target was given, if any.
    pub kubeconfig: Option<PathBuf>,
}

impl ClientConfig {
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
