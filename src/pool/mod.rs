//! Keeps one working link to one argocd-server pod, and makes calls wait while there is none.

mod connector;
mod grpc;
mod http1;
mod link;
mod pod_selector;
mod pod_socket;
mod supervisor;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};
use tracing::{debug, info, warn};

pub use self::{
    connector::Connector,
    link::{Link, PROBE_AFTER, Payload, Undelivered},
    supervisor::supervise,
};
use crate::{
    base::{Fault, Kind, text},
    telemetry::StatusStore,
};

/// How long a call waits for its one fresh attempt, once waiting has proved pointless.
const FRESH_ATTEMPT: Duration = Duration::from_secs(5);
/// An API server that has just started denies everything for a moment. So what worked before has to fail for this
/// long before calls stop waiting.
const LASTING_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
enum PoolState {
    Serving(Arc<Link>),
    Down(Outage),
}

#[derive(Clone)]
struct Outage {
    since: Instant,
    fault: Fault,
    is_lasting: bool,
    /// How many attempts to end it have failed.
    attempts: u64,
}

/// The callers' side.
#[derive(Clone)]
pub struct Pool {
    state: watch::Receiver<PoolState>,
    retry_now: Arc<Notify>,
    status_store: Arc<StatusStore>,
}

/// The side of whoever finds the links. It keeps the status in step.
pub struct Control {
    state: watch::Sender<PoolState>,
    retry_now: Arc<Notify>,
    status_store: Arc<StatusStore>,
    has_served: bool,
    lasting_since: Option<Instant>,
}

pub fn new(status_store: Arc<StatusStore>) -> (Pool, Control) {
    let (state, receiver) = watch::channel(PoolState::Down(Outage::before_first_link()));
    let retry_now = Arc::new(Notify::new());
    let pool = Pool { state: receiver, retry_now: retry_now.clone(), status_store: status_store.clone() };
    let mut control = Control { state, retry_now, status_store, has_served: false, lasting_since: None };
    control.begin();
    (pool, control)
}

impl Outage {
    fn before_first_link() -> Self {
        let fault = Fault::new(Kind::Tunnel, "the first connection is still being made", "try again in a moment");
        Self { since: Instant::now(), fault, is_lasting: false, attempts: 0 }
    }
}

impl Pool {
    pub fn current(&self) -> Option<Arc<Link>> {
        match &*self.state.borrow() {
            PoolState::Serving(link) if !link.is_retired() => Some(link.clone()),
            _ => None,
        }
    }

    /// Returns once some link is serving, however long that takes.
    pub async fn serving(&self) {
        let is_serving = |state: &PoolState| matches!(state, PoolState::Serving(link) if !link.is_retired());
        if self.state.clone().wait_for(is_serving).await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    /// Waits for a link until `deadline`. If waiting cannot help, or the outage is already older than `hold`, it
    /// waits for one fresh attempt only. Cancel safe.
    pub async fn acquire(&self, deadline: Instant, hold: Duration) -> Result<Arc<Link>, Fault> {
        let _held = self.status_store.held_calls.enter();
        let (mut state, arrived) = (self.state.clone(), Instant::now());
        // The outage as this call first found it, and whether it was hopeless then.
        let mut first_seen: Option<(Outage, bool)> = None;
        let mut fault = Fault::new(Kind::Tunnel, "the connection to argocd-server was just lost", "try again");
        loop {
            let mut until = deadline;
            match &*state.borrow_and_update() {
                PoolState::Serving(link) if !link.is_retired() => return Ok(link.clone()),
                PoolState::Serving(_) => {}
                PoolState::Down(outage) => {
                    first_seen.take_if(|(seen, _)| seen.since != outage.since);
                    let (seen, was_hopeless) = first_seen.get_or_insert_with(|| {
                        self.retry_now.notify_one();
                        (outage.clone(), outage.is_lasting || (outage.attempts > 0 && outage.since.elapsed() > hold))
                    });
                    fault = outage.fault.clone();
                    if (*was_hopeless || outage.is_lasting) && outage.attempts > seen.attempts {
                        break;
                    }
                    if *was_hopeless {
                        until = deadline.min(arrived + FRESH_ATTEMPT);
                    }
                }
            }
            if !matches!(timeout_at(until, state.changed()).await, Ok(Ok(()))) {
                break;
            }
        }
        let hint = self.status_store.snapshot().hint;
        Err(hint.map_or(fault, |hint| Fault::new(Kind::Credentials, "the credential plugin is waiting for you", hint)))
    }
}

impl Control {
    /// Returns when a call has begun to wait. Cancel safe.
    pub async fn retry_requested(&self) {
        self.retry_now.notified().await;
    }

    /// Starts the wait for a first link anew: whatever stood in its way has gone.
    pub fn begin(&mut self) {
        let outage = Outage::before_first_link();
        self.idle(outage.fault.clone());
        self.lasting_since = None;
        self.state.send_replace(PoolState::Down(outage));
    }

    /// Says why nothing is being tried.
    pub fn idle(&self, reason: Fault) {
        self.status_store.update(|status| status.fault = Some(reason));
    }

    pub fn outage(&self) -> Duration {
        match &*self.state.borrow() {
            PoolState::Down(outage) => outage.since.elapsed(),
            PoolState::Serving(_) => Duration::ZERO,
        }
    }

    fn serve(&mut self, link: Arc<Link>) {
        let (pod, about) = (&link.pod.name, &link.about);
        let after = if self.has_served { format!(", after {}", text::duration(self.outage())) } else { String::new() };
        self.status_store.record(|history| history.change(true, format!("serving from {pod}{after}")));
        if self.has_served {
            info!("serving again from pod {pod}{after}");
        } else {
            let security = if about.uses_tls { "TLS" } else { "plaintext" };
            let root =
                if about.root_path.is_empty() { String::new() } else { format!(", root path {}", about.root_path) };
            info!("ready: Argo CD {} in pod {pod}, by {} ({security}{root})", about.version, about.transport);
        }
        self.status_store.update(|status| {
            (status.ready, status.fault, status.pod) = (true, None, Some(pod.clone()));
            status.transport = Some(about.transport.to_string());
            status.upstream_tls = Some(about.uses_tls);
            status.root_path = Some(about.root_path.clone());
            status.argocd_version = Some(about.version.clone());
        });
        (self.has_served, self.lasting_since) = (true, None);
        self.state.send_replace(PoolState::Serving(link));
    }

    fn report_round_trip(&self) {
        let round_trip = match &*self.state.borrow() {
            PoolState::Serving(link) => link.round_trip(),
            PoolState::Down(_) => None,
        };
        let milliseconds = round_trip.map(|time| (time.as_secs_f64() * 1e4).round() / 10.0);
        self.status_store.update(|status| status.round_trip_ms = milliseconds);
        self.status_store.record(|history| history.round_trip(milliseconds));
    }

    /// Records that the link was lost, or that an attempt to make one failed.
    pub fn fail(&mut self, fault: Fault) {
        self.lasting_since = fault.is_lasting().then(|| self.lasting_since.unwrap_or_else(Instant::now));
        let is_lasting = self.lasting_since.is_some_and(|since| !self.has_served || since.elapsed() >= LASTING_AFTER);
        let previous = match &*self.state.borrow() {
            PoolState::Down(outage) => Some(outage.clone()),
            PoolState::Serving(_) => None,
        };
        match &previous {
            None => {
                info!("holding calls: {}", fault.cause);
                self.status_store.record(|history| history.change(false, fault.cause.clone()));
            }
            Some(outage) if outage.fault.kind == fault.kind && (outage.attempts > 0 || self.has_served) => {
                debug!("{fault}")
            }
            Some(_) if fault.kind == Kind::NoPod => info!("waiting: {}", fault.cause),
            Some(_) => warn!("{fault}"),
        }
        self.status_store.update(|status| {
            (status.ready, status.pod, status.round_trip_ms) = (false, None, None);
            status.outages += u64::from(previous.is_none());
            status.fault = Some(fault.clone());
            // Waiting for the first pod is no fault to remember.
            if self.has_served || fault.kind != Kind::NoPod {
                status.last_fault = Some(fault.clone());
            }
        });
        let (since, attempts) = previous.map_or((Instant::now(), 0), |outage| (outage.since, outage.attempts + 1));
        self.state.send_replace(PoolState::Down(Outage { since, fault, is_lasting, attempts }));
    }
}
