//! The client's end of a resumable stream, in whichever of the four framings it asked for.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Mutex,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header, response::Parts};
use tokio::sync::oneshot;

use super::objects;
use crate::{
    argo::{
        Code, Doc, Encoding, Protocol, Status,
        framing::{Framing, RESULT},
        selection::Selection,
    },
    base::{Body, lock},
    calls::{
        Call,
        buffer::{Outlet, Spool, outlet},
        reply::Answer,
    },
};

/// How a stream ends, with the server's own words for it where there are any.
pub struct Ending {
    pub status: Status,
    /// The server's whole reply, if it failed before its first message.
    pub whole: Option<Box<Answer>>,
    pub last_piece: Option<Bytes>,
    pub trailers: Option<HeaderMap>,
}

impl Ending {
    pub fn ours(status: Status) -> Self {
        Self { status, whole: None, last_piece: None, trailers: None }
    }
}

pub struct Sink {
    protocol: Protocol,
    framing: Framing,
    outlet: Outlet,
    unsent: Mutex<Option<Unsent>>,
    selection: Option<(Selection, Mutex<Shown>)>,
}

/// The response, until there is something to send with it.
struct Unsent {
    slot: oneshot::Sender<Response<Body>>,
    head: Option<Parts>,
    body: Body,
}

/// argocd-server leaves out an event whose selected fields are those of the last one for that object. It cannot do
/// that for fields that we added, so we do.
#[derive(Default)]
struct Shown {
    hasher: RandomState,
    last_by_object: HashMap<u64, u64>,
}

impl Sink {
    /// Widens the call's `fields` so that `needed` arrives too.
    pub fn new(call: &mut Call, needed: &[String]) -> (Self, oneshot::Receiver<Response<Body>>) {
        let selection = call
            .parameter("fields")
            .filter(|_| call.protocol == Protocol::Rest)
            .and_then(|fields| Selection::parse(&fields));
        if let Some(selection) = &selection {
            call.set_parameter("fields", &selection.widened(needed));
        }
        let ((slot, response), (outlet, body)) = (oneshot::channel(), outlet(Spool::default()));
        let sink = Self {
            protocol: call.protocol,
            framing: Framing::of(call.protocol, &call.headers),
            outlet,
            unsent: Mutex::new(Some(Unsent { slot, head: None, body })),
            selection: selection.map(|selection| (selection, Mutex::default())),
        };
        (sink, response)
    }

    pub fn offer_head(&self, head: Parts) {
        if let Some(unsent) = lock(&self.unsent).as_mut() {
            unsent.head = Some(head);
        }
    }

    /// Sends a message as it arrived, if it did arrive and no fields have to be taken out of it.
    pub fn send(&self, message: &Doc, raw: Option<Bytes>) -> Result<(), Ending> {
        let Some((selection, shown)) = &self.selection else {
            return self.send_raw(raw.unwrap_or_else(|| self.framing.message(message)));
        };
        let line = selection.apply(&Doc::empty(Encoding::Json).with(RESULT, message));
        if let Some((object, is_deletion)) = objects::subject(message) {
            let mut shown = lock(shown);
            let (object, content) = (shown.hasher.hash_one(object), shown.hasher.hash_one(&line));
            if is_deletion {
                shown.last_by_object.remove(&object);
            } else if shown.last_by_object.insert(object, content) == Some(content) {
                return Ok(());
            }
        }
        self.send_raw(self.framing.line(&line.bytes))
    }

    pub fn send_own(&self, messages: &[Doc]) -> Result<(), Ending> {
        messages.iter().try_for_each(|message| self.send(message, None))
    }

    pub fn send_raw(&self, bytes: Bytes) -> Result<(), Ending> {
        self.start();
        self.outlet.send(bytes).map_err(|error| Ending::ours(Status::ours(Code::Aborted, error)))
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
            () = left_before_the_head => {}
            () = self.outlet.abandoned() => {}
        }
    }

    pub async fn end(self, Ending { status, whole, last_piece, trailers }: Ending) {
        let is_whole = whole.is_some() || (!status.is_ok() && last_piece.is_none() && trailers.is_none());
        let unsent = lock(&self.unsent).take_if(|_| is_whole);
        if let Some(Unsent { slot, .. }) = unsent {
            let _ = slot.send(whole.map_or_else(|| status.to_response(self.protocol), |whole| whole.into_response()));
            return;
        }
        self.start();
        let last_piece = last_piece.or_else(|| match self.protocol {
            Protocol::GrpcWeb => Some(status.to_web_trailer()),
            Protocol::Rest if !status.is_ok() => Some(self.framing.line(status.to_stream_error().as_bytes())),
            _ => None,
        });
        if last_piece.is_none_or(|piece| self.outlet.send(piece).is_ok()) {
            let trailers = (self.protocol == Protocol::Grpc).then(|| trailers.unwrap_or_else(|| status.to_headers()));
            self.outlet.finish(trailers).await;
        }
    }
}
