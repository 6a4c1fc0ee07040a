//! Renews a stored login. A refresh token is often good for one use, so only the holder of the login's lock spends
//! it, and nothing but the end of the process may come between that and saving its successor.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Response, header};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, warn};

use super::{
    DEX_PATH, LoginLock, Provider, StoredLogin,
    lender::{USER_INFO, sensitive},
};
use crate::{
    argo::{Doc, Encoding, Protocol, caller},
    backend::{Connection, Payload, own_request, server_fault},
    base::{self, Fault, Kind, body, clock},
    kube::issuer::{self, Grant, GrantError},
};

const DEADLINE: Duration = Duration::from_secs(60);
/// A provider that is slow or away holds up a call no longer than this while the old token works.
const WAIT_WITH_GOOD_TOKEN: Duration = Duration::from_secs(2);
/// Where Argo CD refuses every token that the provider gives, it is asked for another only this often.
const REPLACE_EVERY: Duration = Duration::from_secs(30);
/// What issuers call a refresh token that will never work again. The second is Dex's word for it.
const FINAL_ERRORS: [&str; 2] = ["invalid_grant", "invalid_request"];

static RENEWALS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Waits for the renewals that have begun. A process has to do that before it exits.
pub async fn finish_renewals() {
    RENEWALS.close();
    let _ = timeout(DEADLINE, RENEWALS.wait()).await;
}

pub fn must_log_in(cause: impl std::fmt::Display, command: &str) -> Fault {
    Fault::new(Kind::Login, cause, format!("run `{command}`"))
}

async fn read(folder: &Path, command: &str) -> Result<StoredLogin, Fault> {
    let owned = folder.to_owned();
    let unreadable = |error| must_log_in(format!("cannot read the login in {}: {error}", folder.display()), command);
    let login = base::blocking(move || StoredLogin::read(&owned)).await.map_err(unreadable)?;
    login.ok_or_else(|| must_log_in("you are not logged in to Argo CD", command))
}

/// The folder's login, renewed if it is due or if Argo CD has refused its token. Cancel safe.
pub async fn current(
    folder: &Path,
    command: &str,
    refused: Option<&str>,
    connection: &Arc<dyn Connection>,
) -> Result<StoredLogin, Fault> {
    let login = read(folder, command).await?;
    let age = login.obtained_at.duration_until(clock::now()).unsigned_abs();
    let is_refused = refused == Some(&login.token) && age >= clock::scaled(REPLACE_EVERY);
    let can_renew = login.provider.is_none() || login.refresh_token.is_some();
    if !can_renew || !(is_refused || clock::now() >= login.renew_at()) {
        return Ok(login);
    }
    let renewed = async {
        let lock = LoginLock::take(folder).await?;
        let renewal = renew(lock, folder.to_owned(), command.to_owned(), login.token.clone(), connection.clone());
        let ended = RENEWALS.spawn(Box::pin(renewal).in_current_span()).await;
        ended.unwrap_or_else(|_| Err(Fault::task_died("renewing the login")))
    };
    if refused.is_some() || caller::expiry(&login.token).is_none_or(|at| at <= clock::now()) {
        return renewed.await;
    }
    let renewed = timeout(WAIT_WITH_GOOD_TOKEN, renewed).await;
    Ok(renewed.ok().and_then(Result::ok).unwrap_or(login))
}

async fn renew(
    lock: LoginLock,
    folder: PathBuf,
    command: String,
    due: String,
    connection: Arc<dyn Connection>,
) -> Result<StoredLogin, Fault> {
    let login = read(&folder, &command).await?;
    if login.token != due {
        return Ok(login);
    }
    // A successor that could not be saved would be lost, so the disk is tried first.
    if login.refresh_token.is_some() {
        lock.write(&login)?;
    }
    let asked = async {
        match (&login.provider, &login.refresh_token) {
            (Some(provider), Some(spent)) => refresh(login.clone(), provider, spent, &connection).await,
            (Some(_), None) => Ok(login.clone()),
            (None, _) => Ok(match extend_session(&login.token, &connection).await? {
                Some(token) => login.clone().with_token(token),
                None => login.clone(),
            }),
        }
    };
    let renewed =
        timeout(DEADLINE, asked).await.unwrap_or_else(|_| Err(unrenewed("there was no answer within 60 s")))?;
    if (&renewed.token, &renewed.refresh_token) != (&login.token, &login.refresh_token) {
        lock.write(&renewed)?;
    }
    if let Some(refusal) = &renewed.refusal {
        warn!("{}", must_log_in(format!("the login cannot be renewed, as {refusal}"), &command));
    }
    Ok(renewed)
}

fn unrenewed(reason: impl std::fmt::Display) -> Fault {
    Fault::new(Kind::Server, format!("the Argo CD login could not be renewed: {reason}"), "argotether keeps trying")
}

async fn refresh(
    login: StoredLogin,
    provider: &Provider,
    spent: &str,
    connection: &Arc<dyn Connection>,
) -> Result<StoredLogin, Fault> {
    let form = [("grant_type", "refresh_token"), ("refresh_token", spent), ("client_id", &provider.client_id)];
    let reply = if let Some(endpoint) = &provider.token_endpoint {
        provider.post(endpoint, &form).await?
    } else {
        connection.while_alive(post_to_dex(&form, connection)).await?
    };
    match Grant::read(&reply, spent) {
        Ok(Grant { id_token, refresh_token }) => {
            Ok(StoredLogin { refresh_token: refresh_token.or(Some(spent.to_owned())), ..login.with_token(id_token) })
        }
        // After a success without an ID token, the refresh token is spent all the same.
        Err(GrantError::Refused { error, words }) if FINAL_ERRORS.contains(&&*error) || reply.status().is_success() => {
            Ok(StoredLogin { refresh_token: None, refusal: Some(words), ..login })
        }
        Err(GrantError::Refused { error, words }) if !error.is_empty() => {
            Err(Fault { kind: Kind::Credentials, ..unrenewed(words) })
        }
        Err(GrantError::Refused { words, .. }) => Err(unrenewed(words)),
        Err(GrantError::Failing(status)) => Err(unrenewed(format!("the issuer answers {status}"))),
    }
}

async fn post_to_dex(form: &[(&str, &str)], connection: &Arc<dyn Connection>) -> Result<Response<Bytes>, Fault> {
    let (head, content) = issuer::form_post(form);
    let request = head.uri(format!("{DEX_PATH}/token")).header(header::HOST, "localhost");
    let request = request.body(Payload::Whole(content.into())).map_err(server_fault)?;
    let reply = connection.send(Protocol::Rest, request, false).await.map_err(|failure| failure.fault)?;
    let (head, content) = reply.into_parts();
    let content = body::read(content, issuer::REPLY_LIMIT).await.map_err(|error| connection.explain(&*error))?;
    Ok(Response::from_parts(head, content))
}

/// Argo CD sends a new token with any reply to one that is about to expire (`Authenticate` in server/server.go).
async fn extend_session(token: &str, connection: &Arc<dyn Connection>) -> Result<Option<String>, Fault> {
    let metadata = HeaderMap::from_iter([(caller::TOKEN, sensitive(token)?)]);
    let request = own_request(USER_INFO, metadata, &Doc::empty(Encoding::Protobuf));
    let sent = async { connection.send(Protocol::Grpc, request, true).await.map_err(|failure| failure.fault) };
    let reply = connection.while_alive(sent).await?;
    Ok(reply.headers().get("renew-token").and_then(|token| Some(token.to_str().ok()?.to_owned())))
}
