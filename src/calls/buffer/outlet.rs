//! A response body that is filled at the server's pace and read at the client's.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Spool, stall_limit};
use crate::base::{Body, BoxError, body, lock};

struct Pipe {
    spool: Spool,
    /// What follows the spooled bytes, once that is known.
    ending: Option<Result<Option<HeaderMap>, String>>,
    reader: Option<Waker>,
    progress_at: Instant,
}

/// The filling end. Dropping it without [`Outlet::finish`] breaks the body off.
pub struct Outlet {
    pipe: Arc<Mutex<Pipe>>,
    reader_gone: CancellationToken,
}

struct Reader {
    pipe: Arc<Mutex<Pipe>>,
    _on_drop: DropGuard,
}

pub fn outlet(spool: Spool) -> (Outlet, Body) {
    let pipe = Arc::new(Mutex::new(Pipe { spool, ending: None, reader: None, progress_at: Instant::now() }));
    let reader_gone = CancellationToken::new();
    let reader = Reader { pipe: pipe.clone(), _on_drop: reader_gone.clone().drop_guard() };
    (Outlet { pipe, reader_gone }, body::boxed(reader))
}

impl Outlet {
    pub fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.change(|pipe| {
            if pipe.spool.is_empty() {
                pipe.progress_at = Instant::now();
            }
            pipe.spool.push(bytes)
        })
    }

    /// Ends the body, then stays until the client has read it or stalled.
    pub async fn finish(self, trailers: Option<HeaderMap>) {
        self.change(|pipe| pipe.ending = Some(Ok(trailers)));
        self.abandoned().await;
    }

    /// Returns when the client has left, or has read nothing for too long, in which case its bytes are dropped.
    /// Cancel safe.
    pub async fn abandoned(&self) {
        loop {
            let waiting_since = self.waiting_since();
            if waiting_since.is_some_and(|since| since.elapsed() >= stall_limit()) {
                tracing::warn!("a client stopped reading its reply, which has been dropped");
                return self.change(|pipe| {
                    (pipe.spool, pipe.ending) = (Spool::default(), Some(Err("it was not read".into())))
                });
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

impl Drop for Outlet {
    fn drop(&mut self) {
        self.change(|pipe| {
            if pipe.ending.is_none() {
                (pipe.spool, pipe.ending) = (Spool::default(), Some(Err("the reply broke off".into())));
            }
        });
    }
}

impl http_body::Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut pipe = lock(&self.pipe);
        if let Some(bytes) = pipe.spool.pop()? {
            pipe.progress_at = Instant::now();
            return Poll::Ready(Some(Ok(Frame::data(bytes))));
        }
        match &mut pipe.ending {
            Some(Ok(trailers)) => Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers)))),
            Some(Err(reason)) => Poll::Ready(Some(Err(reason.clone().into()))),
            None => {
                pipe.reader = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_gets_everything_and_only_a_stalled_one_is_dropped() {
        let (outlet, mut body) = outlet(Spool::default());
        for _ in 0..4 {
            outlet.send(Bytes::from_static(b"chunk")).unwrap();
        }
        let finishing = tokio::spawn(outlet.finish(None));
        for _ in 0..3 {
            tokio::time::sleep(stall_limit() * 9 / 10).await;
            assert!(body.frame().await.unwrap().is_ok());
        }
        finishing.await.unwrap();
        assert!(body.frame().await.unwrap().is_err());
    }
}
