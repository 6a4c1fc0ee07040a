//! The wall clock, backoff, and the scale that lets tests shorten the long timers.

use std::{sync::LazyLock, time::Duration};

use super::limits;

static SCALE: LazyLock<f64> = LazyLock::new(|| {
    let given = std::env::var("ARGOTETHER_TIME_SCALE").ok().and_then(|text| text.parse().ok());
    given.filter(|scale| (0.001..=100.0).contains(scale)).unwrap_or(1.0)
});

/// The wall clock. In unit tests it follows tokio's, so that it can be paused too.
pub fn now() -> jiff::Timestamp {
    #[cfg(test)]
    return argotether_sim::clock::now();
    #[cfg(not(test))]
    jiff::Timestamp::now()
}

/// The time on the wall clock after this long.
pub fn after(duration: Duration) -> jiff::Timestamp {
    now().checked_add(duration).unwrap_or(jiff::Timestamp::MAX)
}

/// Sleeps until then, or for ever.
pub async fn until(time: Option<tokio::time::Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// A long timer, multiplied by `ARGOTETHER_TIME_SCALE`. Deadlines that judge the network are never scaled.
pub fn scaled(duration: Duration) -> Duration {
    duration.mul_f64(*SCALE)
}

/// The pause after the given number of failures in a row: 50 ms, doubling up to `cap`, less up to half at random.
pub fn backoff(failures: u32, cap: Duration) -> Duration {
    let full = (Duration::from_millis(50) * (1 << failures.saturating_sub(1).min(16))).min(cap);
    full.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// How far apart retries may drift. A fresh outage is probed every second, so that service returns with the
/// cluster; a long one, such as a laptop off its VPN, is left alone until a call asks.
pub fn retry_cap(outage: Duration) -> Duration {
    if outage < limits::HOLD * 2 { limits::POLL } else { limits::POLL * 15 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_cap_and_never_reaches_zero() {
        let cap = Duration::from_secs(1);
        for (failures, full) in [(1, 50), (2, 100), (3, 200), (6, 1000), (u32::MAX, 1000)] {
            let full = Duration::from_millis(full);
            assert!((full / 2..=full).contains(&backoff(failures, cap)), "{failures}");
        }
    }
}
