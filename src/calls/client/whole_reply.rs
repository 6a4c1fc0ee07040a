//! The layer that withholds a reply until it is whole, so that a fault in the middle of it can still be mended.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{Response, header::CONTENT_TYPE};
use tokio::time::{sleep, timeout};
use tower::{Service, ServiceExt};

use super::Attempt;
use crate::{
    argo::{Code, Protocol, Status, methods::Rpc},
    backend::{Backend, Connection, Undelivered},
    base::{Body, Fault},
    calls::reply::Reply,
};

/// How long a read may go on waiting for a pod that is leaving, once another could answer it.
const LEAVING_GRACE: Duration = Duration::from_millis(400);
/// The UI's files usually arrive whole within these, and can then be fetched again after a fault.
const BRIEFLY: (Duration, usize) = (Duration::from_millis(500), 4 << 20);

#[derive(Clone)]
pub struct WholeReply<S> {
    inner: S,
    backend: Arc<dyn Backend>,
}

impl<S> WholeReply<S>
where
    S: Service<Attempt, Response = Response<Body>, Error = Undelivered, Future: Send> + Clone + Send + 'static,
{
    pub fn new(inner: S, backend: Arc<dyn Backend>) -> Self {
        Self { inner, backend }
    }

    async fn attempt(self, attempt: Attempt) -> Result<Reply, Undelivered> {
        let (connection, protocol, rpc) = (attempt.connection.clone(), attempt.call.protocol, attempt.call.rpc);
        let is_safe = rpc.is_safe_to_repeat();
        let is_unary = !matches!(rpc, Rpc::OpenRead | Rpc::Stream(_) | Rpc::Unknown);
        let Self { inner, backend } = self;
        let exchange = async {
            let response = tokio::select! {
                biased;
                response = inner.oneshot(attempt) => response?,
                fault = superseded(&connection, &*backend), if is_safe => return Err(Undelivered::lost(fault)),
            };
            let mut reply = Reply::new(response, connection.clone());
            let is_events = reply.head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream");
            if is_unary {
                reply.read(usize::MAX).await?;
            } else if is_safe && protocol == Protocol::Rest && !is_events {
                timeout(BRIEFLY.0, reply.read(BRIEFLY.1)).await.unwrap_or(Ok(()))?;
            }
            Ok(reply)
        };
        let mut reply = tokio::select! {
            biased;
            reply = connection.probing(exchange) => reply?,
            fault = connection.lifecycle().dead(), if is_safe => return Err(Undelivered::lost(fault)),
        };
        if is_unary
            && let Some(status) = reply.failure(protocol)
            && is_shutdown_error(&connection, &status, is_safe).await
        {
            // The REST gateway reaches its own gRPC port over loopback. If that dial failed, no handler ran.
            let fault = connection.lifecycle().retired().await;
            return Err(Undelivered { fault, may_have_arrived: !status.is_dial_failure() });
        }
        Ok(reply)
    }
}

impl<S> Service<Attempt> for WholeReply<S>
where
    S: Service<Attempt, Response = Response<Body>, Error = Undelivered, Future: Send> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Undelivered;
    type Future = BoxFuture<'static, Result<Reply, Undelivered>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Undelivered>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, attempt: Attempt) -> Self::Future {
        Box::pin(self.clone().attempt(attempt))
    }
}

async fn superseded(connection: &Arc<dyn Connection>, backend: &dyn Backend) -> Fault {
    let fault = connection.lifecycle().retired().await;
    sleep(LEAVING_GRACE + connection.round_trip() * 2).await;
    backend.ready().await;
    fault
}

/// A server that is shutting down fails calls with errors that are about itself. Those are no answer to pass on.
async fn is_shutdown_error(connection: &Arc<dyn Connection>, status: &Status, is_safe: bool) -> bool {
    let is_cut_off = matches!(status.code, Code::Unavailable | Code::Cancelled);
    if is_cut_off {
        // The news of the shutdown travels on the other tunnel, and may be a little behind.
        let _ = timeout(Duration::from_millis(100) + connection.round_trip(), connection.lifecycle().retired()).await;
    }
    let is_suspect = is_cut_off || (is_safe && matches!(status.code, Code::Unknown | Code::Internal));
    is_suspect && !connection.lifecycle().is_ready()
}
