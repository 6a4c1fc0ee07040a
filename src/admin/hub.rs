//! The whole process, as the control sockets and the admin port see it.

use std::sync::{Arc, Mutex};

use tokio::sync::{mpsc, oneshot};

use crate::{
    base::{Fault, lock},
    telemetry::Board,
};

pub enum Order {
    /// One target, or all.
    Stop(Option<String>),
    Reload,
}

/// An order, and where to say what came of it.
pub type Ordered = (Order, oneshot::Sender<Result<String, Fault>>);

pub struct Hub {
    /// Each with whether it has started, and so has a control socket of its own.
    boards: Mutex<Vec<(Arc<Board>, bool)>>,
    orders: mpsc::Sender<Ordered>,
}

impl Hub {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<Ordered>) {
        let (orders, receiver) = mpsc::channel(8);
        (Arc::new(Self { boards: Mutex::default(), orders }), receiver)
    }

    pub fn set_boards(&self, boards: Vec<(Arc<Board>, bool)>) {
        *lock(&self.boards) = boards;
    }

    pub fn boards(&self) -> Vec<Arc<Board>> {
        lock(&self.boards).iter().map(|(board, _)| board.clone()).collect()
    }

    pub fn unstarted(&self) -> Vec<Arc<Board>> {
        lock(&self.boards).iter().filter(|(_, has_started)| !has_started).map(|(board, _)| board.clone()).collect()
    }

    pub async fn order(&self, order: Order) -> Result<String, Fault> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send((order, answer)).await;
        answered.await.unwrap_or_else(|_| {
            Err(Fault::config("this daemon is already stopping, or belongs to a command under `exec`", "let it end"))
        })
    }
}
