//! The one HTTP body type.

use std::io::Read;

use bytes::Bytes;
use flate2::read::GzDecoder;
use http::{HeaderMap, Request, Response, header::CONTENT_ENCODING, response::Parts};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper_util::rt::TokioIo;

use super::BoxIo;

/// More than Kubernetes stores for one object.
const INFLATED_LIMIT: u64 = 8 << 20;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type NextFrame = Result<Frame<Bytes>, BoxError>;

pub fn boxed<B>(body: B) -> Body
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    body.map_err(Into::into).boxed_unsync()
}

pub fn empty() -> Body {
    boxed(Empty::new())
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

pub fn from_frames(frames: impl futures_util::Stream<Item = NextFrame> + Send + 'static) -> Body {
    StreamBody::new(frames).boxed_unsync()
}

/// The same body, which keeps `guard` until it is dropped.
pub fn holding(body: Body, guard: impl Send + 'static) -> Body {
    // Of the adapters, only `map_err` passes on both the body's size and its end.
    let keep = move |error| {
        let _guard = &guard;
        error
    };
    body.map_err(keep).boxed_unsync()
}

/// Reads a whole body of at most `limit` bytes.
pub async fn read(body: Body, limit: usize) -> Result<Bytes, BoxError> {
    Ok(read_with_trailers(body, limit).await?.0)
}

pub async fn read_with_trailers(mut body: Body, limit: usize) -> Result<(Bytes, Option<HeaderMap>), BoxError> {
    let mut whole = Vec::new();
    let mut trailers = None;
    while let Some(frame) = body.frame().await {
        match frame?.into_data() {
            Ok(bytes) => whole.extend_from_slice(&bytes),
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
        if whole.len() > limit {
            return Err(format!("the body is larger than {limit} bytes").into());
        }
    }
    Ok((whole.into(), trailers))
}

/// A whole body, without the compression that its client asked for.
pub fn plain(head: &Parts, body: Bytes) -> Option<Bytes> {
    let Some(encoding) = head.headers.get(CONTENT_ENCODING) else { return Some(body) };
    let mut inflated = Vec::new();
    let read = GzDecoder::new(&*body).take(INFLATED_LIMIT).read_to_end(&mut inflated);
    (encoding == "gzip" && read.is_ok()).then(|| inflated.into())
}

/// Sends one HTTP/1.1 request over a connection of its own, and reads the whole reply.
pub async fn fetch(io: BoxIo, request: Request<Body>, limit: usize) -> Result<Response<Bytes>, BoxError> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    let _connection = super::spawn(connection);
    let (head, content) = sender.send_request(request).await?.into_parts();
    Ok(Response::from_parts(head, read(boxed(content), limit).await?))
}
