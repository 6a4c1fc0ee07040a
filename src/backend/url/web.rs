//! Carries a gRPC call over gRPC-web, which differs only in its content type and in sending trailers as a last frame.

use bytes::{Buf, Bytes};
use futures_util::stream;
use http::{HeaderMap, Response, header};
use http_body::Frame;
use http_body_util::BodyExt;

use crate::{
    argo::{
        Protocol, Status,
        framing::{self, GRPC_HEADER, WEB_TRAILER},
    },
    base::{Body, BoxError, body},
};

const TRAILER_LIMIT: usize = 1 << 20;
const CUT_SHORT: &str = "the reply ended before its status";

pub fn adapt_request(headers: &mut HeaderMap) {
    headers.insert(header::CONTENT_TYPE, Protocol::GrpcWeb.content_type());
    headers.remove(header::TE);
}

pub fn to_grpc(response: Response<Body>) -> Response<Body> {
    let (mut head, source) = response.into_parts();
    head.headers.insert(header::CONTENT_TYPE, Protocol::Grpc.content_type());
    for name in [header::CONTENT_LENGTH, header::TRAILER, header::ACCESS_CONTROL_EXPOSE_HEADERS] {
        head.headers.remove(name);
    }
    if Status::from_headers(&head.headers).is_some() {
        finish(source);
        return Response::from_parts(head, body::empty());
    }
    let reply = WebReply { source, unread: Bytes::new(), left_of_message: 0 };
    let frames = stream::try_unfold(Some(reply), |reply| async move {
        let Some(mut reply) = reply else { return Ok(None) };
        let frame = reply.next().await?;
        let goes_on = frame.is_data();
        Ok(Some((frame, goes_on.then_some(reply))))
    });
    Response::from_parts(head, body::from_frames(frames))
}

/// Only a reply that has been read to its end gives its connection back.
fn finish(rest: Body) {
    tokio::spawn(tokio::time::timeout(super::probes::SILENCE, body::read(rest, TRAILER_LIMIT)));
}

struct WebReply {
    source: Body,
    unread: Bytes,
    /// A message passes as it comes, however large it is.
    left_of_message: usize,
}

impl WebReply {
    async fn next(&mut self) -> Result<Frame<Bytes>, BoxError> {
        loop {
            if self.left_of_message == 0
                && let Some(length) = framing::frame_length(&self.unread)
            {
                if self.unread[0] & WEB_TRAILER == 0 {
                    self.left_of_message = length;
                } else if length > TRAILER_LIMIT {
                    return Err("the reply's trailers are larger than 1 MiB".into());
                } else if let Some(payload) = self.unread.get(GRPC_HEADER..length) {
                    let trailers = framing::web_trailers(payload);
                    finish(std::mem::replace(&mut self.source, body::empty()));
                    return Status::from_headers(&trailers).map(|_| Frame::trailers(trailers)).ok_or(CUT_SHORT.into());
                }
            }
            if self.left_of_message > 0 && self.unread.has_remaining() {
                let piece = self.unread.split_to(self.left_of_message.min(self.unread.len()));
                self.left_of_message -= piece.len();
                return Ok(Frame::data(piece));
            }
            let more = self.source.frame().await.ok_or(CUT_SHORT)??.into_data().unwrap_or_default();
            self.unread = if self.unread.is_empty() { more } else { [&self.unread[..], &more].concat().into() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::argo::Code;

    async fn translated(wire: &[u8], piece: usize) -> Result<(Bytes, Option<HeaderMap>), BoxError> {
        let pieces: Vec<_> = wire.chunks(piece).map(|it| Ok(Frame::data(Bytes::copy_from_slice(it)))).collect();
        body::read_with_trailers(to_grpc(Response::new(body::from_frames(stream::iter(pieces)))).into_body(), 999).await
    }

    #[tokio::test]
    async fn a_reply_is_the_same_however_it_is_split_and_one_that_is_cut_short_is_an_error() {
        let messages =
            [framing::grpc_frame(b"\x80one"), framing::grpc_frame(b""), framing::grpc_frame(b"two")].concat();
        let status = Status::new(Code::Aborted, "100% late");
        let wire = [&messages[..], &status.to_web_trailer()].concat();
        for piece in 1..=wire.len() {
            let (data, trailers) = translated(&wire, piece).await.unwrap();
            assert_eq!((&data[..], Status::from_headers(&trailers.unwrap())), (&messages[..], Some(status.clone())));
            assert!(translated(&wire[..piece - 1], 7).await.is_err(), "{piece}");
        }
    }
}
