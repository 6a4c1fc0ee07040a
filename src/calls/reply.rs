//! A reply on its way back: withheld from the client until it is safe to pass on, or read whole by us.

use std::{future::poll_fn, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, header::CONTENT_TYPE, response::Parts};
use http_body::Frame;
use http_body_util::BodyExt;

use super::buffer::{Spool, body_channel};
use crate::{
    argo::{Code, Doc, Encoding, Protocol, Status, framing, unary},
    backend::{Connection, Undelivered},
    base::{Body, Fault, body},
};

/// A whole reply up to this size goes to the client with no task to watch over it.
const SMALL: usize = 64 << 10;
/// A larger error is not one of a server that is shutting down.
const ERROR_LIMIT: usize = 16 << 10;

/// As much of a reply as has been read so far.
pub struct Reply {
    pub head: Parts,
    pub connection: Arc<dyn Connection>,
    pub(super) spool: Spool,
    trailers: Option<HeaderMap>,
    /// What has not been read yet.
    pub(super) rest: Option<Body>,
}

impl Reply {
    pub fn new(response: Response<Body>, connection: Arc<dyn Connection>) -> Self {
        let (head, rest) = response.into_parts();
        Self { head, connection, spool: Spool::default(), trailers: None, rest: Some(rest) }
    }

    pub fn is_event_stream(&self) -> bool {
        self.head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream")
    }

    /// Reads until the end, or until `limit` bytes are waiting. Cancel safe.
    pub async fn read(&mut self, limit: usize) -> Result<(), Undelivered> {
        loop {
            poll_fn(|cx| self.spool.poll_flush(cx)).await.map_err(|error| Undelivered::lost(no_room(&error)))?;
            let Some(rest) = self.rest.as_mut().filter(|_| self.spool.size() < limit) else { return Ok(()) };
            let frame = rest.frame().await.transpose();
            match frame.map_err(|error| Undelivered::lost(self.connection.explain(&*error)))?.map(Frame::into_data) {
                Some(Ok(bytes)) => self.spool.push(bytes).map_err(|error| Undelivered::lost(no_room(&error)))?,
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.rest = None,
            }
        }
    }

    /// The outcome of a whole reply, where it is not plainly success. Its absence in gRPC is a reply cut short.
    pub fn failure(&mut self, protocol: Protocol) -> Option<Status> {
        let in_headers = Status::from_reply(&self.head.headers, self.trailers.as_ref());
        let status = match protocol {
            // Going by the HTTP status, since the body may be compressed. 408 is the gateway's word for Cancelled.
            Protocol::Rest => {
                let code = match self.head.status.as_u16() {
                    408 | 499 => Code::Cancelled,
                    503 => Code::Unavailable,
                    500 => Code::Unknown,
                    _ => return None,
                };
                Some(Status { code, ..Status::from_json(&Doc::new(Encoding::Json, self.error_body()?)) })
            }
            _ if in_headers.is_some() || self.head.status != StatusCode::OK => in_headers,
            Protocol::GrpcWeb if !self.spool.is_empty() => None,
            _ => Some(Status::new(Code::Unavailable, "its reply had no status")),
        };
        status.filter(|status| !status.is_ok())
    }

    /// Argo CD's refusal, as far as the reply has been read. It is left as it is.
    pub fn refusal(&mut self) -> Option<Status> {
        if !(self.head.status.is_client_error() || self.head.status.is_server_error()) {
            return Status::from_reply(&self.head.headers, self.trailers.as_ref()).filter(|status| !status.is_ok());
        }
        let plain = self.error_body().and_then(|bytes| body::plain(&self.head, bytes));
        Some(Status::from_http(self.head.status, &plain.unwrap_or_default()))
    }

    /// A copy of the body, if that is whole and small.
    fn error_body(&mut self) -> Option<Bytes> {
        if self.rest.is_some() {
            return None;
        }
        let bytes = self.spool.take_small(ERROR_LIMIT)?;
        self.spool.push(bytes.clone()).ok()?;
        Some(bytes)
    }

    /// For a reply that has been read to its end.
    pub async fn into_answer(mut self) -> Result<Answer, Undelivered> {
        let body = self.spool.take_all().await.map_err(|error| Undelivered::lost(no_room(&error)))?;
        Ok(Answer { head: self.head, body, trailers: self.trailers })
    }

    /// For a reply that has been read to its end.
    pub fn into_response(mut self) -> Response<Body> {
        if let Some(body) = self.spool.take_small(SMALL) {
            return Answer { head: self.head, body, trailers: self.trailers }.into_response();
        }
        let (sender, body) = body_channel(self.spool);
        tokio::spawn(sender.finish(self.trailers));
        Response::from_parts(self.head, body)
    }
}

pub fn no_room(error: &std::io::Error) -> Fault {
    Fault::config("argocd-server's reply was lost on our side", error)
}

/// A whole reply, in memory.
#[derive(Clone)]
pub struct Answer {
    pub head: Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Answer {
    /// What argocd-server would have sent with this message.
    pub fn success(protocol: Protocol, message: &Doc) -> Self {
        let (mut head, ()) = Response::new(()).into_parts();
        head.headers.insert(CONTENT_TYPE, protocol.content_type());
        let (body, trailers) = match protocol {
            Protocol::Rest => (message.bytes.clone(), None),
            Protocol::Grpc => (framing::grpc_frame(&message.bytes), Some(Status::OK.to_headers())),
            Protocol::GrpcWeb => {
                ([framing::grpc_frame(&message.bytes), Status::OK.to_web_trailer()].concat().into(), None)
            }
        };
        Self { head, body, trailers }
    }

    /// The reply's one message, or else why there is none.
    pub fn message(&self, protocol: Protocol) -> Result<Doc, Status> {
        if protocol == Protocol::Rest {
            return match self.head.status {
                StatusCode::OK => Ok(Doc::new(Encoding::Json, self.body.clone())),
                status => Err(Status::from_http(status, &self.body)),
            };
        }
        unary::message(&self.head, &self.body, self.trailers.as_ref())
    }

    pub fn into_response(self) -> Response<Body> {
        // With nothing at all to follow, the headers must end the stream: that is how gRPC spells a plain error.
        if self.body.is_empty() && self.trailers.is_none() {
            return Response::from_parts(self.head, body::empty());
        }
        let frames = [(!self.body.is_empty()).then(|| Frame::data(self.body)), self.trailers.map(Frame::trailers)];
        let frames = futures_util::stream::iter(frames.into_iter().flatten().map(Ok));
        Response::from_parts(self.head, body::from_frames(frames))
    }
}
