//! Passes on a reply that can neither be waited for nor resumed: downloads, extensions, unknown streams.

use std::sync::Arc;

use http::{Response, StatusCode};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use tokio_util::sync::CancellationToken;

use super::{Call, Calls, Reply, buffer::body_channel, splice, writes};
use crate::{
    argo::{Code, Protocol, Rpc, Status},
    base::{Body, Fault, body, limits},
};

impl Calls {
    /// Also returns the error in the response, if it is one.
    pub(super) async fn forward(&self, call: Call, upgrade: Option<OnUpgrade>) -> (Response<Body>, Option<Status>) {
        let call = Arc::new(call);
        let status = match (self.client.send(call.clone()).await, upgrade) {
            (Ok(reply), Some(client)) if reply.head.status == StatusCode::SWITCHING_PROTOCOLS => {
                return (splice::join(client, reply, self.shutdown.draining.clone()), None);
            }
            (Ok(mut reply), _) => {
                let refusal = reply.refusal();
                return (pass_on(&call, reply, &self.shutdown.draining), refusal);
            }
            (Err(failure), _) if failure.may_have_arrived && !call.rpc.is_safe_to_repeat() => {
                writes::unknown(&call, &failure.fault)
            }
            (Err(failure), _) => call.undelivered(&failure.fault),
        };
        (status.to_response(call.protocol), Some(status))
    }
}

fn pass_on(call: &Call, mut reply: Reply, draining: &CancellationToken) -> Response<Body> {
    let Some(mut rest) = reply.rest.take() else { return reply.into_response() };
    if rest.is_end_stream() && reply.spool.is_empty() {
        return Response::from_parts(reply.head, body::empty());
    }
    let is_followed =
        matches!(call.rpc, Rpc::Stream(_)) && call.parameter("follow").is_some_and(|follow| follow == "true");
    let may_be_endless = call.protocol != Protocol::Rest || reply.is_event_stream() || is_followed;
    let protocol = call.protocol;
    let code = if call.rpc.is_safe_to_repeat() { Code::Unavailable } else { Code::Unknown };
    let connection = reply.connection;
    let (sender, body) = body_channel(reply.spool);
    let draining = draining.clone();
    tokio::spawn(async move {
        let copy = async {
            sender.flush().await.map_err(|error| error.to_string())?;
            while let Some(frame) = rest.frame().await {
                match frame.map(Frame::into_data).map_err(|error| connection.explain(&*error).cause)? {
                    Ok(bytes) => sender.send(bytes).await.map_err(|error| error.to_string())?,
                    Err(frame) => return Ok(frame.into_trailers().ok()),
                }
            }
            Ok(None)
        };
        // argocd-server does not listen again while a stream is open, so one that may be endless gets little time.
        let server_left = async {
            connection.lifecycle().server_leaving.cancelled().await;
            tokio::time::sleep(limits::GRACE).await;
        };
        let outcome = tokio::select! {
            biased;
            () = server_left, if may_be_endless => Err("argocd-server is stopping or restarting".to_owned()),
            () = draining.cancelled(), if may_be_endless => Err(Fault::shutting_down().cause),
            () = sender.abandoned() => return,
            outcome = copy => outcome,
        };
        drop((rest, connection));
        match outcome {
            Ok(trailers) => sender.finish(trailers).await,
            Err(cause) if protocol == Protocol::Grpc => {
                let cause = format!("{cause}, and this stream cannot be resumed");
                sender.finish(Some(Status::explained(code, cause, "start it again").to_headers())).await;
            }
            // HTTP has no way to give a reason half-way through a body; breaking it off at least shows the loss.
            Err(cause) => tracing::warn!("a reply that cannot be resumed broke off: {cause}"),
        }
    });
    Response::from_parts(reply.head, body)
}
