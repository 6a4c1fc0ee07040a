//! One of our operations, from its acceptance until its callers are done with the result.
//!
//! `argocd app sync` reads the application after the Sync call, and never checks whose operation it sees there
//! (`waitOnApplicationStatus` in cmd/argocd/commands/app.go). So the next turn has to wait for that reading.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::HeaderMap;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{SyncRequest, tracker::Ending};
use crate::{
    argo::{Protocol, caller},
    base::{Observable, clock, limits},
    calls::{ArgoClient, Call, CallOrigin, client_connection::CallerPresence},
};

/// With no sign of a caller for this long, it is taken to have read its result or not to want it.
pub const QUIET: Duration = Duration::from_secs(3);
/// A bystander's reads look like a caller's, so they prolong a turn only this long. So does a caller that is still
/// connected after a success.
const SHORT_LIMIT: Duration = limits::SLOW_ANSWER;
/// The longest that a turn waits for its callers. A failure that is taken for a success is the worst that can happen.
pub const READING_LIMIT: Duration = Duration::from_secs(600);
/// grpc-go closes a connection after 30 min without a call (`idleTimeout` in its dialoptions.go), and the CLI goes on.
const CLI_KEEPS_IDLE_CONNECTION: Duration = Duration::from_secs(29 * 60);

pub struct Caller {
    origin: CallOrigin,
    /// Over native gRPC, the CLI keeps the connection of its Sync call until it exits, and uses it again only for the
    /// next application on its command line.
    exits_with_connection: bool,
}

pub struct Turn {
    protocol: Protocol,
    credentials: HeaderMap,
    accepted_at: Instant,
    pub accepted_version: u64,
    pub state: Observable<TurnState>,
    pub closed: CancellationToken,
}

pub struct TurnState {
    pub ending: Option<Ending>,
    pub attendance: Attendance,
}

/// Who may still want the result.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Attendance {
    /// For each caller, whether it exits with its connection, and what has become of that.
    callers: Vec<(bool, CallerPresence)>,
    /// Open watches that have not shown the ending in a form that the CLI takes.
    pub unserved_watches: usize,
    /// Gets that failed, or showed no result that the CLI would take. Their senders may well ask again, so these
    /// always prolong a turn.
    pub unserved_gets: usize,
    pub activity: ReadActivity,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ReadActivity {
    pub gets: ReadCount,
    pub watches: ReadCount,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ReadCount {
    pub open: usize,
    pub finished: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum ReadingNeed {
    Nothing,
    /// Somebody is plainly still waiting for the result.
    Waiting,
    /// Every caller has watched the operation succeed, unless some of those watches were bystanders'.
    ProbablyNothing,
    /// Nothing shows whether the callers are still there.
    Unknown,
}

impl Caller {
    pub fn of(call: &Call) -> Self {
        let exits_with_connection = call.protocol == Protocol::Grpc && caller::is_cli(&call.headers);
        Self { origin: call.origin.clone(), exits_with_connection }
    }
}

impl Attendance {
    fn remaining(&self) -> impl Iterator<Item = &(bool, CallerPresence)> {
        self.callers.iter().filter(|caller| **caller != (true, CallerPresence::Closed))
    }

    pub fn is_awaited(&self) -> bool {
        self.remaining().next().is_some()
    }

    fn need(&self, has_succeeded: bool, is_overdue: bool) -> ReadingNeed {
        let is_connected = |(exits_with_connection, presence): &(bool, CallerPresence)| {
            *presence == CallerPresence::Idle && (!has_succeeded || (*exits_with_connection && !is_overdue))
        };
        let ReadActivity { gets, watches } = self.activity;
        if !self.is_awaited() {
            ReadingNeed::Nothing
        } else if self.unserved_watches > 0 || gets.open > 0 || self.remaining().any(is_connected) {
            ReadingNeed::Waiting
        } else if has_succeeded && watches.open == 0 && watches.finished >= self.remaining().count() {
            ReadingNeed::ProbablyNothing
        } else {
            ReadingNeed::Unknown
        }
    }
}

impl Turn {
    pub fn new(request: &SyncRequest, accepted_version: u64, callers: &[Caller]) -> Arc<Self> {
        let callers = callers.iter().map(|caller| (caller.exits_with_connection, CallerPresence::Idle)).collect();
        let state = TurnState { ending: None, attendance: Attendance { callers, ..Attendance::default() } };
        Arc::new(Self {
            protocol: request.call.protocol,
            credentials: request.credentials.clone(),
            accepted_at: Instant::now(),
            accepted_version,
            state: Observable::new(state),
            closed: CancellationToken::new(),
        })
    }

    /// Keeps the attendance in step with the connections of the callers that it was made with.
    pub async fn watch_callers(self: Arc<Self>, callers: Vec<Caller>) {
        let watch = async |(place, caller): (usize, Caller)| {
            let mut presence = CallerPresence::Idle;
            while presence != CallerPresence::Closed {
                presence = caller.origin.changed_from(presence).await;
                let shows_exit = caller.exits_with_connection && self.accepted_at.elapsed() < CLI_KEEPS_IDLE_CONNECTION;
                self.state.update(|state| state.attendance.callers[place] = (shows_exit, presence));
            }
        };
        join_all(callers.into_iter().enumerate().map(watch)).await;
    }

    /// Whether some caller may still want the result.
    pub fn is_awaited(&self) -> bool {
        !self.closed.is_cancelled() && self.state.read(|state| state.attendance.is_awaited())
    }

    pub fn has_credentials_of(&self, call: &Call) -> bool {
        caller::credentials(&call.headers) == self.credentials
    }

    pub fn is_read_by(&self, call: &Call) -> bool {
        call.protocol == self.protocol && self.has_credentials_of(call) && self.is_awaited()
    }

    /// Returns when the callers are done with the result, or do not seem to want it.
    pub async fn until_read(&self, client: &ArgoClient) {
        let overdue_at = Instant::now() + clock::scaled(SHORT_LIMIT);
        let has_succeeded = self.state.read(|state| state.ending.as_ref().is_some_and(|it| it.state.has_succeeded()));
        loop {
            let is_overdue = Instant::now() >= overdue_at;
            let attendance = |state: &TurnState| Attendance {
                activity: if is_overdue { ReadActivity::default() } else { state.attendance.activity },
                ..state.attendance.clone()
            };
            let known = self.state.read(attendance);
            let round_trip = client.backend().current().map(|connection| connection.round_trip()).unwrap_or_default();
            let quiet = clock::scaled(QUIET) * if has_succeeded { 1 } else { 2 } + round_trip * 4;
            let quiet = match known.need(has_succeeded, is_overdue) {
                ReadingNeed::Nothing => return,
                ReadingNeed::Waiting => None,
                // By then the callers' own watches have been opened, and so are among those that have closed.
                ReadingNeed::ProbablyNothing => Some(quiet.saturating_sub(self.accepted_at.elapsed())),
                ReadingNeed::Unknown => Some(quiet),
            };
            tokio::select! {
                biased;
                () = self.state.wait_until(|state| attendance(state) != known) => {}
                () = sleep_until(overdue_at), if !is_overdue => {}
                // A caller that is held up by an outage is not quiet.
                () = client.worked_for(quiet.unwrap_or_default()), if quiet.is_some() => return,
            }
        }
    }
}
