//! Connections to argocd-server over a path: plain or TLS, and noting when the pod was last heard.

use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;
use http::Version;
use rustls::pki_types::ServerName;
use tokio::sync::SetOnce;
use tokio_rustls::TlsConnector;

use crate::{
    backend::{http::Socket, server_fault},
    base::{BoxIo, Fault, fault::root_cause},
    kube::port_forward::{Path, TunnelHealth},
    net::{
        meter::{Meter, Network},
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
    /// What the pod has sent, on all connections of this tunnel.
    pub heard: Meter,
}

impl Socket for PodSocket {
    fn connect(&self, version: Version) -> BoxFuture<'_, Result<BoxIo, Fault>> {
        Box::pin(async move {
            let io = self.heard.wrap(self.path.connect().await?);
            if !self.uses_tls {
                return Ok(io);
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
        let failed = || server_fault(format!("the connection to argocd-server failed: {}", root_cause(error)));
        self.failure().get().cloned().unwrap_or_else(failed)
    }

    fn failure(&self) -> &SetOnce<Fault> {
        &self.tunnel_health.failure
    }

    fn network(&self) -> &Network {
        &self.tunnel_health.network
    }
}
