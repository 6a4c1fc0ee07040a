//! One stream from argocd-server, as a series of events.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Response, StatusCode, response::Parts};
use http_body::Frame;
use http_body_util::BodyExt;

use super::sink::Ending;
use crate::{
    argo::{Code, Protocol, Status},
    base::{Body, body},
    calls::{Call, Calls, reply::Answer},
    pool::Link,
};

const ERROR_BODY_LIMIT: usize = 1 << 20;

pub enum Event {
    Head(Parts),
    Data(Bytes),
    End(Ending),
    Lost(Status),
}

pub struct Upstream<'a> {
    link: &'a Link,
    protocol: Protocol,
    state: State<'a>,
}

enum State<'a> {
    Opening(BoxFuture<'a, Result<Response<Body>, Event>>),
    Open(Body),
}

impl<'a> Upstream<'a> {
    pub fn open(calls: &'a Calls, link: &'a Link, call: &'a Call) -> Self {
        let lost = |fault| Event::Lost(Status::undelivered(&fault));
        let opening = async move {
            let Some(request) = call.request() else { return std::future::pending().await };
            let response = calls.exchange(link, call, request).await.map_err(|failure| lost(failure.fault))?;
            if response.status() == StatusCode::OK && Status::from_headers(response.headers()).is_none() {
                return Ok(response);
            }
            let (head, content) = response.into_parts();
            let body = body::read(content, ERROR_BODY_LIMIT).await.map_err(|error| lost(link.explain(&*error)))?;
            let whole = Answer { head, body, trailers: None };
            let status =
                Status::from_headers(&whole.head.headers).or(whole.message(call.protocol).err()).unwrap_or(Status::OK);
            Err(Event::End(Ending { whole: Some(Box::new(whole)), ..Ending::ours(status) }))
        };
        Self { link, protocol: call.protocol, state: State::Opening(Box::pin(opening)) }
    }

    /// Cancel safe. Must not be called again after an `End` or a `Lost`.
    pub async fn next(&mut self) -> Event {
        let body = match &mut self.state {
            State::Open(body) => body,
            State::Opening(opening) => {
                return opening.await.map_or_else(std::convert::identity, |response| {
                    let (head, body) = response.into_parts();
                    self.state = State::Open(body);
                    Event::Head(head)
                });
            }
        };
        let ended = |trailers: Option<HeaderMap>| match trailers.as_ref().and_then(Status::from_headers) {
            Some(status) => Event::End(Ending { trailers, ..Ending::ours(status) }),
            None if self.protocol == Protocol::Rest => Event::End(Ending::ours(Status::OK)),
            None => Event::Lost(Status::ours(Code::Unavailable, "argocd-server ended the stream with no status")),
        };
        match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(bytes))) => Event::Data(bytes),
            Some(Ok(Err(frame))) => ended(frame.into_trailers().ok()),
            Some(Err(error)) => Event::Lost(Status::undelivered(&self.link.explain(&*error))),
            None => ended(None),
        }
    }
}
