//! Holds the Argo CD token that is lent to clients, renews it in the background, and finds out when it has died.
//!
//! With anonymous access on, argocd-server serves a dead token as nobody instead of refusing it (`Authenticate` in
//! server/server.go). Only `GetUserInfo` then tells.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request, header};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{
    StoredLogin,
    source::{self, TokenFetcher, unanswered},
};
use crate::{
    argo::{Code, Doc, Encoding, Key, caller},
    backend::{Backend, Connection, Payload},
    base::{self, Fault, clock, lock},
    config::Lending,
    telemetry::StatusStore,
};

/// How soon a rotated file or Secret, or a token that died while no call used it, is noticed.
const REREAD_AFTER: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(20);
pub(super) const USER_INFO: &str = "/session.SessionService/GetUserInfo";

pub struct Lender {
    source: Mutex<Lending>,
    status_store: Arc<StatusStore>,
    /// Never locked across a wait, so a renewal delays no call that can use this.
    held: Mutex<Option<HeldToken>>,
    renewal: tokio::sync::Mutex<Renewal>,
    /// Makes calls that doubt the token at the same time share one check.
    checking: tokio::sync::Mutex<()>,
    /// Taken to be so until Argo CD has said otherwise.
    allows_anonymous: AtomicBool,
    /// False while its source is a stored login, and nobody is logged in. That is no fault of the target's.
    has_source: AtomicBool,
}

struct HeldToken {
    token: String,
    /// Both are on the wall clock, which goes on while a laptop sleeps.
    renew_at: Timestamp,
    expires_at: Option<Timestamp>,
    /// When the last check that it passed was sent.
    valid_at: Instant,
}

#[derive(Default)]
struct Renewal {
    fetcher: TokenFetcher,
    failure: Option<(Instant, Fault)>,
    user: Option<String>,
}

/// Puts a token on a request, where argocd-server looks for it.
pub fn authorize(request: &mut Request<Payload>, token: &str) -> Result<(), Fault> {
    let (name, text) = match request.uri().path() {
        // These two read nothing but the cookie.
        path if path == "/terminal" || path.starts_with("/extensions/") => {
            (header::COOKIE, format!("argocd.token={token}"))
        }
        path if path.starts_with("/api/") => (header::AUTHORIZATION, format!("Bearer {token}")),
        _ => (caller::TOKEN, token.to_owned()),
    };
    request.headers_mut().insert(name, sensitive(&text)?);
    Ok(())
}

/// Removes whatever argocd-server sends back in exchange for a token.
pub fn conceal(reply: &mut HeaderMap) {
    for name in ["renew-token", "grpc-metadata-renew-token", "set-cookie"] {
        reply.remove(name);
    }
}

impl Lender {
    pub fn new(source: Lending, status_store: Arc<StatusStore>) -> Self {
        let has_source = if let Lending::Stored { folder, .. } = &source {
            let exists = StoredLogin::exists_in(folder);
            status_store.update(|status| status.saved_login = exists);
            exists
        } else {
            status_store.update(|status| status.lends = true);
            true
        };
        Self {
            has_source: has_source.into(),
            source: Mutex::new(source),
            status_store,
            held: Mutex::default(),
            renewal: tokio::sync::Mutex::default(),
            checking: tokio::sync::Mutex::default(),
            allows_anonymous: AtomicBool::new(true),
        }
    }

    /// The token from the old source is not used again.
    pub fn set_source(&self, source: &Lending) {
        if std::mem::replace(&mut *lock(&self.source), source.clone()) != *source {
            *lock(&self.held) = None;
            self.status_store.update(|status| status.argocd_user = None);
        }
    }

    pub fn has_source(&self) -> bool {
        self.has_source.load(Relaxed)
    }

    /// Takes up a stored login that has just been made or removed. Where there is a connection, the status is true of
    /// it afterwards.
    pub async fn reread(&self, connection: Option<Arc<dyn Connection>>) {
        {
            let mut renewal = self.renewal.lock().await;
            (renewal.failure, *lock(&self.held)) = (None, None);
            self.look_for_source().await;
        }
        if let Some(connection) = connection {
            let _ = Box::pin(self.renew(&connection, true)).await;
        }
    }

    async fn look_for_source(&self) {
        let Lending::Stored { folder, .. } = lock(&self.source).clone() else { return };
        let exists = base::blocking(move || StoredLogin::exists_in(&folder)).await;
        if self.has_source.swap(exists, Relaxed) != exists {
            *lock(&self.held) = None;
            self.status_store
                .update(|status| (status.saved_login, status.argocd_user, status.login_fault) = (exists, None, None));
        }
    }

    pub fn allows_anonymous(&self) -> bool {
        self.allows_anonymous.load(Relaxed)
    }

    /// Waits for a renewal only if there is no token, or it has expired.
    pub async fn token(&self, connection: &Arc<dyn Connection>) -> Result<String, Fault> {
        match self.unexpired() {
            Some(token) => Ok(token),
            None => Box::pin(self.renew(connection, false)).await,
        }
    }

    fn unexpired(&self) -> Option<String> {
        let held = lock(&self.held);
        held.as_ref().filter(|held| held.expires_at.is_none_or(|at| clock::now() < at)).map(|held| held.token.clone())
    }

    /// Whether Argo CD has accepted this token at some time after `since`. It is asked, unless that is known.
    pub async fn is_valid(&self, token: &str, since: Instant, connection: &Arc<dyn Connection>) -> Result<bool, Fault> {
        let is_known = || lock(&self.held).as_ref().is_some_and(|held| held.token == token && held.valid_at > since);
        if is_known() {
            return Ok(true);
        }
        let _alone = self.checking.lock().await;
        if is_known() {
            return Ok(true);
        }
        let asked = Instant::now();
        let is_valid = Box::pin(connection.while_alive(user_of(token, connection))).await?.is_some();
        if let Some(held) = lock(&self.held).as_mut().filter(|held| held.token == token && is_valid) {
            held.valid_at = asked;
        }
        Ok(is_valid)
    }

    /// Gives up a token that has died, and gets another.
    pub async fn replace(&self, dead: &str, connection: &Arc<dyn Connection>) -> Result<(), Fault> {
        let was_held = lock(&self.held).take_if(|held| held.token == dead).is_some();
        if was_held {
            self.status_store.update(|status| status.token_expiry = Some(clock::now()));
        }
        Box::pin(self.renew(connection, was_held)).await.map(drop)
    }

    /// Never returns. It renews the token before any call has to wait for that, and keeps the status true meanwhile.
    pub async fn keep_fresh(&self, backend: &dyn Backend) {
        let mut checked = None::<Instant>;
        loop {
            let connection = backend.ready().await;
            if let Ok(token) = self.renew(&connection, false).await
                && checked.is_none_or(|at| at.elapsed() >= clock::scaled(REREAD_AFTER))
            {
                let began = Instant::now();
                if let Some(since) = checked.replace(began)
                    && self.is_valid(&token, since, &connection).await == Ok(false)
                {
                    let _ = self.replace(&token, &connection).await;
                }
                let answer = connection.while_alive(allows_anonymous(&connection)).await;
                self.allows_anonymous.store(answer != Ok(false), Relaxed);
            }
            sleep(clock::scaled(REREAD_AFTER) / 6).await;
        }
    }

    /// Does nothing while the token is not due. Until it is refused, the old one is better than none.
    async fn renew(&self, connection: &Arc<dyn Connection>, is_urgent: bool) -> Result<String, Fault> {
        let mut renewal = self.renewal.lock().await;
        self.look_for_source().await;
        let has_just_failed = renewal.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY_AFTER) && !is_urgent;
        if !has_just_failed && lock(&self.held).as_ref().is_none_or(|held| clock::now() >= held.renew_at) {
            let obtained =
                timeout(DEADLINE, connection.while_alive(Box::pin(self.obtain(&mut renewal, connection)))).await;
            let failure = obtained.unwrap_or_else(|_| Err(unanswered("no answer within 20 s"))).err();
            let is_news = |fault: &Fault| renewal.failure.as_ref().is_none_or(|(_, before)| before != fault);
            if let Some(fault) =
                failure.as_ref().filter(|fault| fault.is_lasting() && is_news(fault) && self.has_source())
            {
                warn!("{fault}");
            }
            renewal.failure = failure.map(|fault| (Instant::now(), fault));
        }
        let failure =
            || renewal.failure.clone().map_or_else(|| unanswered("there is no token yet"), |(_, fault)| fault);
        let token = self.unexpired().ok_or_else(failure);
        let fault = token.as_ref().err().filter(|_| self.has_source()).cloned();
        self.status_store.update(|status| status.login_fault = fault);
        token
    }

    async fn obtain(&self, renewal: &mut Renewal, connection: &Arc<dyn Connection>) -> Result<(), Fault> {
        let source = lock(&self.source).clone();
        let mut fetched = renewal.fetcher.fetch(&source, None, connection).await?;
        let valid_at = Instant::now();
        let mut user = user_of(&fetched.token, connection).await?;
        if user.is_none() {
            lock(&self.held).take_if(|held| held.token == fetched.token);
        }
        // Only a stored login has a better token to give than the one that it has just given.
        if user.is_none() && fetched.login.is_some() {
            let refused = fetched.token;
            fetched = renewal.fetcher.fetch(&source, Some(&refused), connection).await?;
            if fetched.token != refused {
                user = user_of(&fetched.token, connection).await?;
            }
        }
        let (user, token) = (user.ok_or_else(|| source::refusal(&source, &fetched))?, fetched.token);
        if *lock(&self.source) != source {
            return Err(unanswered("the settings changed meanwhile"));
        }
        if renewal.user.replace(user.clone()).as_ref() != Some(&user) {
            info!("lending clients the access of Argo CD user {user}");
        }
        let now = clock::now();
        // A token that Argo CD accepts past its expiry shows that our clock is ahead.
        let expires_at = caller::expiry(&token).filter(|at| *at > now);
        self.status_store.update(|status| (status.argocd_user, status.token_expiry) = (Some(user), expires_at));
        let half_life = expires_at.map(|at| now.duration_until(at).unsigned_abs() / 2);
        let fresh_for = match source {
            Lending::Token(_) | Lending::Stored { .. } => {
                half_life.unwrap_or(Duration::MAX).min(clock::scaled(REREAD_AFTER))
            }
            _ => half_life.unwrap_or(REREAD_AFTER * 60),
        };
        let renew_at = now.checked_add(fresh_for).unwrap_or(now);
        let renew_at = fetched.login.map_or(renew_at, |login| login.renew_at().min(renew_at));
        *lock(&self.held) = Some(HeldToken { token, renew_at, expires_at, valid_at });
        Ok(())
    }
}

pub(super) fn sensitive(text: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Fault::config("the Argo CD token has characters that no token has", "replace it"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// `None` if Argo CD does not accept the token.
async fn user_of(token: &str, connection: &Arc<dyn Connection>) -> Result<Option<String>, Fault> {
    let metadata = HeaderMap::from_iter([(caller::TOKEN, sensitive(token)?)]);
    match connection.call(USER_INFO, metadata, &Doc::empty(Encoding::Protobuf)).await? {
        Ok(info) => Ok(info.flag(Key(1, "loggedIn")).then(|| info.text(Key(2, "username")))),
        Err(status) if status.code == Code::Unauthenticated => Ok(None),
        Err(status) => Err(unanswered(status.message)),
    }
}

/// Asks, with no token, the cheapest question that needs one.
async fn allows_anonymous(connection: &Arc<dyn Connection>) -> Result<bool, Fault> {
    let question = Doc::empty(Encoding::Protobuf)
        .with_text(Key(1, "resource"), "applications")
        .with_text(Key(2, "action"), "get")
        .with_text(Key(3, "subresource"), "*/*");
    let answer = connection.call("/account.AccountService/CanI", HeaderMap::new(), &question).await?;
    Ok(!answer.is_err_and(|status| status.code == Code::Unauthenticated))
}
