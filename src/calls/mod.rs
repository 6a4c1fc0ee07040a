//! What happens to each kind of call when the link does not hold: it waits, is repeated, resumed or read back.

mod buffer;
mod call;
mod credentials;
mod flow;
mod hold;
mod queue;
mod reply;
mod resume;
mod settle;
mod splice;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::{call::Call, hold::Patience};
use crate::{
    argo::{
        Code, Status,
        methods::{Rpc, Stream},
    },
    base::{Body, Fault},
    config::Settings,
    login::{Lender, saved::Logins},
    pool::{Pool, Undelivered},
    telemetry::StatusStore,
};

const DEADLINE_MARGIN: Duration = Duration::from_millis(50);

/// Everything that one target's calls share.
pub struct Calls {
    pool: Pool,
    status_store: Arc<StatusStore>,
    hold: Duration,
    lender: Option<Lender>,
    /// Set once the target has been found, where clients bring their own tokens.
    pub logins: OnceLock<Logins>,
    pub queues: queue::Queues,
    /// Endless streams end, so that a shutdown has only real work to wait for.
    pub draining: CancellationToken,
    /// Calls that are still waiting fail.
    pub stopped: CancellationToken,
    pacer: resume::Pacer,
}

impl Calls {
    pub fn new(pool: Pool, status_store: Arc<StatusStore>, settings: &Settings, lender: Option<Lender>) -> Arc<Self> {
        Arc::new(Self {
            pool,
            status_store,
            hold: settings.hold,
            lender,
            logins: OnceLock::new(),
            queues: queue::Queues::new(settings.queue),
            draining: CancellationToken::new(),
            stopped: CancellationToken::new(),
            pacer: resume::Pacer::new(),
        })
    }

    /// Dropping the future abandons the call: if it has not been sent, it never will be.
    pub async fn handle(self: &Arc<Self>, call: Call, upgrade: Option<OnUpgrade>) -> Response<Body> {
        let protocol = call.protocol;
        let written = match call.rpc {
            Rpc::Sync | Rpc::Rollback => Box::pin(self.operate(call)).await,
            Rpc::Change(..) | Rpc::Write => Box::pin(settle::write(self, call)).await,
            Rpc::GetApplication => return self.get_application(call).await,
            Rpc::Stream(Stream::Applications) => return self.watch_applications(call).await,
            Rpc::Stream(stream) => return self.stream(call, stream).await,
            Rpc::Read | Rpc::OpenRead | Rpc::Unknown => return self.forward(&call, upgrade).await,
        };
        written.map_or_else(|status| status.to_response(protocol), reply::Answer::into_response)
    }

    async fn stream(self: &Arc<Self>, call: Call, stream: Stream) -> Response<Body> {
        match resume::memory_for(&call, stream) {
            Some(memory) => resume::serve(self.clone(), call, memory).await,
            None => Box::pin(self.forward(&call, None)).await,
        }
    }

    async fn forward(&self, call: &Call, upgrade: Option<OnUpgrade>) -> Response<Body> {
        match (self.deliver(call).await, upgrade) {
            (Ok(reply), Some(client)) if reply.head.status == StatusCode::SWITCHING_PROTOCOLS => {
                splice::join(client, reply, self.draining.clone())
            }
            (Ok(reply), _) => flow::pass_on(call, reply, self.draining.clone()),
            (Err(failure), _) => explain(call, &failure).to_response(call.protocol),
        }
    }

    /// Argo CD's own namespace, which is what an empty application namespace means.
    fn home_namespace(&self) -> String {
        self.status_store.read(|status| status.namespace.clone()).unwrap_or_default()
    }
}

fn explain(call: &Call, failure: &Undelivered) -> Status {
    if failure.may_have_arrived && !call.rpc.is_safe_to_repeat() {
        return settle::unknown(call, &failure.fault);
    }
    undelivered(call, &failure.fault)
}

fn undelivered(call: &Call, fault: &Fault) -> Status {
    let is_out_of_time = call.deadline.is_some_and(|deadline| deadline <= Instant::now() + DEADLINE_MARGIN);
    if is_out_of_time { Status::ours(Code::DeadlineExceeded, fault) } else { Status::undelivered(fault) }
}
