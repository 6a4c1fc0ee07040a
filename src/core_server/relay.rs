//! A local socket that always leads to a ready pod of one Service.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    base::{BoxIo, Fault, Kind, accepted, clock, platform::LocalListener},
    dial::{Dialer, Path, TunnelHealth},
    discover::{
        Found,
        pods::{self, Phase},
        service::Service,
    },
};

type Open = (Path, Arc<TunnelHealth>);

pub struct Relay {
    dialer: Arc<Dialer>,
    hold: Duration,
    open: watch::Sender<Option<Arc<Open>>>,
    /// Shared by the relays, whose tunnels cross the same network.
    any_tunnel_failed: Arc<Notify>,
    /// Set while there is no path.
    pub fault: watch::Sender<Option<Fault>>,
}

impl Relay {
    pub fn new(dialer: Arc<Dialer>, hold: Duration, any_tunnel_failed: Arc<Notify>) -> Arc<Self> {
        let starting = Fault::new(
            Kind::NoPod,
            "the tunnels to Redis and repo-server are still being opened",
            "try again in a moment",
        );
        Arc::new(Self {
            dialer,
            hold,
            open: watch::Sender::new(None),
            any_tunnel_failed,
            fault: watch::Sender::new(Some(starting)),
        })
    }

    /// Has the tunnel pinged, since something is taking long.
    pub fn request_probe(&self) {
        if let Some(open) = &*self.open.borrow() {
            open.1.request_ping();
        }
    }

    pub async fn run(self: Arc<Self>, service: Service, listener: LocalListener) {
        let (publish, found) = watch::channel(Found::default());
        let accept = async {
            loop {
                tokio::spawn(self.clone().carry(accepted(|| listener.accept()).await));
            }
        };
        tokio::join!(
            pods::follow(self.dialer.cluster().clone(), service, publish, Arc::new(Notify::new())),
            self.keep_open(found),
            accept
        );
    }

    async fn keep_open(&self, mut found: watch::Receiver<Found>) {
        let (mut failures, mut since) = (0, Instant::now());
        loop {
            let Found { pods, fault } = found.borrow_and_update().clone();
            let ready: Vec<_> = pods.into_iter().filter(|pod| pod.phase == Phase::Ready).collect();
            // Each failure moves on to the next replica.
            let Some(pod) = ready.iter().cycle().nth(failures as usize % 64) else {
                if fault.is_some() {
                    self.fault.send_replace(fault);
                }
                let _ = found.changed().await;
                continue;
            };
            let tunnel_health = self.dialer.new_tunnel_health();
            let fault = match self.dialer.open(pod, &tunnel_health).await {
                Ok(path) => {
                    self.open.send_replace(Some(Arc::new((path, tunnel_health.clone()))));
                    self.fault.send_replace(None);
                    let has_left =
                        |found: &Found| !found.pods.iter().any(|now| now.uid == pod.uid && now.phase == Phase::Ready);
                    let failure = tokio::select! {
                        fault = tunnel_health.failed() => Some(fault),
                        _ = found.wait_for(has_left) => None,
                        // This one may be dead too and not yet judged so. Its connections go on, but it gets no more.
                        () = self.any_tunnel_failed.notified() => None,
                    };
                    self.open.send_replace(None);
                    since = Instant::now();
                    let Some(fault) = failure else { continue };
                    self.dialer.cluster().distrust_session();
                    self.any_tunnel_failed.notify_waiters();
                    failures %= 2;
                    fault
                }
                Err(fault) => fault,
            };
            self.fault.send_replace(Some(fault));
            failures += 1;
            sleep(clock::backoff(failures, clock::retry_cap(since.elapsed()))).await;
        }
    }

    /// The child's connection waits for a path just as a client's call waits for a link.
    async fn carry(self: Arc<Self>, mut local: BoxIo) -> Option<()> {
        let mut paths = self.open.subscribe();
        let open = timeout(self.hold, paths.wait_for(Option::is_some)).await.ok()?.ok()?.clone()?;
        let (path, tunnel_health) = &*open;
        let (mut from_pod, mut to_pod) = tokio::io::split(path.connect().await.ok()?);
        let (mut from_child, mut to_child) = tokio::io::split(&mut local);
        // Port-forward has no half-close, so the end of either direction is the end.
        tokio::select! {
            _ = tokio::io::copy(&mut from_pod, &mut to_child) => {}
            _ = tokio::io::copy(&mut from_child, &mut to_pod) => {}
            _ = tunnel_health.failed() => {}
        }
        Some(())
    }
}
