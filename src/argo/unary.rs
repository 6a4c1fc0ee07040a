//! gRPC calls with one request and one reply: those that we make in our own name, and how to read any.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header, response::Parts};

use super::{
    Code, Doc, Key, Protocol, Status,
    framing::{Content, grpc_pieces},
};

/// Unlike an HTTP/2 ping, which argocd-server punishes, this may be asked as often as needed. It needs no token.
pub const VERSION: (&str, Key) = ("/version.VersionService/Version", Key(1, "Version"));
/// The `url` in `argocd-cm`. It needs no token either.
pub const PUBLIC_URL: (&str, Key) = ("/cluster.SettingsService/Get", Key(1, "url"));

/// The headers of a request that has this metadata.
pub fn headers(mut metadata: HeaderMap) -> HeaderMap {
    metadata.insert(header::CONTENT_TYPE, Protocol::Grpc.content_type());
    metadata.insert(header::TE, HeaderValue::from_static("trailers"));
    metadata
}

/// The one message of a whole gRPC or gRPC-web reply, or else why there is none.
pub fn message(head: &Parts, body: &Bytes, trailers: Option<&HeaderMap>) -> Result<Doc, Status> {
    let mut status = Status::from_reply(&head.headers, trailers);
    let mut message = None;
    for piece in grpc_pieces(body.clone()) {
        match piece.content {
            Content::Message(doc) => message = Some(doc),
            Content::End(end) => status = Some(end),
            Content::Other => {}
        }
    }
    match (status, message) {
        (Some(status), _) if !status.is_ok() => Err(status),
        (Some(_), Some(message)) => Ok(message),
        _ => Err(Status::ours(Code::Internal, format!("argocd-server answered {} with no message", head.status))),
    }
}
