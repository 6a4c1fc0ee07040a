//! Hands each kind of call to the part that sees it through a fault. `docs/architecture.md` has the map.

mod buffer;
mod call;
mod client;
mod client_connection;
mod pacer;
mod passthrough;
mod queue;
mod read_request;
mod reply;
mod shutdown;
mod splice;
#[cfg(test)]
mod tests;
mod watches;
mod writes;

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;

pub use self::{call::Call, client::CredentialSet, client_connection::ClientConnection};
use self::{
    client::{ArgoClient, HoldDeadline, HoldPolicy},
    pacer::Pacer,
    queue::SyncQueue,
    reply::Answer,
    shutdown::{Awaited, Shutdown},
    watches::Watches,
    writes::Writes,
};
use crate::{
    argo::{
        Key, Status,
        methods::{Rpc, Stream},
    },
    backend::{Backend, Site},
    base::{Body, Fault},
    config::QueueSettings,
    login::Lender,
    telemetry::StatusStore,
};

/// One target's call path.
pub struct Calls {
    pub credentials: Arc<CredentialSet>,
    policy: Arc<HoldPolicy>,
    client: ArgoClient,
    writes: Writes,
    watches: Watches,
    queue: SyncQueue,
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
        Arc::new(Self {
            writes: Writes::new(client.clone(), status_store.clone()),
            watches: Watches::new(client.clone(), pacer.clone(), status_store.clone(), shutdown.clone()),
            queue: SyncQueue::new(client.clone(), pacer, status_store.clone(), shutdown.clone(), queue),
            credentials,
            policy,
            client,
            shutdown,
        })
    }

    /// Dropping the future abandons the call: if it has not been sent, it never will be.
    pub async fn handle(&self, call: Call, upgrade: Option<OnUpgrade>) -> Response<Body> {
        let protocol = call.protocol;
        let answered = match call.rpc {
            Rpc::Stream(Stream::Applications) => return Box::pin(self.watch_applications(call)).await,
            _ if self.shutdown.stopped.is_cancelled() => Err(Status::undelivered(&Fault::shutting_down())),
            Rpc::Sync | Rpc::Rollback => Box::pin(self.queue.submit(call)).await,
            Rpc::Change(..) | Rpc::Write => Box::pin(self.write(call)).await,
            Rpc::GetApplication => match self.queue.reader_for(&call) {
                Some(reader) => Box::pin(reader.get(&self.client, call)).await,
                None => return self.forward(call, None).await,
            },
            Rpc::Stream(stream) => return Box::pin(self.stream(call, stream, None)).await,
            Rpc::Read | Rpc::OpenRead | Rpc::Unknown => return self.forward(call, upgrade).await,
        };
        answered.map_or_else(|status| status.to_response(protocol), Answer::into_response)
    }

    async fn write(&self, call: Call) -> Result<Answer, Status> {
        let (protocol, is_login) = (call.protocol, call.uri.path() == "/session.SessionService/Create");
        let answer = self.writes.write(call).await?;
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
            None => self.forward(call, None).await,
        }
    }

    async fn forward(&self, call: Call, upgrade: Option<OnUpgrade>) -> Response<Body> {
        let (call, draining) = (Arc::new(call), &self.shutdown.draining);
        match (self.client.send(call.clone()).await, upgrade) {
            (Ok(reply), Some(client)) if reply.head.status == StatusCode::SWITCHING_PROTOCOLS => {
                splice::join(client, reply, draining.clone())
            }
            (Ok(reply), _) => passthrough::pass_on(&call, reply, draining),
            (Err(failure), _) if failure.may_have_arrived && !call.rpc.is_safe_to_repeat() => {
                writes::unknown(&call, &failure.fault).to_response(call.protocol)
            }
            (Err(failure), _) => call.undelivered(&failure.fault).to_response(call.protocol),
        }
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
        match &self.credentials.lender {
            Some(lender) => lender.keep_fresh(self.client.backend()).await,
            None => std::future::pending().await,
        }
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
        self.queue.closed().await;
    }
}
