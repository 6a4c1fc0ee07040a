//! The recent past, for the status page.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;

const CHANGE_LIMIT: usize = 50;
/// Ten minutes, at one every five seconds.
const SAMPLE_LIMIT: usize = 120;

#[derive(Clone, Default, Serialize)]
pub struct History {
    changes: VecDeque<Change>,
    /// In milliseconds, and none during an outage.
    round_trips: VecDeque<(Timestamp, Option<f64>)>,
}

#[derive(Clone, Serialize)]
struct Change {
    at: Timestamp,
    ready: bool,
    what: String,
}

fn push_within<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl History {
    pub fn change(&mut self, ready: bool, what: String) {
        push_within(&mut self.changes, Change { at: Timestamp::now(), ready, what }, CHANGE_LIMIT);
    }

    pub fn round_trip(&mut self, milliseconds: Option<f64>) {
        push_within(&mut self.round_trips, (Timestamp::now(), milliseconds), SAMPLE_LIMIT);
    }
}
