//! The whole process, as the control sockets and the admin port see it.

use std::sync::{Arc, Mutex};

use tokio::sync::{mpsc, oneshot};

use crate::{
    base::{Fault, lock},
    telemetry::StatusStore,
};

pub enum AdminCommand {
    /// One target, or all.
    Stop(Option<String>),
    Reload,
}

/// An order, and where to say what came of it.
pub type AdminRequest = (AdminCommand, oneshot::Sender<Result<String, Fault>>);

pub struct Hub {
    /// Each with whether it has started, and so has a control socket of its own.
    status_stores: Mutex<Vec<(Arc<StatusStore>, bool)>>,
    orders: mpsc::Sender<AdminRequest>,
}

impl Hub {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<AdminRequest>) {
        let (orders, receiver) = mpsc::channel(8);
        (Arc::new(Self { status_stores: Mutex::default(), orders }), receiver)
    }

    pub fn set_status_stores(&self, status_stores: Vec<(Arc<StatusStore>, bool)>) {
        *lock(&self.status_stores) = status_stores;
    }

    pub fn status_stores(&self) -> Vec<Arc<StatusStore>> {
        lock(&self.status_stores).iter().map(|(status_store, _)| status_store.clone()).collect()
    }

    pub fn unstarted(&self) -> Vec<Arc<StatusStore>> {
        lock(&self.status_stores)
            .iter()
            .filter(|(_, has_started)| !has_started)
            .map(|(status_store, _)| status_store.clone())
            .collect()
    }

    pub async fn order(&self, order: AdminCommand) -> Result<String, Fault> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send((order, answer)).await;
        answered.await.unwrap_or_else(|_| {
            Err(Fault::config("this daemon is already stopping, or belongs to a command under `exec`", "let it end"))
        })
    }
}
