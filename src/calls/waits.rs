//! How long a write has waited, and for what. Only its log line reads this.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use crate::base::lock;

/// All clones share one tally. The default keeps none, as for a read.
#[derive(Clone, Default)]
pub struct Waits(Option<Arc<Mutex<Tally>>>);

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub held: Duration,
    queued_at: Option<Instant>,
    /// When the write left the queue, or was sent without one.
    pub sent_at: Option<Instant>,
}

/// The time until this is dropped counts as held.
pub struct Holding(Waits, Instant);

impl Waits {
    pub fn tallied() -> Self {
        Self(Some(Arc::default()))
    }

    fn change(&self, change: impl FnOnce(&mut Tally)) {
        if let Some(tally) = &self.0 {
            change(&mut lock(tally));
        }
    }

    pub fn tally(&self) -> Tally {
        self.0.as_ref().map(|tally| *lock(tally)).unwrap_or_default()
    }

    pub fn holding(&self) -> Holding {
        self.holding_since(Instant::now())
    }

    pub fn holding_since(&self, began: Instant) -> Holding {
        Holding(self.clone(), began)
    }

    /// This is noted again after a refusal has put the write back in the queue.
    pub fn note_queued(&self) {
        self.change(|tally| {
            tally.queued_at.get_or_insert_with(Instant::now);
            tally.sent_at = None;
        });
    }

    pub fn note_sent(&self) {
        self.change(|tally| tally.sent_at = tally.sent_at.or(Some(Instant::now())));
    }
}

impl Tally {
    pub fn queued(&self) -> Option<Duration> {
        Some(self.sent_at.unwrap_or_else(Instant::now) - self.queued_at?)
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.0.change(|tally| tally.held += self.1.elapsed());
    }
}
