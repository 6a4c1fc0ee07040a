//! Decides which pod to dial, serve from or leave. It does no I/O and reads no clock.

use std::{cmp::Reverse, time::Duration};

use tokio::time::Instant;

use crate::{
    base::{clock, limits},
    kube::{Pod, pods::Phase},
};

/// If one pod has not answered by then, the next is dialled beside it.
const HEDGE_AFTER: Duration = Duration::from_millis(400);
const DIAL_LIMIT: usize = 3;
/// A new pod is probably a rollout, so a link to it is kept warm this long in case the serving pod is next to go.
const STANDBY_FOR: Duration = limits::HOLD;
/// A link that lasted this long clears its pod's record.
const STABLE_AFTER: Duration = limits::GRACE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Leaves by being dialled, once `retry_at` has passed.
    Idle,
    /// Leaves by answering, failing, or no longer being needed.
    Dialing(Instant),
    /// Has answered, but takes no traffic. Leaves by being promoted, failing, or outliving its use as a standby.
    Warm,
    /// Leaves by failing, or when its pod is no longer ready.
    Serving(Instant),
}

struct Slot {
    pod: Pod,
    stage: Stage,
    failures: u32,
    retry_at: Instant,
    standby_until: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PodAction {
    Dial(Pod),
    Promote(Pod),
    /// Stop dialling this pod, or retire the link to it. The phase is the reason.
    Leave(Pod),
}

#[derive(Default)]
pub struct PodSelector {
    slots: Vec<Slot>,
}

impl PodSelector {
    pub fn observe(&mut self, pods: &[Pod], now: Instant) {
        let is_serving = self.is_serving();
        for slot in &mut self.slots {
            let gone = || Pod { phase: Phase::NotRunning, ..slot.pod.clone() };
            let pod = pods.iter().find(|pod| pod.uid == slot.pod.uid).cloned().unwrap_or_else(gone);
            if pod.phase != slot.pod.phase {
                slot.retry_at = now;
                if is_serving && slot.pod.phase == Phase::NotRunning {
                    slot.standby_until = now + STANDBY_FOR;
                }
            }
            slot.pod = pod;
        }
        self.slots.retain(|slot| slot.stage != Stage::Idle || pods.iter().any(|pod| pod.uid == slot.pod.uid));
        for pod in pods {
            if self.slots.iter().all(|slot| slot.pod.uid != pod.uid) {
                let standby_until = if is_serving { now + STANDBY_FOR } else { now };
                self.slots.push(Slot {
                    pod: pod.clone(),
                    stage: Stage::Idle,
                    failures: 0,
                    retry_at: now,
                    standby_until,
                });
            }
        }
    }

    pub fn answered(&mut self, uid: &str) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.pod.uid == uid) {
            slot.stage = Stage::Warm;
        }
    }

    /// A pod is never given up, only tried later than the others.
    pub fn failed(&mut self, uid: &str, now: Instant, cap: Duration) {
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.pod.uid == uid) else { return };
        let was_stable = matches!(slot.stage, Stage::Serving(since) if now - since >= STABLE_AFTER);
        slot.failures = if was_stable { 1 } else { slot.failures.saturating_add(1) };
        slot.retry_at = if was_stable { now } else { now + clock::backoff(slot.failures, cap) };
        slot.stage = Stage::Idle;
    }

    /// A call is waiting, so no pause may last longer than `longest`.
    pub fn retry_now(&mut self, now: Instant, longest: Duration) {
        for slot in &mut self.slots {
            slot.retry_at = slot.retry_at.min(now + longest);
        }
    }

    pub fn is_serving(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.stage, Stage::Serving(_)))
    }

    pub fn has_ready_pod(&self) -> bool {
        self.slots.iter().any(|slot| slot.pod.phase == Phase::Ready)
    }

    /// What to do now, and when to ask again if nothing happens first.
    pub fn plan(&mut self, now: Instant) -> (Vec<PodAction>, Option<Instant>) {
        let mut steps = Vec::new();
        self.slots.sort_by_key(|slot| (slot.pod.phase != Phase::Ready, slot.failures, Reverse(slot.pod.created)));
        self.leave(&mut steps, |slot| match slot.pod.phase {
            Phase::Ready => false,
            Phase::Starting => matches!(slot.stage, Stage::Serving(_)),
            Phase::NotRunning | Phase::Terminating => true,
        });
        if !self.is_serving()
            && let Some(slot) =
                self.slots.iter_mut().find(|slot| slot.stage == Stage::Warm && slot.pod.phase == Phase::Ready)
        {
            slot.stage = Stage::Serving(now);
            slot.standby_until = now;
            steps.push(PodAction::Promote(slot.pod.clone()));
        }
        let wake = if self.is_serving() { self.keep_standby(now, &mut steps) } else { self.seek(now, &mut steps) };
        (steps, wake)
    }

    fn leave(&mut self, steps: &mut Vec<PodAction>, should: impl Fn(&Slot) -> bool) {
        for slot in self.slots.iter_mut().filter(|slot| slot.stage != Stage::Idle && should(slot)) {
            slot.stage = Stage::Idle;
            steps.push(PodAction::Leave(slot.pod.clone()));
        }
    }

    fn keep_standby(&mut self, now: Instant, steps: &mut Vec<PodAction>) -> Option<Instant> {
        let candidates = self.slots.iter().filter(|slot| slot.can_answer() && slot.standby_until > now);
        let standby = candidates.max_by_key(|slot| slot.stage != Stage::Idle).map(|slot| slot.pod.uid.clone());
        self.leave(steps, |slot| !matches!(slot.stage, Stage::Serving(_)) && Some(&slot.pod.uid) != standby.as_ref());
        let slot = self.slots.iter_mut().find(|slot| Some(&slot.pod.uid) == standby.as_ref())?;
        if slot.stage == Stage::Idle && slot.retry_at <= now {
            slot.dial(now, steps);
        }
        Some(if slot.stage == Stage::Idle { slot.retry_at } else { slot.standby_until })
    }

    /// Pods that are only starting are dialled too, so that the link is there the moment that they are ready.
    fn seek(&mut self, now: Instant, steps: &mut Vec<PodAction>) -> Option<Instant> {
        loop {
            let busy = || self.slots.iter().filter(|slot| slot.stage != Stage::Idle);
            let latest = busy().filter(|slot| slot.pod.phase == Phase::Ready).filter_map(Slot::dialled).max();
            let free_at = latest.map_or(now, |since| since + HEDGE_AFTER);
            let has_room = |phase| busy().filter(|slot| slot.pod.phase == phase).count() < DIAL_LIMIT;
            let idle = self.slots.iter().enumerate().filter(|(_, slot)| slot.stage == Stage::Idle && slot.can_answer());
            let due = idle
                .filter(|(_, slot)| has_room(slot.pod.phase))
                .map(|(at, slot)| (slot.retry_at.max(free_at).max(now), at));
            let (when, at) = due.min()?;
            if when > now {
                return Some(when);
            }
            self.slots[at].dial(now, steps);
        }
    }
}

impl Slot {
    fn can_answer(&self) -> bool {
        matches!(self.pod.phase, Phase::Ready | Phase::Starting)
    }

    fn dialled(&self) -> Option<Instant> {
        if let Stage::Dialing(since) = self.stage { Some(since) } else { None }
    }

    fn dial(&mut self, now: Instant, steps: &mut Vec<PodAction>) {
        self.stage = Stage::Dialing(now);
        steps.push(PodAction::Dial(self.pod.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    const CAP: Duration = Duration::from_secs(1);

    fn pod(name: &str, phase: Phase, created: i64) -> Pod {
        Pod { name: name.into(), uid: name.into(), phase, created, ..Pod::default() }
    }

    fn steps(selector: &mut PodSelector, now: Instant) -> Vec<String> {
        let describe = |step| match step {
            PodAction::Dial(pod) => format!("dial {}", pod.name),
            PodAction::Promote(pod) => format!("promote {}", pod.name),
            PodAction::Leave(pod) => format!("leave {}", pod.name),
        };
        selector.plan(now).0.into_iter().map(describe).collect()
    }

    fn serving_from_old(now: Instant) -> PodSelector {
        let mut selector = PodSelector::default();
        selector.observe(&[pod("old", Ready, 1)], now);
        assert_eq!(steps(&mut selector, now), ["dial old"]);
        selector.answered("old");
        assert_eq!(steps(&mut selector, now), ["promote old"]);
        selector
    }

    #[test]
    fn in_a_rollout_the_new_link_is_warm_before_the_old_one_is_left() {
        let now = Instant::now();
        let mut selector = serving_from_old(now);
        selector.observe(&[pod("old", Ready, 1), pod("new", Starting, 2)], now);
        assert_eq!(steps(&mut selector, now), ["dial new"]);
        selector.answered("new");
        assert!(steps(&mut selector, now).is_empty());
        selector.observe(&[pod("old", Terminating, 1), pod("new", Ready, 2)], now);
        assert_eq!(steps(&mut selector, now), ["leave old", "promote new"]);
    }

    #[test]
    fn a_standby_is_closed_when_no_rollout_follows() {
        let now = Instant::now();
        let mut selector = serving_from_old(now);
        selector.observe(&[pod("old", Ready, 1), pod("second", Ready, 2)], now);
        assert_eq!(steps(&mut selector, now), ["dial second"]);
        selector.answered("second");
        assert_eq!(selector.plan(now).1, Some(now + STANDBY_FOR));
        assert_eq!(steps(&mut selector, now + STANDBY_FOR), ["leave second"]);
    }

    #[test]
    fn a_pod_that_answers_gets_no_traffic_until_it_is_ready() {
        let mut selector = PodSelector::default();
        let now = Instant::now();
        selector.observe(&[pod("going", Terminating, 2), pod("coming", Starting, 1)], now);
        assert_eq!(steps(&mut selector, now), ["dial coming"]);
        selector.answered("coming");
        assert!(steps(&mut selector, now).is_empty());
    }

    #[test]
    fn a_silent_pod_is_overtaken_by_the_next() {
        let mut selector = PodSelector::default();
        let now = Instant::now();
        selector.observe(&[pod("silent", Ready, 2), pod("other", Ready, 1)], now);
        assert_eq!(steps(&mut selector, now), ["dial silent"]);
        assert_eq!(steps(&mut selector, now + HEDGE_AFTER), ["dial other"]);
        selector.answered("other");
        assert_eq!(steps(&mut selector, now + HEDGE_AFTER), ["promote other", "leave silent"]);
    }

    #[test]
    fn the_last_pod_is_never_given_up() {
        let mut now = Instant::now();
        let mut selector = serving_from_old(now);
        for _ in 0..100 {
            selector.failed("old", now, CAP);
            assert!(steps(&mut selector, now).is_empty(), "a pause comes first");
            now += CAP;
            assert_eq!(steps(&mut selector, now), ["dial old"]);
        }
    }
}
