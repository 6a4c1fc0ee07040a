//! A request's body, kept so that it can be sent again.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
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
pub struct Upload(Form);

#[derive(Clone)]
enum Form {
    Whole(Bytes),
    /// Too large to wait for, or not meant to end before the reply begins. It is recorded while it is sent.
    Streamed(Arc<Mutex<Recording>>),
}

struct Recording {
    source: Body,
    chunks: Vec<Bytes>,
    share: Share,
    is_complete: bool,
    /// Past the limit, `chunks` is not added to, and what has gone by cannot be had again.
    is_overfull: bool,
    has_lost_bytes: bool,
    /// Only the newest reader may go on.
    readers: u64,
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
    pub fn whole(bytes: Bytes) -> Self {
        Self(Form::Whole(bytes))
    }

    /// With `wait`, reads as much of the body as may be kept before anything is sent.
    pub async fn receive(source: Body, wait: bool) -> Result<Self, BoxError> {
        if source.is_end_stream() {
            return Ok(Self::whole(Bytes::new()));
        }
        let share = REPLAY.share();
        let mut recording = Recording {
            source,
            chunks: Vec::new(),
            share,
            is_complete: false,
            is_overfull: false,
            has_lost_bytes: false,
            readers: 0,
        };
        while wait && !recording.is_overfull {
            let Some(frame) = timeout(stall_limit(), recording.source.frame()).await? else {
                let counted = BudgetedBytes { bytes: recording.chunks.concat(), _share: recording.share };
                return Ok(Self::whole(Bytes::from_owner(counted)));
            };
            if let Ok(chunk) = frame?.into_data() {
                recording.count(&chunk);
                recording.chunks.push(chunk);
            }
        }
        Ok(Self(Form::Streamed(Arc::new(Mutex::new(recording)))))
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Form::Whole(bytes) => Some(bytes),
            Form::Streamed(_) => None,
        }
    }

    /// The body from its start, unless more of it has been sent than was kept.
    pub fn replay(&self) -> Option<Payload> {
        match &self.0 {
            Form::Whole(bytes) => Some(Payload::Whole(bytes.clone())),
            Form::Streamed(shared) => {
                let mut recording = lock(shared);
                recording.readers += 1;
                let replay = Replay { recording: shared.clone(), reader: recording.readers, next: 0 };
                (!recording.has_lost_bytes).then(|| Payload::Stream(body::boxed(replay)))
            }
        }
    }
}

impl Recording {
    fn count(&mut self, chunk: &Bytes) {
        self.is_overfull |=
            self.share.bytes + chunk.len() > REPLAY_EACH || !self.share.grow(chunk.len(), REPLAY_GUARANTEED);
    }
}

struct Replay {
    recording: Arc<Mutex<Recording>>,
    reader: u64,
    next: usize,
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { recording, reader, next } = &mut *self;
        let mut recording = lock(recording);
        if recording.readers != *reader {
            return Poll::Ready(Some(Err("the request is being sent again".into())));
        }
        if let Some(chunk) = recording.chunks.get(*next) {
            *next += 1;
            return Poll::Ready(Some(Ok(Frame::data(chunk.clone()))));
        }
        if recording.is_complete {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut recording.source).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            None => recording.is_complete = true,
            Some(Ok(Some(chunk))) => {
                recording.count(chunk);
                if recording.is_overfull {
                    let held = recording.share.bytes;
                    recording.share.shrink(held);
                    (recording.chunks, recording.has_lost_bytes) = (Vec::new(), true);
                } else {
                    recording.chunks.push(chunk.clone());
                    *next += 1;
                }
            }
            Some(Ok(None)) => {}
            Some(Err(_)) => recording.has_lost_bytes = true,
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
