//! Everything that is open to one pod. It closes when the supervisor and the last call have let go of it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    grpc, http1,
    pod_socket::{LastHeard, server_fault},
};
use crate::{
    argo::{Doc, Protocol, Status},
    base::{self, Body, Fault, Task, clock},
    config::Transport,
    dial::TunnelHealth,
    discover::{Cluster, Pod},
};

/// A call that has heard nothing for this long has the link checked.
pub const PROBE_AFTER: Duration = Duration::from_millis(800);
const PROBE_IDLE_EVERY: Duration = Duration::from_secs(15);
/// How many times longer a server may take to answer the probe while it sends other things.
const BUSY_FACTOR: u32 = 4;
/// How long writes already sent to a hung pod may wait for it to come round.
const HUNG_GRACE: Duration = Duration::from_secs(15);

pub enum Payload {
    Whole(Bytes),
    Stream(Body),
}

/// A call got no complete reply.
#[derive(Debug)]
pub struct Undelivered {
    pub fault: Fault,
    /// False only where there is proof.
    pub may_have_arrived: bool,
}

impl Undelivered {
    pub fn unsent(fault: Fault) -> Self {
        Self { fault, may_have_arrived: false }
    }

    pub fn lost(fault: Fault) -> Self {
        Self { fault, may_have_arrived: true }
    }
}

/// What was found out while connecting.
#[derive(Clone)]
pub struct About {
    pub transport: Transport,
    pub uses_tls: bool,
    /// Such as `/argo`, or empty.
    pub root_path: String,
    pub version: String,
}

pub struct Link {
    pub cluster: Arc<Cluster>,
    pub pod: Pod,
    pub about: About,
    health: Arc<LinkMonitor>,
    _monitor: Task,
}

struct LinkMonitor {
    grpc: grpc::Connection,
    http: http1::Connections,
    tunnel_health: Arc<TunnelHealth>,
    heard: LastHeard,
    probe_requested: Notify,
    /// How long the last Version call took.
    probe_time: std::sync::Mutex<Option<Duration>>,
    reason: OnceLock<Fault>,
    /// It takes no new calls.
    retired: CancellationToken,
    /// Nor is it likely to finish those that it has. Implies `retired`.
    stalled: CancellationToken,
}

impl Link {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        pod: Pod,
        about: About,
        grpc: grpc::Connection,
        http: http1::Connections,
        tunnel_health: Arc<TunnelHealth>,
        heard: LastHeard,
    ) -> Self {
        let stalled = CancellationToken::new();
        let health = Arc::new(LinkMonitor {
            grpc,
            http,
            tunnel_health,
            heard,
            probe_requested: Notify::new(),
            probe_time: std::sync::Mutex::default(),
            reason: OnceLock::new(),
            retired: stalled.child_token(),
            stalled,
        });
        Self { cluster, pod, about, _monitor: base::spawn(health.clone().monitor()), health }
    }

    /// Sends one request, whose path has no root path yet. Unless it is safe to repeat, the link first has to prove
    /// that it is alive: that costs a round trip, and keeps a write from vanishing in a link that had already died.
    pub async fn send(
        &self,
        protocol: Protocol,
        mut request: Request<Payload>,
        is_safe_to_repeat: bool,
    ) -> Result<Response<Body>, Undelivered> {
        let LinkMonitor { grpc, http, .. } = &*self.health;
        if protocol != Protocol::Grpc {
            self.address(&mut request);
            return http.send(request, (!is_safe_to_repeat).then(|| self.retired())).await;
        }
        if !is_safe_to_repeat {
            tokio::select! {
                biased;
                fault = self.retired() => return Err(Undelivered::unsent(fault)),
                answer = grpc.version() => answer.map_err(Undelivered::unsent)?,
            };
        }
        grpc.send(request).await
    }

    /// A gRPC call in our own name. The inner error is the server's verdict.
    pub async fn call(
        &self,
        method: &'static str,
        metadata: HeaderMap,
        message: &Doc,
    ) -> Result<Result<Doc, Status>, Fault> {
        self.health.grpc.call(method, metadata, message).await
    }

    /// HTTP/1.1 wants the host in a header. The root path goes before everything but the health check.
    fn address(&self, request: &mut Request<Payload>) {
        let uri = std::mem::take(request.uri_mut());
        if let Some(host) = uri.authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
            request.headers_mut().insert(header::HOST, host);
        }
        let Some(path) = uri.path_and_query() else { return };
        let root = if path.path() == "/healthz" { "" } else { &self.about.root_path };
        *request.uri_mut() =
            if root.is_empty() { path.clone().into() } else { format!("{root}{path}").parse().unwrap_or_default() };
    }

    /// Has the tunnels pinged and the server probed.
    pub fn request_probe(&self) {
        self.health.tunnel_health.request_ping();
        self.health.probe_requested.notify_one();
    }

    /// Never returns. Run beside a call that is owed an answer, it keeps probing the link.
    pub async fn keep_probing<T>(&self) -> T {
        loop {
            sleep(PROBE_AFTER).await;
            self.request_probe();
        }
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.health.tunnel_health.round_trip().or(*base::lock(&self.health.probe_time))
    }

    pub fn is_retired(&self) -> bool {
        self.health.reason.get().is_some()
    }

    pub async fn retired(&self) -> Fault {
        self.health.retired.cancelled().await;
        self.reason()
    }

    pub async fn stalled(&self) -> Fault {
        self.health.stalled.cancelled().await;
        self.reason()
    }

    /// Returns when argocd-server has begun to shut down, or to restart its listener.
    pub async fn server_leaving(&self) {
        self.health.grpc.leaving.cancelled().await;
    }

    /// The fault behind an error in one of this link's replies.
    pub fn explain(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        let known = self.health.tunnel_health.failure().or(self.health.reason.get()).cloned();
        known.unwrap_or_else(|| {
            server_fault(format!("argocd-server's reply broke off: {}", base::fault::root_cause(error)))
        })
    }

    pub(super) fn retire(&self, reason: Fault, is_stalled: bool) {
        self.health.retire(reason, is_stalled);
    }

    fn reason(&self) -> Fault {
        self.health.reason.get().cloned().unwrap_or_else(|| server_fault("the link was closed"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.health.tunnel_health.fail(server_fault("the link was closed"));
    }
}

impl LinkMonitor {
    fn retire(&self, reason: Fault, is_stalled: bool) {
        let _ = self.reason.set(reason);
        if is_stalled { &self.stalled } else { &self.retired }.cancel();
    }

    async fn monitor(self: Arc<Self>) {
        let leave = async {
            self.grpc.leaving.cancelled().await;
            self.retire(
                self.tunnel_health
                    .failure()
                    .cloned()
                    .unwrap_or_else(|| server_fault("argocd-server is stopping or restarting")),
                false,
            );
            std::future::pending::<()>().await;
        };
        let hang = async {
            let fault = self.until_hung().await;
            self.retire(fault.clone(), true);
            sleep(clock::scaled(HUNG_GRACE)).await;
            self.tunnel_health.fail(fault);
        };
        let tend = async {
            while self.reason.get().is_none() {
                sleep(Duration::from_secs(5)).await;
                self.http.tend().await;
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            fault = self.tunnel_health.failed() => self.retire(fault, true),
            () = leave => {}
            () = hang => {}
            () = tend => {}
        }
    }

    /// A busy server is slow to answer the probe, but sends something meanwhile. A hung one sends nothing at all, or
    /// only feeds the streams that it already has.
    async fn until_hung(&self) -> Fault {
        loop {
            let _ = timeout(PROBE_IDLE_EVERY, self.probe_requested.notified()).await;
            // The tunnel's own verdict comes first, as it is the more exact.
            self.tunnel_health.request_ping();
            let asked = Instant::now();
            let silence = async {
                let answer_deadline = || self.tunnel_health.answer_deadline() + Duration::from_millis(800);
                while asked.elapsed().min(self.heard.ago()) < answer_deadline()
                    && asked.elapsed() < answer_deadline() * BUSY_FACTOR
                {
                    sleep(Duration::from_millis(200)).await;
                }
            };
            tokio::select! {
                biased;
                answer = self.grpc.version() => if answer.is_ok() {
                    *base::lock(&self.probe_time) = Some(asked.elapsed());
                },
                () = silence => return server_fault("argocd-server stopped answering"),
            }
            sleep_until(asked + PROBE_AFTER).await;
        }
    }
}
