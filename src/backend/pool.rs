//! Holds a target's one working link, and makes calls wait while there is none.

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

use super::{Backend, Connection, Search, Site};
use crate::{
    base::{Fault, Kind, clock, limits, lock, text},
    kube::Cluster,
    telemetry::StatusStore,
};

/// How long a call waits for its one fresh attempt, once waiting has proved pointless.
const FRESH_ATTEMPT: Duration = limits::PING;
/// An API server that has just started denies everything for a moment. So what worked before has to fail for this
/// long before calls stop waiting.
const LASTING_AFTER: Duration = limits::PING;

/// What was found out while connecting.
#[derive(Clone)]
pub struct About {
    pub endpoint: Endpoint,
    pub transport: &'static str,
    pub site: Site,
    pub version: String,
}

#[derive(Clone)]
pub enum Endpoint {
    Pod(String),
    Url(String),
}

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

/// The callers' side. It outlives any number of [`PoolControl`]s, so calls are held while one replaces another.
pub struct Pool {
    pub search: Search,
    state: watch::Sender<PoolState>,
    retry_now: Notify,
    site: Mutex<Option<Site>>,
    has_served: AtomicBool,
    status_store: Arc<StatusStore>,
}

/// The side of whoever finds the links. It keeps the status in step, and takes its link with it when dropped.
pub struct PoolControl {
    pool: Arc<Pool>,
    serving_since: Option<Instant>,
    lasting_since: Option<Instant>,
}

impl Outage {
    fn new(fault: Fault) -> Self {
        Self { since: Instant::now(), fault, is_lasting: false, attempts: 0 }
    }
}

fn still_connecting() -> Fault {
    Fault::new(Kind::Tunnel, "the first connection is still being made", "try again in a moment")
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
    pub fn new(search: Search, status_store: Arc<StatusStore>, site: Option<Site>) -> Arc<Self> {
        status_store.update(|status| status.fault = Some(still_connecting()));
        Arc::new(Self {
            search,
            state: watch::Sender::new(PoolState::Down(Outage::new(still_connecting()))),
            retry_now: Notify::new(),
            site: Mutex::new(site),
            has_served: false.into(),
            status_store,
        })
    }

    /// Why there is no link, if there is none.
    pub fn fault(&self) -> Option<Fault> {
        self.outage().map(|outage| outage.fault)
    }

    fn outage(&self) -> Option<Outage> {
        match &*self.state.borrow() {
            PoolState::Down(outage) => Some(outage.clone()),
            PoolState::Serving(_) => None,
        }
    }

    /// Has a fresh attempt made, as a waiting call would.
    pub fn request_retry(&self) {
        self.retry_now.notify_one();
    }

    /// There must be only one at a time.
    pub(super) fn control(self: &Arc<Self>) -> PoolControl {
        PoolControl { pool: self.clone(), serving_since: None, lasting_since: None }
    }

    /// Where waiting is pointless, it waits for one fresh attempt only.
    async fn hold_until(&self, deadline: Instant, hold: Duration) -> Result<Arc<dyn Connection>, Fault> {
        let _held = self.status_store.held_calls.enter();
        let mut state = self.state.subscribe();
        let arrived = Instant::now();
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
        let Some(prompt) = self.search.cluster().and_then(|cluster| cluster.plugin_prompt()) else { return Err(fault) };
        Err(Fault::new(Kind::Credentials, "the credential plugin is waiting for you", prompt))
    }
}

impl PoolControl {
    pub fn search(&self) -> &Search {
        &self.pool.search
    }

    /// Returns when a call has begun to wait. Cancel safe.
    pub async fn retry_requested(&self) {
        self.pool.retry_now.notified().await;
        if let Some(cluster) = self.search().cluster() {
            cluster.request_renewal();
        }
    }

    pub(super) async fn await_first_call(&mut self) {
        let cause = "the target is not looked for until the first call, because of --lazy";
        self.pool.status_store.update(|status| status.fault = Some(Fault::config(cause, "make a call")));
        self.retry_requested().await;
        self.begin_anew();
    }

    pub fn pin_cluster(&mut self) -> Result<Arc<Cluster>, Fault> {
        let is_new = self.search().has_yet_to_pin();
        let cluster = self.search().pin()?;
        if is_new {
            self.begin_anew();
        }
        Ok(cluster)
    }

    /// Says that Argo CD is there, although it has yet to answer.
    pub fn found(&mut self) {
        if self.pool.outage().is_some_and(|outage| outage.attempts > 0) {
            self.begin_anew();
        }
        self.search().note(Ok(()));
    }

    /// Whatever stood in the way of a first link has gone.
    fn begin_anew(&mut self) {
        self.pool.status_store.update(|status| status.fault = Some(still_connecting()));
        self.lasting_since = None;
        self.pool.state.send_replace(PoolState::Down(Outage::new(still_connecting())));
    }

    pub fn outage(&self) -> Duration {
        self.pool.outage().map_or(Duration::ZERO, |outage| outage.since.elapsed())
    }

    pub(super) fn served_for(&self) -> Option<Duration> {
        self.serving_since.map(|since| since.elapsed())
    }

    pub fn serve(&mut self, about: &About, link: Arc<dyn Connection>) {
        self.report_link(about);
        self.serving_since = Some(Instant::now());
        self.lasting_since = None;
        self.pool.has_served.store(true, Relaxed);
        *lock(&self.pool.site) = Some(about.site.clone());
        self.pool.state.send_replace(PoolState::Serving(link));
        self.search().note(Ok(()));
        self.report_readings();
    }

    fn report_link(&self, About { endpoint, transport, site, version }: &About) {
        let (preposition, kind, name) = match endpoint {
            Endpoint::Pod(name) => ("in", "pod ", name),
            Endpoint::Url(url) => ("at", "", url),
        };
        let mut after = String::new();
        if self.pool.has_served.load(Relaxed) {
            after = format!(", after {}", text::duration(self.outage()));
            info!("serving again from {kind}{name}{after}");
        } else {
            let security = if site.uses_tls { "TLS" } else { "plaintext" };
            let root = if site.root_path.is_empty() { "" } else { ", root path " };
            info!(
                "ready: Argo CD {version} {preposition} {kind}{name}, by {transport} ({security}{root}{})",
                site.root_path
            );
        }
        self.pool.status_store.record(|history| history.change(true, format!("serving from {name}{after}")));
        self.pool.status_store.update(|status| {
            status.ready = true;
            status.fault = None;
            status.pod = matches!(endpoint, Endpoint::Pod(_)).then(|| name.clone());
            status.transport = Some((*transport).to_owned());
            status.upstream_tls = Some(site.uses_tls);
            status.root_path = Some(site.root_path.to_string());
            status.argocd_version = Some(version.clone());
        });
    }

    pub fn report_readings(&self) {
        let link = self.pool.current();
        let round_trip = link.as_ref().map(|link| link.round_trip()).filter(|time| !time.is_zero());
        let milliseconds = round_trip.map(|time| (time.as_secs_f64() * 1e4).round() / 10.0);
        self.pool.status_store.update(|status| {
            status.round_trip_ms = milliseconds;
            // Behind a URL, Argo CD can be upgraded under a link that lasts.
            if let Some(version) = link.and_then(|link| link.probed_version()) {
                status.argocd_version = Some(version);
            }
        });
        self.pool.status_store.record(|history| history.round_trip(milliseconds));
    }

    /// Records that the link was lost, or that an attempt to make one failed.
    pub fn fail(&mut self, fault: Fault) {
        let has_served = self.pool.has_served.load(Relaxed);
        let previous = self.pool.outage();
        match &previous {
            None => {
                info!("holding calls: {}", fault.cause);
                self.pool.status_store.record(|history| history.change(false, fault.cause.clone()));
            }
            Some(_) if self.search().ends_command(&fault) => {}
            Some(outage) if outage.fault.kind == fault.kind && (outage.attempts > 0 || has_served) => debug!("{fault}"),
            Some(_) if fault.kind == Kind::NoPod => info!("waiting: {}", fault.cause),
            Some(_) => warn!("{fault}"),
        }
        self.pool.status_store.update(|status| {
            status.outages += u64::from(previous.is_none());
            // Waiting for the first pod is no fault to remember.
            if has_served || fault.kind != Kind::NoPod {
                status.last_fault = Some(fault.clone());
                status.last_fault_at = Some(clock::now());
            }
        });
        self.search().note(Err(fault.clone()));
        self.lasting_since = fault.is_lasting().then(|| self.lasting_since.unwrap_or_else(Instant::now));
        let is_lasting = self.lasting_since.is_some_and(|since| !has_served || since.elapsed() >= LASTING_AFTER);
        self.go_down(match previous {
            Some(Outage { since, attempts, .. }) => Outage { since, fault, is_lasting, attempts: attempts + 1 },
            None => Outage { is_lasting, ..Outage::new(fault) },
        });
    }

    fn go_down(&mut self, outage: Outage) {
        self.pool.status_store.update(|status| {
            status.ready = false;
            status.pod = None;
            status.round_trip_ms = None;
            status.fault = Some(outage.fault.clone());
        });
        self.serving_since = None;
        self.pool.state.send_replace(PoolState::Down(outage));
    }
}

impl Drop for PoolControl {
    fn drop(&mut self) {
        let fault = Fault::new(Kind::Tunnel, "the connection is being made anew", "try again in a moment");
        let link = self.pool.current();
        self.go_down(Outage::new(fault.clone()));
        if let Some(link) = link {
            link.lifecycle().drain(fault);
        }
    }
}
