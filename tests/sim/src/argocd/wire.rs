//! How argocd-server writes replies, errors and stream events in each protocol.

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Response};
use http_body::Frame;
use serde_json::json;

use crate::{
    Body, full,
    messages::{Failure, Message, frame},
    streamed,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Wire {
    Grpc,
    Web,
    Json,
    Events,
}

pub fn status(code: i64, message: &str) -> HeaderMap {
    [("grpc-status", code.to_string()), ("grpc-message", message.into())]
        .into_iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}

impl Wire {
    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Events)
    }

    pub fn event(self, event: &impl Message) -> Frame<Bytes> {
        Frame::data(match self {
            Self::Json => format!("{}\n", json!({ "result": event })).into(),
            Self::Events => format!("data: {} \n\n\n", json!({ "result": event })).into(),
            _ => frame(0, &event.encode_to_vec()),
        })
    }

    pub fn decode<T: Message>(self, body: &[u8]) -> T {
        if self.is_json() { serde_json::from_slice(body).unwrap() } else { T::decode(&body[5..]).unwrap() }
    }

    pub fn response(self, body: Body) -> Response<Body> {
        let kind = match self {
            Self::Grpc => "application/grpc",
            Self::Web => "application/grpc-web+proto",
            Self::Json => "application/json",
            Self::Events => "text/event-stream",
        };
        Response::builder().header("content-type", kind).body(body).unwrap()
    }

    pub fn reply(self, message: &impl Message) -> Response<Body> {
        let framed: Bytes = frame(0, &message.encode_to_vec());
        self.response(match self {
            Self::Grpc => streamed(stream::iter([Frame::data(framed), Frame::trailers(status(0, ""))])),
            Self::Web => streamed(stream::iter([framed, frame(0x80, b"grpc-status: 0\r\n")].map(Frame::data))),
            _ => full(serde_json::to_vec(message).unwrap()),
        })
    }

    pub fn failure(self, Failure { code, message }: &Failure) -> Response<Body> {
        let mut response = self.response(full(""));
        if matches!(self, Self::Grpc | Self::Web) {
            response.headers_mut().extend(status(*code, message));
        } else {
            *response.body_mut() = full(json!({ "error": message, "code": code, "message": message }).to_string());
            *response.status_mut() = match *code {
                Failure::PERMISSION_DENIED => http::StatusCode::FORBIDDEN,
                Failure::UNAUTHENTICATED => http::StatusCode::UNAUTHORIZED,
                Failure::NOT_FOUND => http::StatusCode::NOT_FOUND,
                _ => http::StatusCode::BAD_REQUEST,
            };
        }
        response
    }
}
