//! A wall clock that follows tokio's, so that it can be paused too.

use std::cell::Cell;

use jiff::Timestamp;
use tokio::time::Instant;

thread_local! {
    static ANCHOR: Cell<(Timestamp, Instant)> = Cell::new((Timestamp::now(), Instant::now()));
}

pub fn now() -> Timestamp {
    let (time, instant) = ANCHOR.get();
    time + instant.elapsed()
}

/// Sets this thread's clock to one fixed day, so that whole seconds fall alike in every replay.
pub fn restart() {
    ANCHOR.set((Timestamp::constant(1_800_000_000, 0), Instant::now()));
}
