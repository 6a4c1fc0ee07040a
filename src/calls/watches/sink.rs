//! The client's end of a resumable stream. An end that is not a success never looks like one, in any protocol.

use std::sync::Mutex;

use bytes::Bytes;
use http::{HeaderValue, Response, header, response::Parts};
use tokio::sync::oneshot;
use tracing::warn;

use crate::{
    argo::{Code, Framing, Protocol, Status, caller},
    base::{Body, lock},
    calls::{
        Call, StreamEnd,
        buffer::{BodySender, Spool, body_channel},
    },
};

pub struct Sink {
    protocol: Protocol,
    framing: Framing,
    is_go_client: bool,
    sender: BodySender,
    unsent: Mutex<Option<Unsent>>,
}

/// The response, until there is something to send with it.
struct Unsent {
    slot: oneshot::Sender<Response<Body>>,
    head: Option<Parts>,
    body: Body,
}

impl Sink {
    pub fn new(call: &Call) -> (Self, oneshot::Receiver<Response<Body>>) {
        let (slot, response) = oneshot::channel();
        let (sender, body) = body_channel(Spool::default());
        let unsent = Mutex::new(Some(Unsent { slot, head: None, body }));
        let is_go_client = caller::is_go_client(&call.headers);
        (Self { protocol: call.protocol, framing: call.framing(), is_go_client, sender, unsent }, response)
    }

    pub fn offer_head(&self, head: Parts) {
        if let Some(unsent) = lock(&self.unsent).as_mut() {
            unsent.head = Some(head);
        }
    }

    pub async fn send(&self, pieces: Vec<Bytes>) -> Result<(), StreamEnd> {
        for piece in pieces {
            self.start();
            self.sender.send(piece).await.map_err(|error| Status::ours(Code::Aborted, error))?;
        }
        Ok(())
    }

    fn start(&self) {
        let Some(Unsent { slot, head, body }) = lock(&self.unsent).take() else { return };
        let mut head = head.unwrap_or_else(|| {
            let (mut head, ()) = Response::new(()).into_parts();
            let is_events = self.framing == Framing::ServerSentEvents;
            let kind =
                if is_events { HeaderValue::from_static("text/event-stream") } else { self.protocol.content_type() };
            head.headers.insert(header::CONTENT_TYPE, kind);
            head
        });
        head.headers.remove(header::CONTENT_LENGTH);
        let _ = slot.send(Response::from_parts(head, body));
    }

    pub async fn abandoned(&self) {
        let left_before_the_head = std::future::poll_fn(|cx| {
            lock(&self.unsent).as_mut().map_or(std::task::Poll::Pending, |unsent| unsent.slot.poll_closed(cx))
        });
        tokio::select! {
            biased;
            () = left_before_the_head => {}
            () = self.sender.abandoned() => {}
        }
    }

    pub async fn end(self, StreamEnd { status, whole, last_piece, trailers }: StreamEnd) {
        let is_ours = last_piece.is_none() && trailers.is_none();
        let fits_in_head = whole.is_some() || (!status.is_ok() && (is_ours || self.protocol == Protocol::GrpcWeb));
        let unsent = lock(&self.unsent).take_if(|_| fits_in_head);
        if let Some(Unsent { slot, .. }) = unsent {
            let _ = slot.send(whole.map_or_else(|| status.to_response(self.protocol), |whole| whole.into_response()));
            return;
        }
        self.start();
        let last_piece = match self.protocol {
            Protocol::Grpc => return self.sender.finish(Some(trailers.unwrap_or_else(|| status.to_headers()))).await,
            // Only a missing trailer frame makes this client fail, so the reason can go nowhere but to the log.
            Protocol::GrpcWeb if self.is_go_client && !status.is_ok() => {
                warn!("a gRPC-web client's stream has failed: {}", status.message);
                Bytes::new()
            }
            Protocol::GrpcWeb => last_piece.unwrap_or_else(|| status.to_web_trailer()),
            Protocol::Rest if status.is_ok() => Bytes::new(),
            Protocol::Rest => last_piece.unwrap_or_else(|| self.framing.line(status.to_stream_error().as_bytes())),
        };
        match self.sender.send(last_piece).await {
            // Directly, the connection would have broken, and `curl` would have said so.
            Ok(()) if self.protocol == Protocol::Rest && !status.is_ok() && is_ours => self.sender.abort().await,
            Ok(()) => self.sender.finish(None).await,
            Err(_) => self.sender.abort().await,
        }
    }
}
