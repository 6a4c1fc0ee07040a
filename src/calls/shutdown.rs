//! The two stages of stopping, and what holds a stream open between them.

use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

#[derive(Clone, Default)]
pub struct Shutdown {
    /// Endless streams end and no sync starts, so that only real work is left to wait for.
    pub draining: CancellationToken,
    /// Whatever is left fails.
    pub stopped: CancellationToken,
}

/// Marks a watch from which a caller may be waiting to read the result of its sync. A drain lets it go on.
pub struct Awaited {
    pub until: CancellationToken,
    pub _counted: Option<TaskTrackerToken>,
}
