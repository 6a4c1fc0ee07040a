//! Passes on a reply that can neither be waited for nor resumed: downloads, extensions, unknown streams.

use std::time::Duration;

use http::{Response, header::CONTENT_TYPE};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tokio_util::sync::CancellationToken;

use super::{Call, buffer::body_channel, reply::Reply};
use crate::{
    argo::{Code, Protocol, Status, methods::Rpc},
    base::{Body, body},
};

/// argocd-server does not listen again while a stream is open, so one that may be endless gets only this long.
const LEAVING_GRACE: Duration = Duration::from_secs(2);

pub fn pass_on(call: &Call, mut reply: Reply, draining: &CancellationToken) -> Response<Body> {
    let Some(mut rest) = reply.rest.take() else { return reply.into_response() };
    if rest.is_end_stream() && reply.spool.is_empty() {
        return Response::from_parts(reply.head, body::empty());
    }
    let is_events = reply.head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream");
    let is_followed =
        matches!(call.rpc, Rpc::Stream(_)) && call.parameter("follow").is_some_and(|follow| follow == "true");
    let may_be_endless = call.protocol != Protocol::Rest || is_events || is_followed;
    let (protocol, code) =
        (call.protocol, if call.rpc.is_safe_to_repeat() { Code::Unavailable } else { Code::Unknown });
    let (connection, (sender, body)) = (reply.connection, body_channel(reply.spool));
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
        let server_left = async {
            connection.lifecycle().server_leaving.cancelled().await;
            tokio::time::sleep(LEAVING_GRACE).await;
        };
        let outcome = tokio::select! {
            biased;
            () = server_left, if may_be_endless => Err("argocd-server is stopping or restarting".to_owned()),
            () = draining.cancelled(), if may_be_endless => Err("it is shutting down".to_owned()),
            () = sender.abandoned() => return,
            outcome = copy => outcome,
        };
        drop((rest, connection));
        match outcome {
            Ok(trailers) => sender.finish(trailers).await,
            Err(cause) if protocol == Protocol::Grpc => {
                let status = Status::ours(code, format!("{cause}, and this stream cannot be resumed; start it again"));
                sender.finish(Some(status.to_headers())).await;
            }
            // HTTP has no way to give a reason half-way through a body; breaking it off at least shows the loss.
            Err(cause) => tracing::warn!("a reply that cannot be resumed broke off: {cause}"),
        }
    });
    Response::from_parts(reply.head, body)
}
