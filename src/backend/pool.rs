//! Keeps one working link to one argocd-server pod or one URL, and makes calls wait while there is none.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};
use tracing::{debug, info, warn};

use super::{Backend, Connection, Site};
use crate::{
    base::{Fault, Kind, clock, lock, text},
    telemetry::StatusStore,
};

/// How long a call waits for its one fresh attempt, once waiting has proved pointless.
const FRESH_ATTEMPT: Duration = Duration::from_secs(5);
/// An API server that has just started denies everything for a moment. So what worked before has to fail for this
/// long before calls stop waiting.
const LASTING_AFTER: Duration = Duration::from_secs(5);

/// What was found out while connecting.
#[derive(Clone)]
pub struct About {
    /// Behind a URL there is no telling.
    pub pod: Option<String>,
    pub transport: &'static str,
    pub uses_tls: bool,
    /// Such as `/argo`, or empty.
    pub root_path: String,
    pub version: String,
}

#[derive(Clone)]
enum PoolState {
    Serving(Arc<dyn Connection>),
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

/// The callers' side. It outlives any number of [`Control`]s, so calls are held while one replaces another.
pub struct Pool {
    state: watch::Sender<PoolState>,
    retry_now: Notify,
    site: Mutex<Option<Site>>,
    has_served: AtomicBool,
    status_store: Arc<StatusStore>,
}

/// The side of whoever finds the links. It keeps the status in step, and takes its link with it when dropped.
pub struct Control {
    pool: Arc<Pool>,
    has_served: bool,
    lasting_since: Option<Instant>,
}

impl Outage {
    fn before_first_link() -> Self {
        let fault = Fault::new(Kind::Tunnel, "the first connection is still being made", "try again in a moment");
        Self { since: Instant::now(), fault, is_lasting: false, attempts: 0 }
    }
}

impl Backend for Pool {
    fn current(&self) -> Option<Arc<dyn Connection>> {
        match &*self.state.borrow() {
            PoolState::Serving(link) if link.lifecycle().is_ready() => Some(link.clone()),
            _ => None,
        }
    }

    fn acquire(&self, deadline: Instant, hold: Duration) -> BoxFuture<'_, Result<Arc<dyn Connection>, Fault>> {
        Box::pin(self.hold_until(deadline, hold))
    }

    fn ready(&self) -> BoxFuture<'_, Arc<dyn Connection>> {
        Box::pin(async {
            let mut state = self.state.subscribe();
            loop {
                if let Some(link) = self.current() {
                    return link;
                }
                let _ = state.changed().await;
            }
        })
    }

    fn site(&self) -> Option<Site> {
        lock(&self.site).clone()
    }
}

impl Pool {
    /// `site` is what is known before the first link.
    pub fn new(status_store: Arc<StatusStore>, site: Option<Site>) -> Arc<Self> {
        let outage = Outage::before_first_link();
        status_store.update(|status| status.fault = Some(outage.fault.clone()));
        let state = watch::Sender::new(PoolState::Down(outage));
        Arc::new(Self {
            state,
            retry_now: Notify::new(),
            site: Mutex::new(site),
            has_served: false.into(),
            status_store,
        })
    }

    /// Has a fresh attempt made, as a waiting call would.
    pub fn request_retry(&self) {
        self.retry_now.notify_one();
    }

    /// There must be only one at a time.
    pub fn control(self: &Arc<Self>) -> Control {
        Control { pool: self.clone(), has_served: self.has_served.load(Relaxed), lasting_since: None }
    }

    /// Where waiting is pointless, it waits for one fresh attempt only.
    async fn hold_until(&self, deadline: Instant, hold: Duration) -> Result<Arc<dyn Connection>, Fault> {
        let _held = self.status_store.held_calls.enter();
        let (mut state, arrived) = (self.state.subscribe(), Instant::now());
        // The outage as this call first found it, and whether it was hopeless then.
        let mut first_seen: Option<(Outage, bool)> = None;
        let mut fault = Fault::new(Kind::Tunnel, "the connection to argocd-server was just lost", "try again");
        loop {
            let mut until = deadline;
            match &*state.borrow_and_update() {
                PoolState::Serving(link) if link.lifecycle().is_ready() => return Ok(link.clone()),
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
        self.pool.retry_now.notified().await;
    }

    /// Starts the wait for a first link anew: whatever stood in its way has gone.
    pub fn begin(&mut self) {
        let outage = Outage::before_first_link();
        self.idle(outage.fault.clone());
        self.lasting_since = None;
        self.pool.state.send_replace(PoolState::Down(outage));
    }

    /// Says why nothing is being tried.
    pub fn idle(&self, reason: Fault) {
        self.pool.status_store.update(|status| status.fault = Some(reason));
    }

    pub fn outage(&self) -> Duration {
        match &*self.pool.state.borrow() {
            PoolState::Down(outage) => outage.since.elapsed(),
            PoolState::Serving(_) => Duration::ZERO,
        }
    }

    pub(super) fn serve(&mut self, about: &About, link: Arc<dyn Connection>) {
        let name = about.pod.clone().unwrap_or_else(|| self.pool.status_store.read(|status| status.server.clone()));
        let (at, kind) = if about.pod.is_some() { ("in", "pod ") } else { ("at", "") };
        let after = if self.has_served { format!(", after {}", text::duration(self.outage())) } else { String::new() };
        self.pool.status_store.record(|history| history.change(true, format!("serving from {name}{after}")));
        if self.has_served {
            info!("serving again from {kind}{name}{after}");
        } else {
            let security = if about.uses_tls { "TLS" } else { "plaintext" };
            let root =
                if about.root_path.is_empty() { String::new() } else { format!(", root path {}", about.root_path) };
            info!("ready: Argo CD {} {at} {kind}{name}, by {} ({security}{root})", about.version, about.transport);
        }
        self.pool.status_store.update(|status| {
            (status.ready, status.fault, status.pod) = (true, None, about.pod.clone());
            status.transport = Some(about.transport.to_string());
            status.upstream_tls = Some(about.uses_tls);
            status.root_path = Some(about.root_path.clone());
            status.argocd_version = Some(about.version.clone());
        });
        (self.has_served, self.lasting_since) = (true, None);
        self.pool.has_served.store(true, Relaxed);
        *lock(&self.pool.site) = Some(link.site().clone());
        self.pool.state.send_replace(PoolState::Serving(link));
        self.report_readings();
    }

    pub(super) fn report_readings(&self) {
        let (round_trip, version) = match &*self.pool.state.borrow() {
            PoolState::Serving(link) => (Some(link.round_trip()).filter(|time| !time.is_zero()), link.probed_version()),
            PoolState::Down(_) => (None, None),
        };
        let milliseconds = round_trip.map(|time| (time.as_secs_f64() * 1e4).round() / 10.0);
        self.pool.status_store.update(|status| {
            // Behind a URL, Argo CD can be upgraded under a link that lasts.
            (status.round_trip_ms, status.argocd_version) = (milliseconds, version.or(status.argocd_version.take()));
        });
        self.pool.status_store.record(|history| history.round_trip(milliseconds));
    }

    /// Records that the link was lost, or that an attempt to make one failed.
    pub fn fail(&mut self, fault: Fault) {
        self.lasting_since = fault.is_lasting().then(|| self.lasting_since.unwrap_or_else(Instant::now));
        let is_lasting = self.lasting_since.is_some_and(|since| !self.has_served || since.elapsed() >= LASTING_AFTER);
        let previous = match &*self.pool.state.borrow() {
            PoolState::Down(outage) => Some(outage.clone()),
            PoolState::Serving(_) => None,
        };
        match &previous {
            None => {
                info!("holding calls: {}", fault.cause);
                self.pool.status_store.record(|history| history.change(false, fault.cause.clone()));
            }
            Some(outage) if outage.fault.kind == fault.kind && (outage.attempts > 0 || self.has_served) => {
                debug!("{fault}")
            }
            Some(_) if fault.kind == Kind::NoPod => info!("waiting: {}", fault.cause),
            Some(_) => warn!("{fault}"),
        }
        self.pool.status_store.update(|status| {
            (status.ready, status.pod, status.round_trip_ms) = (false, None, None);
            status.outages += u64::from(previous.is_none());
            status.fault = Some(fault.clone());
            // Waiting for the first pod is no fault to remember.
            if self.has_served || fault.kind != Kind::NoPod {
                (status.last_fault, status.last_fault_at) = (Some(fault.clone()), Some(clock::now()));
            }
        });
        let (since, attempts) = previous.map_or((Instant::now(), 0), |outage| (outage.since, outage.attempts + 1));
        self.pool.state.send_replace(PoolState::Down(Outage { since, fault, is_lasting, attempts }));
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let fault = Fault::new(Kind::Tunnel, "the connection is being made anew", "try again in a moment");
        self.pool.status_store.update(|status| {
            (status.ready, status.pod, status.round_trip_ms, status.fault) = (false, None, None, Some(fault.clone()));
        });
        let outage = Outage { fault: fault.clone(), ..Outage::before_first_link() };
        if let PoolState::Serving(link) = self.pool.state.send_replace(PoolState::Down(outage)) {
            link.lifecycle().drain(fault);
        }
    }
}
