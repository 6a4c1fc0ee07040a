//! What the daemon tells people about itself: logs, and the one snapshot behind every view of its health.

mod board;
mod history;
pub mod logs;

pub use board::{Board, Count, Gauge, QueueSnapshot, Snapshot};
