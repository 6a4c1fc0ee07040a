//! The recent past, for the status page.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;

use crate::base::push_within;

const CHANGE_LIMIT: usize = 50;
/// Ten minutes, at one every five seconds.
const SAMPLE_LIMIT: usize = 120;

#[derive(Clone, Default, Serialize)]
pub struct History {
    changes: VecDeque<Transition>,
    /// In milliseconds, and none during an outage.
    round_trips: VecDeque<(Timestamp, Option<f64>)>,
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

    pub fn round_trip(&mut self, milliseconds: Option<f64>) {
        push_within(&mut self.round_trips, (Timestamp::now(), milliseconds), SAMPLE_LIMIT);
    }
}
