//! How other programs ask a running daemon about itself.

pub mod control;

use serde::{Deserialize, Serialize};

use crate::telemetry::Snapshot;

/// What `status --json` prints.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Every target is ready.
    pub ready: bool,
    pub targets: Vec<Snapshot>,
}

impl Report {
    pub fn new(targets: Vec<Snapshot>) -> Self {
        Self { ready: !targets.is_empty() && targets.iter().all(|target| target.ready), targets }
    }
}
