//! The login that `argotether login` keeps for a target, in a file that all of the user's processes share.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Provider, saved};
use crate::{
    argo::{Key, caller},
    base::{Fault, clock, files},
    config::Wanted,
    telemetry::Snapshot,
};

const FILE: &str = "login.json";
/// Longer than a renewal can take.
const LOCK_DEADLINE: Duration = Duration::from_secs(90);
/// Argo CD renews a session of its own only in its last five minutes (`Parse` in util/session/sessionmanager.go).
const SESSION_RENEWABLE_FOR: SignedDuration = SignedDuration::from_secs(270);

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredLogin {
    pub place: LoginPlace,
    /// Absent for a session that Argo CD has issued itself, for a password. The password is not kept.
    pub provider: Option<Provider>,
    pub token: String,
    pub refresh_token: Option<String>,
    /// By our own clock, which may differ from the issuer's.
    pub obtained_at: Timestamp,
    /// Why the provider will not renew it any more.
    pub refusal: Option<String>,
}

/// Lets a login be found while its target cannot be reached. It never decides where a token is sent.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginPlace {
    pub server: String,
    pub context: String,
    /// What the target's settings said, and what was found by that.
    pub wanted: Wanted,
    pub found: Wanted,
}

impl LoginPlace {
    pub fn of(status: &Snapshot, wanted: &Wanted) -> Self {
        let Snapshot { server, context, namespace, service, .. } = status.clone();
        Self { server, context, wanted: wanted.clone(), found: Wanted { namespace, service } }
    }
}

/// While this lives, no other process changes the folder's login.
pub struct LoginLock {
    folder: PathBuf,
    _file: File,
}

impl StoredLogin {
    pub fn exists_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        match files::read_text(&folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            // serde's own message could quote a token.
            text => serde_json::from_str(&text?).map_err(|_| io::Error::other("it is damaged")),
        }
    }

    /// The folder of the only login that was made for this server and context, and fits what else is wanted.
    pub fn likely_folder(server: &str, context: &str, wanted: &Wanted) -> Option<PathBuf> {
        let fits = |folder: &PathBuf| {
            let Ok(Some(Self { place, .. })) = Self::read(folder) else { return false };
            let is_same =
                |part: fn(&Wanted) -> &Option<String>| [&place.wanted, &place.found].map(part).contains(&part(wanted));
            (place.server.as_str(), place.context.as_str()) == (server, context)
                && is_same(|it| &it.namespace)
                && is_same(|it| &it.service)
        };
        let all = saved::root().ok()?.read_dir().ok()?;
        let found: Vec<_> = all.flatten().map(|entry| entry.path()).filter(fits).collect();
        <[_; 1]>::try_from(found).ok().map(|[only]| only)
    }

    /// Halfway through the token's life, or as soon after that as Argo CD would renew it.
    pub fn renew_at(&self) -> Timestamp {
        let Some(expiry) = caller::expiry(&self.token) else { return Timestamp::MAX };
        let issued = caller::claims(&self.token).map(|claims| claims.number(Key(0, "iat"))).filter(|at| *at > 0);
        let issued = issued.and_then(|at| Timestamp::from_second(at.try_into().ok()?).ok()).unwrap_or(self.obtained_at);
        // Some issuers backdate a token, so that less of its life is left than it says.
        let left = Some(self.obtained_at.duration_until(expiry)).filter(SignedDuration::is_positive);
        let life = issued.duration_until(expiry).min(left.unwrap_or(SignedDuration::MAX));
        let margin = if self.provider.is_some() { life / 2 } else { (life / 2).min(SESSION_RENEWABLE_FOR) };
        self.obtained_at.checked_add(life - margin).unwrap_or(Timestamp::MAX)
    }

    pub fn with_token(self, token: String) -> Self {
        Self { token, obtained_at: clock::now(), ..self }
    }
}

impl LoginLock {
    pub async fn take(folder: &Path) -> Result<Self, Fault> {
        let file = files::lock(&folder.join("login.lock"), LOCK_DEADLINE).await.map_err(|error| {
            Fault::config(
                format!("cannot lock the login in {}: {error}", folder.display()),
                "check that the folder can be written, and that no argotether process is stopped",
            )
        })?;
        Ok(Self { folder: folder.to_owned(), _file: file })
    }

    pub fn write(&self, login: &StoredLogin) -> Result<(), Fault> {
        let json = serde_json::to_vec_pretty(login).unwrap_or_default();
        files::write_private(&self.folder.join(FILE), &json).map_err(|error| self.unwritable(&error))
    }

    /// Whether there was one.
    pub fn remove(&self) -> Result<bool, Fault> {
        match std::fs::remove_file(self.folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true).map_err(|error| self.unwritable(&error)),
        }
    }

    fn unwritable(&self, error: &io::Error) -> Fault {
        let cause = format!("cannot change the login in {}: {error}", self.folder.display());
        Fault::config(cause, "make room there, or set XDG_STATE_HOME to a writable folder")
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

    use super::*;

    #[test]
    fn a_renewal_is_due_in_time_whatever_the_issuers_clock_says() {
        let due_after = |issued: i64, expiry: i64, is_sso: bool| {
            let claims = URL_SAFE_NO_PAD.encode(format!(r#"{{"iat":{},"exp":{}}}"#, 9000 + issued, 9000 + expiry));
            let login = StoredLogin {
                place: LoginPlace::default(),
                provider: is_sso.then(Provider::default),
                token: format!("a.{claims}.b"),
                refresh_token: None,
                obtained_at: Timestamp::from_second(9000).unwrap(),
                refusal: None,
            };
            login.renew_at().as_second() - 9000
        };
        assert_eq!(due_after(0, 60, true), 30);
        assert_eq!(due_after(600, 660, true), 30);
        assert_eq!(due_after(-600, -540, true), 30);
        assert_eq!(due_after(-300, 60, true), 30);
        assert_eq!(due_after(0, 60, false), 30);
        assert_eq!(due_after(0, 86_400, false), 86_130);
    }
}
