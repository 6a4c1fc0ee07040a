//! What is known of the network to one server, so that a slow link is not taken for a dead one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tokio_util::io::InspectReader;

use crate::base::{BoxIo, limits, lock};

/// This much within the window counts as bulk data: about 22 kbit/s.
const BULK_BYTES: usize = 8 << 10;
const BULK_WINDOW: Duration = Duration::from_secs(3);
/// No step that has a deadline takes more round trips than this.
const ROUND_TRIPS_PER_STEP: u32 = 8;
const LONGEST_ROUND_TRIP: Duration = limits::PING.saturating_mul(3);
/// However much data is queued on the way, no answer is awaited for longer.
pub const LONGEST_QUEUE: Duration = limits::HOLD.saturating_mul(15);
/// How often an answer that is awaited is checked for being overdue.
pub const JUDGE_EVERY: Duration = Duration::from_millis(200);

/// Every connection to one server shares this, since one's download delays the answers on all the others.
#[derive(Default)]
pub struct Network(Mutex<NetworkReadings>);

#[derive(Clone, Copy, Default)]
pub struct NetworkReadings {
    /// From the last handshake, so it may be too high.
    pub round_trip: Duration,
    pub arrivals: Arrivals,
    /// When the newest question that has been answered, on any connection, was asked.
    pub answered_up_to: Option<Instant>,
    /// When a ping was last seen waiting behind bulk data.
    pub congested_at: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
pub struct Arrivals {
    pub bytes: u64,
    pub last_at: Option<Instant>,
    pub bulk_at: Option<Instant>,
    window: Option<(Instant, usize)>,
}

impl Arrivals {
    fn add(&mut self, bytes: usize, now: Instant) {
        self.bytes += bytes as u64;
        self.last_at = Some(now);
        let (since, before) = self.window.filter(|(since, _)| now - *since < BULK_WINDOW).unwrap_or((now, 0));
        if before + bytes >= BULK_BYTES {
            self.bulk_at = Some(now);
            self.window = None;
        } else {
            self.window = Some((since, before + bytes));
        }
    }
}

impl Network {
    pub fn readings(&self) -> NetworkReadings {
        *lock(&self.0)
    }

    /// TCP and TLS take a round trip each. A handshake that waited in a full queue says nothing of later ones.
    pub fn note_handshake(&self, began: Instant) {
        if self.readings().congested_at.is_none_or(|at| began.saturating_duration_since(at) > BULK_WINDOW) {
            lock(&self.0).round_trip = (began.elapsed() / 2).min(LONGEST_ROUND_TRIP);
        }
        self.note_answer(began);
    }

    pub fn note_answer(&self, asked: Instant) {
        let mut readings = lock(&self.0);
        readings.answered_up_to = readings.answered_up_to.max(Some(asked));
    }

    /// An upload that is getting through fills the queues as a download does.
    pub fn note_upload(&self) {
        lock(&self.0).arrivals.bulk_at = Some(Instant::now());
    }

    pub fn note_congestion(&self) {
        lock(&self.0).congested_at = Some(Instant::now());
    }

    /// Sleeps for `usual`, and longer on a link that is slow or congested. The clock starts again at `progress`.
    pub async fn deadline_after(&self, usual: Duration, progress: impl Fn() -> Option<Instant>) {
        let began = Instant::now();
        loop {
            let NetworkReadings { round_trip, congested_at, .. } = self.readings();
            let from = congested_at.max(progress()).map_or(began, |at| at.max(began));
            let end = (from + usual + round_trip * ROUND_TRIPS_PER_STEP).min(began + LONGEST_QUEUE);
            if Instant::now() >= end {
                return;
            }
            sleep_until(end).await;
        }
    }

    pub async fn deadline(&self, usual: Duration) {
        self.deadline_after(usual, || None).await;
    }
}

#[derive(Clone, Copy)]
pub struct RoundTrip {
    pub smoothed: Duration,
    pub shortest: Duration,
}

impl RoundTrip {
    pub fn new(sample: Duration) -> Self {
        Self { smoothed: sample, shortest: sample }
    }

    pub fn add(&mut self, sample: Duration) {
        self.smoothed = (self.smoothed * 3 + sample) / 4;
        self.shortest = self.shortest.min(sample);
    }
}

/// Counts what one connection receives. It counts below TLS, since on a slow link one record can take seconds.
#[derive(Clone, Default)]
pub struct Meter {
    own: Arc<Mutex<Arrivals>>,
    network: Arc<Network>,
}

impl Meter {
    pub fn new(network: Arc<Network>) -> Self {
        Self { own: Arc::default(), network }
    }

    pub fn arrivals(&self) -> Arrivals {
        *lock(&self.own)
    }

    pub fn add(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let now = Instant::now();
        lock(&self.own).add(bytes, now);
        lock(&self.network.0).arrivals.add(bytes, now);
    }

    pub fn wrap(&self, io: BoxIo) -> BoxIo {
        let meter = self.clone();
        Box::new(InspectReader::new(io, move |bytes| meter.add(bytes.len())))
    }
}
