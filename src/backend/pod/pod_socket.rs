//! Connections to argocd-server over a path: plain or TLS, and noting when the pod was last heard.

use std::{
    io,
    pin::Pin,
    sync::{Arc, LazyLock, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::Version;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};
use tokio_rustls::TlsConnector;

use crate::{
    backend::{server_fault, socket::Socket},
    base::{BoxIo, Fault, fault::root_cause, lock},
    kube::port_forward::{Path, TunnelHealth},
    net::{
        meter::Network,
        tls::{self, Trust},
    },
};

/// The certificate is self-signed, and the API server has already vouched for the pod at the end of the tunnel.
fn connector(alpn: &str) -> TlsConnector {
    tls::connector(Arc::new(Trust::Any), None, &[alpn])
}

static H2: LazyLock<TlsConnector> = LazyLock::new(|| connector("h2"));
static HTTP1: LazyLock<TlsConnector> = LazyLock::new(|| connector("http/1.1"));

pub struct PodSocket {
    pub path: Arc<Path>,
    pub uses_tls: bool,
    pub tunnel_health: Arc<TunnelHealth>,
    pub heard: LastHeard,
}

/// When the pod last sent anything, on any connection of one tunnel.
#[derive(Clone)]
pub struct LastHeard(Arc<Mutex<Instant>>);

impl LastHeard {
    pub fn just_now() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    pub fn ago(&self) -> Duration {
        lock(&self.0).elapsed()
    }
}

impl Socket for PodSocket {
    fn connect(&self, version: Version) -> BoxFuture<'_, Result<BoxIo, Fault>> {
        Box::pin(async move {
            let io = Listening { io: self.path.connect().await?, heard: self.heard.clone() };
            if !self.uses_tls {
                return Ok(Box::new(io) as BoxIo);
            }
            let name = ServerName::try_from("localhost").map_err(|error| self.fault(&error))?;
            let tls = if version == Version::HTTP_2 { &H2 } else { &HTTP1 };
            Ok(Box::new(tls.connect(name, io).await.map_err(|error| self.fault(&error))?))
        })
    }

    fn uses_tls(&self) -> bool {
        self.uses_tls
    }

    /// A broken tunnel explains an error better than the error does.
    fn fault(&self, error: &(dyn std::error::Error + 'static)) -> Fault {
        self.tunnel_health
            .failure()
            .cloned()
            .unwrap_or_else(|| server_fault(format!("the connection to argocd-server failed: {}", root_cause(error))))
    }

    fn failed(&self) -> BoxFuture<'_, Fault> {
        Box::pin(self.tunnel_health.failed())
    }

    fn network(&self) -> &Network {
        &self.tunnel_health.network
    }
}

struct Listening {
    io: BoxIo,
    heard: LastHeard,
}

impl AsyncRead for Listening {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        if buffer.filled().len() > before {
            *lock(&self.heard.0) = Instant::now();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Listening {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
