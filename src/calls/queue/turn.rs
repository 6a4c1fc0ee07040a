//! One of our operations, from its start until its callers have read their result.
//!
//! `argocd app sync` reads the application after the Sync call, and never checks whose operation it sees there. So
//! the next turn waits for that reading; and where an operation from outside does not, the callers are shown the
//! application as their own operation left it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Response, header};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::follow::Follower;
use crate::{
    argo::{
        Doc, Protocol, caller,
        framing::{Content, Framing, Splitter},
        keys::{self, app},
        methods::{Rpc, Stream},
        operation,
    },
    base::{Body, clock},
    calls::{
        Call, Calls,
        buffer::{Outlet, Spool, outlet},
        reply::{Answer, Reply},
        resume::objects,
    },
};

/// With no sign of a caller for this long, it is taken to have read its result or not to want it.
const QUIET: Duration = Duration::from_secs(3);
/// A bystander's watch looks like a caller's, so the wait for them has an end.
const READING_LIMIT: Duration = Duration::from_secs(30);
/// How far our own watch may be behind another that has already shown the next operation.
const WATCH_LAG: Duration = Duration::from_secs(3);

pub struct Turn {
    protocol: Protocol,
    credentials: HeaderMap,
    /// The application as the Sync or Rollback returned it.
    started: Doc,
    /// A Rollback cannot be tagged. Its CLI command does not look at the phase either.
    tag: Option<String>,
    /// The application as our operation left it.
    ending: watch::Sender<Option<Doc>>,
    readers: watch::Sender<Readers>,
    closed: CancellationToken,
}

#[derive(Clone, Copy, Default)]
struct Readers {
    open: usize,
    finished_watches: usize,
}

struct Reading {
    turn: Arc<Turn>,
    is_watch: bool,
}

/// Over native gRPC, the CLI keeps the connection of its Sync call until it exits.
pub fn exits_with_its_connection(call: &Call) -> bool {
    call.protocol == Protocol::Grpc
        && call.headers.get(header::USER_AGENT).is_some_and(|name| name.as_bytes().starts_with(b"argocd-client"))
}

impl Turn {
    pub fn new(call: &Call, started: Doc) -> Arc<Self> {
        Arc::new(Self {
            protocol: call.protocol,
            credentials: caller::credentials(&call.headers),
            tag: operation::tag(&started).filter(|_| call.rpc == Rpc::Sync),
            started,
            ending: watch::Sender::new(None),
            readers: watch::Sender::default(),
            closed: CancellationToken::new(),
        })
    }

    pub fn is_read_by(&self, call: &Call) -> bool {
        call.protocol == self.protocol && caller::credentials(&call.headers) == self.credentials
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    fn is_replaced_in(&self, state: &Doc) -> bool {
        self.tag.is_some() && keys::version(state) > keys::version(&self.started) && operation::tag(state) != self.tag
    }

    fn ending_in(&self, state: &Doc) -> Option<Doc> {
        let is_ours = match &self.tag {
            Some(tag) => {
                operation::ended_tag(state).as_ref() == Some(tag)
                    && (state.get(app::OPERATION).is_none() || self.is_replaced_in(state))
            }
            None => keys::version(state) > keys::version(&self.started) && state.get(app::OPERATION).is_none(),
        };
        is_ours.then(|| operation::as_settled(state))
    }

    /// Returns when the operation has ended.
    pub async fn follow(&self, mut follower: Follower) {
        let (mut state, mut give_up_at) = (Some(self.started.clone()), None);
        let ending = loop {
            let Some(now) = state else {
                let message = "argotether: another operation replaced this one before its result could be read, so its outcome is unknown; see `argocd app history`";
                break operation::as_error(&self.started, message);
            };
            if let Some(ending) = self.ending_in(&now) {
                break ending;
            }
            if self.is_replaced_in(&now) {
                give_up_at.get_or_insert_with(|| Instant::now() + WATCH_LAG);
            }
            state = match give_up_at {
                Some(deadline) => timeout_at(deadline, follower.next()).await.ok().flatten(),
                None => follower.next().await,
            };
        };
        self.ending.send_replace(Some(ending));
    }

    /// Returns when the callers are done with the result. `connections` has one entry for each.
    pub async fn until_read(&self, connections: &[Option<CancellationToken>], round_trip: Duration) {
        let tracked: Vec<_> = connections.iter().flatten().collect();
        let is_all_tracked = tracked.len() == connections.len();
        // A success mistaken for the next one's failure is bad; a failure mistaken for success is worse.
        let has_succeeded = self.ending.borrow().as_ref().is_some_and(|ending| operation::phase(ending) == "Succeeded");
        let factor = if tracked.is_empty() { 1 } else { 2 } * if has_succeeded { 1 } else { 2 };
        let quiet = clock::scaled(QUIET) * factor + round_trip * 4;
        let all_exited = async { drop(join_all(tracked.iter().map(|connection| connection.cancelled())).await) };
        let all_read = async {
            let mut readers = self.readers.subscribe();
            loop {
                let Readers { open, finished_watches } = *readers.borrow_and_update();
                let is_accounted_for =
                    open == 0 && finished_watches >= connections.len() && has_succeeded && tracked.is_empty();
                if is_accounted_for || (timeout(quiet, readers.changed()).await.is_err() && open == 0) {
                    break;
                }
            }
        };
        tokio::select! {
            () = all_exited, if is_all_tracked => {}
            () = all_read => {}
            () = tokio::time::sleep(clock::scaled(READING_LIMIT)) => {}
        }
    }

    /// What to show a caller in place of `state`, if that is already about another operation.
    async fn instead_of(&self, state: &Doc) -> Option<Doc> {
        if !self.is_replaced_in(state) {
            return None;
        }
        let mut ending = self.ending.subscribe();
        let _ = self.closed.run_until_cancelled(ending.wait_for(Option::is_some)).await;
        self.ending.borrow().clone()
    }

    fn reading(self: &Arc<Self>, is_watch: bool) -> Reading {
        self.readers.send_modify(|readers| readers.open += 1);
        Reading { turn: self.clone(), is_watch }
    }

    pub async fn get(self: Arc<Self>, calls: &Calls, mut call: Call) -> Response<Body> {
        let _reading = self.reading(false);
        call.headers.remove(header::ACCEPT_ENCODING);
        let answer = match calls.deliver(&call).await.and_then(Reply::into_answer) {
            Ok(answer) => answer,
            Err(failure) => return crate::calls::explain(&call, &failure).to_response(call.protocol),
        };
        let instead = match answer.message(call.protocol) {
            Ok(state) => self.instead_of(&state).await,
            Err(_) => None,
        };
        instead.map_or(answer, |ours| Answer::success(call.protocol, &ours)).into_response()
    }

    pub async fn watch(self: Arc<Self>, calls: &Arc<Calls>, call: Call) -> Response<Body> {
        let (reading, framing) = (self.reading(true), Framing::of(call.protocol, &call.headers));
        let (head, events) = calls.stream(call, Stream::Applications).await.into_parts();
        if events.is_end_stream() || head.status != http::StatusCode::OK {
            return Response::from_parts(head, events);
        }
        let (outlet, body) = outlet(Spool::default());
        tokio::spawn(async move {
            let trailers = tokio::select! {
                Some(trailers) = self.relay(events, framing, &outlet) => trailers,
                () = outlet.abandoned() => return,
            };
            drop(reading);
            outlet.finish(trailers).await;
        });
        Response::from_parts(head, body)
    }

    /// Once our ending has been shown in place of an event, later ones wait for the turn to close. The newest is then
    /// delivered, so that a bystander ends with the true state.
    async fn relay(&self, mut events: Body, framing: Framing, outlet: &Outlet) -> Option<Option<HeaderMap>> {
        let (mut splitter, mut withheld, mut has_shown_ending) = (Splitter::new(framing), None::<Bytes>, false);
        loop {
            let frame = tokio::select! {
                biased;
                () = self.closed.cancelled(), if withheld.is_some() => {
                    outlet.send(withheld.take()?).ok()?;
                    continue;
                }
                frame = events.frame() => frame.and_then(Result::ok).map(http_body::Frame::into_data),
            };
            match frame {
                Some(Ok(bytes)) => splitter.push(&bytes),
                end => return Some(end.and_then(|end| end.err()?.into_trailers().ok())),
            }
            while let Some(piece) = splitter.next().ok()? {
                let Content::Message(event) = piece.content else {
                    outlet.send(piece.raw).ok()?;
                    continue;
                };
                // Even after the turn has closed, a watch that is still open hears our ending before the next one.
                let is_free = objects::is_deletion(&event) || (has_shown_ending && self.closed.is_cancelled());
                let ours = if is_free { None } else { self.instead_of(&event.at(&[objects::APPLICATION])).await };
                withheld = ours.as_ref().map(|_| framing.message(&event.with_text(objects::EVENT_TYPE, "MODIFIED")));
                let shown = match ours {
                    None => Some(piece.raw),
                    Some(_) if std::mem::replace(&mut has_shown_ending, true) => None,
                    Some(ours) => Some(framing.message(&event.with(objects::APPLICATION, &ours))),
                };
                outlet.send(shown.unwrap_or_default()).ok()?;
            }
        }
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.turn.readers.send_modify(|readers| {
            readers.open -= 1;
            readers.finished_watches += usize::from(self.is_watch);
        });
    }
}
