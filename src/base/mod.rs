//! The few types and helpers that every other module shares.

pub mod body;
pub mod clock;
pub mod fault;
pub mod files;
pub mod platform;
pub mod text;
pub mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::{
    body::{Body, BoxError},
    fault::{Fault, Kind},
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

/// Locks without panicking: one failed task must not take the other calls with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
