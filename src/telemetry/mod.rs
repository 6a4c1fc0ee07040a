//! What the daemon tells people about itself: logs, and the one snapshot behind every view of its health.

mod history;
pub mod logs;
mod program;
mod status_store;
mod traffic;

pub use history::WriteEntry;
pub use program::Program;
pub use status_store::{QueueSnapshot, Snapshot, StatusStore};
pub use traffic::Traffic;
