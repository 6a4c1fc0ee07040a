//! What has been found out about whether a connection's streams are kept back on the way.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};

use crate::{argo::framing::Framing, base::limits};

/// A gateway can be given new settings at any time.
const VERDICT_LASTS: Duration = limits::HOLD.saturating_mul(5);

/// For each framing, since a gateway may treat content types differently.
#[derive(Default)]
pub struct Buffering {
    verdicts: [Mutex<Option<(bool, Instant)>>; 3],
    /// What the last trial that could tell has found.
    seen: [AtomicBool; 3],
}

impl Buffering {
    /// Notes what a trial has found, and returns whether any framing was buffered when it was last tried.
    pub fn note(&self, framing: Framing, is_buffered: bool) -> bool {
        self.seen[framing as usize].store(is_buffered, Relaxed);
        self.seen.iter().any(|seen| seen.load(Relaxed))
    }

    /// Whether streams have to be taken as buffered. Unless that is known, one caller runs its `trial` for all. A trial
    /// that cannot tell counts as a yes for a short while, since that is right through any gateway.
    pub async fn judge(&self, framing: Framing, trial: impl Future<Output = Option<bool>>) -> bool {
        let mut known = self.verdicts[framing as usize].lock().await;
        if let Some((is_buffered, _)) = known.filter(|(_, until)| Instant::now() < *until) {
            return is_buffered;
        }
        let (is_buffered, lasts) = trial.await.map_or((true, limits::ANSWER), |verdict| (verdict, VERDICT_LASTS));
        *known = Some((is_buffered, Instant::now() + lasts));
        is_buffered
    }
}
