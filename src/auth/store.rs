//! Each target's folder of logins, which all of the user's processes share. `argotether login` keeps its login there.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{jwt::Claims, sso::Provider};
use crate::{
    base::{Fault, clock, files, limits, platform, text},
    config::Wanted,
    telemetry::Snapshot,
};

const LOGIN: &str = "login.json";
/// Holds the time of the last logout.
const LOGOUT: &str = "logged-out";
/// Longer than a renewal can take, with its two requests.
const LOCK_DEADLINE: Duration = limits::SLOW_ANSWER.saturating_mul(3);
/// Argo CD renews a session of its own only in its last five minutes (`Parse` in util/session/sessionmanager.go).
const SESSION_RENEWABLE_FOR: SignedDuration = SignedDuration::from_secs(270);
/// Room for tokens that have grown, such as by new groups.
const SPARE_ROOM: usize = 64 << 10;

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

    fn fits(&self, server: &str, context: &str, wanted: &Wanted) -> bool {
        self.server == server
            && self.context == context
            && [&self.wanted.namespace, &self.found.namespace].contains(&&wanted.namespace)
            && [&self.wanted.service, &self.found.service].contains(&&wanted.service)
    }
}

impl StoredLogin {
    /// Halfway through the token's life, or as soon after that as Argo CD would renew it.
    pub fn renew_at(&self) -> Timestamp {
        let claims = Claims::of(&self.token);
        let Some(expiry) = claims.expires_at() else { return Timestamp::MAX };
        let issued = claims.issued_at().filter(|at| *at > Timestamp::UNIX_EPOCH).unwrap_or(self.obtained_at);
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

#[derive(Clone)]
pub struct LoginFolder(PathBuf);

impl LoginFolder {
    pub fn at(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// `identity` is whatever tells this Argo CD from every other. It has to stay the same in every release.
    pub fn open(identity: &str) -> Result<Self, Fault> {
        let path = Self::root()?.join(text::digest(identity));
        platform::create_private_folder(&path).map_err(|error| unwritable(&path, &error))?;
        Ok(Self(path))
    }

    /// The identity of a target that is a URL.
    pub fn url_identity(url: &str) -> String {
        format!("url {url}")
    }

    fn root() -> Result<PathBuf, Fault> {
        let state =
            files::state_folder().map_err(|error| Fault::config(format!("cannot keep logins: {error}"), REMEDY));
        Ok(state?.join("logins"))
    }

    /// Why a target that has been found has no folder.
    pub fn why_missing() -> Fault {
        Self::root()
            .map_or_else(|fault| fault, |root| unwritable(&root, &io::Error::other("no folder can be made there")))
    }

    /// The folder of the only login that was made for this server and context, and fits what else is wanted.
    pub fn likely(server: &str, context: &str, wanted: &Wanted) -> Option<Self> {
        let fits =
            |folder: &Self| folder.read().ok().flatten().is_some_and(|it| it.place.fits(server, context, wanted));
        let all = Self::root().ok()?.read_dir().ok()?;
        let found: Vec<_> = all.flatten().map(|entry| Self(entry.path())).filter(fits).collect();
        <[_; 1]>::try_from(found).ok().map(|[only]| only)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn has_login(&self) -> bool {
        self.0.join(LOGIN).exists()
    }

    pub fn read(&self) -> io::Result<Option<StoredLogin>> {
        match files::read_text(&self.0.join(LOGIN)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            // serde's own message could quote a token.
            text => serde_json::from_str(&text?).map_err(|_| io::Error::other("it is damaged")),
        }
    }

    pub fn logged_out_at(&self) -> Option<Timestamp> {
        files::read_token(&self.0.join(LOGOUT)).ok()?.parse().ok()
    }

    pub async fn lock(&self) -> Result<LoginLock, Fault> {
        let file = files::lock(&self.0.join("login.lock"), LOCK_DEADLINE).await.map_err(|error| {
            Fault::config(
                format!("cannot lock the login in {}: {error}", self.0.display()),
                "check that the folder can be written, and that no argotether process is stopped",
            )
        })?;
        Ok(LoginLock { folder: self.clone(), reserved: None, _file: file })
    }
}

/// While this lives, no other process changes the folder's login.
pub struct LoginLock {
    folder: LoginFolder,
    reserved: Option<NamedTempFile>,
    _file: File,
}

impl LoginLock {
    /// Takes the disk space for the login's successor, which would be lost if it could not be saved.
    pub fn reserve(&mut self) -> Result<(), Fault> {
        let path = self.folder.0.join(LOGIN);
        let size = fs::read(&path).map_or(0, |login| login.len());
        let staged = files::staged(&path, &vec![b' '; size + SPARE_ROOM]);
        self.reserved = Some(staged.map_err(|error| unwritable(&self.folder.0, &error))?);
        Ok(())
    }

    /// When it returns, the login is on the disk.
    pub fn write(&mut self, login: &StoredLogin) -> Result<(), Fault> {
        let path = self.folder.0.join(LOGIN);
        let json = serde_json::to_vec_pretty(login).unwrap_or_default();
        let mut write = || {
            let mut file = self.reserved.take().map_or_else(|| files::staged(&path, b""), Ok)?;
            file.rewind()?;
            file.write_all(&json)?;
            file.as_file().set_len(json.len() as u64)?;
            files::persist_durably(file, &path)
        };
        write().map_err(|error| unwritable(&self.folder.0, &error))
    }

    /// Removes the login, and ends the local tokens that were handed out so far. Returns whether there was a login.
    pub fn log_out(&self) -> Result<bool, Fault> {
        let folder = &self.folder.0;
        // The login goes first, which makes room on a full disk.
        let was_there = match fs::remove_file(folder.join(LOGIN)) {
            Ok(()) => true,
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            Err(error) => return Err(unwritable(folder, &error)),
        };
        let path = folder.join(LOGOUT);
        let now = clock::now().max(self.folder.logged_out_at().unwrap_or_default());
        let noted = files::staged(&path, now.to_string().as_bytes()).and_then(|it| files::persist_durably(it, &path));
        noted.map(|()| was_there).map_err(|error| unwritable(folder, &error))
    }
}

const REMEDY: &str = "make room there, or set XDG_STATE_HOME to a writable folder";

fn unwritable(folder: &Path, error: &io::Error) -> Fault {
    Fault::config(format!("cannot change the login in {}: {error}", folder.display()), REMEDY)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::auth::tests::jwt;

    #[test]
    fn a_renewal_is_due_in_time_whatever_the_issuers_clock_says() {
        let due_after = |issued: i64, expiry: i64, is_sso: bool| {
            let login = StoredLogin {
                place: LoginPlace::default(),
                provider: is_sso.then(Provider::default),
                token: jwt(&json!({ "iat": 9000 + issued, "exp": 9000 + expiry })),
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
