//! Everything that is open to one pod. It closes when the supervisor and the last call have let go of it.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, header};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{lane::Lanes, pod_socket::LastHeard};
use crate::{
    argo::Protocol,
    backend::{
        Connection, LeaseStore, Lifecycle, LinkSpeed, MayBeLarge, PROBE_AFTER, Payload, Site, Undelivered,
        leases::ClusterLeases, pool::About, server_fault,
    },
    base::{self, Body, Fault, Task, clock},
    kube::{
        Cluster, Pod,
        port_forward::{Dialer, TunnelHealth},
    },
    net::meter::LONGEST_QUEUE,
};

const PROBE_IDLE_EVERY: Duration = Duration::from_secs(15);
/// How many times longer a server may take to answer the probe while it sends other things.
pub const BUSY_FACTOR: u32 = 4;
/// How long writes already sent to a hung pod may wait for it to come round.
pub const HUNG_GRACE: Duration = Duration::from_secs(15);

pub struct Link {
    pub about: About,
    cluster: Arc<Cluster>,
    site: Site,
    speed: LinkSpeed,
    monitor: Arc<LinkMonitor>,
    _monitoring: Task,
}

struct LinkMonitor {
    lanes: Lanes,
    tunnel_health: Arc<TunnelHealth>,
    /// For the lane of small calls, and for that of large ones.
    probe_requested: [Notify; 2],
    /// How long the last Version call took.
    probe_time: std::sync::Mutex<Option<Duration>>,
    lifecycle: Lifecycle,
}

impl Link {
    pub(super) fn new(
        dialer: Arc<Dialer>,
        pod: &Pod,
        about: About,
        lanes: Lanes,
        server_leaving: CancellationToken,
        tunnel_health: Arc<TunnelHealth>,
    ) -> Self {
        let monitor = Arc::new(LinkMonitor {
            lifecycle: Lifecycle::new(server_leaving),
            lanes,
            tunnel_health,
            probe_requested: Default::default(),
            probe_time: std::sync::Mutex::default(),
        });
        let site = Site {
            namespace: pod.namespace.as_str().into(),
            root_path: about.root_path.as_str().into(),
            uses_tls: about.uses_tls,
        };
        let (watched, target, cluster) = (monitor.clone(), pod.clone(), dialer.cluster().clone());
        let monitoring = base::spawn(async move {
            // A link that nothing watches any more must not go on counting as healthy.
            if base::survive(watched.run(&dialer, &target)).await.is_none() {
                watched.lifecycle.kill(Fault::task_died("watching the link"));
            }
        });
        Self { about, cluster, site, speed: LinkSpeed::default(), monitor, _monitoring: monitoring }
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
}

impl Connection for Link {
    fn send(
        &self,
        protocol: Protocol,
        mut request: Request<Payload>,
        is_safe_to_repeat: bool,
    ) -> BoxFuture<'_, Result<Response<Body>, Undelivered>> {
        let LinkMonitor { lanes, lifecycle, .. } = &*self.monitor;
        let lane = lanes.choose(request.extensions().get::<MayBeLarge>().is_some());
        Box::pin(async move {
            let response = if protocol == Protocol::Grpc {
                if !is_safe_to_repeat {
                    tokio::select! {
                        biased;
                        fault = lifecycle.retired() => return Err(Undelivered::unsent(fault)),
                        answer = Box::pin(lane.grpc.version()) => answer.map_err(Undelivered::unsent)?,
                    };
                }
                lane.grpc.send(request).await?
            } else {
                self.address(&mut request);
                Box::pin(lane.http.send(request, (!is_safe_to_repeat).then(|| lifecycle.retired()))).await?
            };
            Ok(response.map(|reply| lane.observe(reply)))
        })
    }

    /// Has the tunnels pinged, and the server asked something through each.
    fn request_probe(&self) {
        self.monitor.tunnel_health.request_ping();
        self.monitor.probe_requested.iter().for_each(Notify::notify_one);
    }

    fn lifecycle(&self) -> &Lifecycle {
        &self.monitor.lifecycle
    }

    fn site(&self) -> &Site {
        &self.site
    }

    fn round_trip(&self) -> Duration {
        self.monitor.tunnel_health.round_trip().or(*base::lock(&self.monitor.probe_time)).unwrap_or_default()
    }

    fn shortest_round_trip(&self) -> Option<Duration> {
        self.monitor.tunnel_health.shortest_round_trip()
    }

    fn speed(&self) -> &LinkSpeed {
        &self.speed
    }

    fn cluster(&self) -> Option<&Arc<Cluster>> {
        Some(&self.cluster)
    }

    fn leases(&self) -> Result<Arc<dyn LeaseStore>, Fault> {
        Ok(Arc::new(ClusterLeases { cluster: self.cluster.clone(), namespace: self.site.namespace.clone() }))
    }

    /// A broken tunnel explains an error better than anything that followed from it.
    fn explain(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        self.monitor.tunnel_health.failure().cloned().unwrap_or_else(|| self.monitor.lifecycle.explain(error))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.monitor.tunnel_health.fail(server_fault("the link was closed"));
    }
}

impl LinkMonitor {
    async fn run(&self, dialer: &Arc<Dialer>, pod: &Pod) {
        let leave = async {
            self.lifecycle.server_leaving.cancelled().await;
            let stopping = || server_fault("argocd-server is stopping or restarting");
            self.lifecycle.drain(self.tunnel_health.failure().cloned().unwrap_or_else(stopping));
            std::future::pending::<()>().await;
        };
        let hang = async {
            let fault = self.until_hung().await;
            self.lifecycle.kill(fault.clone());
            sleep(clock::scaled(HUNG_GRACE)).await;
            self.tunnel_health.fail(fault);
        };
        let stall = async {
            self.tunnel_health.fail(dialer.until_node_stalls(pod).await);
            std::future::pending::<()>().await;
        };
        let tend = async {
            while self.lifecycle.is_ready() {
                sleep(Duration::from_secs(5)).await;
                tokio::join!(self.lanes.small.http.tend(), self.lanes.large.http.tend());
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            fault = self.tunnel_health.failed() => self.lifecycle.kill(fault),
            () = leave => {}
            () = hang => {}
            () = Box::pin(stall) => {}
            () = Box::pin(tend) => {}
        }
    }

    /// Each tunnel is probed up to the server, since a gateway such as Teleport answers pings itself.
    async fn until_hung(&self) -> Fault {
        let ([for_small, for_large], Lanes { small, large }) = (&self.probe_requested, &self.lanes);
        let version = || async {
            let asked = Instant::now();
            if small.grpc.version().await.is_ok() {
                *base::lock(&self.probe_time) = Some(asked.elapsed());
            }
        };
        let health = || async { drop(large.http.status_of("/healthz").await) };
        tokio::select! {
            () = self.until_unanswered(for_small, &small.heard, 1, version) => server_fault("argocd-server stopped answering"),
            // This probe may have to open a connection first.
            () = self.until_unanswered(for_large, &large.heard, 2, health) => {
                server_fault("argocd-server stopped answering on the tunnel for large replies")
            }
        }
    }

    /// A busy server is slow to answer the probe, but sends something meanwhile. A hung one sends nothing at all, or
    /// only feeds the streams that it already has. Time in which the network is congested does not count.
    async fn until_unanswered<F: Future>(
        &self,
        requested: &Notify,
        heard: &LastHeard,
        steps: u32,
        probe: impl Fn() -> F,
    ) {
        loop {
            let _ = timeout(PROBE_IDLE_EVERY, requested.notified()).await;
            // The tunnel's own verdict comes first, as it is the more exact.
            self.tunnel_health.request_ping();
            let asked = Instant::now();
            let silence = async {
                loop {
                    let deadline = (self.tunnel_health.answer_deadline() + Duration::from_millis(800)) * steps;
                    let congested_at = self.tunnel_health.network.readings().congested_at;
                    let waited = congested_at.map_or(asked, |at| at.max(asked)).elapsed();
                    if waited.min(heard.ago()) >= deadline
                        || waited >= deadline * BUSY_FACTOR
                        || asked.elapsed() >= LONGEST_QUEUE
                    {
                        break;
                    }
                    sleep(Duration::from_millis(200)).await;
                }
            };
            tokio::select! {
                biased;
                _ = probe() => {}
                () = silence => return,
            }
            sleep_until(asked + PROBE_AFTER).await;
        }
    }
}
