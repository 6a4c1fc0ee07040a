//! How argocd-server compresses a reply when it is asked to.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream};

use crate::{Body, boxed, messages::frame, streamed};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// REST is one gzip stream, flushed after each message. In gRPC each message is compressed by itself.
pub fn as_asked(request: &HeaderMap, path: &str, response: Response<Body>) -> Response<Body> {
    let has = |name, part| request.get(name).is_some_and(|value| value.to_str().unwrap().contains(part));
    let (mut head, body) = response.into_parts();
    let body = if has("grpc-encoding", "gzip") && !head.headers.contains_key("grpc-status") {
        head.headers.insert("grpc-encoding", "gzip".parse().unwrap());
        boxed(body.map_frame(|piece| {
            piece.map_data(|bytes| if bytes[0] == 0 { frame(1, &gzip(&bytes[5..])) } else { bytes })
        }))
    } else if has("accept-encoding", "gzip") && !has("accept", "text/event-stream") && path.contains("/api/") {
        head.headers.insert("content-encoding", "gzip".parse().unwrap());
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let pieces = BodyStream::new(body).map(|piece| piece.unwrap().into_data().ok()).chain(stream::iter([None]));
        streamed(pieces.map(move |piece| {
            match piece {
                Some(bytes) => encoder.write_all(&bytes).and_then(|()| encoder.flush()).unwrap(),
                None => encoder.try_finish().unwrap(),
            }
            Frame::data(std::mem::take(encoder.get_mut()).into())
        }))
    } else {
        body
    };
    Response::from_parts(head, body)
}
