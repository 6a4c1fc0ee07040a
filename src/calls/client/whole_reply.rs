//! The layer that withholds a reply until it is whole, so that a fault in the middle of it can still be mended.

use std::{sync::Arc, time::Duration};

use http::Response;
use tokio::time::{sleep, timeout};
use tower::{Service, ServiceExt};

use super::Attempt;
use crate::{
    argo::{Code, Protocol, Rpc, Status},
    backend::{Backend, Connection, Undelivered},
    base::{Body, Fault},
    calls::{Call, Reply},
};

/// How long a read may go on waiting for a pod that is leaving, once another could answer it.
const LEAVING_GRACE: Duration = Duration::from_millis(400);
/// The UI's files usually arrive whole within this time and size, and can then be fetched again after a fault.
const FILE_TIME: Duration = Duration::from_millis(500);
const FILE_SIZE: usize = 4 << 20;

pub async fn send<S>(inner: S, backend: Arc<dyn Backend>, attempt: Attempt) -> Result<Reply, Undelivered>
where
    S: Service<Attempt, Response = Response<Body>, Error = Undelivered>,
{
    let connection = attempt.connection.clone();
    let Call { protocol, rpc, .. } = *attempt.call;
    let is_safe = rpc.is_safe_to_repeat();
    let is_unary = !matches!(rpc, Rpc::OpenRead | Rpc::Stream(_) | Rpc::Unknown);
    let exchange = async {
        let response = tokio::select! {
            biased;
            response = inner.oneshot(attempt) => response?,
            fault = superseded(&connection, &*backend), if is_safe => return Err(Undelivered::lost(fault)),
        };
        let mut reply = Reply::new(response, connection.clone());
        if is_unary {
            reply.read(usize::MAX).await?;
        } else if is_safe && protocol == Protocol::Rest && !reply.is_event_stream() {
            timeout(FILE_TIME, reply.read(FILE_SIZE)).await.unwrap_or(Ok(()))?;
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
