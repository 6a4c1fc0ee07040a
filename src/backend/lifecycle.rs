//! A connection's way from taking calls to being dead. It only ever moves forward.

use std::sync::OnceLock;

use tokio_util::sync::CancellationToken;

use super::server_fault;
use crate::base::{Fault, fault::root_cause};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionState {
    /// It takes calls.
    Ready,
    /// It takes no new calls, and may finish those that it has.
    Draining,
    /// It is not likely to finish those that it has.
    Dead,
}

pub struct Lifecycle {
    reason: OnceLock<Fault>,
    /// A child of `dead`.
    retired: CancellationToken,
    dead: CancellationToken,
    /// argocd-server itself has begun to shut down, or to restart its listener.
    pub server_leaving: CancellationToken,
}

impl Lifecycle {
    pub fn new(server_leaving: CancellationToken) -> Self {
        let dead = CancellationToken::new();
        Self { reason: OnceLock::new(), retired: dead.child_token(), dead, server_leaving }
    }

    pub fn state(&self) -> ConnectionState {
        match self.reason.get() {
            None => ConnectionState::Ready,
            Some(_) if self.dead.is_cancelled() => ConnectionState::Dead,
            Some(_) => ConnectionState::Draining,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.state() == ConnectionState::Ready
    }

    /// The error in a reply if it is a fault of our own, else the first reason for which it was retired, if any.
    pub fn explain(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        let broke_off = || server_fault(format!("argocd-server's reply broke off: {}", root_cause(error)));
        error.downcast_ref().or(self.reason.get()).cloned().unwrap_or_else(broke_off)
    }

    pub fn drain(&self, reason: Fault) {
        let _ = self.reason.set(reason);
        self.retired.cancel();
    }

    pub fn kill(&self, reason: Fault) {
        let _ = self.reason.set(reason);
        self.dead.cancel();
    }

    /// Returns once it is draining or dead. Cancel safe.
    pub async fn retired(&self) -> Fault {
        self.after(&self.retired).await
    }

    /// Cancel safe.
    pub async fn dead(&self) -> Fault {
        self.after(&self.dead).await
    }

    async fn after(&self, state: &CancellationToken) -> Fault {
        state.cancelled().await;
        self.reason.get().cloned().unwrap_or_else(|| server_fault("the connection was closed"))
    }
}
