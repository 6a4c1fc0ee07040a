//! `argotether logout`

use std::{path::PathBuf, time::Duration};

use clap::Args;
use http::{Request, header};
use tokio::time::timeout;

use super::{LoginTarget, accepted_user, found};
use crate::{
    admin,
    auth::{LoginLock, StoredLogin, saved},
    base::{Fault, Kind, body, text},
    cli::{Failure, client::ClientOptions, print},
    client::{ArgoClient, Session},
    control,
};

/// Removing a login must not wait for a cluster that is away.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Args)]
#[command(after_help = "\
It removes the login from this machine, also while offline, and asks Argo CD and the provider to revoke it.")]
pub struct LogoutArguments {
    #[command(flatten)]
    client: ClientOptions,
}

pub async fn log_out(LogoutArguments { mut client }: LogoutArguments) -> Result<u8, Failure> {
    let target = LoginTarget::choose(&mut client).await?;
    let (session, folder) = reach(&target).await?;
    let argocd = session.as_ref().map(|session| session.argocd.as_nobody());
    let lock = LoginLock::take(&folder).await?;
    let login = StoredLogin::read(&folder).ok().flatten();
    let had_ours = lock.remove()?;
    drop(lock);
    let had_clis = saved::forget(&folder).map_err(|error| {
        Fault::config(format!("cannot change {}: {error}", folder.display()), "remove the file `config` there")
    })?;
    control::announce_login(&folder).await;
    print(if had_ours || had_clis { "Logged out.\n" } else { "There was no login.\n" });
    if let Some(login) = login {
        let (token, refresh) = tokio::join!(revoke_token(argocd.as_ref(), &login), revoke_refresh_token(&login));
        for problem in [token.err(), refresh.err()].into_iter().flatten() {
            eprintln!("argotether: warning: {}", text::one_line(&problem));
        }
    }
    if saved::token_in(&folder).is_some() {
        eprintln!("argotether: warning: `exec` and `env` still find a login that you made with `argocd login`");
    }
    Ok(0)
}

/// The target's folder, and its Argo CD if that answers.
async fn reach(target: &LoginTarget) -> Result<(Option<Session>, PathBuf), Failure> {
    let reached = async {
        let session = Session::open(&target.chosen).await?;
        session.argocd.as_nobody().get::<serde_json::Value>("settings").await.map_err(Fault::from)?;
        let (_, folder) = found(&session).await?;
        Ok((Some(session), folder))
    };
    let late = || Fault::new(Kind::Unreachable, "Argo CD does not answer", "see `argotether doctor`").into();
    let failure: Failure = match timeout(DEADLINE, reached).await.unwrap_or_else(|_| Err(late())) {
        Err(failure) => failure,
        reached => return reached,
    };
    let (status, known) = match target.chosen.daemon() {
        Some(running) => (running.status.clone(), running.client_config().await?.logins),
        None => Default::default(),
    };
    Ok((None, known.or_else(|| admin::likely_login(&target.settings, &status)).ok_or(failure)?))
}

/// Argo CD answers a logout alike whatever came of it (server/logout/logout.go), so the token is tried afterwards.
async fn revoke_token(argocd: Option<&ArgoClient>, login: &StoredLogin) -> Result<(), String> {
    let remains = |why: &str| format!("{why}, so a copy of the last token would work until it expires");
    let argocd = argocd.ok_or_else(|| remains("Argo CD could not be reached"))?;
    let request = Request::get("/auth/logout").header(header::COOKIE, format!("argocd.token={}", login.token));
    let revoked = async {
        let _ = argocd.send(request, body::empty(), DEADLINE).await;
        // Each replica hears of it through Redis.
        for _ in 0..10 {
            if accepted_user(argocd, &login.token).await.is_err_and(|fault| fault.kind == Kind::Rejected) {
                return true;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        false
    };
    if timeout(DEADLINE, revoked).await == Ok(true) {
        Ok(())
    } else {
        Err(remains("Argo CD has not revoked the login"))
    }
}

async fn revoke_refresh_token(login: &StoredLogin) -> Result<(), String> {
    let Some((provider, token)) = login.provider.as_ref().zip(login.refresh_token.as_ref()) else { return Ok(()) };
    let remains = |why: String| format!("the refresh token is deleted here, but not revoked: {why}");
    let endpoint =
        provider.revocation_endpoint.as_ref().ok_or_else(|| remains("the provider offers no revocation".into()))?;
    let form = [("token", token.as_str()), ("token_type_hint", "refresh_token"), ("client_id", &provider.client_id)];
    let status = provider.post(endpoint, &form).await.map_err(|fault| remains(fault.cause))?.status();
    if status.is_success() { Ok(()) } else { Err(remains(format!("the provider answers {status}"))) }
}
