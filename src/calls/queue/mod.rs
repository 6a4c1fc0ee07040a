//! Syncs and rollbacks of one application take turns, and each caller gets its own result. See `docs/queue.md`.

mod admission;
mod courtesy;
mod follower;
mod phase;
mod probe;
mod reader;
mod tracker;
mod turn;
mod wait_list;
mod worker;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use dashmap::DashMap;
use http::{HeaderMap, header::ACCEPT_ENCODING};
use jiff::Timestamp;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, info};

use self::{
    admission::{Admission, Admitted},
    reader::Reader,
    turn::{Caller, Turn},
    wait_list::{Ticket, WaitList},
};
use super::{
    Call,
    client::ArgoClient,
    leases::ArrivalTime,
    locks::Locks,
    pacer::Pacer,
    read_request::AppRef,
    reply::Answer,
    shutdown::{Awaited, Shutdown},
    waits::Waits,
    writes::Writes,
};
use crate::{
    argo::{Code, Doc, Status, caller, keys::query, methods::Rpc},
    base::{self, Fault, Observable, clock, lock, text},
    config::QueueSettings,
    telemetry::{QueueSnapshot, StatusStore},
};

/// Argo CD's refusal, `ErrAnotherOperationInProgress` in util/argo/argo.go.
const BUSY: &str = "another operation is already in progress";

#[derive(Clone)]
pub struct SyncQueue(Arc<AllQueues>);

struct AllQueues {
    client: ArgoClient,
    writes: Writes,
    pacer: Arc<Pacer>,
    status_store: Arc<StatusStore>,
    shutdown: Shutdown,
    settings: Mutex<QueueSettings>,
    /// By `namespace/name`. Each exists exactly as long as its worker does.
    by_application: DashMap<String, Arc<AppQueue>>,
    admission: Admission,
    workers: TaskTracker,
    /// With the queue off: the CLI's syncs, and the watches on which it may be waiting for one.
    unqueued: TaskTracker,
    locks: Arc<Locks>,
}

struct AppQueue {
    name: String,
    wait_list: Observable<WaitList<SyncRequest, Waiter>>,
    blocker: Mutex<Option<Blocker>>,
    /// The operation whose callers may still read their result.
    turn: Mutex<Option<Arc<Turn>>>,
}

/// What the first in the queue is waiting for.
#[derive(Clone)]
struct Blocker {
    what: String,
    since: Timestamp,
    is_operation: bool,
}

#[derive(Clone)]
struct SyncRequest {
    call: Call,
    argument: Doc,
    credentials: HeaderMap,
    application: AppRef,
    arrival: ArrivalTime,
}

struct Waiter {
    answer: oneshot::Sender<Result<Answer, Status>>,
    caller: Caller,
    deadline: Option<Instant>,
    waits: Waits,
}

/// A place in a queue, given up when dropped.
struct Place<'a> {
    all: &'a AllQueues,
    queue: Arc<AppQueue>,
    ticket: Ticket,
}

impl PartialEq for SyncRequest {
    fn eq(&self, other: &Self) -> bool {
        (self.call.protocol, self.call.rpc, &self.argument, &self.credentials)
            == (other.call.protocol, other.call.rpc, &other.argument, &other.credentials)
    }
}

fn is_busy(answer: &Answer, call: &Call) -> bool {
    answer
        .message(call.protocol)
        .is_err_and(|status| status.code == Code::FailedPrecondition && status.message.contains(BUSY))
}

fn noun(rpc: Rpc) -> &'static str {
    if rpc == Rpc::Sync { "sync" } else { "rollback" }
}

fn refused_by_drain(rpc: Rpc) -> Status {
    let Fault { cause, remedy, .. } = Fault::shutting_down();
    Status::ours(Code::Unavailable, format!("this {} was not run: {cause}; {remedy}", noun(rpc)))
}

impl SyncQueue {
    pub fn new(
        client: ArgoClient,
        pacer: Arc<Pacer>,
        status_store: Arc<StatusStore>,
        shutdown: Shutdown,
        settings: QueueSettings,
        locks: Arc<Locks>,
    ) -> Self {
        Self(Arc::new(AllQueues {
            writes: Writes::new(client.clone(), status_store.clone()),
            client,
            pacer,
            status_store,
            shutdown,
            settings: Mutex::new(settings),
            by_application: DashMap::with_shard_amount(2),
            admission: Admission::default(),
            workers: TaskTracker::new(),
            unqueued: TaskTracker::new(),
            locks,
        }))
    }

    /// Those who are already waiting keep the limit that they came with.
    pub fn reconfigure(&self, settings: QueueSettings) {
        *lock(&self.0.settings) = settings;
    }

    pub fn settings(&self) -> QueueSettings {
        *lock(&self.0.settings)
    }

    pub fn has_callers(&self) -> bool {
        let has_callers = |queue: &AppQueue| {
            queue.wait_list.read(WaitList::callers) > 0 || lock(&queue.turn).as_ref().is_some_and(|turn| turn.is_owed())
        };
        !self.0.unqueued.is_empty() || self.0.by_application.iter().any(|queue| has_callers(&queue))
    }

    /// Returns once every Lease has been given back. The shutdown must have reached `stopped`.
    pub async fn closed(&self) {
        self.0.workers.close();
        self.0.workers.wait().await;
    }

    /// Sends a Sync or a Rollback when its turn has come. If the future is dropped before then, it never is.
    pub async fn submit(&self, mut call: Call) -> Result<Answer, Status> {
        let (all, settings, arrived) = (&self.0, *lock(&self.0.settings), Instant::now());
        if all.shutdown.draining.is_cancelled() {
            return Err(refused_by_drain(call.rpc));
        }
        call.withdrawn = Some(all.shutdown.draining.clone());
        call.headers.remove(ACCEPT_ENCODING);
        let copy = call.clone();
        // The UI's Cancel only closes its panel, so a browser's sync that waited would run after it was called off.
        let argument = base::offload(call.size(), move || copy.argument().filter(|_| !copy.is_from_browser())).await;
        let Some(argument) = argument else { return all.writes.write(call).await };
        let application = AppRef::in_argument(call.rpc, &argument);
        // A queue that was turned off still sees its last turns through, and a newcomer must not be shown their result.
        if !settings.is_on && !all.by_application.contains_key(&all.name_of(&application)) {
            return all.send_unqueued(call).await;
        }

        let admitted = all.shutdown.draining.run_until_cancelled(all.admission.check(&all.client, &call, &application));
        let (seen, in_order) = match admitted.await.ok_or_else(|| refused_by_drain(call.rpc))?? {
            Admitted::Yes(seen, in_order) => (Some(seen), Some(in_order)),
            Admitted::Refused(answer) => return Ok(answer),
            // Sent now, it would be shown the result of the turn, whose credentials have proved their permission.
            Admitted::Unconfirmed if all.turn_of(&application).is_some_and(|turn| turn.has_credentials_of(&call)) => {
                (None, None)
            }
            // The server gives its own verdict at once. It says "busy" only to a caller who has the permission.
            Admitted::Unconfirmed => match all.writes.write(call.clone()).await? {
                answer if is_busy(&answer, &call) => (None, None),
                answer => return Ok(answer),
            },
        };
        let (answer, answered) = oneshot::channel();
        let (rpc, answer_by) = (call.rpc, call.answer_by());
        let waiter =
            Waiter { answer, caller: Caller::of(&call), deadline: call.deadline.take(), waits: call.waits.clone() };
        waiter.waits.note_queued();
        let name = all.name_of(&application);
        let is_behind = all.needs_lease(&name) && all.by_application.contains_key(&name);
        let arrival = if is_behind { ArrivalTime::noted(&all.client, &name) } else { ArrivalTime::now() };
        let request =
            SyncRequest { credentials: caller::credentials(&call.headers), call, argument, application, arrival };
        let place = all.join(request, waiter, seen, settings.limit)?;
        drop(in_order);

        let answer_by = answer_by.filter(|at| *at < arrived + settings.wait);
        tokio::select! {
            biased;
            answer = answered => answer.unwrap_or_else(|_| Err(Status::ours(Code::Unknown, "the queue was lost; check the application's last operation"))),
            () = place.unless_started(all.shutdown.draining.cancelled()) => Err(refused_by_drain(rpc)),
            () = place.unless_started(sleep_until(answer_by.unwrap_or(arrived + settings.wait))) => {
                Err(place.queue.waited_too_long(rpc, arrived.elapsed(), answer_by.is_none().then(|| settings.wait_flag())))
            }
        }
    }

    /// For a Get or Watch that may be a caller's, judging by its application, credentials and protocol.
    pub fn reader_for(&self, call: &Call) -> Option<Reader> {
        // With `fields`, the version and the operation may be missing from the reply.
        if self.0.by_application.is_empty() || call.is_observer() || call.parameter("fields").is_some() {
            return None;
        }
        let application = AppRef::in_argument(call.rpc, &call.argument()?);
        let turn = self.0.turn_of(&application).filter(|turn| turn.is_read_by(call))?;
        Some(Reader::new(turn, call.rpc != Rpc::GetApplication))
    }

    /// With the queue off, any watch that the CLI has on one application may be waiting for a sync.
    pub fn unqueued_wait(&self, call: &Call) -> Option<Awaited> {
        let is_named = || call.argument().is_some_and(|argument| !argument.text(query::NAME).is_empty());
        (!lock(&self.0.settings).is_on && caller::is_cli(&call.headers) && is_named())
            .then(|| Awaited { until: CancellationToken::new(), _counted: Some(self.0.unqueued.token()) })
    }
}

impl AllQueues {
    fn name_of(&self, application: &AppRef) -> String {
        application.qualified(&self.client.home_namespace())
    }

    fn needs_lease(&self, name: &str) -> bool {
        lock(&self.settings).uses_lease && !self.locks.holds(name)
    }

    fn turn_of(&self, application: &AppRef) -> Option<Arc<Turn>> {
        lock(&self.by_application.get(&self.name_of(application))?.turn).clone()
    }

    /// A drain gives the CLI the time to open its watch afterwards.
    async fn send_unqueued(&self, call: Call) -> Result<Answer, Status> {
        let counted = caller::is_cli(&call.headers).then(|| self.unqueued.token());
        let answer = self.writes.write(call).await;
        if let Some(counted) = counted {
            tokio::spawn(async move {
                sleep(clock::scaled(turn::QUIET)).await;
                drop(counted);
            });
        }
        answer
    }

    fn join(
        self: &Arc<Self>,
        request: SyncRequest,
        waiter: Waiter,
        seen: Option<Doc>,
        limit: usize,
    ) -> Result<Place<'_>, Status> {
        let (what, name, mut is_new) = (noun(request.call.rpc), self.name_of(&request.application), false);
        let entry = self.by_application.entry(name.clone()).or_insert_with(|| {
            is_new = true;
            Arc::new(AppQueue {
                name,
                wait_list: Observable::default(),
                blocker: Mutex::default(),
                turn: Mutex::default(),
            })
        });
        let (queue, waiting) = (entry.clone(), entry.wait_list.read(WaitList::callers));
        if waiting >= limit {
            let cause = format!("{waiting} calls for {} are already waiting for {}", queue.name, queue.blocker());
            return Err(Status::ours(
                Code::ResourceExhausted,
                format!("{cause}; try again later, or raise --queue-limit"),
            ));
        }
        let ticket = queue.wait_list.update(|list| list.join(request, waiter));
        drop(entry);
        if is_new {
            self.workers.spawn(worker::run(self.clone(), queue.clone(), seen).in_current_span());
        } else if let Some((place, _)) = queue.wait_list.read(|list| list.place(ticket)) {
            info!("a {what} of {} waits for {}, in place {place}", queue.name, queue.blocker());
        }
        self.publish();
        Ok(Place { all: self, queue, ticket })
    }

    fn publish(&self) {
        let describe = |queue: &AppQueue| {
            let (blocked_by, since) = lock(&queue.blocker).clone().map(|it| (it.what, it.since)).unzip();
            QueueSnapshot {
                application: queue.name.clone(),
                waiting: queue.wait_list.read(WaitList::callers),
                blocked_by,
                since,
            }
        };
        let mut queues: Vec<_> = self.by_application.iter().map(|queue| describe(&queue)).collect();
        queues.sort_by(|a, b| a.application.cmp(&b.application));
        self.status_store.update(|status| status.queues = queues);
    }
}

impl AppQueue {
    fn blocker(&self) -> String {
        lock(&self.blocker).as_ref().map_or("the calls before it".to_owned(), |Blocker { what, since, .. }| {
            format!("{what} (since {since:.0})")
        })
    }

    /// `flag` is the one that set the limit, unless the call's own deadline did.
    fn waited_too_long(&self, rpc: Rpc, waited: Duration, flag: Option<&str>) -> Status {
        let (name, waited) = (&self.name, text::duration(waited));
        let (code, remedy) = match flag {
            None => (Code::DeadlineExceeded, "allow the call more time".to_owned()),
            Some(flag) => (Code::Aborted, format!("raise {flag}")),
        };
        let is_operation = lock(&self.blocker).as_ref().is_some_and(|blocker| blocker.is_operation);
        let first =
            if is_operation { format!("end that with `argocd app terminate-op {name}`") } else { "try again".into() };
        let cause = format!("this {} of {name} was not run: it waited {waited} for {}", noun(rpc), self.blocker());
        Status::ours(code, format!("{cause}; {first}, or {remedy}"))
    }
}

impl Place<'_> {
    /// Returns after `reason`, but only while the request is not on its way: that one has to be answered for.
    async fn unless_started(&self, reason: impl Future<Output = ()>) {
        reason.await;
        self.queue
            .wait_list
            .wait_until(|list| list.place(self.ticket).is_some_and(|(_, has_started)| !has_started))
            .await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.queue.wait_list.update(|list| list.leave(self.ticket));
        self.all.publish();
    }
}
