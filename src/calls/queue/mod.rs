//! Syncs and rollbacks of one application take turns, and each caller gets its own result.

mod follow;
mod lease;
mod order;
mod runner;
mod turn;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use dashmap::DashMap;
use http::{Response, header::ACCEPT_ENCODING};
use jiff::Timestamp;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, info};

use self::{
    order::{Order, Ticket},
    turn::Turn,
};
use super::{Call, Calls, call::Question, reply::Answer, settle};
use crate::{
    argo::{
        Code, Doc, Key, Status, caller,
        keys::{METADATA, SPEC, app::PROJECT, meta, query},
        methods::{Rpc, Stream},
    },
    base::{Body, lock, text},
    config::QueueSettings,
    telemetry::QueueSnapshot,
};

const BUSY: &str = "another operation is already in progress";

pub struct Queues {
    settings: QueueSettings,
    /// By `namespace/name`. A line exists exactly as long as its runner does.
    lines: DashMap<String, Arc<Line>>,
    /// By name, while calls for it are being checked.
    gates: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    runners: TaskTracker,
    leases: lease::Leases,
}

struct Line {
    application: String,
    order: watch::Sender<Order<Request, Caller>>,
    /// What the first in line is waiting for, and since when.
    blocker: Mutex<Option<(String, Timestamp)>>,
    /// The operation whose callers may still be reading their result.
    turn: Mutex<Option<Arc<Turn>>>,
}

#[derive(Clone)]
struct Request {
    call: Call,
    application: Question,
}

struct Caller {
    answer: oneshot::Sender<Result<Answer, Status>>,
    /// Closes when the caller has exited, if it is a kind of client for which that is so.
    connection: Option<CancellationToken>,
}

/// A place in a line, given up when dropped.
struct Place<'a> {
    calls: &'a Calls,
    line: Arc<Line>,
    ticket: Ticket,
}

impl PartialEq for Request {
    fn eq(&self, other: &Self) -> bool {
        let identity = |call: &Call| (call.protocol, call.rpc, call.argument(), caller::credentials(&call.headers));
        identity(&self.call) == identity(&other.call)
    }
}

impl Queues {
    pub fn new(settings: QueueSettings) -> Self {
        Self {
            settings,
            lines: DashMap::with_shard_amount(2),
            gates: Mutex::default(),
            runners: TaskTracker::new(),
            leases: lease::Leases::default(),
        }
    }

    fn gate(&self, name: String) -> Arc<tokio::sync::Mutex<()>> {
        let mut gates = lock(&self.gates);
        gates.retain(|_, gate| gate.strong_count() > 0);
        let gate = gates.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        gates.insert(name, Arc::downgrade(&gate));
        gate
    }

    /// Returns once every lease has been given back. `Calls::stopped` must have been cancelled.
    pub async fn closed(&self) {
        self.runners.close();
        self.runners.wait().await;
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

impl Calls {
    fn line_name(&self, namespace: &str, name: &str) -> String {
        format!("{}/{name}", if namespace.is_empty() { self.home_namespace() } else { namespace.to_owned() })
    }

    /// Sends a Sync or a Rollback when its turn has come. If the future is dropped before then, it never is.
    pub(super) async fn operate(self: &Arc<Self>, mut call: Call) -> Result<Answer, Status> {
        let Some(argument) = call.argument().filter(|_| self.queues.settings.is_on) else {
            return settle::write(self, call).await;
        };
        call.headers.remove(ACCEPT_ENCODING);
        let application = settle::application_of(call.rpc, &argument);
        // The checks run side by side, but places are taken in the order of arrival, which the lock's queue keeps.
        let gate = self.queues.gate(application.argument(query::NAME));
        let (in_order, seen) = tokio::join!(biased; gate.lock(), self.admit(&call, &application));
        let seen = seen?;
        let in_order = seen.is_some().then_some(in_order);
        if seen.is_none() {
            // The server gives its own verdict at once. It says "busy" only to a caller who has the permission.
            let answer = settle::write(self, call.clone()).await?;
            if !is_busy(&answer, &call) {
                return Ok(answer);
            }
        }
        let name = self.line_name(&application.argument(query::NAMESPACE), &application.argument(query::NAME));
        let (answer, mut answered) = oneshot::channel();
        let caller =
            Caller { answer, connection: call.connection.clone().filter(|_| turn::exits_with_its_connection(&call)) };
        let (what, deadline) = (noun(call.rpc), call.deadline);
        call.deadline = None;
        let place = self.join(name, Request { call, application }, caller, seen)?;

        drop(in_order);

        let arrived = Instant::now();
        let limit = deadline
            .and_then(|at| at.checked_sub(super::DEADLINE_MARGIN))
            .filter(|at| *at < arrived + self.queues.settings.wait);
        let out_of_time = async {
            sleep_until(limit.unwrap_or(arrived + self.queues.settings.wait)).await;
            // A request that is on its way has to be answered for; it is too late to say that it did not run.
            let has_started =
                |order: &Order<_, _>| order.place(place.ticket).is_none_or(|(_, has_started)| has_started);
            let _ = place.line.order.subscribe().wait_for(|order| !has_started(order)).await;
        };
        tokio::select! {
            biased;
            answer = &mut answered => answer.unwrap_or_else(|_| Err(Status::ours(Code::Unknown, "the queue was lost; check the application's last operation"))),
            () = out_of_time => {
                let (code, remedy) = if limit.is_some() { (Code::DeadlineExceeded, "allow the call more time") } else { (Code::Aborted, "raise --queue-wait") };
                let (waited, name) = (text::duration(arrived.elapsed()), &place.line.application);
                let cause = format!("this {what} of {name} was not run: it waited {waited} for {}", place.line.blocker());
                Err(Status::ours(code, format!("{cause}; end that with `argocd app terminate-op {name}`, or {remedy}")))
            }
        }
    }

    /// The application, if the caller may both see and sync it. Nobody else gets a place, or hears about the line.
    async fn admit(&self, call: &Call, application: &Question) -> Result<Option<Doc>, Status> {
        let verdict = async {
            let found = self.ask(call, application).await?;
            let (metadata, project) = (found.at(&[METADATA]), found.at(&[SPEC]).text(PROJECT));
            let namespace =
                Some(metadata.text(meta::NAMESPACE)).filter(|namespace| *namespace != self.home_namespace());
            let project = if project.is_empty() { "default".into() } else { project };
            let subject = [Some(project), namespace, Some(metadata.text(meta::NAME))]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join("/");
            let arguments = vec![
                (Key(3, "subresource"), subject),
                (Key(1, "resource"), "applications".into()),
                (Key(2, "action"), "sync".into()),
            ];
            let question = Question {
                grpc: "/account.AccountService/CanI",
                rest: "account/can-i/applications/sync/{}",
                arguments,
            };
            Ok::<_, Status>((self.ask(call, &question).await?.text(Key(1, "value")) == "yes").then_some(found))
        };
        verdict.await.or_else(|status| if status.is_ours() { Err(status) } else { Ok(None) })
    }

    fn join(
        self: &Arc<Self>,
        application: String,
        request: Request,
        caller: Caller,
        seen: Option<Doc>,
    ) -> Result<Place<'_>, Status> {
        let (what, mut is_new) = (noun(request.call.rpc), false);
        let entry = self.queues.lines.entry(application.clone()).or_insert_with(|| {
            is_new = true;
            Arc::new(Line {
                application,
                order: watch::Sender::default(),
                blocker: Mutex::default(),
                turn: Mutex::default(),
            })
        });
        let (line, mut ticket) = (entry.clone(), 0);
        let waiting = line.order.borrow().callers();
        if waiting >= self.queues.settings.limit {
            let cause = format!("{waiting} calls for {} are already waiting for {}", line.application, line.blocker());
            return Err(Status::ours(
                Code::ResourceExhausted,
                format!("{cause}; try again later, or raise --queue-limit"),
            ));
        }
        line.order.send_modify(|order| ticket = order.join(request, caller));
        drop(entry);
        if is_new {
            self.queues.runners.spawn(runner::run(self.clone(), line.clone(), seen).in_current_span());
        } else if let Some((place, _)) = line.order.borrow().place(ticket) {
            info!("a {what} of {} waits for {}, in place {place}", line.application, line.blocker());
        }
        self.publish_queues();
        Ok(Place { calls: self, line, ticket })
    }

    fn publish_queues(&self) {
        let describe = |line: &Line| {
            let (blocked_by, since) = lock(&line.blocker).clone().unzip();
            QueueSnapshot {
                application: line.application.clone(),
                waiting: line.order.borrow().callers(),
                blocked_by,
                since,
            }
        };
        let mut queues: Vec<_> = self.queues.lines.iter().map(|line| describe(&line)).collect();
        queues.sort_by(|a, b| a.application.cmp(&b.application));
        self.status_store.update(|status| status.queues = queues);
    }

    /// The turn whose result this Get or Watch may be reading, judging by its application and credentials.
    fn turn_for(&self, call: &Call) -> Option<Arc<Turn>> {
        if self.queues.lines.is_empty() {
            return None;
        }
        let argument = call.argument()?;
        let line = self
            .queues
            .lines
            .get(&self.line_name(&argument.text(query::NAMESPACE), &argument.text(query::NAME)))?
            .clone();
        lock(&line.turn).clone().filter(|turn| turn.is_read_by(call))
    }

    pub(super) async fn get_application(&self, call: Call) -> Response<Body> {
        match self.turn_for(&call) {
            Some(turn) => Box::pin(turn.get(self, call)).await,
            None => self.forward(&call, None).await,
        }
    }

    pub(super) async fn watch_applications(self: &Arc<Self>, call: Call) -> Response<Body> {
        match self.turn_for(&call) {
            Some(turn) => Box::pin(turn.watch(self, call)).await,
            None => self.stream(call, Stream::Applications).await,
        }
    }
}

impl Line {
    fn blocker(&self) -> String {
        lock(&self.blocker)
            .as_ref()
            .map_or("the calls before it".to_owned(), |(what, since)| format!("{what} (since {since:.0})"))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.order.send_modify(|order| order.leave(self.ticket));
        self.calls.publish_queues();
    }
}
