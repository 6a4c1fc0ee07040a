//! One forwarded connection, as an ordinary byte stream.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{INBOX_LIMIT, OUTBOX_LIMIT, TunnelShared};
use crate::base::{Task, lock};

const FRAME_LIMIT: usize = 32 << 10;

pub struct SpdyStream {
    pub(super) id: u32,
    pub(super) shared: Arc<TunnelShared>,
    pub(super) _driver: Arc<Task>,
}

fn reset<T>(reason: impl Into<String>) -> Poll<io::Result<T>> {
    Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionReset, reason.into())))
}

impl AsyncRead for SpdyStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let state = &mut *lock(&self.shared.state);
        let Some(pair) = state.pairs.get_mut(&self.id) else { return reset("the connection was not read in time") };
        if pair.inbox.is_empty() {
            // The end comes before its reason. That is worth waiting for if the port may have been refused.
            return if pair.errors_ended && !pair.error_text.is_empty() {
                reset(String::from_utf8_lossy(&pair.error_text))
            } else if pair.data_ended && (pair.has_received || pair.errors_ended) {
                Poll::Ready(Ok(()))
            } else if let Some(reason) = &state.closed {
                reset(format!("the tunnel broke: {reason}"))
            } else {
                pair.reader = Some(cx.waker().clone());
                Poll::Pending
            };
        }
        if pair.inbox_bytes > INBOX_LIMIT {
            self.shared.has_room.notify_one();
        }
        while let Some(chunk) = pair.inbox.front_mut().filter(|_| buffer.remaining() > 0) {
            let taken = chunk.split_to(chunk.len().min(buffer.remaining()));
            if chunk.is_empty() {
                pair.inbox.pop_front();
            }
            pair.inbox_bytes -= taken.len();
            buffer.put_slice(&taken);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SpdyStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.shared.state);
        if let Some(reason) = &state.closed {
            return reset(format!("the tunnel broke: {reason}"));
        }
        if state.pairs.get(&self.id).is_none_or(|pair| pair.data_ended) {
            // Dropped, not refused: an error here would hide a reply that is still unread. The reader sees the end.
            return Poll::Ready(Ok(bytes.len()));
        }
        if state.encoder.len() >= OUTBOX_LIMIT {
            if !state.blocked_writers.iter().any(|known| known.will_wake(cx.waker())) {
                state.blocked_writers.push(cx.waker().clone());
            }
            return Poll::Pending;
        }
        let bytes = &bytes[..bytes.len().min(FRAME_LIMIT)];
        state.encoder.data(self.id + 2, bytes);
        if let Some(ping) = lock(&self.shared.heartbeat).wrote(bytes.len()) {
            state.encoder.ping(ping);
        }
        self.shared.has_output.notify_one();
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The runtime passes no half-close on to the pod, and a second after one it drops the reply. So none is sent.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for SpdyStream {
    fn drop(&mut self) {
        lock(&self.shared.state).forget(self.id);
        self.shared.has_output.notify_one();
        self.shared.has_room.notify_one();
    }
}
