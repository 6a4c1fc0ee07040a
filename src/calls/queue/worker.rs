//! Works through one application's queue, a turn at a time, doing what each phase calls for.

use std::{pin::pin, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Instrument, info, warn};

use super::{
    SyncQueue,
    app_queue::{AppQueue, Blocker, SyncRequest, Waiter},
    courtesy::{Availability, Courtesy},
    follower::{Follower, Sighting},
    is_busy, noun,
    phase::{TurnEvent, TurnPhase},
    probe,
    tracker::{Ending, OperationProgress, Tracker},
    turn::{self, Turn},
    wait_list::Ticket,
};
use crate::{
    argo::{Doc, Operation, OperationState, Status, keys, operation},
    base::{self, Fault, Task, clock, limits, lock},
    calls::{
        Answer, ArgoClient, Lease, ReadFailure,
        writes::{self, PreparedWrite},
    },
};

/// While we wait for an operation from outside, this many refused Gets in a row leave the verdict to the server.
const REFUSAL_LIMIT: u32 = 3;
/// An application that could not be read for this long no longer holds a turn by itself.
const UNOBSERVED_AFTER: Duration = limits::SLOW_ANSWER;

pub async fn run(all: Arc<SyncQueue>, queue: Arc<AppQueue>, mut seen: Option<Doc>) {
    // The last turn's Lease is kept until the next has its place among the other machines'.
    let mut lease = None::<Lease>;
    loop {
        let first = queue.wait_list.read(|list| list.first().map(|(id, request)| (id, request.clone())));
        let Some((id, request)) = first else {
            if let Some(lease) = lease.take() {
                lease.release().await;
            }
            if all.by_application.remove_if(&queue.name, |_, it| it.waiting() == 0).is_some() {
                return all.publish();
            }
            continue;
        };
        let mut worker = TurnWorker {
            all: &all,
            queue: &queue,
            id,
            request,
            phase: TurnPhase::AwaitingLease,
            seen: seen.take(),
            courtesy: Courtesy::default(),
            busy_refusals: 0,
            may_probe: true,
            lease: lease.take(),
            follower: None,
            accepted: None,
        };
        match all.shutdown.stopped.run_until_cancelled(base::survive(Box::pin(worker.take_turn()))).await {
            Some(Some(())) => {}
            Some(None) => worker.abort(&Fault::task_died("this application's queue")),
            None => worker.abort(&Fault::shutting_down()),
        }
        if let Some(turn) = lock(&queue.turn).take() {
            turn.closed.cancel();
        }
        *lock(&queue.blocker) = None;
        lease = worker.lease.take();
    }
}

struct TurnWorker<'a> {
    all: &'a SyncQueue,
    queue: &'a AppQueue,
    id: Ticket,
    request: SyncRequest,
    phase: TurnPhase,
    /// The application as it was last read, until our request has been sent.
    seen: Option<Doc>,
    courtesy: Courtesy,
    busy_refusals: u32,
    may_probe: bool,
    lease: Option<Lease>,
    follower: Option<Follower>,
    accepted: Option<AcceptedOperation>,
}

struct AcceptedOperation {
    turn: Arc<Turn>,
    tracker: Tracker,
    tasks: Vec<Task>,
}

impl TurnWorker<'_> {
    async fn take_turn(&mut self) {
        let Self { queue, id, .. } = *self;
        while self.phase != TurnPhase::Done {
            let is_waited_for = self.accepted.is_none();
            let callers_left = queue.wait_list.wait_until(|list| list.first().is_none_or(|(first, _)| first != id));
            let event = tokio::select! {
                biased;
                () = callers_left, if is_waited_for => None,
                event = self.step() => event,
            };
            self.phase = self.phase.after(event.unwrap_or(TurnEvent::CallersDone));
        }
    }

    /// `None` once the callers have been refused.
    async fn step(&mut self) -> Option<TurnEvent> {
        let outcome = match self.phase {
            TurnPhase::AwaitingLease => self.await_lease().await,
            TurnPhase::AwaitingIdle => self.await_idle().await,
            TurnPhase::Sending => self.send().await,
            TurnPhase::Running | TurnPhase::Unobserved => return self.observe().await,
            TurnPhase::Reading | TurnPhase::Done => return self.let_read().await,
        };
        outcome.map_err(|status| self.answer(&Err(status))).ok()
    }

    async fn await_lease(&mut self) -> Result<TurnEvent, Status> {
        let previous = self.lease.take();
        let name = &self.queue.name;
        if self.all.needs_lease(name) {
            let arrival = self.request.arrival.clone();
            self.lease = Some(self.all.locks.leases.claim(&self.all.client, name, arrival, previous));
        }
        if let Some(lease) = &self.lease {
            let held = lease.until_held(|rival| self.announce(rival.describe(), None, false, rival.place));
            held.await.map_err(|fault| Status::undelivered(&fault))?;
            self.seen = None;
        }
        Ok(TurnEvent::LeaseHeld)
    }

    async fn await_idle(&mut self) -> Result<TurnEvent, Status> {
        // Started before the request is sent, so that even the quickest operation is seen to end.
        self.follower.get_or_insert_with(|| {
            Follower::start(self.all.client.clone(), self.all.pacer.clone(), self.request.clone())
        });
        if self.busy_refusals > 0 {
            sleep(clock::backoff(self.busy_refusals, limits::GRACE)).await;
        }
        let mut state = match self.seen.take() {
            Some(state) => state,
            None => match self.all.client.read(&self.request.call, &self.request.application.get()).await {
                Ok(state) => state,
                Err(ReadFailure::Refused(_)) => return Ok(TurnEvent::Idle),
                Err(ReadFailure::Undelivered(fault)) => return Err(Status::undelivered(&fault)),
            },
        };
        self.courtesy.begin(&state, clock::now());
        let mut refusals = 0;
        let probe_at = Instant::now() + probe::AFTER;
        while let Some(follower) = self.follower.as_ref().filter(|_| refusals < REFUSAL_LIMIT) {
            let idle_at = match self.courtesy.judge(&state, Instant::now()) {
                Availability::IdleAt(at) if at <= Instant::now() => break,
                Availability::IdleAt(at) => Some(at),
                Availability::Busy { is_news } => {
                    if is_news {
                        self.announce(Operation::latest_in(&state).describe(), operation::started_at(&state), true, 1);
                    }
                    None
                }
            };
            tokio::select! {
                biased;
                sighting = follower.next() => match sighting {
                    Sighting::State { application, .. } => {
                        refusals = 0;
                        state = std::cmp::max_by_key(application, state, keys::version);
                    }
                    Sighting::Deleted(_) => break,
                    Sighting::Unchanged | Sighting::Refused => refusals += 1,
                },
                () = clock::until(idle_at) => {}
                () = sleep_until(probe_at), if self.may_probe && idle_at.is_none() => {
                    self.may_probe = false;
                    if probe::could_be_refused(&self.all.client, &self.request, &state).await {
                        break;
                    }
                }
            }
        }
        self.seen = Some(state);
        Ok(TurnEvent::Idle)
    }

    async fn send(&mut self) -> Result<TurnEvent, Status> {
        let mut write = PreparedWrite::new(self.request.call.clone()).await;
        write.call.deadline = self.queue.wait_list.update(|list| {
            list.set_started(self.id, true);
            list.first_callers().for_each(|waiter| waiter.waits.note_sent());
            // It may go on for as long as any of its callers will wait.
            list.first_callers().map(|waiter| waiter.deadline).collect::<Option<Vec<_>>>()?.into_iter().max()
        });
        let answer = writes::send(&self.all.client, &write).await?;
        let was_busy = self.seen.as_ref().and_then(Operation::requested_in).is_some();
        let idle_version = self.seen.take().as_ref().map_or(0, keys::version);
        if is_busy(&answer, &write.call) {
            // The refusal comes before any write, so the request may be sent again.
            self.queue.wait_list.update(|list| {
                list.set_started(self.id, false);
                list.first_callers().for_each(|waiter| waiter.waits.note_queued());
            });
            if !was_busy {
                self.block_on("an operation started elsewhere".into(), None, true);
            }
            self.busy_refusals += 1;
            return Ok(TurnEvent::Busy);
        }
        let Ok(accepted) = answer.message(write.call.protocol) else {
            self.answer(&Ok(answer));
            return Ok(TurnEvent::CallersDone);
        };
        // The turn is in place before any caller can begin to read.
        let (answers, callers): (Vec<_>, Vec<_>) =
            self.take_waiters().map(|waiter| (waiter.answer, waiter.caller)).unzip();
        let turn = Turn::new(&self.request, keys::version(&accepted), &callers);
        *lock(&self.queue.turn) = Some(turn.clone());
        if callers.len() > 1 {
            info!("{} identical calls for {} share one operation", callers.len(), self.queue.name);
        }
        let tracker = Tracker::new(&accepted, write.tag(), idle_version, Instant::now());
        self.accepted =
            Some(AcceptedOperation { tasks: vec![base::spawn(turn.clone().watch_callers(callers))], turn, tracker });
        self.block_on(format!("the {} before it", noun(write.call.rpc)), None, true);
        for waiter in answers {
            let _ = waiter.send(Ok(answer.clone()));
        }
        Ok(TurnEvent::Accepted)
    }

    async fn observe(&mut self) -> Option<TurnEvent> {
        let all = self.all;
        let is_observed = self.phase == TurnPhase::Running;
        let (follower, AcceptedOperation { turn, tracker, .. }) = self.follower.as_ref().zip(self.accepted.as_mut())?;
        let ending = {
            let mut callers_done = pin!(async {
                if is_observed {
                    all.shutdown.draining.cancelled().await;
                    turn.until_read(&all.client).await;
                } else {
                    let _ = timeout(clock::scaled(turn::READING_LIMIT), turn.until_read(&all.client)).await;
                }
            });
            let mut seen_at = Instant::now();
            let mut may_ask = true;
            loop {
                match tracker.progress() {
                    OperationProgress::Ended(ending) => break ending,
                    OperationProgress::NeedsEvents if std::mem::take(&mut may_ask) => {
                        match all.client.read(&self.request.call, &self.request.application.events()).await {
                            Ok(events) => tracker.check_events(Some(&events)),
                            Err(ReadFailure::Refused(_)) => tracker.check_events(None),
                            Err(ReadFailure::Undelivered(_)) => {}
                        }
                        continue;
                    }
                    OperationProgress::NeedsEvents | OperationProgress::Pending => {}
                }
                tokio::select! {
                    biased;
                    sighting = follower.next() => {
                        match sighting {
                            Sighting::State { application, watch } => tracker.observe(&application, watch, Instant::now()),
                            Sighting::Deleted(application) => tracker.observe_deletion(&application, Instant::now()),
                            Sighting::Unchanged => tracker.observe_no_change(Instant::now()),
                            Sighting::Refused => continue,
                        }
                        if !is_observed {
                            return Some(TurnEvent::RegainedSight);
                        }
                        seen_at = Instant::now();
                        may_ask = true;
                    }
                    () = &mut callers_done => return Some(TurnEvent::CallersDone),
                    () = clock::until(is_observed.then(|| seen_at + UNOBSERVED_AFTER)) => return Some(TurnEvent::LostSight),
                }
            }
        };
        self.publish_ending(ending)
    }

    fn publish_ending(&mut self, ending: Ending) -> Option<TurnEvent> {
        let accepted = self.accepted.as_mut()?;
        let result = if ending.state.has_succeeded() { "succeeded" } else { "failed" };
        let result = if ending.is_unknown { "unknown" } else { result };
        self.all.client.status_store().count(|traffic| traffic.note_sync_result(result));
        if ending.is_unknown {
            warn!("the outcome of a {} of {} is unknown", noun(self.request.call.rpc), self.queue.name);
        }
        // The CLI takes the ending only after another comparison, for which nothing else would ask. The asking
        // ends with the turn.
        if ending.is_unknown && accepted.turn.is_awaited() {
            let refresh = refresh_until_compared(self.all.client.clone(), self.request.clone(), ending.state.clone());
            accepted.tasks.push(base::spawn(refresh.in_current_span()));
        }
        accepted.turn.state.update(|state| state.ending = Some(ending));
        self.follower = None;
        Some(TurnEvent::Ended)
    }

    async fn let_read(&self) -> Option<TurnEvent> {
        let what = noun(self.request.call.rpc);
        self.block_on(format!("the caller of the {what} before it to read its result"), None, false);
        let read = self.accepted.as_ref()?.turn.until_read(&self.all.client);
        if timeout(clock::scaled(turn::READING_LIMIT), read).await.is_err() {
            warn!("a caller has not read how its {what} of {} ended, and may now see another's", self.queue.name);
        }
        Some(TurnEvent::CallersDone)
    }

    fn take_waiters(&self) -> impl Iterator<Item = Waiter> + use<> {
        self.queue.wait_list.update(|list| list.finish(self.id)).into_iter()
    }

    fn answer(&self, outcome: &Result<Answer, Status>) {
        for waiter in self.take_waiters() {
            let _ = waiter.answer.send(outcome.clone());
        }
    }

    fn abort(&self, fault: &Fault) {
        self.answer(&Err(match self.phase {
            TurnPhase::Sending => writes::unknown(&self.request.call, fault),
            _ => Status::undelivered(fault),
        }));
    }

    fn block_on(&self, what: String, since: Option<Timestamp>, is_operation: bool) {
        *lock(&self.queue.blocker) = Some(Blocker { what, since: since.unwrap_or_else(clock::now), is_operation });
        self.all.publish();
    }

    fn announce(&self, what: String, since: Option<Timestamp>, is_operation: bool, place: usize) {
        self.block_on(what, since, is_operation);
        self.queue.log_wait(self.request.call.rpc, place);
    }
}

async fn refresh_until_compared(client: ArgoClient, request: SyncRequest, ending: OperationState) {
    for failures in 5.. {
        let refreshed = client.read(&request.call, &request.application.refresh()).await;
        if refreshed.is_ok_and(|application| operation::is_compared_since(&application, &ending)) {
            break;
        }
        sleep(clock::backoff(failures, limits::PING)).await;
    }
}
