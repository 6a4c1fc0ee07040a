//! Obtains an Argo CD token, keeps it fresh, and puts it on calls. It never leaves this module any other way.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderMap, HeaderValue, Request, header};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::mint;
use crate::{
    argo::{Code, Doc, Encoding, Key, caller},
    base::{Fault, Kind, clock, files},
    config::{Lending, Origin},
    pool::{Link, Payload, Pool},
    telemetry::StatusStore,
};

/// How soon a rotated file or Secret is noticed, unless Argo CD refuses the old token first.
const REREAD_AFTER: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Five wrong passwords lock an account for five minutes, so a refused one is not tried again within that time.
const LOCKOUT_WINDOW: Duration = Duration::from_secs(310);
const DEADLINE: Duration = Duration::from_secs(20);

pub struct Lender {
    source: Lending,
    status_store: Arc<StatusStore>,
    state: tokio::sync::Mutex<LenderState>,
}

#[derive(Default)]
struct LenderState {
    token: Option<String>,
    /// On the wall clock, which goes on while a laptop sleeps.
    renew_at: Timestamp,
    failure: Option<(Instant, Fault)>,
    refused_password: Option<(Instant, String, Fault)>,
}

/// Removes whatever argocd-server sends back in exchange for a token.
pub fn conceal(reply: &mut HeaderMap) {
    for name in ["renew-token", "grpc-metadata-renew-token", "set-cookie"] {
        reply.remove(name);
    }
}

impl Lender {
    /// Checks the files, which is all that can be checked without the cluster.
    pub fn new(source: Lending, status_store: Arc<StatusStore>, may_come_later: bool) -> Result<Self, Fault> {
        if let Lending::Token(Origin::File(path)) | Lending::Password { password: Origin::File(path), .. } = &source
            && !may_come_later
        {
            read_file(path, matches!(source, Lending::Token(_)))?;
        }
        status_store.update(|status| status.lends = true);
        Ok(Self { source, status_store, state: tokio::sync::Mutex::default() })
    }

    pub async fn authorize(&self, request: &mut Request<Payload>, link: &Link) -> Result<(), Fault> {
        let token = self.token(link, false).await?;
        let (name, text) = match request.uri().path() {
            // These two read nothing but the cookie.
            path if path == "/terminal" || path.starts_with("/extensions/") => {
                (header::COOKIE, format!("argocd.token={token}"))
            }
            path if path.starts_with("/api/") => (header::AUTHORIZATION, format!("Bearer {token}")),
            _ => (caller::TOKEN, token),
        };
        request.headers_mut().insert(name, sensitive(&text)?);
        Ok(())
    }

    /// After a call was answered with Unauthenticated: whether the token was the reason, and there is now another.
    /// If so, the call never reached its handler and may be sent again.
    pub async fn has_replaced(&self, sent: &HeaderMap, link: &Link) -> bool {
        let sent = caller::token(sent).unwrap_or_default();
        if !matches!(user_of(&sent, link).await, Ok(None)) {
            return false;
        }
        self.state.lock().await.token.take_if(|token| *token == sent);
        self.token(link, true).await.is_ok_and(|token| token != sent)
    }

    /// Renews the token before any call has to wait for that, and keeps the status truthful meanwhile.
    pub async fn keep_fresh(&self, pool: &Pool) {
        loop {
            pool.serving().await;
            if let Some(link) = pool.current() {
                let _ = self.token(&link, false).await;
            }
            tokio::time::sleep(clock::scaled(REREAD_AFTER) / 6).await;
        }
    }

    async fn token(&self, link: &Link, is_urgent: bool) -> Result<String, Fault> {
        let mut state = self.state.lock().await;
        let has_just_failed = state.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY_AFTER) && !is_urgent;
        if !has_just_failed && (state.token.is_none() || Timestamp::now() >= state.renew_at) {
            let renewal = tokio::select! {
                renewal = timeout(DEADLINE, self.renew(&mut state, link)) => renewal.unwrap_or_else(|_| Err(unanswered("no answer within 20 s"))),
                fault = link.stalled() => Err(fault),
                never = link.keep_probing() => never,
            };
            let is_news = |fault: &Fault| state.failure.as_ref().is_none_or(|(_, before)| before != fault);
            if let Some(fault) = renewal.as_ref().err().filter(|fault| fault.is_lasting() && is_news(fault)) {
                warn!("{fault}");
            }
            state.failure = renewal.err().map(|fault| (Instant::now(), fault));
            // Until it is refused, the old token is better than none.
            let fault = state.failure.clone().filter(|_| state.token.is_none()).map(|(_, fault)| fault);
            self.status_store.update(|status| status.login_fault = fault);
        }
        let failure = || state.failure.clone().map_or_else(|| unanswered("there is no token yet"), |(_, fault)| fault);
        state.token.clone().ok_or_else(failure)
    }

    async fn renew(&self, state: &mut LenderState, link: &Link) -> Result<(), Fault> {
        let token = match &self.source {
            Lending::Token(origin) => read(origin, link, true).await?,
            Lending::Password { user, password } => {
                log_in(user, &read(password, link, false).await?, state, link).await?
            }
            Lending::Minted { account } => mint::token(&link.cluster, &link.pod.namespace, account.as_deref()).await?,
        };
        let Some(user) = user_of(&token, link).await? else {
            state.token.take_if(|held| *held == token);
            return Err(Fault::new(
                Kind::Rejected,
                format!("Argo CD does not accept the token from {}", self.source),
                "it may have expired or been revoked, so replace it",
            ));
        };
        if self.status_store.read(|status| status.argocd_user.as_ref() != Some(&user)) {
            info!("lending clients the access of Argo CD user {user}");
            self.status_store.update(|status| status.argocd_user = Some(user));
        }
        let now = Timestamp::now();
        let lifetime = expiry(&token).and_then(|at| Duration::try_from(now.duration_until(at)).ok());
        let fresh_for = if matches!(self.source, Lending::Token(_)) {
            clock::scaled(REREAD_AFTER)
        } else {
            lifetime.unwrap_or(REREAD_AFTER * 120) / 2
        };
        (state.token, state.renew_at) = (Some(token), now.checked_add(fresh_for).unwrap_or(now));
        Ok(())
    }
}

fn unanswered(reason: impl std::fmt::Display) -> Fault {
    Fault::new(Kind::Server, format!("cannot log in to Argo CD: {reason}"), "argotether keeps trying")
}

fn sensitive(text: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Fault::config("the Argo CD token has characters that no token has", "replace it"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// A password may have spaces in it, so only its line end is dropped.
fn read_file(path: &std::path::Path, is_token: bool) -> Result<String, Fault> {
    let text = if is_token {
        files::read_token(path)
    } else {
        files::read_text(path).map(|text| text.trim_end_matches('\n').to_owned())
    };
    let text = text.and_then(|text| if text.is_empty() { Err(std::io::Error::other("it is empty")) } else { Ok(text) });
    let what = if is_token { "token" } else { "password" };
    text.map_err(|error| {
        Fault::config(
            format!("cannot read {}: {error}", path.display()),
            format!("put the Argo CD {what} in that file, on one line"),
        )
    })
}

async fn read(origin: &Origin, link: &Link, is_token: bool) -> Result<String, Fault> {
    let (name, key) = match origin {
        Origin::File(path) => return read_file(path, is_token),
        Origin::Secret { name, key } => (name, key),
    };
    let mut data = link.cluster.secret(&link.pod.namespace, name).await?;
    let keys = data.keys().cloned().collect::<Vec<_>>().join(", ");
    let absent = || {
        let found =
            if keys.is_empty() { "is missing or empty".to_owned() } else { format!("has no key {key}, only {keys}") };
        Fault::config(format!("the Secret {}/{name} {found}", link.pod.namespace), "create it, or name another")
    };
    let text = String::from_utf8_lossy(&data.remove(key).ok_or_else(absent)?).into_owned();
    Ok(text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(|c: char| c == '\n' || c == '\r' || (is_token && c.is_whitespace()))
        .to_owned())
}

async fn log_in(user: &str, password: &str, state: &mut LenderState, link: &Link) -> Result<String, Fault> {
    if let Some((_, _, fault)) =
        state.refused_password.as_ref().filter(|(at, refused, _)| refused == password && at.elapsed() < LOCKOUT_WINDOW)
    {
        return Err(fault.clone());
    }
    let request =
        Doc::empty(Encoding::Protobuf).with_text(Key(1, "username"), user).with_text(Key(2, "password"), password);
    match link.call("/session.SessionService/Create", HeaderMap::new(), &request).await? {
        Ok(reply) => Ok(reply.text(Key(1, "token"))),
        Err(status)
            if matches!(status.code, Code::Unauthenticated | Code::InvalidArgument | Code::PermissionDenied) =>
        {
            let fault = Fault::new(
                Kind::Rejected,
                format!("Argo CD refuses to log {user} in: {}", status.message),
                "check the user and the password",
            );
            state.refused_password = Some((Instant::now(), password.to_owned(), fault.clone()));
            Err(fault)
        }
        Err(status) => Err(unanswered(status.message)),
    }
}

/// `None` if Argo CD does not accept the token.
async fn user_of(token: &str, link: &Link) -> Result<Option<String>, Fault> {
    let metadata = HeaderMap::from_iter([(caller::TOKEN, sensitive(token)?)]);
    match link.call("/session.SessionService/GetUserInfo", metadata, &Doc::empty(Encoding::Protobuf)).await? {
        Ok(info) => Ok(info.flag(Key(1, "loggedIn")).then(|| info.text(Key(2, "username")))),
        Err(status) if status.code == Code::Unauthenticated => Ok(None),
        Err(status) => Err(unanswered(status.message)),
    }
}

fn expiry(token: &str) -> Option<Timestamp> {
    let claims: serde_json::Value =
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Timestamp::from_second(claims["exp"].as_i64()?).ok()
}
