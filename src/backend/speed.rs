//! Whether a connection is slow enough for compression to pay.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

use crate::base::lock;

/// argocd-server compresses about twice this many bytes a second, so on a faster link it is the one to wait for.
const FAST: f64 = 30e6;
/// Until a download has been timed, a server that is further away than this is taken to be behind a slow link.
const NEAR: Duration = Duration::from_millis(5);
/// A shorter download says too little.
const TELLING_SIZE: usize = 256 << 10;
/// One trial can be spoiled by a busy machine.
const TRIAL_LIMIT: u8 = 3;

#[derive(Default)]
pub struct LinkSpeed(Mutex<SpeedReadings>);

#[derive(Default)]
struct SpeedReadings {
    /// By the last download that was timed.
    is_slow: Option<bool>,
    timed_at: Option<Instant>,
    trials: u8,
    lacks_grpc_gzip: bool,
}

impl LinkSpeed {
    /// The shortest round trip counts, as load on either side lengthens the others.
    pub fn is_slow(&self, shortest_round_trip: Option<Duration>) -> bool {
        lock(&self.0).is_slow.unwrap_or(shortest_round_trip > Some(NEAR))
    }

    /// For a reply that the server had ready before it sent the first byte.
    pub fn note_download(&self, bytes: usize, took: Duration) {
        if bytes >= TELLING_SIZE {
            let mut readings = lock(&self.0);
            let is_slow = rate(bytes, took) < FAST;
            readings.is_slow = Some(is_slow);
            readings.timed_at = Some(Instant::now());
            if !is_slow {
                readings.trials = 0;
            }
        }
    }

    /// For a compressed reply that has just ended. Returns whether to time another download, which is so if the reply
    /// was large, was not timed itself, and came so fast that the server may have been what held it back.
    pub fn starts_trial(&self, inflated_bytes: usize, began: Instant) -> bool {
        let mut readings = lock(&self.0);
        let is_due = inflated_bytes >= 4 * TELLING_SIZE
            && rate(inflated_bytes, began.elapsed()) >= FAST / 2.0
            && readings.timed_at < Some(began)
            && readings.is_slow != Some(false)
            && readings.trials < TRIAL_LIMIT;
        readings.trials += u8::from(is_due);
        is_due
    }

    pub fn lacks_grpc_gzip(&self) -> bool {
        lock(&self.0).lacks_grpc_gzip
    }

    pub fn note_lack_of_grpc_gzip(&self) {
        lock(&self.0).lacks_grpc_gzip = true;
    }
}

fn rate(bytes: usize, took: Duration) -> f64 {
    f64::from(u32::try_from(bytes).unwrap_or(u32::MAX)) / took.as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn distance_decides_until_a_large_download_has_been_timed() {
        let near = LinkSpeed::default();
        let far = LinkSpeed::default();
        let short = Some(MILLISECOND);
        let long = Some(MILLISECOND * 50);
        far.note_download(1000, Duration::ZERO);
        assert!(!near.is_slow(None) && !near.is_slow(short) && far.is_slow(long));
        near.note_download(1 << 20, MILLISECOND * 400);
        far.note_download(1 << 20, MILLISECOND * 4);
        assert!(near.is_slow(short) && !far.is_slow(long));
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_that_is_plainly_slow_or_was_just_timed_is_spared_the_trials_and_any_other_gets_three() {
        let speed = LinkSpeed::default();
        let starts_trial = async |bytes, milliseconds, timed_bytes| {
            let began = Instant::now() + MILLISECOND;
            tokio::time::sleep_until(began + MILLISECOND * milliseconds).await;
            speed.note_download(timed_bytes, began.elapsed());
            speed.starts_trial(bytes, began)
        };
        assert!(!starts_trial(10 << 20, 2000, 0).await && !starts_trial(30_000, 1, 0).await);
        assert!(!starts_trial(10 << 20, 200, 1 << 20).await);
        for is_due in [true, true, true, false] {
            assert_eq!(starts_trial(10 << 20, 200, 0).await, is_due);
        }
    }
}
