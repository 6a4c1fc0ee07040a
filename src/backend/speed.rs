//! Whether a connection is slow enough for compression to pay.

use std::{sync::Mutex, time::Duration};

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
            let (mut readings, is_slow) = (lock(&self.0), rate(bytes, took) < FAST);
            readings.is_slow = Some(is_slow);
            readings.trials = if is_slow { readings.trials } else { 0 };
        }
    }

    /// For a compressed reply that could not be timed. Returns whether to time another download, which is so if it
    /// was large, and came so fast that the server may have been what held it back.
    pub fn starts_trial(&self, inflated_bytes: usize, took: Duration) -> bool {
        let mut readings = lock(&self.0);
        let is_due = inflated_bytes >= 4 * TELLING_SIZE
            && rate(inflated_bytes, took) >= FAST / 2.0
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
        let (near, far) = (LinkSpeed::default(), LinkSpeed::default());
        let (short, long) = (Some(MILLISECOND), Some(MILLISECOND * 50));
        far.note_download(1000, Duration::ZERO);
        assert!(!near.is_slow(None) && !near.is_slow(short) && far.is_slow(long));
        near.note_download(1 << 20, MILLISECOND * 400);
        far.note_download(1 << 20, MILLISECOND * 4);
        assert!(near.is_slow(short) && !far.is_slow(long));
    }

    #[test]
    fn a_link_that_is_plainly_slow_is_spared_the_trials_and_any_other_gets_three() {
        let speed = LinkSpeed::default();
        assert!(!speed.starts_trial(10 << 20, MILLISECOND * 2000) && !speed.starts_trial(30_000, MILLISECOND));
        assert_eq!([(); 4].map(|()| speed.starts_trial(10 << 20, MILLISECOND * 200)), [true, true, true, false]);
    }
}
