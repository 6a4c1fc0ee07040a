//! Counts and times of calls. Every label is one of a few fixed words, so no client can add a series.

use std::{collections::BTreeMap, time::Duration};

use prometheus_client::metrics::histogram::Histogram;

const CALL_BUCKETS: [f64; 10] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0];
const QUEUE_BUCKETS: [f64; 8] = [0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 1800.0];

#[derive(Clone, Debug)]
pub struct Traffic {
    /// By kind and result.
    pub calls: BTreeMap<(&'static str, &'static str), u64>,
    pub latencies: BTreeMap<&'static str, Histogram>,
    pub queue_waits: Histogram,
    pub sync_results: BTreeMap<&'static str, u64>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            calls: BTreeMap::new(),
            latencies: BTreeMap::new(),
            queue_waits: Histogram::new(QUEUE_BUCKETS),
            // An alert on an increase misses the first value of a series.
            sync_results: ["succeeded", "failed", "unknown"].map(|result| (result, 0)).into(),
        }
    }
}

impl Traffic {
    pub fn note_call(&mut self, kind: &'static str, result: &'static str, latency: Option<Duration>) {
        *self.calls.entry((kind, result)).or_default() += 1;
        if let Some(latency) = latency {
            self.latencies.entry(kind).or_insert_with(|| Histogram::new(CALL_BUCKETS)).observe(latency.as_secs_f64());
        }
    }

    pub fn note_queue_wait(&mut self, wait: Duration) {
        self.queue_waits.observe(wait.as_secs_f64());
    }

    pub fn note_sync_result(&mut self, result: &'static str) {
        *self.sync_results.entry(result).or_default() += 1;
    }
}
