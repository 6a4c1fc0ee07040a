//! Holds the Argo CD token that is lent to clients, and finds out when it has died.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    StoredSource,
    configured::{self, RefusedPassword},
    jwt::Claims,
    oidc::IssuerRoute,
    renewal::{Held, Issued, Pacing, Reception, Renewable, Renewer},
    sessions::{self, SessionService},
    stored::RenewalMemory,
};
use crate::{
    base::{self, Fault, Kind, clock, limits, lock},
    config::Lending,
    telemetry::StatusStore,
};

/// How soon a rotated file or Secret, or a token that died while no call used it, is noticed.
const REREAD_AFTER: Duration = limits::SLOW_ANSWER;

/// The Argo CD that a token is for, and the cluster around it.
pub trait LendingServer: SessionService + IssuerRoute {
    fn namespace(&self) -> &str;

    fn secret<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<BTreeMap<String, Vec<u8>>, Fault>>;

    fn config_map<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<BTreeMap<String, String>, Fault>>;
}

pub struct LentToken {
    pub token: String,
    pub user: String,
    /// When the last check that it passed was sent. The lock makes calls that doubt it at once share one check.
    valid_at: tokio::sync::Mutex<Instant>,
}

pub struct Lender {
    /// Replaced whole when the source changes, so that nothing of the old one is used again.
    renewer: Mutex<Arc<Renewer<TokenSource>>>,
    origin: Mutex<TokenOrigin>,
    status_store: Arc<StatusStore>,
    /// False while nobody is logged in to a stored login's folder. That is no fault of the target's.
    has_source: AtomicBool,
}

#[derive(Clone)]
enum TokenOrigin {
    Configured(Lending),
    Stored(StoredSource),
}

impl Lender {
    pub fn configured(lending: Lending, status_store: Arc<StatusStore>) -> Self {
        status_store.update(|status| status.lends = true);
        Self::new(TokenOrigin::Configured(lending), true, status_store)
    }

    pub fn stored(source: StoredSource, status_store: Arc<StatusStore>) -> Self {
        let has_login = source.look();
        status_store.update(|status| status.saved_login = has_login);
        Self::new(TokenOrigin::Stored(source), has_login, status_store)
    }

    fn new(origin: TokenOrigin, has_source: bool, status_store: Arc<StatusStore>) -> Self {
        let renewer = TokenSource::renewer(origin.clone(), status_store.clone()).into();
        Self { renewer, origin: origin.into(), status_store, has_source: has_source.into() }
    }

    pub fn has_source(&self) -> bool {
        self.has_source.load(Relaxed)
    }

    pub fn reconfigure(&self, lending: &Lending) {
        if !matches!(&*lock(&self.origin), TokenOrigin::Configured(old) if old == lending) {
            *lock(&self.origin) = TokenOrigin::Configured(lending.clone());
            self.start_anew();
        }
    }

    /// Takes up a stored login that has been made or removed. With `has_changed`, one that was replaced too.
    pub async fn look(&self, has_changed: bool) {
        let TokenOrigin::Stored(source) = lock(&self.origin).clone() else { return };
        let has_login = base::blocking(move || source.look()).await;
        if self.has_source.swap(has_login, Relaxed) != has_login || has_changed {
            self.start_anew();
            self.status_store.update(|status| status.saved_login = has_login);
        }
    }

    fn start_anew(&self) {
        *lock(&self.renewer) = TokenSource::renewer(lock(&self.origin).clone(), self.status_store.clone());
        self.status_store.update(|status| {
            status.argocd_user = None;
            status.login_fault = None;
        });
    }

    /// The token, if there is no need to wait for one.
    pub fn held(&self) -> Option<Arc<Held<LentToken>>> {
        lock(&self.renewer).held()
    }

    /// Waits for a renewal only if there is no token, or it has expired. Cancel safe.
    pub async fn token(&self, server: Arc<dyn LendingServer>) -> Result<Arc<Held<LentToken>>, Fault> {
        let renewer = lock(&self.renewer).clone();
        let token = renewer.get(server).await;
        if !Arc::ptr_eq(&renewer, &lock(&self.renewer)) {
            return Err(sessions::unanswered("the login changed meanwhile"));
        }
        if let Err(fault) = &token
            && self.has_source()
        {
            self.status_store.update(|status| status.login_fault = Some(fault.clone()));
        }
        token
    }

    /// Whether Argo CD has accepted this token at some time after `since`. It is asked, unless that is known. A token
    /// that has died is taken out of use.
    pub async fn is_valid(
        &self,
        held: &Held<LentToken>,
        since: Instant,
        server: &dyn LendingServer,
    ) -> Result<bool, Fault> {
        let mut valid_at = held.value.valid_at.lock().await;
        if *valid_at > since {
            return Ok(true);
        }
        let asked = Instant::now();
        let is_valid = sessions::user_of(server, &held.value.token).await?.is_some();
        if is_valid {
            *valid_at = asked;
            return Ok(true);
        }
        held.note_refused(&sessions::unanswered("the token has died"));
        if self.held().is_none() {
            self.status_store.update(|status| status.token_expiry = Some(clock::now()));
        }
        Ok(false)
    }

    /// Renews the token before any call has to wait for that, and keeps the status true while there are no calls.
    pub async fn tend(&self, server: Arc<dyn LendingServer>) {
        self.look(false).await;
        if !self.has_source() {
            // A renewal that was under way at the logout may have reported its user since.
            return self.status_store.update(|status| status.argocd_user = None);
        }
        let Ok(held) = self.token(server.clone()).await else { return };
        let since = Instant::now().checked_sub(clock::scaled(REREAD_AFTER));
        if let Some(since) = since
            && self.is_valid(&held, since, &*server).await == Ok(false)
        {
            let _ = self.token(server).await;
        }
    }
}

struct TokenSource {
    origin: TokenOrigin,
    status_store: Arc<StatusStore>,
    refused_password: Option<RefusedPassword>,
    memory: RenewalMemory,
    /// What was last logged, so that only news is.
    logged: Option<Result<String, Fault>>,
}

impl TokenSource {
    fn renewer(origin: TokenOrigin, status_store: Arc<StatusStore>) -> Arc<Renewer<Self>> {
        let is_costly = matches!(origin, TokenOrigin::Stored(_) | TokenOrigin::Configured(Lending::Command(_)));
        let source =
            Self { origin, status_store, refused_password: None, memory: RenewalMemory::default(), logged: None };
        Arc::new(Renewer::new(source, if is_costly { Pacing::COSTLY } else { Pacing::CHEAP }))
    }

    async fn fetch(
        &mut self,
        server: &Arc<dyn LendingServer>,
        held: Option<&Held<LentToken>>,
    ) -> Result<Issued<LentToken>, Fault> {
        let valid_at = Instant::now();
        let reread_at = clock::after(clock::scaled(REREAD_AFTER));
        let (token, user, due_at) = match &self.origin {
            TokenOrigin::Stored(source) => {
                let login = source.read().await?;
                let is_in_use = held.is_some_and(|held| held.value.token == login.token);
                let (login, user) = source.obtain(&mut self.memory, login, is_in_use, server).await?;
                let due_at = login.renew_at().min(reread_at);
                (login.token, user, due_at)
            }
            TokenOrigin::Configured(lending) => {
                let token = configured::fetch(lending, &mut self.refused_password, &**server).await?;
                let user = sessions::user_of(&**server, &token).await?.ok_or_else(|| {
                    let cause = format!("Argo CD does not accept the token from {lending}");
                    Fault::new(Kind::Rejected, cause, "it may have expired or been revoked, so replace it")
                })?;
                (token, user, if matches!(lending, Lending::Token(_)) { reread_at } else { Timestamp::MAX })
            }
        };
        let now = clock::now();
        // A token that Argo CD accepts past its expiry shows that our clock is ahead.
        let expires_at = Claims::of(&token).expires_at().filter(|at| *at > now);
        let half_life = expires_at.map_or(REREAD_AFTER * 60, |at| now.duration_until(at).unsigned_abs() / 2);
        Ok(Issued {
            value: LentToken { token, user: user.name, valid_at: valid_at.into() },
            renew_at: due_at.min(clock::after(half_life)),
            expires_at: expires_at.unwrap_or(Timestamp::MAX),
            reception: Reception::Accepted,
        })
    }
}

impl Renewable for TokenSource {
    type Credential = LentToken;
    type Input = Arc<dyn LendingServer>;

    async fn obtain(
        &mut self,
        server: Self::Input,
        held: Option<Arc<Held<LentToken>>>,
    ) -> Result<Issued<LentToken>, Fault> {
        let outcome = self.fetch(&server, held.as_deref()).await;
        let news = outcome.as_ref().map(|issued| issued.value.user.clone()).map_err(Fault::clone);
        match &news {
            _ if self.logged.as_ref() == Some(&news) => {}
            Ok(user) => info!("lending clients the access of Argo CD user {user}"),
            Err(fault) if fault.is_lasting() => warn!("{fault}"),
            Err(_) => return outcome,
        }
        self.logged = Some(news);
        if let Ok(issued) = &outcome {
            self.status_store.update(|status| {
                status.argocd_user = Some(issued.value.user.clone());
                status.token_expiry = Some(issued.expires_at);
                status.login_fault = None;
            });
        }
        outcome
    }
}
