//! Tells a dead tunnel from a slow one.
//!
//! A tunnel is *silent* when nothing at all arrives after a ping, and *wedged* when later pings are answered but an
//! earlier one is not: the runtime's SPDY code deals frames to five workers, and one of them can block for good. It is
//! *deaf* when a trickle of data still arrives but no answer does.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::base::{Fault, lock};

/// Below the idle limit of every known load balancer.
const PING_EVERY: Duration = Duration::from_secs(5);
const SHORTEST_DEADLINE: Duration = Duration::from_secs(3);
/// While bulk data fills the network's queues, an answer may be this far behind.
const LONGEST_DEADLINE: Duration = Duration::from_secs(30);
const DEAF_DESPITE_BULK: Duration = Duration::from_secs(120);
/// An upload is interleaved with pings, whose answers show that it is getting through.
const PING_EVERY_BYTES: usize = 64 << 10;
const BULK_BYTES: usize = 16 << 10;
const BURST_GAP: Duration = Duration::from_millis(50);

/// What the tunnels to one pod know together. They share a network, so one's download explains another's delay.
#[derive(Default)]
pub struct TunnelHealth {
    readings: Mutex<Readings>,
    request_ping: Notify,
    failure: OnceLock<Fault>,
    failed: CancellationToken,
}

#[derive(Default)]
struct Readings {
    round_trip: Option<Duration>,
    bulk_at: Option<Instant>,
}

impl TunnelHealth {
    /// Asks every tunnel to ping now.
    pub fn request_ping(&self) {
        self.request_ping.notify_waiters();
    }

    pub fn round_trip(&self) -> Option<Duration> {
        lock(&self.readings).round_trip
    }

    fn usual_patience(&self) -> Duration {
        (self.round_trip().unwrap_or_default() * 4).clamp(SHORTEST_DEADLINE, LONGEST_DEADLINE)
    }

    /// How long an answer may take, given the round trip and whether bulk data is on its way.
    pub fn answer_deadline(&self) -> Duration {
        let usual = self.usual_patience();
        if lock(&self.readings).bulk_at.is_some_and(|at| at.elapsed() < usual) { LONGEST_DEADLINE } else { usual }
    }

    /// Ends every tunnel. The first reason stands.
    pub fn fail(&self, fault: Fault) {
        let _ = self.failure.set(fault);
        self.failed.cancel();
    }

    pub fn failure(&self) -> Option<&Fault> {
        self.failure.get()
    }

    pub async fn failed(&self) -> Fault {
        self.failed.cancelled().await;
        self.failure().cloned().unwrap_or_else(|| super::broken("it was closed"))
    }
}

/// Something that the other end must answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Ping(u32),
    Stream(u32),
}

struct Asked {
    probe: Probe,
    at: Instant,
    /// When a later probe was answered first.
    overtaken: Option<Instant>,
    follows_upload: bool,
}

pub struct Heartbeat {
    tunnel_health: Arc<TunnelHealth>,
    open: VecDeque<Asked>,
    heard: Instant,
    /// Bytes that have arrived back to back.
    burst: usize,
    next_ping: u32,
    unpinged_bytes: usize,
}

impl Heartbeat {
    pub fn new(tunnel_health: Arc<TunnelHealth>) -> Self {
        Self { tunnel_health, open: VecDeque::new(), heard: Instant::now(), burst: 0, next_ping: 1, unpinged_bytes: 0 }
    }

    pub fn ask(&mut self, probe: Probe) {
        let follows_upload = self.unpinged_bytes >= PING_EVERY_BYTES;
        self.open.push_back(Asked { probe, at: Instant::now(), overtaken: None, follows_upload });
    }

    /// The id to send. A SPDY client's ids are odd.
    pub fn ping(&mut self) -> u32 {
        let id = self.next_ping;
        self.next_ping = id.wrapping_add(2);
        self.ask(Probe::Ping(id));
        self.unpinged_bytes = 0;
        id
    }

    /// The id of a ping to send after these bytes, if one is due.
    pub fn wrote(&mut self, bytes: usize) -> Option<u32> {
        if bytes >= BULK_BYTES / 2 {
            self.unpinged_bytes += bytes;
        }
        (self.unpinged_bytes >= PING_EVERY_BYTES).then(|| self.ping())
    }

    pub fn heard(&mut self, bytes: usize) {
        let now = Instant::now();
        self.burst = bytes + if now - self.heard < BURST_GAP { self.burst } else { 0 };
        self.heard = now;
        if self.burst >= BULK_BYTES {
            self.burst = 0;
            lock(&self.tunnel_health.readings).bulk_at = Some(self.heard);
        }
    }

    pub fn answered(&mut self, probe: Probe) {
        let Some(place) = self.open.iter().position(|asked| asked.probe == probe) else { return };
        let now = Instant::now();
        for earlier in self.open.iter_mut().take(place) {
            earlier.overtaken.get_or_insert(now);
        }
        let Some(asked) = self.open.remove(place) else { return };
        let mut readings = lock(&self.tunnel_health.readings);
        if asked.follows_upload {
            readings.bulk_at = Some(now);
        } else {
            let sample = now - asked.at;
            readings.round_trip = Some(readings.round_trip.map_or(sample, |old| (old * 3 + sample) / 4));
        }
    }

    fn start_afresh(&mut self) {
        for asked in &mut self.open {
            (asked.at, asked.overtaken) = (Instant::now(), None);
        }
    }

    fn verdict(&self) -> Option<&'static str> {
        let oldest = self.open.front()?;
        let (usual, answer_deadline) = (self.tunnel_health.usual_patience(), self.tunnel_health.answer_deadline());
        if self.heard.max(oldest.at).elapsed() >= answer_deadline {
            return Some("it went silent");
        }
        // A later answer has crossed the same queues, so only a pod that is slow to read an upload excuses this.
        let is_uploading = self.open.iter().any(|asked| asked.follows_upload);
        if oldest.overtaken.is_some_and(|since| since.elapsed() >= if is_uploading { LONGEST_DEADLINE } else { usual })
        {
            return Some("the node stopped serving some of its streams");
        }
        let limit = if answer_deadline > usual { DEAF_DESPITE_BULK } else { usual + Duration::from_secs(1) };
        (oldest.at.elapsed() >= limit).then_some("the node still sends, but no longer listens")
    }
}

/// Pings through `send_pings` now, then regularly and when nudged. Returns once the tunnel is judged dead.
pub async fn keep_watch(
    tunnel_health: &TunnelHealth,
    with_heartbeat: impl Fn(&mut dyn FnMut(&mut Heartbeat)),
    send_pings: impl Fn(),
) -> &'static str {
    const JUDGE_EVERY: Duration = Duration::from_millis(200);
    loop {
        send_pings();
        let next_round = Instant::now() + PING_EVERY;
        let mut is_waiting = true;
        while Instant::now() < next_round {
            let wake = if is_waiting { Instant::now() + JUDGE_EVERY } else { next_round };
            tokio::select! {
                () = sleep_until(wake) => {}
                () = tunnel_health.request_ping.notified(), if !is_waiting => break,
            }
            let mut verdict = None;
            with_heartbeat(&mut |heartbeat| {
                // After this process was stopped or starved, answers may be waiting unread.
                if wake.elapsed() > Duration::from_secs(1) {
                    heartbeat.start_afresh();
                }
                (verdict, is_waiting) = (heartbeat.verdict(), !heartbeat.open.is_empty());
            });
            if let Some(verdict) = verdict {
                return verdict;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn silence_after_a_ping_is_death_but_silence_alone_is_not() {
        let mut heartbeat = Heartbeat::new(Arc::default());
        advance(SECOND * 60).await;
        assert_eq!(heartbeat.verdict(), None);
        heartbeat.ping();
        advance(SECOND * 2).await;
        assert_eq!(heartbeat.verdict(), None);
        advance(SECOND).await;
        assert_eq!(heartbeat.verdict(), Some("it went silent"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_download_on_the_other_tunnel_excuses_a_late_answer() {
        let tunnel_health = Arc::new(TunnelHealth::default());
        let (mut waiting, mut downloading) = (Heartbeat::new(tunnel_health.clone()), Heartbeat::new(tunnel_health));
        waiting.ping();
        for _ in 0..20 {
            advance(SECOND).await;
            downloading.heard(32 << 10);
            assert_eq!(waiting.verdict(), None);
        }
        advance(SECOND * 3).await;
        assert_eq!(waiting.verdict(), Some("it went silent"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_trickle_of_events_does_not_hide_that_nothing_is_answered() {
        let mut heartbeat = Heartbeat::new(Arc::default());
        heartbeat.ping();
        for _ in 0..4 {
            assert_eq!(heartbeat.verdict(), None);
            advance(SECOND).await;
            heartbeat.heard(2000);
        }
        assert_eq!(heartbeat.verdict(), Some("the node still sends, but no longer listens"));
    }

    #[tokio::test(start_paused = true)]
    async fn an_overtaken_question_means_a_wedge_however_much_else_arrives() {
        let mut heartbeat = Heartbeat::new(Arc::default());
        heartbeat.ask(Probe::Stream(1));
        let later = heartbeat.ping();
        heartbeat.answered(Probe::Ping(later));
        advance(SECOND * 3).await;
        heartbeat.heard(100);
        assert_eq!(heartbeat.verdict(), Some("the node stopped serving some of its streams"));
    }
}
