//! The layer that waits for a connection, and sends a call again for as long as that is safe.

use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tower::{Service, ServiceExt};

use super::Attempt;
use crate::{
    backend::{Backend, Connection, Undelivered},
    base::{Fault, Kind, clock, lock},
    calls::{Call, reply::Reply},
    telemetry::StatusStore,
};

/// A read that keeps failing on healthy connections may itself be what breaks them.
const LOST_LIMIT: u32 = 8;

/// How long calls wait, and for what.
pub struct HoldPolicy {
    pub backend: Arc<dyn Backend>,
    pub status_store: Arc<StatusStore>,
    hold: Mutex<Duration>,
    /// Fails every call that is still waiting.
    stopped: CancellationToken,
}

/// When one call's waiting has to end. The clock starts at the first need to wait.
#[derive(Default)]
pub struct HoldDeadline {
    held_until: Option<Instant>,
    answer_by: Option<Instant>,
}

impl HoldDeadline {
    pub fn of(call: &Call) -> Self {
        Self { held_until: None, answer_by: call.answer_by() }
    }

    fn at(&mut self, hold: Duration) -> Instant {
        let held_until = *self.held_until.get_or_insert_with(|| Instant::now() + hold);
        self.answer_by.map_or(held_until, |at| at.min(held_until))
    }
}

impl HoldPolicy {
    pub fn new(
        backend: Arc<dyn Backend>,
        status_store: Arc<StatusStore>,
        hold: Duration,
        stopped: CancellationToken,
    ) -> Self {
        Self { backend, status_store, hold: Mutex::new(hold), stopped }
    }

    pub fn hold(&self) -> Duration {
        *lock(&self.hold)
    }

    pub fn set_hold(&self, hold: Duration) {
        *lock(&self.hold) = hold;
    }

    pub(super) async fn connect(&self, deadline: &mut HoldDeadline) -> Result<Arc<dyn Connection>, Fault> {
        if let Some(connection) = self.backend.current() {
            return Ok(connection);
        }
        let hold = self.hold();
        let acquired = self.stopped.run_until_cancelled(self.backend.acquire(deadline.at(hold), hold)).await;
        acquired
            .unwrap_or_else(|| Err(Fault::shutting_down()))
            .inspect_err(|_| self.status_store.update(|status| status.calls_undelivered += 1))
    }
}

#[derive(Clone)]
pub struct Hold<S> {
    inner: S,
    policy: Arc<HoldPolicy>,
}

impl<S> Hold<S>
where
    S: Service<Attempt, Response = Reply, Error = Undelivered, Future: Send> + Clone + Send + 'static,
{
    pub fn new(inner: S, policy: Arc<HoldPolicy>) -> Self {
        Self { inner, policy }
    }

    async fn deliver(self, call: Arc<Call>) -> Result<Reply, Undelivered> {
        let (mut deadline, mut attempts, mut lost) = (HoldDeadline::of(&call), 0, 0);
        let mut last = None;
        loop {
            let connection = tokio::select! {
                biased;
                Some(()) = OptionFuture::from(call.withdrawn.as_ref().map(CancellationToken::cancelled)) => Err(Fault::shutting_down()),
                connection = self.policy.connect(&mut deadline) => connection,
            };
            let connection = connection.map_err(Undelivered::unsent)?;
            let request = call.request().ok_or_else(|| too_large_to_repeat(last.take()))?;
            let attempt = Attempt { connection: connection.clone(), call: call.clone(), request };
            let failure = match self.inner.clone().oneshot(attempt).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            attempts += 1;
            lost += u32::from(failure.may_have_arrived);
            let is_final = (failure.may_have_arrived && !call.rpc.is_safe_to_repeat())
                || failure.fault.is_lasting() && connection.lifecycle().is_ready();
            let is_late = |at: Instant| Instant::now() >= at;
            if is_final
                || lost >= LOST_LIMIT
                || call.answer_by().is_some_and(is_late)
                || (attempts > 1 && is_late(deadline.at(self.policy.hold())))
            {
                return Err(failure);
            }
            tracing::debug!("sending {} again: {}", call.describe(), failure.fault.cause);
            connection.request_probe();
            let _ = timeout(clock::backoff(attempts, Duration::from_secs(1)), connection.lifecycle().retired()).await;
            last = Some(failure);
        }
    }
}

impl<S> Service<Arc<Call>> for Hold<S>
where
    S: Service<Attempt, Response = Reply, Error = Undelivered, Future: Send> + Clone + Send + 'static,
{
    type Response = Reply;
    type Error = Undelivered;
    type Future = BoxFuture<'static, Result<Reply, Undelivered>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Undelivered>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Arc<Call>) -> Self::Future {
        Box::pin(self.clone().deliver(call))
    }
}

fn too_large_to_repeat(last: Option<Undelivered>) -> Undelivered {
    let cause = last.as_ref().map_or("the request broke off", |failure| &failure.fault.cause);
    let fault = Fault::new(
        Kind::Tunnel,
        format!("{cause}, and the request's body was too large to keep (16 MiB)"),
        "send it again",
    );
    Undelivered { fault, may_have_arrived: last.is_none_or(|failure| failure.may_have_arrived) }
}
