//! Hands each kind of call to the part that sees it through a fault. `docs/architecture.md` has the map.

mod buffer;
mod call;
mod client;
mod client_connection;
mod handshake;
mod leases;
mod locks;
mod pacer;
mod passthrough;
mod queue;
mod read_request;
mod record;
mod reply;
mod shutdown;
mod splice;
#[cfg(test)]
mod tests;
mod waits;
mod watches;
mod writes;

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;

pub use self::{
    call::Call, client::CredentialSet, client_connection::ClientConnection, leases::HOLDERS_VARIABLE, locks::LockError,
};
use self::{
    client::{ArgoClient, HoldDeadline, HoldPolicy, WriteFence},
    handshake::Handshakes,
    locks::Locks,
    pacer::Pacer,
    queue::SyncQueue,
    record::CallRecord,
    reply::Answer,
    shutdown::{Awaited, Shutdown},
    watches::Watches,
    writes::{SpecGuard, Writes},
};
use crate::{
    argo::{
        Key, Status,
        keys::query,
        methods::{self, Change, Rpc, Stream},
    },
    auth::Lender,
    backend::{Backend, Site},
    base::{Body, Fault},
    config::{AppName, QueueSettings},
    telemetry::StatusStore,
};

/// How long a shutdown waits for Leases to be given back.
const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

/// One target's call path.
pub struct Calls {
    pub credentials: Arc<CredentialSet>,
    policy: Arc<HoldPolicy>,
    client: ArgoClient,
    writes: Writes,
    watches: Watches,
    queue: SyncQueue,
    spec_guard: SpecGuard,
    handshakes: Handshakes,
    locks: Arc<Locks>,
    shutdown: Shutdown,
}

impl Calls {
    pub fn new(
        backend: Arc<dyn Backend>,
        status_store: &Arc<StatusStore>,
        hold: Duration,
        queue: QueueSettings,
        lender: Option<Lender>,
    ) -> Arc<Self> {
        let (shutdown, pacer) = (Shutdown::default(), Arc::new(Pacer::new()));
        let policy = Arc::new(HoldPolicy::new(backend, status_store.clone(), hold, shutdown.stopped.clone()));
        let credentials = Arc::new(CredentialSet { lender, ..CredentialSet::default() });
        let client = ArgoClient::new(policy.clone(), &credentials);
        let locks = Arc::<Locks>::default();
        Arc::new(Self {
            writes: Writes::new(client.clone(), status_store.clone()),
            watches: Watches::new(client.clone(), pacer.clone(), status_store.clone(), shutdown.clone()),
            queue: SyncQueue::new(client.clone(), pacer, status_store.clone(), shutdown.clone(), queue, locks.clone()),
            spec_guard: SpecGuard::new(client.clone(), locks.leases.clone()),
            handshakes: Handshakes::default(),
            locks,
            credentials,
            policy,
            client,
            shutdown,
        })
    }

    /// Dropping the future abandons the call: if it has not been sent, it never will be.
    pub async fn handle(&self, call: Call, upgrade: Option<OnUpgrade>) -> Response<Body> {
        let (protocol, mut record) = (call.protocol, CallRecord::begin(&self.policy.status_store, &call));
        if call.rpc == Rpc::Stream(Stream::Applications)
            || methods::lists_applications(call.uri.path()) && call.rpc == Rpc::Read
        {
            call.origin.forget_specs(None);
        }
        if let Err(status) = self.learn_home_for(&call).await {
            record.end(Some(status.clone()));
            return status.to_response(protocol);
        }
        let answered = match call.rpc {
            Rpc::Stream(Stream::Applications) => return opened(Box::pin(self.watch_applications(call)).await, record),
            _ if self.shutdown.stopped.is_cancelled() => Err(Status::undelivered(&Fault::shutting_down())),
            Rpc::Sync | Rpc::Rollback => Box::pin(self.queue.submit(call)).await,
            Rpc::Change(..) | Rpc::PatchApplication | Rpc::Write => Box::pin(self.write(call)).await,
            Rpc::GetApplication => Box::pin(self.get_application(call)).await,
            Rpc::Stream(stream) => return opened(Box::pin(self.stream(call, stream, None)).await, record),
            Rpc::Read if Handshakes::may_be_one(&call) => Box::pin(self.handshake(call)).await,
            Rpc::Read | Rpc::OpenRead | Rpc::Unknown => {
                let (response, refusal) = self.forward(call, upgrade).await;
                if refusal.is_none() {
                    self.handshakes.confirm();
                }
                record.end(refusal);
                return response;
            }
        };
        record.end(answered.as_ref().map_or_else(|status| Some(status.clone()), |it| it.message(protocol).err()));
        answered.map_or_else(|status| status.to_response(protocol), Answer::into_response)
    }

    /// Plain reads do not need it, and so are spared the round trip.
    async fn learn_home_for(&self, call: &Call) -> Result<(), Status> {
        let names_application = matches!(
            call.rpc,
            Rpc::Sync
                | Rpc::Rollback
                | Rpc::Change(..)
                | Rpc::PatchApplication
                | Rpc::Stream(Stream::Applications | Stream::ApplicationSets)
        );
        if !names_application || !self.client.lacks_home() {
            return Ok(());
        }
        // In a create or an update, that field holds the whole object.
        let name = match call.rpc {
            Rpc::Change(_, Change::Create | Change::Update) => String::new(),
            _ => call.argument().map(|argument| argument.text(query::NAME)).unwrap_or_default(),
        };
        Box::pin(self.client.learn_home(call, &name)).await.map_err(|fault| call.undelivered(&fault))
    }

    async fn get_application(&self, call: Call) -> Result<Answer, Status> {
        let call = Arc::new(call);
        let answer = match self.queue.reader_for(&call) {
            Some(reader) => reader.get(&self.client, Call::clone(&call)).await?,
            None => self.client.fetch(call.clone()).await.map_err(|failure| call.undelivered(&failure.fault))?,
        };
        SpecGuard::note_read(&call, &answer);
        self.handshakes.confirm();
        Ok(answer)
    }

    async fn handshake(&self, call: Call) -> Result<Answer, Status> {
        if let Some(known) = self.client.backend().current().and_then(|it| self.handshakes.answer(&call, &*it)) {
            return Ok(known);
        }
        let call = Arc::new(call);
        let answer = self.client.fetch(call.clone()).await.map_err(|failure| call.undelivered(&failure.fault))?;
        self.handshakes.note_reply(&call, &answer);
        Ok(answer)
    }

    async fn write(&self, mut call: Call) -> Result<Answer, Status> {
        let (protocol, is_login) = (call.protocol, call.uri.path() == "/session.SessionService/Create");
        let permit = self.spec_guard.admit(&mut call, self.queue.settings()).await?;
        let answer = self.writes.write(call).await;
        if answer.as_ref().is_ok_and(|answer| answer.message(protocol).is_ok()) {
            permit.note_written();
        }
        permit.release().await;
        let answer = answer?;
        if let Some(logins) = self.credentials.logins.get().filter(|_| is_login)
            && let Ok(session) = answer.message(protocol)
        {
            logins.note(&session.text(Key(1, "token"))).await;
        }
        Ok(answer)
    }

    async fn watch_applications(&self, call: Call) -> Response<Body> {
        let Some(reader) = self.queue.reader_for(&call) else {
            let awaited = self.queue.unqueued_wait(&call);
            return self.stream(call, Stream::Applications, awaited).await;
        };
        let framing = call.framing();
        let response = self.stream(call, Stream::Applications, Some(reader.awaited())).await;
        reader.watch(response, framing)
    }

    async fn stream(&self, call: Call, stream: Stream, awaited: Option<Awaited>) -> Response<Body> {
        match watches::resume_state_for(&call, stream) {
            Some(state) => self.watches.serve(call, state, awaited).await,
            None => self.forward(call, None).await.0,
        }
    }

    /// Also returns the error in the response, if it is one.
    async fn forward(&self, call: Call, upgrade: Option<OnUpgrade>) -> (Response<Body>, Option<Status>) {
        let (call, draining) = (Arc::new(call), &self.shutdown.draining);
        let status = match (self.client.send(call.clone()).await, upgrade) {
            (Ok(reply), Some(client)) if reply.head.status == StatusCode::SWITCHING_PROTOCOLS => {
                return (splice::join(client, reply, draining.clone()), None);
            }
            (Ok(mut reply), _) => {
                let refusal = reply.refusal();
                return (passthrough::pass_on(&call, reply, draining), refusal);
            }
            (Err(failure), _) if failure.may_have_arrived && !call.rpc.is_safe_to_repeat() => {
                writes::unknown(&call, &failure.fault)
            }
            (Err(failure), _) => call.undelivered(&failure.fault),
        };
        (status.to_response(call.protocol), Some(status))
    }

    /// Where Argo CD lives. With `may_wait`, it is held like a call until that is first known.
    pub async fn site(&self, may_wait: bool) -> Result<Site, Fault> {
        match self.client.backend().site() {
            None if may_wait => Ok(self.client.connect(&mut HoldDeadline::default()).await?.site().clone()),
            known => Ok(known.unwrap_or_default()),
        }
    }

    /// Never returns.
    pub async fn keep_logged_in(&self) {
        match self.credentials.lender.as_ref().or(self.credentials.stored.get()) {
            Some(lender) => lender.keep_fresh(self.client.backend()).await,
            None => std::future::pending().await,
        }
    }

    /// Takes up what `argotether login` or `logout` has just done.
    pub async fn reread_login(&self) {
        if let Some(lender) = self.credentials.stored.get() {
            lender.reread(self.client.backend().current()).await;
        }
    }

    /// Holds these applications' turns until [`Self::stop`]. Every client counts as inside, so this is only for a
    /// private tether. `token` is the user's own, if any. Returns the value for [`HOLDERS_VARIABLE`].
    pub async fn lock(&self, names: &[AppName], token: Option<&str>) -> Result<String, LockError> {
        if let Some(name) = names.iter().find(|name| name.namespace.is_none() && self.client.lacks_home()) {
            self.client.learn_home(&Call::of_token(token), &name.name).await.map_err(LockError::Failed)?;
        }
        let _ = self.policy.fence.set(self.locks.clone());
        self.locks.take(&self.client, names, self.queue.settings()).await?;
        Ok(self.locks.leases.holders())
    }

    pub async fn unlock(&self) {
        let _ = tokio::time::timeout(CLOSE_DEADLINE, self.locks.release()).await;
    }

    /// Never returns unless there is a lock.
    pub async fn until_lock_is_lost(&self) -> Fault {
        self.locks.until_lost(self.policy.hold()).await
    }

    /// Whether every lock has been held up to now.
    pub async fn confirm_locks(&self) -> Result<(), Fault> {
        self.locks.confirm(self.policy.hold()).await
    }

    /// Calls and turns in progress go on.
    pub fn reconfigure(&self, hold: Duration, queue: QueueSettings) {
        self.policy.set_hold(hold);
        self.queue.reconfigure(queue);
    }

    /// Whether a sync is queued, or its caller may still want its result. That takes new connections.
    pub fn has_sync_callers(&self) -> bool {
        self.queue.has_callers()
    }

    pub fn drain(&self) {
        self.shutdown.draining.cancel();
    }

    /// Fails whatever still waits, and gives back the Leases.
    pub async fn stop(&self) {
        self.shutdown.stopped.cancel();
        self.drain();
        let closed = async { tokio::join!(self.queue.closed(), self.locks.release()) };
        let _ = tokio::time::timeout(CLOSE_DEADLINE, closed).await;
    }
}

/// A stream is counted by how it began.
fn opened(response: Response<Body>, mut record: CallRecord<'_>) -> Response<Body> {
    let refusal = (!response.status().is_success()).then(|| Status::from_http(response.status(), &bytes::Bytes::new()));
    record.end(refusal.or_else(|| Status::from_headers(response.headers())));
    response
}
