//! The recent past, for the status page.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;

use crate::base::push_within;

const CHANGE_LIMIT: usize = 50;
const WRITE_LIMIT: usize = 50;
/// Ten minutes, at one every five seconds.
const SAMPLE_LIMIT: usize = 120;

#[derive(Clone, Default, Serialize)]
pub struct History {
    changes: VecDeque<Transition>,
    /// In milliseconds, and none during an outage.
    round_trips: VecDeque<(Timestamp, Option<f64>)>,
    writes: VecDeque<WriteEntry>,
}

#[derive(Clone, Serialize)]
pub struct WriteEntry {
    pub at: Timestamp,
    pub account: String,
    pub call: String,
    pub object: String,
    pub outcome: String,
    pub held_ms: u64,
    pub queued_ms: u64,
}

#[derive(Clone, Serialize)]
struct Transition {
    at: Timestamp,
    ready: bool,
    what: String,
}

impl History {
    pub fn change(&mut self, ready: bool, what: String) {
        push_within(&mut self.changes, Transition { at: Timestamp::now(), ready, what }, CHANGE_LIMIT);
    }

    pub fn write(&mut self, entry: WriteEntry) {
        push_within(&mut self.writes, entry, WRITE_LIMIT);
    }

    pub fn round_trip(&mut self, milliseconds: Option<f64>) {
        push_within(&mut self.round_trips, (Timestamp::now(), milliseconds), SAMPLE_LIMIT);
    }
}
