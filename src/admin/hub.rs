//! The whole process, as the control sockets and the admin port see it.

use std::sync::{Arc, Mutex};

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use crate::{base::Fault, telemetry::StatusStore};

pub enum AdminCommand {
    /// One target, or all.
    Stop(Option<String>),
    Reload,
}

/// An order, and where to say what came of it.
pub type AdminRequest = (AdminCommand, oneshot::Sender<Result<String, Fault>>);

pub struct Hub {
    pub status_stores: Mutex<Vec<Arc<StatusStore>>>,
    /// Of the targets that have not started, and so have no control socket of their own.
    pub unstarted: Mutex<Vec<Arc<StatusStore>>>,
    answering: TaskTracker,
    orders: mpsc::Sender<AdminRequest>,
}

impl Hub {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<AdminRequest>) {
        let (orders, receiver) = mpsc::channel(8);
        (
            Arc::new(Self {
                status_stores: Mutex::default(),
                unstarted: Mutex::default(),
                answering: TaskTracker::new(),
                orders,
            }),
            receiver,
        )
    }

    /// Returns once no order is waiting for its answer. A connection writes that before this thread does anything else.
    pub async fn until_answered(&self) {
        self.answering.close();
        self.answering.wait().await;
    }

    pub async fn order(&self, order: AdminCommand) -> Result<String, Fault> {
        let _answering = self.answering.token();
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send((order, answer)).await;
        answered.await.unwrap_or_else(|_| {
            Err(Fault::config("this daemon is already stopping, or belongs to a command under `exec`", "let it end"))
        })
    }
}
