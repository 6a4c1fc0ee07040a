//! The few types and helpers that every other module shares.

pub mod body;
pub mod ci_job;
pub mod clock;
pub mod fault;
pub mod files;
mod keyed_mutex;
pub mod limits;
mod observable;
pub mod platform;
pub mod shell;
pub mod stderr;
pub mod text;
pub mod yaml;

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::{
    body::{Body, BoxError},
    fault::{Fault, Kind},
    keyed_mutex::KeyedMutex,
    observable::Observable,
};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Any byte stream: TCP, TLS, or one connection inside a tunnel.
pub type BoxIo = Box<dyn Io>;

/// A spawned task that ends when its handle is dropped.
pub type Task<T = ()> = tokio_util::task::AbortOnDropHandle<T>;

pub fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> Task<T> {
    Task::new(tokio::spawn(future))
}

/// `None` if the future panicked, so that its owner can mend what it left.
pub async fn survive<T>(future: impl Future<Output = T>) -> Option<T> {
    futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(future)).await.ok()
}

/// Runs work that may block, such as reading a file, away from the one thread that serves every client.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels such work, and it drops this future too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs work on this many bytes: at once if they are few, and otherwise as [`blocking`] does.
pub async fn offload<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    const FEW: usize = 256 << 10;
    if bytes < FEW { work() } else { blocking(work).await }
}

/// The next connection. Accepting fails while descriptors have run out, and only time mends that. Cancel safe.
pub async fn accepted<T, F: Future<Output = std::io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!("cannot accept a client: {error}"),
        }
        tokio::time::sleep(limits::POLL).await;
    }
}

/// Adds to a queue that forgets its oldest item at `limit`.
pub fn push_within<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

/// Locks without panicking: one failed task must not take the other calls with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
