//! Keeps a thousand streams from falling on argocd-server at once.
//!
//! argocd-server sorts every application for each watch, even a watch of one. So no fixed rate is safe, and the next
//! watch is opened only when an earlier one has been answered.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use crate::base::{limits, lock};

/// A watch that matches nothing is never answered, so its permit is given back after this long at the latest.
pub const PERMIT_LIMIT: Duration = limits::GRACE;
const REOPENING_GAP: Duration = Duration::from_millis(2);
const SNAPSHOT_LIMIT: usize = 8;
const CATCH_UP_LIMIT: usize = 4;
const FETCH_LIMIT: usize = 16;

pub type Permit = Option<OwnedSemaphorePermit>;

pub struct Pacer {
    next_reopening: Mutex<Instant>,
    snapshots: Arc<Semaphore>,
    catching_up: Arc<Semaphore>,
    fetching: Arc<Semaphore>,
}

impl Pacer {
    pub fn new() -> Self {
        Self {
            next_reopening: Mutex::new(Instant::now()),
            snapshots: Arc::new(Semaphore::new(SNAPSHOT_LIMIT)),
            catching_up: Arc::new(Semaphore::new(CATCH_UP_LIMIT)),
            fetching: Arc::new(Semaphore::new(FETCH_LIMIT)),
        }
    }

    /// Waits until a stream may be opened. One with a snapshot keeps the permit until that has arrived.
    pub async fn open(&self, has_snapshot: bool, is_resumed: bool) -> Permit {
        let permit = if has_snapshot { self.snapshots.clone().acquire_owned().await.ok() } else { None };
        if !is_resumed {
            return permit;
        }
        let slot = {
            let mut next = lock(&self.next_reopening);
            let slot = (*next).max(Instant::now());
            *next = slot + REOPENING_GAP;
            slot
        };
        sleep_until(slot).await;
        permit
    }

    /// Waits until a stream may read what it missed.
    pub async fn catch_up(&self, is_one_application: bool) -> Permit {
        if is_one_application { &self.fetching } else { &self.catching_up }.clone().acquire_owned().await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_snapshot_waits_for_an_earlier_one_but_a_stream_without_one_does_not() {
        let pacer = Pacer::new();
        let mut permits = join_all((0..SNAPSHOT_LIMIT).map(|_| pacer.open(true, true))).await;
        assert!(pacer.open(true, false).now_or_never().is_none());
        assert!(pacer.open(false, false).now_or_never().is_some());
        permits.pop();
        assert!(pacer.open(true, false).now_or_never().is_some());
    }
}
