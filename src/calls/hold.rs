//! Gets one call to argocd-server: waits for a link, and sends again for as long as that is safe.

use std::{sync::Arc, time::Duration};

use http::{Request, header::CONTENT_TYPE};
use tokio::time::{Instant, sleep, timeout};

use super::{Call, Calls, call::Question, reply::Reply};
use crate::{
    argo::{Code, Doc, Protocol, Status, methods::Rpc},
    base::{Fault, Kind, clock},
    pool::{Link, Payload, Undelivered},
};

/// A read that keeps failing on healthy links may itself be what breaks them.
const LOST_LIMIT: u32 = 8;
/// How long a read may go on waiting for a pod that is leaving, once another could answer it.
const LEAVING_GRACE: Duration = Duration::from_millis(400);
/// The UI's files usually arrive whole within these, and can then be fetched again after a fault.
const BRIEFLY: (Duration, usize) = (Duration::from_millis(500), 4 << 20);

/// When one call's waiting has to end. The clock starts at the first need to wait.
#[derive(Default)]
pub struct Patience(Option<Instant>);

impl Calls {
    pub async fn link(&self, patience: &mut Patience, deadline: Option<Instant>) -> Result<Arc<Link>, Fault> {
        if let Some(link) = self.pool.current() {
            return Ok(link);
        }
        let until = self.limit(patience, deadline);
        let stopped = || Fault::new(Kind::Tunnel, "it is shutting down", "start it again");
        let acquired = self.stopped.run_until_cancelled(self.pool.acquire(until, self.hold)).await;
        acquired
            .unwrap_or_else(|| Err(stopped()))
            .inspect_err(|_| self.status_store.update(|status| status.calls_undelivered += 1))
    }

    /// Just short of the call's own deadline, so that its client hears the cause rather than a bare timeout.
    pub(super) fn limit(&self, patience: &mut Patience, deadline: Option<Instant>) -> Instant {
        let held_until = *patience.0.get_or_insert_with(|| Instant::now() + self.hold);
        deadline.and_then(|at| at.checked_sub(super::DEADLINE_MARGIN)).map_or(held_until, |at| at.min(held_until))
    }

    /// A reply to a call with one reply is returned whole, so that a fault in the middle of it can still be mended.
    pub(super) async fn deliver(&self, call: &Call) -> Result<Reply, Undelivered> {
        let (mut patience, mut attempts, mut lost) = (Patience::default(), 0, 0);
        let mut last = None;
        loop {
            let link = self.link(&mut patience, call.deadline).await.map_err(Undelivered::unsent)?;
            let request = call.request().ok_or_else(|| too_large_to_repeat(last.take()))?;
            let failure = match self.attempt(&link, call, request).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            attempts += 1;
            lost += u32::from(failure.may_have_arrived);
            let is_final = (failure.may_have_arrived && !call.rpc.is_safe_to_repeat())
                || failure.fault.is_lasting() && !link.is_retired();
            if is_final
                || lost >= LOST_LIMIT
                || (attempts > 1 && Instant::now() >= self.limit(&mut patience, call.deadline))
            {
                return Err(failure);
            }
            tracing::debug!("sending {} again: {}", call.uri.path(), failure.fault.cause);
            link.request_probe();
            let _ = timeout(clock::backoff(attempts, Duration::from_secs(1)), link.retired()).await;
            last = Some(failure);
        }
    }

    async fn attempt(&self, link: &Arc<Link>, call: &Call, request: Request<Payload>) -> Result<Reply, Undelivered> {
        let is_safe = call.rpc.is_safe_to_repeat();
        let is_unary = !matches!(call.rpc, Rpc::OpenRead | Rpc::Stream(_) | Rpc::Unknown);
        let exchange = async {
            let response = tokio::select! {
                biased;
                response = self.exchange(link, call, request) => response?,
                fault = self.superseded(link), if is_safe => return Err(Undelivered::lost(fault)),
            };
            let mut reply = Reply::new(response, link.clone());
            let is_events = reply.head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream");
            if is_unary {
                reply.read(usize::MAX).await?;
            } else if is_safe && call.protocol == Protocol::Rest && !is_events {
                timeout(BRIEFLY.0, reply.read(BRIEFLY.1)).await.unwrap_or(Ok(()))?;
            }
            Ok(reply)
        };
        let mut reply = tokio::select! {
            biased;
            reply = exchange => reply?,
            fault = link.stalled(), if is_safe => return Err(Undelivered::lost(fault)),
            never = link.keep_probing() => never,
        };
        match is_unary.then(|| reply.failure(call.protocol)).flatten() {
            Some(status) => dying_words(link, &status, is_safe).await.map_or(Ok(reply), Err),
            None => Ok(reply),
        }
    }

    async fn superseded(&self, link: &Link) -> Fault {
        let fault = link.retired().await;
        sleep(LEAVING_GRACE + link.round_trip().unwrap_or_default() * 2).await;
        self.pool.serving().await;
        fault
    }

    /// A read on a caller's behalf, held and repeated like any other.
    pub(super) async fn ask(&self, caller: &Call, question: &Question) -> Result<Doc, Status> {
        let call = caller.asking(question);
        let answer = self.deliver(&call).await.and_then(Reply::into_answer);
        answer.map_err(|failure| Status::undelivered(&failure.fault))?.message(call.protocol)
    }
}

/// A server that is shutting down fails calls with errors that are about itself. Those are no answer to pass on.
async fn dying_words(link: &Link, status: &Status, is_safe: bool) -> Option<Undelivered> {
    let is_cut_off = matches!(status.code, Code::Unavailable | Code::Cancelled);
    if is_cut_off {
        // The news of the shutdown travels on the other tunnel, and may be a little behind.
        let _ = timeout(Duration::from_millis(100) + link.round_trip().unwrap_or_default(), link.retired()).await;
    }
    let is_suspect = is_cut_off || (is_safe && matches!(status.code, Code::Unknown | Code::Internal));
    if !is_suspect || !link.is_retired() {
        return None;
    }
    // The REST gateway reaches its own gRPC port over loopback. If that dial failed, no handler ran.
    let never_left_gateway =
        status.message.starts_with("connection error:") && status.message.contains("Error while dialing");
    Some(Undelivered { fault: link.retired().await, may_have_arrived: !never_left_gateway })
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
