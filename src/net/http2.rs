//! What our HTTP/2 clients share. They use `h2` without hyper, which would hide both GOAWAY and the proof that a
//! stream was never processed.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, client::SendRequest};
use http_body::Frame;

use crate::base::Task;

/// Why the connection takes no new streams, if so. h2 has no event for GOAWAY; it only begins to refuse them.
pub fn refusal(sender: &mut SendRequest<Bytes>) -> Option<h2::Error> {
    match sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Err(error)) => Some(error),
        _ => None,
    }
}

/// h2 fails a stream with the GOAWAY itself only if its id is above the last one that was processed.
pub fn was_not_processed(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

/// A reply's body. It keeps the request's upload going for as long as it lives.
pub struct Download {
    stream: RecvStream,
    _uploading: Option<Task<Result<(), h2::Error>>>,
}

impl Download {
    pub fn new(stream: RecvStream, uploading: Option<Task<Result<(), h2::Error>>>) -> Self {
        Self { stream, _uploading: uploading }
    }
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.stream.poll_data(cx)).transpose()? else {
            return self.stream.poll_trailers(cx).map(|trailers| Some(trailers.transpose()?.map(Frame::trailers)));
        };
        let _ = self.stream.flow_control().release_capacity(data.len());
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}
