//! The one client through which every call reaches a [`Backend`], as a stack of tower layers.
//!
//! ```text
//! Hold ─▶ WholeReply ─▶ Authorize ─▶ Compress ─▶ Connection::send
//! ```
//!
//! A stream chooses its own connection and is never read whole, so it enters at `Authorize`.

mod compress;
mod credentials;
mod hold;
mod home;
mod inflate;
mod stream;
mod whole_reply;
mod window;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Request, Response};
use tokio::time::{Instant, sleep, timeout};
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use self::{compress::Compress, credentials::Authorize, hold::Hold, whole_reply::WholeReply};
pub use self::{
    credentials::CredentialSet,
    hold::{HoldDeadline, HoldPolicy, WriteFence},
    stream::{ServerStream, StreamEnd, StreamEvent},
};
use super::{
    Call,
    read_request::ReadRequest,
    reply::{Answer, Reply},
};
use crate::{
    argo::{Code, Doc, Encoding, Key, Status, caller, unary},
    backend::{Backend, Connection, Payload, Undelivered},
    base::{Body, Fault},
};

const PROOF_EVERY: Duration = Duration::from_secs(1);

/// One try of a call, on one connection.
struct Attempt {
    connection: Arc<dyn Connection>,
    call: Arc<Call>,
    request: Request<Payload>,
}

#[derive(Clone)]
pub struct ArgoClient {
    policy: Arc<HoldPolicy>,
    /// Argo CD's namespace, where the backend does not know it.
    learned_home: Arc<OnceLock<Arc<str>>>,
    calls: BoxCloneSyncService<Arc<Call>, Reply, Undelivered>,
    streams: BoxCloneSyncService<Attempt, Response<Body>, Undelivered>,
}

/// Why a read of ours gave no message.
#[derive(Clone, Debug)]
pub enum ReadError {
    /// Argo CD did not answer.
    Undelivered(Fault),
    /// This is Argo CD's answer.
    Refused(Status),
}

impl ArgoClient {
    pub fn new(policy: Arc<HoldPolicy>, credentials: &Arc<CredentialSet>) -> Self {
        let streams = ServiceBuilder::new()
            .layer_fn(|inner| Authorize::new(inner, credentials.clone()))
            .layer_fn(Compress)
            .service_fn(|Attempt { connection, call, request }: Attempt| async move {
                connection.send(call.protocol, request, call.rpc.is_safe_to_repeat()).await
            });
        let calls = ServiceBuilder::new()
            .layer_fn(|inner| Hold::new(inner, policy.clone()))
            .layer_fn(|inner| WholeReply::new(inner, policy.backend.clone()))
            .service(streams.clone());
        Self {
            calls: BoxCloneSyncService::new(calls),
            streams: BoxCloneSyncService::new(streams),
            policy,
            learned_home: Arc::default(),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.policy.backend
    }

    pub fn hold(&self) -> Duration {
        self.policy.hold()
    }

    /// Waits for a connection as a call would.
    pub async fn connect(&self, deadline: &mut HoldDeadline) -> Result<Arc<dyn Connection>, Fault> {
        self.policy.connect(deadline).await
    }

    /// Dropping the future abandons the call: if it has not been sent, it never will be.
    pub async fn send(&self, call: Arc<Call>) -> Result<Reply, Undelivered> {
        self.calls.clone().oneshot(call).await
    }

    /// For a call with one reply, which is returned in memory.
    pub async fn fetch(&self, call: Arc<Call>) -> Result<Answer, Undelivered> {
        self.send(call).await?.into_answer().await
    }

    /// A read with a caller's credentials, encoding and deadline. It is held and repeated like any other.
    pub async fn read(&self, caller: &Call, request: &ReadRequest) -> Result<Doc, ReadError> {
        let call = Arc::new(caller.reading(request));
        let answer = self.fetch(call.clone()).await.map_err(|failure| ReadError::Undelivered(failure.fault))?;
        answer.message(call.protocol).map_err(ReadError::Refused)
    }

    /// With anonymous access on, a dead token is not refused: its Lists just lack what nobody may see (`Authenticate`
    /// in server/server.go). So this has to pass before anything is taken to be gone.
    pub async fn confirm_login(&self, call: &Call) -> Result<(), ReadError> {
        if !caller::has_token(&call.headers)
            || self.read(call, &ReadRequest::user_info()).await?.flag(Key(1, "loggedIn"))
        {
            return Ok(());
        }
        Err(ReadError::Refused(Status::ours(Code::Unauthenticated, "the token has expired or been revoked")))
    }

    /// One stream on one connection. Nothing is sent until it is first read.
    pub fn open(&self, connection: Arc<dyn Connection>, call: Arc<Call>) -> ServerStream {
        let (client, used, opened) = (self.clone(), connection.clone(), call.clone());
        ServerStream::open(self, connection, call, async move { window::window_for(&client, &used, &opened).await })
    }

    /// Returns once calls could have got through for this long in all. Each step counts only when a real call has
    /// followed it, so an outage does not count, also while it is still unnoticed.
    pub async fn worked_for(&self, duration: Duration) {
        let mut left = duration;
        loop {
            let (connection, step) = (self.backend().ready().await, left.min(PROOF_EVERY));
            if timeout(step, connection.lifecycle().retired()).await.is_ok() {
                continue;
            }
            let (asked, nothing) = (Instant::now(), Doc::empty(Encoding::Protobuf));
            let version = connection.call(unary::VERSION.0, http::HeaderMap::new(), &nothing);
            let has_answered = connection.while_alive(version).await.is_ok();
            // Whatever was held up along with the probe gets as long again to go on.
            sleep(asked.elapsed().saturating_sub(connection.round_trip() * 2).min(duration)).await;
            if has_answered && connection.lifecycle().is_ready() {
                left = left.saturating_sub(step + connection.round_trip());
                if left.is_zero() {
                    return;
                }
            }
        }
    }
}
