//! Ends a login here, also while offline, and then has Argo CD and the provider revoke it.

use std::time::Duration;

use http::{Request, header};
use tokio::time::{sleep, timeout};

use super::{found, settings_of};
use crate::{
    admin,
    auth::{LoginFolder, StoredLogin, cli_folder, sessions},
    base::{Fault, Kind, body, limits},
    client::{ApiClient, Session, SessionTarget},
    control,
};

/// Removing a login must not wait for a cluster that is away.
const DEADLINE: Duration = limits::ANSWER.saturating_add(limits::PING);

pub struct LoggedOut {
    pub had_login: bool,
    /// What of the login may still work.
    pub warnings: Vec<String>,
}

pub async fn log_out(target: &SessionTarget) -> Result<LoggedOut, Fault> {
    let (mut session, folder) = reach(target).await?;
    let lock = folder.lock().await?;
    let login = folder.read().ok().flatten();
    // Whatever cannot be changed here, the login is still revoked, since nothing may be left to do that with later.
    let had_ours = lock.log_out();
    drop(lock);
    let had_clis = cli_folder::forget(folder.path()).map_err(|error| {
        Fault::config(format!("cannot change {}: {error}", folder.path().display()), "remove the file `config` there")
    });
    control::announce_login(folder.path()).await;
    // The session's own local token has just ended with all the others.
    if session.is_some() && target.daemon().is_some() {
        session = Session::open(target).await.ok();
    }
    let mut warnings = match &login {
        Some(login) => revoke(session.as_ref().map(|session| &session.argocd), login).await,
        None => Vec::new(),
    };
    if cli_folder::token_in(folder.path()).is_some() {
        warnings.push("`exec` and `env` still find a login that you made with `argocd login`".into());
    }
    Ok(LoggedOut { had_login: had_ours? | had_clis?, warnings })
}

/// The target's folder, and its Argo CD if that answers.
async fn reach(target: &SessionTarget) -> Result<(Option<Session>, LoginFolder), Fault> {
    let settings = settings_of(target).await?;
    let reached = async {
        let session = Session::open(target).await?;
        session.argocd.as_nobody().get::<serde_json::Value>("settings").await?;
        let (_, folder) = found(&session).await?;
        Ok((Some(session), folder))
    };
    let late = || Fault::new(Kind::Unreachable, "Argo CD does not answer", "see `argotether doctor`");
    let fault = match timeout(DEADLINE, reached).await.unwrap_or_else(|_| Err(late())) {
        Err(fault) => fault,
        reached => return reached,
    };
    let (status, known) = match target.daemon() {
        Some(running) => (running.status.clone(), running.client_config().await?.logins),
        None => Default::default(),
    };
    let folder = known.as_deref().map(LoginFolder::at).or_else(|| admin::likely_login(&settings, &status));
    Ok((None, folder.ok_or(fault)?))
}

/// Returns a warning for each part that is not known to be revoked.
pub async fn revoke(argocd: Option<&ApiClient>, login: &StoredLogin) -> Vec<String> {
    let token = async {
        let why = match argocd {
            Some(argocd) if timeout(DEADLINE, revoke_token(argocd, &login.token)).await == Ok(true) => return None,
            Some(_) => "Argo CD has not revoked the login",
            None => "Argo CD could not be reached",
        };
        Some(format!("{why}, so a copy of the last token would work until it expires"))
    };
    let refresh_token = async {
        let why = login.provider.as_ref()?.revoke(login.refresh_token.as_ref()?).await.err()?;
        Some(format!("the refresh token is deleted here, but not revoked: {why}"))
    };
    <[_; 2]>::from(tokio::join!(token, refresh_token)).into_iter().flatten().collect()
}

/// Argo CD answers a logout alike whatever came of it (server/logout/logout.go), so the token is tried afterwards.
async fn revoke_token(argocd: &ApiClient, token: &str) -> bool {
    let request = Request::get("/auth/logout").header(header::COOKIE, format!("argocd.token={token}"));
    let _ = argocd.as_nobody().send(request, body::empty(), DEADLINE).await;
    // Each replica hears of it through Redis.
    for _ in 0..10 {
        if matches!(sessions::user_of(argocd, token).await, Ok(None)) {
            return true;
        }
        sleep(limits::POLL / 10).await;
    }
    false
}
