//! A byte stream to a pod's port, by port-forward or directly.

mod heartbeat;
mod legacy;
pub mod spdy;
mod stall;
mod upgrade;

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use tokio::{net::TcpStream, time::timeout};
use tracing::debug;

pub use self::heartbeat::TunnelHealth;
use self::upgrade::{Carrier, RESOURCE};
use super::{Cluster, KubeAction, Pod, refusal::Refusal};
use crate::{
    base::{BoxIo, Fault, Kind, limits, lock},
    config::Transport,
    telemetry::StatusStore,
};

/// kubectl's default comes first, as gateways are most likely to carry it.
pub const FORMS: [Transport; 3] = [Transport::Websocket, Transport::Spdy, Transport::Legacy];

pub struct Dialer {
    cluster: Arc<Cluster>,
    wanted: Transport,
    last_working: Mutex<Option<Transport>>,
    status_store: Arc<StatusStore>,
}

/// A way to one pod's port, over which any number of connections can be opened.
pub struct Path {
    pub transport: Transport,
    way: Way,
}

enum Way {
    Multiplexed(spdy::Tunnel),
    /// Each connection is an upgrade of its own. The one that proved the form waits here for the first.
    Legacy {
        dialer: Arc<Dialer>,
        pod: Pod,
        tunnel_health: Arc<TunnelHealth>,
        first: Mutex<Option<BoxIo>>,
    },
    Direct(SocketAddr),
}

impl Dialer {
    pub fn new(cluster: Arc<Cluster>, wanted: Transport, status_store: Arc<StatusStore>) -> Arc<Self> {
        Arc::new(Self { cluster, wanted, last_working: Mutex::default(), status_store })
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    pub fn new_tunnel_health(&self) -> Arc<TunnelHealth> {
        Arc::new(TunnelHealth::new(self.cluster.network().clone()))
    }

    /// Opens a path whose tunnels report their health to `tunnel_health`.
    pub async fn open(self: &Arc<Self>, pod: &Pod, tunnel_health: &Arc<TunnelHealth>) -> Result<Path, Fault> {
        if self.wanted == Transport::Direct {
            let no_address =
                || Fault::new(Kind::NoPod, format!("pod {} has no address yet", pod.name), "wait for it to start");
            let address = SocketAddr::new(pod.address.ok_or_else(no_address)?, pod.port);
            return Ok(Path { transport: Transport::Direct, way: Way::Direct(address) });
        }
        let (transport, carrier) = self.negotiate(pod).await?;
        let way = if transport == Transport::Legacy {
            let first = Mutex::new(Some(legacy::open(carrier, tunnel_health.clone())));
            Way::Legacy { dialer: self.clone(), pod: pod.clone(), tunnel_health: tunnel_health.clone(), first }
        } else {
            Way::Multiplexed(spdy::Tunnel::start(carrier, pod.port, tunnel_health.clone()))
        };
        Ok(Path { transport, way })
    }

    async fn negotiate(&self, pod: &Pod) -> Result<(Transport, Carrier), Fault> {
        let remembered = *lock(&self.last_working);
        let others = FORMS.into_iter().filter(|form| Some(*form) != remembered);
        let allowed = |form: &Transport| [Transport::Auto, *form].contains(&self.wanted);
        let mut refusals = Vec::new();
        for form in remembered.into_iter().chain(others).filter(allowed) {
            match self.upgrade(pod, form).await? {
                Ok(carrier) => {
                    let mut chosen = (form, carrier);
                    // An API server that is just starting refuses anything for a moment; that is no reason to
                    // settle for a form that costs an upgrade per connection.
                    if let Some(better) = remembered.filter(|better| form == Transport::Legacy && *better != form)
                        && let Ok(again) = self.upgrade(pod, better).await?
                    {
                        chosen = (better, again);
                    }
                    *lock(&self.last_working) = Some(chosen.0);
                    return Ok(chosen);
                }
                Err(refusal) => {
                    debug!("the {form} form of port-forward was refused: {refusal}");
                    refusals.push((form, refusal));
                }
            }
        }
        Err(self.all_refused(pod, &refusals))
    }

    async fn upgrade(&self, pod: &Pod, form: Transport) -> Result<Result<Carrier, Refusal>, Fault> {
        let outcome = upgrade::request(&self.cluster, pod, form).await?;
        if outcome.is_ok() {
            self.status_store.update(|status| status.tunnels_opened += 1);
        }
        Ok(outcome)
    }

    fn all_refused(&self, pod: &Pod, refusals: &[(Transport, Refusal)]) -> Fault {
        let denial = |form| refusals.iter().find(|(tried, it)| *tried == form && it.denial_of(RESOURCE).is_some());
        // WebSocket forms need `get` as well, but `create` alone is enough where raw SPDY gets through.
        let verb = if denial(Transport::Spdy).is_some() { "create" } else { "get and create" };
        let access = KubeAction::to(verb, RESOURCE, &pod.namespace);
        let is_forbidden = refusals.iter().all(|(_, refusal)| refusal.status == http::StatusCode::FORBIDDEN);
        if let Some((_, refusal)) = FORMS.into_iter().find_map(denial).or(refusals.first().filter(|_| is_forbidden)) {
            return self.cluster.refused(access, refusal);
        }
        let reasons: Vec<_> = refusals.iter().map(|(form, refusal)| format!("{form}: {refusal}")).collect();
        Fault::new(
            Kind::Tunnel,
            format!("port-forward to pod {} was refused ({})", pod.name, reasons.join("; ")),
            "check the pod's node, and that any gateway before the API server passes upgrades",
        )
    }
}

impl Path {
    pub async fn connect(&self) -> Result<BoxIo, Fault> {
        match &self.way {
            Way::Multiplexed(tunnel) => Ok(Box::new(tunnel.open()?)),
            Way::Legacy { dialer, pod, tunnel_health, first } => {
                if let Some(io) = lock(first).take() {
                    return Ok(io);
                }
                match dialer.upgrade(pod, Transport::Legacy).await? {
                    Ok(carrier) => Ok(legacy::open(carrier, tunnel_health.clone())),
                    Err(refusal) => Err(dialer.all_refused(pod, &[(Transport::Legacy, refusal)])),
                }
            }
            Way::Direct(address) => {
                let connected = timeout(limits::ANSWER / 2, TcpStream::connect(address)).await;
                let stream = connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into())).map_err(|error| {
                    let remedy = "--transport direct works only inside Argo CD's own cluster, where network policies allow it";
                    Fault::new(Kind::Server, format!("cannot connect to {address}: {error}"), remedy)
                })?;
                let _ = stream.set_nodelay(true);
                Ok(Box::new(stream))
            }
        }
    }
}

fn broken(reason: impl std::fmt::Display) -> Fault {
    Fault::new(
        Kind::Tunnel,
        format!("the tunnel broke: {reason}"),
        "argotether reconnects by itself; if this lasts, check your network",
    )
}
