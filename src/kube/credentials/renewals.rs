//! Decides when a plugin or an OIDC issuer may be asked again: never as a stream of login prompts.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::{Fault, clock};

/// No two renewals begin closer together than this, whatever asks for them.
pub const GAP: Duration = Duration::from_secs(3);
/// A renewal that fails after this long was probably waiting for a person.
const WAITED_FOR_A_PERSON: Duration = Duration::from_secs(20);
/// How often a failing renewal is tried again before only a call or `wait` may start it.
const UNASKED_RUNS: u32 = 5;

#[derive(Default)]
pub struct Renewals {
    last_began: Option<Instant>,
    failure: Option<FailedRenewal>,
}

struct FailedRenewal {
    fault: Fault,
    at: Instant,
    unasked_runs_left: u32,
    was_offline: bool,
}

impl Renewals {
    /// Whether the last failure is put down to the network.
    pub fn awaits_network(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.was_offline)
    }

    /// The network is back, so what failed without it does not count.
    pub fn forget_failure(&mut self) {
        self.failure = None;
    }

    /// When the next renewal may begin, or why none is made for now.
    pub fn next_start(&self, is_asked_for: bool) -> Result<Instant, Fault> {
        if let Some(failure) = self.failure.as_ref().filter(|_| !is_asked_for) {
            let pause = Duration::from_secs(1 << (UNASKED_RUNS - failure.unasked_runs_left));
            if failure.unasked_runs_left == 0 || failure.at.elapsed() < clock::scaled(pause) {
                return Err(failure.fault.clone());
            }
        }
        Ok(self.last_began.map_or_else(Instant::now, |began| began + clock::scaled(GAP)))
    }

    pub fn begin(&mut self) {
        self.last_began = Some(Instant::now());
    }

    /// Also for credentials that were issued and then refused.
    pub fn fail(&mut self, fault: Fault, was_offline: bool) {
        let took = self.last_began.map_or(Duration::ZERO, |began| began.elapsed());
        let unasked_runs_left = match &self.failure {
            _ if took >= clock::scaled(WAITED_FOR_A_PERSON) => 0,
            Some(last) => last.unasked_runs_left.saturating_sub(1),
            None => UNASKED_RUNS,
        };
        self.failure = Some(FailedRenewal { fault, at: Instant::now(), unasked_runs_left, was_offline });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failing_runs_within(seconds: u32, is_asked_for: bool) -> u32 {
        let (mut renewals, mut runs) = (Renewals::default(), 0);
        for _ in 0..seconds * 10 {
            if renewals.next_start(is_asked_for).is_ok_and(|start| start <= Instant::now()) {
                renewals.begin();
                renewals.fail(Fault::shutting_down(), false);
                runs += 1;
            }
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        runs
    }

    #[tokio::test(start_paused = true)]
    async fn callers_cannot_close_the_gap_and_without_them_the_runs_end() {
        assert_eq!(failing_runs_within(20, true).await, 7);
        assert_eq!(failing_runs_within(600, false).await, 1 + UNASKED_RUNS);
    }
}
