//! A shared value whose changes can be waited for.

use std::sync::Mutex;

use tokio::sync::Notify;

use super::lock;

/// tokio's `watch` wakes its waiters in a random order. This wakes them in order, so a seed replays a history.
#[derive(Default)]
pub struct Observable<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Observable<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    pub fn read<R>(&self, pick: impl FnOnce(&T) -> R) -> R {
        pick(&lock(&self.value))
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut lock(&self.value));
        self.changed.notify_waiters();
        result
    }

    /// Returns the first thing that `pick` finds, now or after a change. Cancel safe.
    pub async fn wait_for<R>(&self, mut pick: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.read(&mut pick) {
                return found;
            }
            changed.await;
        }
    }

    /// Cancel safe.
    pub async fn wait_until(&self, mut holds: impl FnMut(&T) -> bool) {
        self.wait_for(|value| holds(value).then_some(())).await;
    }
}
