//! Who a token stands for.

use std::{collections::HashSet, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{TOKEN, VIEWER_TOKEN, dex::Dex};
use crate::{clock, messages::Failure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Admin,
    Viewer,
    /// Anonymous, and allowed to see nothing.
    Nobody,
}

pub struct Accounts {
    pub password: String,
    pub session_lifetime: Duration,
    pub login_takes: Duration,
    pub allows_anonymous: bool,
    pub revoked: HashSet<String>,
    /// Every session that was issued, and the second at which it expires.
    pub sessions: Vec<(String, i64)>,
    /// Every token that a call has come with.
    pub shown: HashSet<String>,
    pub dex: Dex,
}

impl Default for Accounts {
    fn default() -> Self {
        Self {
            password: "password".into(),
            session_lifetime: Duration::from_secs(86_400),
            login_takes: Duration::ZERO,
            allows_anonymous: false,
            revoked: HashSet::new(),
            sessions: Vec::new(),
            shown: HashSet::new(),
            dex: Dex::default(),
        }
    }
}

impl Accounts {
    /// With anonymous access on, a dead token is not refused (`Authenticate` in server/server.go).
    pub fn role_of(&mut self, token: &str) -> Result<Role, Failure> {
        self.shown.insert(token.to_owned());
        let is_session = self.sessions.iter().any(|(it, expiry)| it == token && clock::now().as_second() < *expiry);
        match token {
            _ if (token.starts_with(TOKEN) || is_session) && !self.revoked.contains(token) => Ok(Role::Admin),
            VIEWER_TOKEN => Ok(Role::Viewer),
            _ if self.allows_anonymous => Ok(Role::Nobody),
            _ => Err(Failure::new(Failure::UNAUTHENTICATED, "no session information")),
        }
    }

    pub fn log_in(&mut self, password: &str) -> Result<String, Failure> {
        if password != self.password {
            return Err(Failure::new(Failure::UNAUTHENTICATED, "Invalid username or password"));
        }
        let expiry = (clock::now() + self.session_lifetime).as_second();
        let claims = serde_json::json!({ "exp": expiry, "jti": self.sessions.len() });
        let token = format!("header.{}.signature", URL_SAFE_NO_PAD.encode(claims.to_string()));
        self.sessions.push((token.clone(), expiry));
        Ok(token)
    }

    /// As a change of password does.
    pub fn end_sessions(&mut self) {
        self.revoked.extend(self.sessions.iter().map(|(token, _)| token.clone()));
    }
}
