//! Calls to the pinned API server. Each goes through a session whose cluster and identity have been confirmed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info};

use super::{
    api_connections::{ApiConnections, REQUEST_DEADLINE},
    connect::ApiDialer,
    credentials::{self, CredentialSource, Credentials},
    identity::Identity,
    kubeconfig::{Choice, Pinned},
};
use crate::{
    base::{self, Fault, Kind, fault::root_cause, lock},
    telemetry::StatusStore,
};

/// However many parts of the daemon are retrying, the API server sees at most one new session in this time.
const SESSION_GAP: Duration = Duration::from_millis(250);

type Opening = BoxFuture<'static, Result<Session, Fault>>;

pub struct Cluster {
    pub pinned: Pinned,
    /// Its address and its authority. Two clusters behind one SSH tunnel differ in the second.
    pub fingerprint: String,
    dialer: Arc<ApiDialer>,
    status_store: Arc<StatusStore>,
    session: Mutex<Option<Shared<Opening>>>,
    cache: Arc<tokio::sync::Mutex<SessionCache>>,
}

/// What outlasts a session. Its lock also keeps plugin runs to one at a time.
#[derive(Default)]
struct SessionCache {
    source: CredentialSource,
    last: Option<Session>,
    identity: Option<Identity>,
    attempted: Option<Instant>,
}

#[derive(Clone)]
struct Session {
    connections: Arc<ApiConnections>,
    credentials: Credentials,
    client: kube::Client,
}

/// What a call needs RBAC to allow, for the message if it does not.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub verb: &'a str,
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
}

impl<'a> Access<'a> {
    pub fn to(verb: &'a str, resource: &'a str, namespace: &'a str) -> Self {
        Self { verb, resource, namespace: Some(namespace) }
    }
}

impl Cluster {
    /// Checks everything that needs no network.
    pub fn pin(choice: &Choice, status_store: Arc<StatusStore>) -> Result<Arc<Self>, Fault> {
        let pinned = Pinned::load(choice)?;
        credentials::from_files(&pinned.user)?;
        let dialer = Arc::new(ApiDialer::new(&pinned)?);
        status_store.update(|status| {
            status.context.clone_from(&pinned.context);
            status.server = pinned.server_text();
            status.user.clone_from(&pinned.user_name);
        });
        let authority = super::connect::authority(&pinned)?
            .map_or(pinned.context.clone(), |pem| String::from_utf8_lossy(&pem).into_owned());
        let fingerprint = base::text::digest(&format!("{} {authority}", pinned.server_text()));
        Ok(Arc::new(Self {
            pinned,
            fingerprint,
            dialer,
            status_store,
            session: Mutex::default(),
            cache: Arc::default(),
        }))
    }

    /// Runs one API call under a deadline. A missing object is `None`.
    pub async fn call<T, F>(&self, access: Access<'_>, call: impl Fn(kube::Client) -> F) -> Result<Option<T>, Fault>
    where
        F: Future<Output = Result<T, kube::Error>>,
    {
        let mut may_renew = true;
        loop {
            let session = self.session().await?;
            let outcome = session.connections.bounded(call(session.client.clone())).await?;
            match outcome {
                Ok(value) => return Ok(Some(value)),
                Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
                Err(kube::Error::Api(status)) if status.code == 403 => return Err(self.denied(access)),
                Err(kube::Error::Api(status)) if status.code == 401 && may_renew => may_renew = false,
                Err(error) => return Err(describe(error, &self.pinned, &self.dialer)),
            }
        }
    }

    /// Sends someone else's request as ours, with no deadline, and returns whatever comes back, with the end of
    /// the session that it came over.
    pub async fn pass(&self, request: Request<bytes::Bytes>) -> Result<(Response<Incoming>, CancellationToken), Fault> {
        let mut may_renew = true;
        loop {
            let connections = self.session().await?.connections;
            let sent =
                connections.broken.run_until_cancelled(connections.send(request.clone().map(Into::into), true)).await;
            let response = sent.unwrap_or_else(|| Err(self.dialer.unreachable("the connection was lost")))?;
            if response.status() != StatusCode::UNAUTHORIZED || !std::mem::take(&mut may_renew) {
                return Ok((response, connections.broken.clone()));
            }
        }
    }

    /// Sends a request to switch protocols, on a connection of its own.
    pub async fn upgrade(&self, request: Request<()>) -> Result<Response<Incoming>, Fault> {
        for _ in 0..2 {
            let connections = self.session().await?.connections;
            let request = request.clone().map(|()| kube::client::Body::empty());
            let response = connections.bounded(connections.send(request, false)).await??;
            if response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
        }
        Err(rejected(&self.pinned))
    }

    /// Says that the network failed somewhere. The session's connection may be just as dead, and whatever answers
    /// next has to prove that it is the same cluster.
    pub fn distrust_session(&self) {
        if let Some(Ok(session)) = lock(&self.session).as_ref().and_then(Shared::peek) {
            session.connections.broken.cancel();
        }
    }

    /// Is cancelled once the current session is given up, and with it any watch that runs over it.
    pub async fn session_end(&self) -> Result<CancellationToken, Fault> {
        Ok(self.session().await?.connections.broken.clone())
    }

    pub fn denied(&self, Access { verb, resource, namespace }: Access<'_>) -> Fault {
        let who = self.status_store.snapshot().identity.unwrap_or_else(|| format!("user {}", self.pinned.user_name));
        let place = namespace.map_or("across the cluster".to_owned(), |name| format!("in namespace {name}"));
        let cause = format!("{who} may not {verb} {resource} {place}");
        Fault::new(Kind::Denied, cause, format!("grant the verb `{verb}` on `{resource}` in a Role"))
    }

    /// Everyone who asks while a session is being made shares that attempt, and none of them can cancel it.
    async fn session(&self) -> Result<Session, Fault> {
        let pending = {
            let mut slot = lock(&self.session);
            let is_spent = |outcome: &Result<Session, Fault>| {
                !outcome.as_ref().is_ok_and(|session| session.connections.is_sound() && !session.credentials.is_due())
            };
            slot.take_if(|pending| pending.clone().now_or_never().as_ref().is_some_and(is_spent));
            slot.get_or_insert_with(|| self.start_session().shared()).clone()
        };
        pending.await
    }

    fn start_session(&self) -> Opening {
        let (cache, pinned) = (self.cache.clone(), self.pinned.clone());
        let (dialer, status_store) = (self.dialer.clone(), self.status_store.clone());
        let task =
            base::spawn(async move { cache.lock().await.open(&pinned, dialer, &status_store).await }.in_current_span());
        let lost = self.dialer.unreachable("the attempt was abandoned");
        Box::pin(async move { task.await.unwrap_or(Err(lost)) })
    }
}

impl SessionCache {
    async fn open(
        &mut self,
        pinned: &Pinned,
        dialer: Arc<ApiDialer>,
        status_store: &StatusStore,
    ) -> Result<Session, Fault> {
        if let Some(attempted) = self.attempted {
            sleep_until(attempted + SESSION_GAP).await;
        }
        self.attempted = Some(Instant::now());
        let usable = |last: &&Session| !last.credentials.is_due() && !last.connections.refused.is_cancelled();
        let credentials = match self.last.as_ref().filter(usable) {
            Some(last) => last.credentials.clone(),
            None => self.source.obtain(pinned, status_store).await?,
        };
        if let Some(last) = self.last.as_mut().filter(|last| last.connections.is_sound())
            && last.credentials.same_secrets(&credentials)
        {
            last.credentials = credentials;
            return Ok(last.clone());
        }

        let mut connections = ApiConnections::new(dialer, pinned.server.clone(), credentials.clone());
        let connected = connections.connect().await;
        let connections = Arc::new(connections);
        let sender = connections.clone();
        let service = tower::service_fn(move |request| {
            let connections = sender.clone();
            async move { connections.send(request, true).await }
        });
        let session = Session { connections, credentials, client: kube::Client::new(service, "default") };
        // Kept even if it fails, so that an outage does not run the plugin again for every attempt.
        if let Some(replaced) = self.last.replace(session.clone()) {
            // Its calls in flight may finish; then its watches move over.
            let broken = replaced.connections.broken.clone();
            tokio::spawn(async move {
                let _ = timeout(REQUEST_DEADLINE, broken.cancelled()).await;
                broken.cancel();
            });
        }
        let confirmed = async {
            connected?;
            self.confirm(&session, pinned, status_store).await
        };
        confirmed.await.inspect_err(|fault| {
            session.connections.broken.cancel();
            if fault.kind == Kind::WrongCluster {
                session.connections.refused.cancel();
            }
        })?;
        Ok(session)
    }

    async fn confirm(&mut self, session: &Session, pinned: &Pinned, status_store: &StatusStore) -> Result<(), Fault> {
        let answer = session.connections.bounded(Identity::ask(session.client.clone())).await?;
        let now = answer.map_err(|error| describe(error, pinned, &session.connections.dialer))?;
        if self.identity.is_none() {
            let who = now.username.as_deref().unwrap_or("not reported");
            info!(
                "context {}, server {}, user {}, identity {who}",
                pinned.context,
                pinned.server_text(),
                pinned.user_name
            );
        }
        let identity = self.identity.get_or_insert_default();
        identity.confirm(now, &pinned.server_text())?;
        status_store.update(|status| status.identity.clone_from(&identity.username));
        Ok(())
    }
}

fn rejected(pinned: &Pinned) -> Fault {
    Fault::new(
        Kind::Rejected,
        format!(
            "{} rejects the credentials of user {} in {}",
            pinned.server_text(),
            pinned.user_name,
            pinned.user.file.display()
        ),
        "they may have expired, so log in to the cluster again",
    )
}

fn describe(error: kube::Error, pinned: &Pinned, dialer: &ApiDialer) -> Fault {
    match error {
        kube::Error::Api(status) if status.code == 401 => rejected(pinned),
        kube::Error::Api(status) => dialer.unreachable(&format!("it answers {}: {}", status.code, status.message)),
        kube::Error::Service(error) => {
            error.downcast::<Fault>().map_or_else(|other| dialer.fault(&*other), |fault| *fault)
        }
        other => dialer.unreachable(&root_cause(&other)),
    }
}
