//! A request's body, kept so that it can be sent again.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::{Budget, Share, stall_limit};
use crate::{
    backend::Payload,
    base::{Body, BoxError, body, lock},
};

static REPLAY: Budget = Budget::new(64 << 20);
const REPLAY_EACH: usize = 16 << 20;
const REPLAY_GUARANTEED: usize = 16 << 10;

#[derive(Clone)]
pub enum Upload {
    Whole(Bytes),
    /// Too large to wait for, or not meant to end before the reply begins. It is recorded while it is sent.
    Streamed(Arc<Mutex<Recording>>),
}

impl Default for Upload {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

pub struct Recording {
    /// Absent once it has ended.
    source: Option<Body>,
    chunks: Vec<Bytes>,
    share: Share,
    kept: Kept,
    /// Only the newest reader may go on.
    readers: u64,
}

#[derive(PartialEq)]
enum Kept {
    All,
    /// The limit is reached, so the next chunk will be lost.
    AllSoFar,
    /// What has gone by cannot be had again.
    Nothing,
}

/// Counts against the budget for as long as the bytes live.
struct BudgetedBytes {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for BudgetedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Upload {
    /// With `wait`, reads as much of the body as may be kept before anything is sent.
    pub async fn receive(mut source: Body, wait: bool) -> Result<Self, BoxError> {
        if source.is_end_stream() {
            return Ok(Self::default());
        }
        let mut recording =
            Recording { source: None, chunks: Vec::new(), share: REPLAY.share(), kept: Kept::All, readers: 0 };
        while wait && recording.kept == Kept::All {
            let Some(frame) = timeout(stall_limit(), source.frame()).await? else {
                let counted = BudgetedBytes { bytes: recording.chunks.concat(), _share: recording.share };
                return Ok(Self::Whole(Bytes::from_owner(counted)));
            };
            if let Ok(chunk) = frame?.into_data() {
                if !recording.make_room(&chunk) {
                    recording.kept = Kept::AllSoFar;
                }
                recording.chunks.push(chunk);
            }
        }
        recording.source = Some(source);
        Ok(Self::Streamed(Arc::new(Mutex::new(recording))))
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        if let Self::Whole(bytes) = self { Some(bytes) } else { None }
    }

    /// The body from its start, unless more of it has been sent than was kept.
    pub fn replay(&self) -> Option<Payload> {
        let shared = match self {
            Self::Whole(bytes) => return Some(Payload::Whole(bytes.clone())),
            Self::Streamed(shared) => shared.clone(),
        };
        let reader = lock(&shared).new_reader()?;
        let mut next = 0;
        let frames = stream::poll_fn(move |cx| lock(&shared).poll_frame(reader, &mut next, cx));
        Some(Payload::Stream(body::from_frames(frames)))
    }
}

impl Recording {
    fn make_room(&mut self, chunk: &Bytes) -> bool {
        self.share.bytes + chunk.len() <= REPLAY_EACH && self.share.grow(chunk.len(), REPLAY_GUARANTEED)
    }

    fn new_reader(&mut self) -> Option<u64> {
        self.readers += 1;
        (self.kept != Kept::Nothing).then_some(self.readers)
    }

    /// `next` is this reader's place among the chunks.
    fn poll_frame(&mut self, reader: u64, next: &mut usize, cx: &mut Context<'_>) -> Poll<Option<body::NextFrame>> {
        if self.readers != reader {
            return Poll::Ready(Some(Err("the request is being sent again".into())));
        }
        if let Some(chunk) = self.chunks.get(*next) {
            *next += 1;
            return Poll::Ready(Some(Ok(Frame::data(chunk.clone()))));
        }
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(source).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            None => self.source = None,
            Some(Ok(None)) => {}
            Some(Ok(Some(chunk))) if self.kept == Kept::All && self.make_room(chunk) => {
                self.chunks.push(chunk.clone());
                *next += 1;
            }
            Some(_) => {
                self.share.shrink(self.share.bytes);
                self.chunks = Vec::new();
                self.kept = Kept::Nothing;
            }
        }
        Poll::Ready(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(mebibytes: u8) -> Body {
        body::from_frames(futures_util::stream::iter(
            (0..mebibytes).map(|fill| Ok(Frame::data(vec![fill; 1 << 20].into()))),
        ))
    }

    fn stream(upload: &Upload) -> Option<Body> {
        upload.replay().map(Payload::into_body)
    }

    #[tokio::test]
    async fn a_body_cut_off_half_way_is_sent_again_from_its_start() {
        let upload = Upload::receive(source(3), false).await.unwrap();
        let mut first = stream(&upload).unwrap();
        first.frame().await.unwrap().unwrap();
        let second = body::read(stream(&upload).unwrap(), usize::MAX).await.unwrap();
        assert!(second == body::read(source(3), usize::MAX).await.unwrap());
        assert!(first.frame().await.unwrap().is_err());
    }

    #[tokio::test]
    async fn a_body_past_the_limit_is_sent_whole_but_only_once() {
        let upload = Upload::receive(source(20), true).await.unwrap();
        assert!(stream(&upload).is_some(), "nothing has gone by yet");
        let sent = body::read(stream(&upload).unwrap(), usize::MAX).await.unwrap();
        assert!(sent == body::read(source(20), usize::MAX).await.unwrap());
        assert!(stream(&upload).is_none());
    }
}
