//! The cluster's side of a target: pin it, find Argo CD in it, and keep a link to that.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::info;

use crate::{
    base::{Fault, Kind, clock},
    calls::Calls,
    config::{Settings, Transport},
    core_server::{CoreServer, Install},
    dial::Dialer,
    discover::{
        Cluster, Found, pods,
        service::{self, Service},
    },
    login::saved::Logins,
    pool::{self, Connector, Control},
    telemetry::StatusStore,
};

/// How far the search for Argo CD has come.
#[derive(Clone, Debug)]
pub enum Progress {
    /// With what went wrong in the last attempt.
    Looking(Option<Fault>),
    Found,
}

impl Progress {
    /// Waits for the outcome of the first attempt.
    pub async fn first(mut progress: watch::Receiver<Self>) -> Self {
        let first = progress.wait_for(|progress| !matches!(progress, Self::Looking(None))).await;
        first.map_or(Self::Looking(None), |first| first.clone())
    }
}

pub struct Upstream {
    pub settings: Settings,
    /// Absent until it has been pinned.
    pub cluster: Option<Arc<Cluster>>,
    pub status_store: Arc<StatusStore>,
    pub calls: Arc<Calls>,
    pub progress: watch::Sender<Progress>,
}

enum ServerKind {
    InCluster(Service),
    Local(Box<CoreServer>),
}

impl Upstream {
    pub async fn run(mut self, mut control: Control) {
        if self.settings.is_lazy {
            control.idle(Fault::new(
                Kind::Config,
                "the target is not looked for until the first call, because of --lazy",
                "make a call",
            ));
            control.retry_requested().await;
            control.begin();
        }
        let mut failures = 0;
        let (cluster, server) = loop {
            let fault = match self.find(&mut control).await {
                Ok(found) => break found,
                Err(fault) => fault,
            };
            self.progress.send_replace(Progress::Looking(Some(fault.clone())));
            // Whoever waits for `progress` may be about to stop with this very fault, which should be printed once.
            sleep(Duration::from_millis(1)).await;
            control.fail(fault);
            failures += 1;
            if self.settings.is_lazy && self.cluster.is_none() {
                control.retry_requested().await;
            } else {
                let _ = timeout(
                    clock::backoff(failures + 2, clock::retry_cap(control.outage())),
                    control.retry_requested(),
                )
                .await;
            }
        };
        if failures > 0 {
            control.begin();
        }
        self.progress.send_replace(Progress::Found);

        let ((publish, found), retry_now) = (watch::channel(Found::default()), Arc::new(Notify::new()));
        let (transport, root_path) = match server {
            ServerKind::InCluster(_) => (self.settings.transport, self.settings.root_path.as_deref()),
            ServerKind::Local(_) => (Transport::Direct, Some("")),
        };
        let connector = Connector::new(Dialer::new(cluster.clone(), transport, self.status_store.clone()), root_path);
        let discover = async {
            match server {
                ServerKind::InCluster(service) => pods::follow(cluster, service, publish, retry_now.clone()).await,
                ServerKind::Local(server) => server.run(&publish).await,
            }
        };
        tokio::join!(
            discover,
            pool::supervise(control, connector, found, retry_now.clone()),
            self.calls.keep_logged_in()
        );
    }

    async fn find(&mut self, control: &mut Control) -> Result<(Arc<Cluster>, ServerKind), Fault> {
        let cluster = if let Some(pinned) = &self.cluster {
            pinned.clone()
        } else {
            let pinned = Cluster::pin(&self.settings.cluster, self.status_store.clone())?;
            control.begin();
            self.cluster.insert(pinned).clone()
        };
        if let Some(core) = &self.settings.core {
            let install = Box::pin(Install::inspect(&cluster, &self.settings.wanted, core)).await?;
            let namespace = install.repo_server.namespace.clone();
            info!("found Services {} and {}", install.repo_server, install.redis);
            let dialer = Dialer::new(cluster.clone(), self.settings.transport, self.status_store.clone());
            let server = CoreServer::prepare(install, dialer, &self.settings, core)?;
            self.status_store.update(|status| (status.namespace, status.core) = (Some(namespace), true));
            return Ok((cluster, ServerKind::Local(Box::new(server))));
        }
        let service = service::find(&cluster, &self.settings.wanted, &service::SERVER).await?;
        info!("found Service {service}");
        self.status_store.update(|status| {
            (status.namespace, status.service) = (Some(service.namespace.clone()), Some(service.name.clone()))
        });
        if self.settings.lending.is_none()
            && let Ok(logins) = Logins::open(&format!("{} {service}", cluster.fingerprint))
        {
            let _ = self.calls.logins.set(logins);
        }
        Ok((cluster, ServerKind::InCluster(service)))
    }
}
