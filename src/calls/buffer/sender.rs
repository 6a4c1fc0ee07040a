//! A response body that is filled at the server's pace and read at the client's.

use std::{
    future::poll_fn,
    io,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body::Frame;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{Spool, stall_limit};
use crate::base::{Body, body, lock};

/// hyper drops what it has not written when a body fails, and does not tell when it has written it.
const WRITE_OUT: Duration = Duration::from_millis(50);

struct Pipe {
    spool: Spool,
    /// What follows the spooled bytes, once that is known.
    ending: Option<Result<Option<HeaderMap>, &'static str>>,
    reader: Option<Waker>,
    progress_at: Instant,
    /// Dropped as soon as the reader has emptied the spool.
    until_read: Option<oneshot::Sender<()>>,
}

/// The filling end. Dropping it without [`BodySender::finish`] breaks the body off.
pub struct BodySender {
    pipe: Arc<Mutex<Pipe>>,
    reader_gone: CancellationToken,
}

pub fn body_channel(spool: Spool) -> (BodySender, Body) {
    let pipe = Pipe { spool, ending: None, reader: None, progress_at: Instant::now(), until_read: None };
    let pipe = Arc::new(Mutex::new(pipe));
    let sender = BodySender { pipe: pipe.clone(), reader_gone: CancellationToken::new() };
    let on_drop = sender.reader_gone.clone().drop_guard();
    let frames = stream::poll_fn(move |cx| {
        let _on_drop = &on_drop;
        lock(&pipe).poll_frame(cx)
    });
    (sender, body::from_frames(frames))
}

impl BodySender {
    /// Waits only for the disk, never for the client.
    pub async fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.change(|pipe| {
            if pipe.spool.is_empty() {
                pipe.progress_at = Instant::now();
            }
            pipe.spool.push(bytes)
        })?;
        self.flush().await
    }

    /// Finishes a write to disk that was begun. The reader cannot get past it until then.
    pub async fn flush(&self) -> io::Result<()> {
        poll_fn(|cx| self.change(|pipe| pipe.spool.poll_flush(cx))).await
    }

    /// Ends the body, then stays until the client has read it or stalled.
    pub async fn finish(self, trailers: Option<HeaderMap>) {
        // After a failed write the bytes are still in memory.
        let _ = self.flush().await;
        self.change(|pipe| pipe.ending = Some(Ok(trailers)));
        self.abandoned().await;
    }

    /// Breaks the body off once the client has had all of it, so that it gets both the last words and an error.
    pub async fn abort(self) {
        let taken = async {
            let _ = self.flush().await;
            let (until_read, read) = oneshot::channel();
            self.change(|pipe| pipe.until_read = (!pipe.spool.is_empty()).then_some(until_read));
            let _ = read.await;
            sleep(WRITE_OUT).await;
        };
        tokio::select! {
            biased;
            () = taken => {}
            () = self.abandoned() => {}
        }
    }

    /// Returns when the client has left, or has read nothing for too long, in which case its bytes are dropped.
    /// Cancel safe.
    pub async fn abandoned(&self) {
        loop {
            let waiting_since = self.waiting_since();
            if waiting_since.is_some_and(|since| since.elapsed() >= stall_limit()) {
                tracing::warn!("a client stopped reading its reply, which has been dropped");
                return self.change(|pipe| pipe.break_off("it was not read"));
            }
            let check_at = waiting_since.unwrap_or_else(Instant::now) + stall_limit();
            if self.reader_gone.run_until_cancelled(sleep_until(check_at)).await.is_none() {
                return;
            }
        }
    }

    fn waiting_since(&self) -> Option<Instant> {
        let pipe = lock(&self.pipe);
        (!pipe.spool.is_empty()).then_some(pipe.progress_at)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Pipe) -> T) -> T {
        let mut pipe = lock(&self.pipe);
        let result = change(&mut pipe);
        if let Some(reader) = pipe.reader.take() {
            reader.wake();
        }
        result
    }
}

impl Drop for BodySender {
    fn drop(&mut self) {
        if lock(&self.pipe).ending.is_none() {
            self.change(|pipe| pipe.break_off("the reply broke off"));
        }
    }
}

impl Pipe {
    fn break_off(&mut self, reason: &'static str) {
        self.spool = Spool::default();
        self.ending = Some(Err(reason));
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<body::NextFrame>> {
        self.reader = Some(cx.waker().clone());
        let popped = ready!(self.spool.poll_pop(cx))?;
        if self.spool.is_empty() {
            self.until_read = None;
        }
        if let Some(bytes) = popped {
            self.progress_at = Instant::now();
            return Poll::Ready(Some(Ok(Frame::data(bytes))));
        }
        match &mut self.ending {
            Some(Ok(trailers)) => Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers)))),
            Some(Err(reason)) => Poll::Ready(Some(Err((*reason).into()))),
            None => Poll::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_gets_everything_and_only_a_stalled_one_is_dropped() {
        let (sender, mut body) = body_channel(Spool::default());
        for _ in 0..4 {
            sender.send(Bytes::from_static(b"chunk")).await.unwrap();
        }
        let finishing = tokio::spawn(sender.finish(None));
        for _ in 0..3 {
            tokio::time::sleep(stall_limit() * 9 / 10).await;
            assert!(body.frame().await.unwrap().is_ok());
        }
        finishing.await.unwrap();
        assert!(body.frame().await.unwrap().is_err());
    }
}
