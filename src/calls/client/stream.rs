//! One stream from argocd-server, as a series of events.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Response, StatusCode, response::Parts};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::Attempt;
use crate::{
    argo::{Code, Protocol, Status},
    backend::{Connection, Undelivered, server_fault},
    base::{Body, Fault, body},
    calls::{Call, reply::Answer},
};

const ERROR_BODY_LIMIT: usize = 1 << 20;

pub enum StreamEvent {
    Head(Parts),
    Data(Bytes),
    End(StreamEnd),
    Lost(Fault),
}

/// How a stream ends, with the server's own words for it where there are any.
pub struct StreamEnd {
    pub status: Status,
    /// The server's whole reply, if it failed before its first message.
    pub whole: Option<Box<Answer>>,
    pub last_piece: Option<Bytes>,
    pub trailers: Option<HeaderMap>,
}

impl From<Status> for StreamEnd {
    fn from(status: Status) -> Self {
        Self { status, whole: None, last_piece: None, trailers: None }
    }
}

pub struct ServerStream {
    pub connection: Arc<dyn Connection>,
    protocol: Protocol,
    source: StreamSource,
}

enum StreamSource {
    Opening(BoxFuture<'static, Result<Response<Body>, StreamEvent>>),
    Open(Body),
}

impl ServerStream {
    pub(super) fn open(
        service: BoxCloneSyncService<Attempt, Response<Body>, Undelivered>,
        connection: Arc<dyn Connection>,
        call: Arc<Call>,
    ) -> Self {
        let (protocol, used) = (call.protocol, connection.clone());
        let opening = async move {
            let request = call.request().ok_or_else(|| StreamEvent::Lost(server_fault("the request broke off")))?;
            let response = service.oneshot(Attempt { connection: used.clone(), call, request }).await;
            let response = response.map_err(|failure| StreamEvent::Lost(failure.fault))?;
            if response.status() == StatusCode::OK && Status::from_headers(response.headers()).is_none() {
                return Ok(response);
            }
            let (head, content) = response.into_parts();
            let body = body::read(content, ERROR_BODY_LIMIT).await;
            let whole =
                Answer { head, body: body.map_err(|error| StreamEvent::Lost(used.explain(&*error)))?, trailers: None };
            let status = Status::from_headers(&whole.head.headers)
                .unwrap_or_else(|| Status::from_http(whole.head.status, &whole.body));
            Err(StreamEvent::End(StreamEnd { whole: Some(Box::new(whole)), ..status.into() }))
        };
        Self { connection, protocol, source: StreamSource::Opening(Box::pin(opening)) }
    }

    /// The stream is lost the moment that its connection is retired: argocd-server does not listen again while any
    /// stream is open. Cancel safe. Must not be called again after an `End` or a `Lost`.
    pub async fn next(&mut self) -> StreamEvent {
        let connection = self.connection.clone();
        tokio::select! {
            biased;
            fault = connection.lifecycle().retired() => StreamEvent::Lost(fault),
            event = self.read() => event,
        }
    }

    async fn read(&mut self) -> StreamEvent {
        let body = match &mut self.source {
            StreamSource::Open(body) => body,
            StreamSource::Opening(opening) => {
                return opening.await.map_or_else(std::convert::identity, |response| {
                    let (head, body) = response.into_parts();
                    self.source = StreamSource::Open(body);
                    StreamEvent::Head(head)
                });
            }
        };
        let ended = |trailers: Option<HeaderMap>| match trailers.as_ref().and_then(Status::from_headers) {
            Some(status) => StreamEvent::End(StreamEnd { trailers, ..status.into() }),
            None if self.protocol == Protocol::Rest => StreamEvent::End(Status::OK.into()),
            None => StreamEvent::End(
                Status::ours(Code::Unavailable, "argocd-server ended the stream with no status").into(),
            ),
        };
        match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(bytes))) => StreamEvent::Data(bytes),
            Some(Ok(Err(frame))) => ended(frame.into_trailers().ok()),
            Some(Err(error)) => StreamEvent::Lost(self.connection.explain(&*error)),
            None => ended(None),
        }
    }
}
