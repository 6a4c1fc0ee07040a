//! Works through one application's line, a turn at a time.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Line, Request, follow::Follower, lease::Lease, order::Ticket, turn::Turn};
use crate::{
    argo::{
        Doc, Status,
        keys::{self, app},
        operation,
    },
    base::{Fault, Kind, clock, lock},
    calls::{
        Calls,
        reply::Answer,
        settle::{self, Evidence},
    },
};

/// What a caller from outside gets to read its result. It halves each time that another gets in before us, so that
/// an outside loop cannot keep us waiting for ever.
const COURTESY: Duration = Duration::from_secs(2);

pub async fn run(calls: Arc<Calls>, line: Arc<Line>, mut seen: Option<Doc>) {
    loop {
        let first = line.order.borrow().first().map(|(id, request)| (id, request.clone()));
        let Some((id, request)) = first else {
            if calls.queues.lines.remove_if(&line.application, |_, line| line.order.borrow().callers() == 0).is_some() {
                return calls.publish_queues();
            }
            continue;
        };
        let mut runner = Runner { calls: &calls, line: &line, id, request, lease: None };
        if calls.stopped.run_until_cancelled(Box::pin(runner.take_turn(seen.take()))).await.is_none() {
            let has_started = line.order.borrow().is_first_started();
            let stopping = Fault::new(Kind::Tunnel, "argotether shut down", "start it again");
            runner.answer(&Err(if has_started {
                settle::unknown(&runner.request.call, &stopping)
            } else {
                Status::undelivered(&stopping)
            }));
        }
        if let Some(turn) = lock(&line.turn).take() {
            turn.close();
        }
        if let Some(lease) = runner.lease {
            let will_ask_again = line.order.borrow().callers() > 0;
            lease.release(will_ask_again).await;
        }
    }
}

struct Runner<'a> {
    calls: &'a Arc<Calls>,
    line: &'a Line,
    id: Ticket,
    request: Request,
    lease: Option<Lease>,
}

impl Runner<'_> {
    async fn take_turn(&mut self, seen: Option<Doc>) {
        let (mut order, id) = (self.line.order.subscribe(), self.id);
        let deserted =
            async move { drop(order.wait_for(|order| order.first().is_none_or(|(first, _)| first != id)).await) };
        let sent = tokio::select! {
            biased;
            () = deserted => return,
            sent = self.send(seen) => sent,
        };
        let (answer, follower) = match sent {
            Ok(sent) => sent,
            Err(status) => return drop(self.answer(&Err(status))),
        };
        let Ok(started) = answer.message(self.request.call.protocol) else { return drop(self.answer(&Ok(answer))) };
        // The turn is in place before any caller can begin to read.
        let turn = Turn::new(&self.request.call, started);
        *lock(&self.line.turn) = Some(turn.clone());
        self.wait_for(format!("the {} before it", super::noun(self.request.call.rpc)), None);
        let connections = self.answer(&Ok(answer));
        turn.follow(follower).await;
        let round_trip = self.calls.pool.current().and_then(|link| link.round_trip()).unwrap_or_default();
        turn.until_read(&connections, round_trip).await;
    }

    /// Returns each caller's connection, where that tells when it has exited.
    fn answer(&self, outcome: &Result<Answer, Status>) -> Vec<Option<CancellationToken>> {
        let mut callers = Vec::new();
        self.line.order.send_modify(|order| callers = order.finish(self.id));
        if callers.len() > 1 && outcome.is_ok() {
            info!("{} identical calls for {} share one operation", callers.len(), self.line.application);
        }
        callers
            .into_iter()
            .filter_map(|caller| caller.answer.send(outcome.clone()).ok().map(|()| caller.connection))
            .collect()
    }

    async fn send(&mut self, mut seen: Option<Doc>) -> Result<(Answer, Follower), Status> {
        if self.calls.queues.settings.uses_lease {
            let acquired = self.calls.queues.leases.acquire(self.calls, &self.line.application, |holder| {
                self.announce(format!("the lease that {holder} holds"), None);
            });
            self.lease = Some(acquired.await.map_err(|fault| Status::undelivered(&fault))?);
            seen = None;
        }
        // Started before the request is sent, so that even the quickest operation is seen to end.
        let mut follower = Follower::start(self.calls, &self.request);
        let mut call = self.request.call.clone();
        let evidence = Evidence::prepare(self.calls, &mut call).await?;
        let mut overtaken = 0;
        let mut refusals = 0;
        loop {
            let state = match seen.take() {
                Some(state) => Some(state),
                None => self.calls.ask(&call, &self.request.application).await.ok(),
            };
            if let Some(state) = state {
                self.wait_out(state, &mut follower, &mut overtaken).await;
            }
            self.set_started(true);
            let answer = settle::send(self.calls, &call, &evidence).await?;
            if !super::is_busy(&answer, &call) {
                return Ok((answer, follower));
            }
            // The refusal comes before any write, so the request may be sent again.
            self.set_started(false);
            self.wait_for("an operation started elsewhere".into(), None);
            refusals += 1;
            sleep(clock::backoff(refusals, Duration::from_secs(2))).await;
        }
    }

    fn set_started(&self, has_started: bool) {
        self.line.order.send_if_modified(|order| order.set_started(self.id, has_started));
    }

    /// Returns when no operation runs, and whoever started the last one has had a moment to read its result.
    async fn wait_out(&self, mut state: Doc, follower: &mut Follower, overtaken: &mut u32) {
        let just_ended =
            operation::finished_at(&state).is_some_and(|at| (0..2).contains(&(Timestamp::now().as_second() - at)));
        let mut is_owed_courtesy = just_ended && operation::tag(&state).is_none() && !operation::is_automated(&state);
        let (mut was_running, mut free_at) = (false, None);
        loop {
            let is_running = state.get(app::OPERATION).is_some();
            if is_running && !was_running {
                (is_owed_courtesy, free_at) = (!operation::is_automated(&state), None);
                *overtaken += 1;
                self.announce(operation::describe(&state), operation::started_at(&state));
            }
            was_running = is_running;
            if !is_running && !is_owed_courtesy {
                return;
            }
            let courtesy = COURTESY / (1 << overtaken.saturating_sub(1).min(8));
            let next = if is_running {
                follower.next().await
            } else {
                // The CLI reads its result only once the application has been compared again.
                let allowed = Instant::now() + if operation::is_settled(&state) { courtesy } else { courtesy * 3 };
                let until = *free_at.insert(free_at.map_or(allowed, |earlier: Instant| earlier.min(allowed)));
                timeout_at(until, follower.next()).await.ok().flatten()
            };
            match next {
                Some(next) if keys::version(&next) > keys::version(&state) => state = next,
                Some(_) => {}
                None => return,
            }
        }
    }

    fn wait_for(&self, what: String, since: Option<Timestamp>) {
        *lock(&self.line.blocker) = Some((what, since.unwrap_or_else(Timestamp::now)));
        self.calls.publish_queues();
    }

    fn announce(&self, what: String, since: Option<Timestamp>) {
        self.wait_for(what, since);
        info!(
            "a {} of {} waits for {}, in place 1",
            super::noun(self.request.call.rpc),
            self.line.application,
            self.line.blocker()
        );
    }
}
