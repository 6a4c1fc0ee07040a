//! A connection's way from taking calls to being dead. It only ever moves forward.

use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::server_fault;
use crate::base::{Fault, fault::root_cause};

pub struct Lifecycle {
    /// The first reason for which it takes no new calls.
    retired: SetOnce<Fault>,
    dead: SetOnce<()>,
    /// argocd-server itself has begun to shut down, or to restart its listener.
    pub server_leaving: CancellationToken,
}

impl Lifecycle {
    pub fn new(server_leaving: CancellationToken) -> Self {
        Self { retired: SetOnce::new(), dead: SetOnce::new(), server_leaving }
    }

    pub fn is_ready(&self) -> bool {
        !self.retired.initialized()
    }

    /// The error in a reply if it is a fault of our own, else the first reason for which it was retired, if any.
    pub fn explain(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        let broke_off = || server_fault(format!("argocd-server's reply broke off: {}", root_cause(error)));
        error.downcast_ref().or(self.retired.get()).cloned().unwrap_or_else(broke_off)
    }

    /// It takes no new calls, and may finish those that it has.
    pub fn drain(&self, reason: Fault) {
        let _ = self.retired.set(reason);
    }

    /// It is not likely to finish the calls that it has.
    pub fn kill(&self, reason: Fault) {
        self.drain(reason);
        let _ = self.dead.set(());
    }

    /// Returns once it is draining or dead. Cancel safe.
    pub async fn retired(&self) -> Fault {
        self.retired.wait().await.clone()
    }

    /// Cancel safe.
    pub async fn dead(&self) -> Fault {
        self.dead.wait().await;
        self.retired().await
    }
}
