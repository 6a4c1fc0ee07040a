//! The far side of a target: pin its cluster, find Argo CD in it, and keep a link to that; or keep one to its URL.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{Instrument, info, warn};

use super::supervise::supervise;
use crate::{
    auth::{Lender, saved::Logins},
    backend::{
        core::{CoreServer, Install},
        pod::Connector,
        pool::{Control, Pool},
        url::Gateway,
    },
    base::{self, Fault, Kind, Task, clock},
    calls::Calls,
    config::{GatewaySettings, Lending, Settings, Transport},
    kube::{
        Cluster, Found, pods,
        port_forward::Dialer,
        service::{self, Service},
    },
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

    /// Also waits out a fault that waiting can mend, for up to `patience`.
    pub async fn settled(mut progress: watch::Receiver<Self>, patience: Duration) -> Self {
        Self::first(progress.clone()).await;
        let is_settled = |progress: &Self| !matches!(progress, Self::Looking(Some(fault)) if !fault.is_lasting());
        let _ = timeout(patience, progress.wait_for(is_settled)).await;
        progress.borrow().clone()
    }
}

#[derive(Clone)]
pub struct Upstream {
    pub settings: Settings,
    pub findings: Arc<Findings>,
    pub pool: Arc<Pool>,
    pub status_store: Arc<StatusStore>,
    pub calls: Arc<Calls>,
    pub progress: watch::Sender<Progress>,
    /// What a person has to run to log in.
    pub login_command: String,
}

/// What makes the target the one that it is. It outlasts every restart of the upstream, which so cannot swap it.
#[derive(Default)]
pub struct Findings {
    cluster: OnceLock<Arc<Cluster>>,
    /// Argo CD's namespace, and outside core mode its Service.
    place: OnceLock<(String, Option<Service>)>,
}

impl Findings {
    /// Pins the cluster now, unless that is to wait for the first call or the target has none.
    pub fn pin(settings: &Settings, status_store: &Arc<StatusStore>) -> Result<Self, Fault> {
        let is_due = !settings.is_lazy && settings.gateway.is_none();
        let cluster = is_due.then(|| Cluster::pin(&settings.cluster, status_store.clone())).transpose()?;
        Ok(Self { cluster: cluster.map(OnceLock::from).unwrap_or_default(), place: OnceLock::new() })
    }
}

enum ServerKind {
    InCluster(Service),
    Local(Box<CoreServer>),
}

impl Upstream {
    pub fn spawn(self) -> Task {
        base::spawn(
            async move { supervise("connecting to Argo CD", &self.status_store, || Box::pin(self.run())).await }
                .in_current_span(),
        )
    }

    /// Whether these settings name what this target has found, or else are what it is looking for.
    pub fn leads_to(&self, new: &Settings) -> bool {
        let is_same = |old: &Option<String>, new: &Option<String>, found: Option<&String>| {
            old == new || (new.is_some() && new.as_ref() == found)
        };
        let (old, place) = (&self.settings, self.findings.place.get());
        let url = |it: &Settings| it.gateway.as_ref().map(GatewaySettings::url);
        url(old) == url(new)
            && (&old.cluster.kubeconfig, old.cluster.in_cluster) == (&new.cluster.kubeconfig, new.cluster.in_cluster)
            && is_same(
                &old.cluster.context,
                &new.cluster.context,
                self.findings.cluster.get().map(|it| &it.pinned.context),
            )
            && is_same(&old.wanted.namespace, &new.wanted.namespace, place.map(|(namespace, _)| namespace))
            && is_same(&old.wanted.service, &new.wanted.service, place.and_then(|(_, it)| Some(&it.as_ref()?.name)))
    }

    /// Without the folder, clients can still bring tokens of their own.
    pub fn keep_logins_in(&self, logins: std::io::Result<Logins>) {
        let Ok(logins) = logins else { return };
        let source = Lending::Stored { folder: logins.folder.clone(), command: self.login_command.clone() };
        let _ = self.calls.credentials.stored.set(Lender::new(source, self.status_store.clone()));
        let _ = self.calls.credentials.logins.set(logins);
    }

    /// Whether it has to be started again for these settings to take effect.
    pub fn is_changed_by(&self, new: &Settings) -> bool {
        let used = |it: &Settings| {
            (
                it.gateway.clone(),
                it.transport,
                it.root_path.clone(),
                it.is_lazy,
                it.core.clone().map(|core| (core, it.hold)),
            )
        };
        used(&self.settings) != used(new)
    }

    /// Returns only if one of its parts has ended, which none should.
    async fn run(&self) {
        let mut control = self.pool.control();
        let is_found = matches!(*self.progress.borrow(), Progress::Found);
        if self.settings.is_lazy && self.findings.cluster.get().is_none() && !is_found {
            control.idle(Fault::new(
                Kind::Config,
                "the target is not looked for until the first call, because of --lazy",
                "make a call",
            ));
            control.retry_requested().await;
            control.begin();
        }
        if let Some(gateway) = &self.settings.gateway {
            return self.run_by_url(gateway, control).await;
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
            if self.settings.is_lazy && self.findings.cluster.get().is_none() {
                control.retry_requested().await;
            } else {
                let pause = clock::backoff(failures + 2, clock::retry_cap(control.outage()));
                if timeout(pause, control.retry_requested()).await.is_ok() {
                    self.findings.cluster.get().inspect(|cluster| cluster.request_renewal());
                }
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
        tokio::select! {
            () = discover => {}
            () = crate::backend::pod::supervise(control, connector, found, retry_now.clone()) => {}
            () = self.calls.keep_logged_in() => {}
        }
    }

    async fn run_by_url(&self, settings: &GatewaySettings, mut control: Control) {
        let attempted = |fault: Option<&Fault>| {
            if !matches!(*self.progress.borrow(), Progress::Found) {
                self.progress
                    .send_replace(fault.map_or(Progress::Found, |fault| Progress::Looking(Some(fault.clone()))));
            }
        };
        let prepare = || {
            let gateway = Gateway::new(settings, &self.settings)?;
            self.settings.queue.uses_lease.then(|| gateway.leases()).transpose().map(|_| gateway)
        };
        let gateway = loop {
            match prepare() {
                Ok(gateway) => break gateway,
                Err(fault) => {
                    attempted(Some(&fault));
                    sleep(Duration::from_millis(1)).await;
                    control.fail(fault);
                    let _ = timeout(clock::retry_cap(control.outage()), control.retry_requested()).await;
                }
            }
        };
        if settings.skips_verification {
            warn!("the certificate of {} is not verified, because of --server-insecure", settings.origin);
        }
        tokio::select! {
            () = gateway.supervise(control, attempted) => {}
            () = self.calls.keep_logged_in() => {}
        }
    }

    async fn find(&self, control: &mut Control) -> Result<(Arc<Cluster>, ServerKind), Fault> {
        let cluster = if let Some(pinned) = self.findings.cluster.get() {
            pinned.clone()
        } else {
            let pinned = Cluster::pin(&self.settings.cluster, self.status_store.clone())?;
            control.begin();
            self.findings.cluster.get_or_init(|| pinned).clone()
        };
        let place = self.findings.place.get();
        if let Some((_, Some(service))) = place {
            return Ok((cluster, ServerKind::InCluster(service.clone())));
        }
        if let Some(core) = &self.settings.core {
            let mut wanted = self.settings.wanted.clone();
            wanted.namespace = place.map(|(namespace, _)| namespace.clone()).or(wanted.namespace);
            let install = Box::pin(Install::inspect(&cluster, &wanted, core)).await?;
            let (namespace, _) =
                self.findings.place.get_or_init(|| (install.repo_server.namespace.clone(), None)).clone();
            info!("found Services {} and {}", install.repo_server, install.redis);
            let dialer = Dialer::new(cluster.clone(), self.settings.transport, self.status_store.clone());
            let server = CoreServer::prepare(install, dialer, &self.settings, core)?;
            self.status_store.update(|status| (status.namespace, status.core) = (Some(namespace), true));
            return Ok((cluster, ServerKind::Local(Box::new(server))));
        }
        let service = service::find(&cluster, &self.settings.wanted, &service::SERVER).await?;
        info!("found Service {service}");
        let _ = self.findings.place.set((service.namespace.clone(), Some(service.clone())));
        self.status_store.update(|status| {
            (status.namespace, status.service) = (Some(service.namespace.clone()), Some(service.name.clone()))
        });
        if self.settings.lending.is_none() {
            self.keep_logins_in(Logins::open(&login_identity(&cluster, &service)));
        }
        Ok((cluster, ServerKind::InCluster(service)))
    }
}

/// Saved logins are found by this, so it has to stay the same in every release.
fn login_identity(cluster: &Cluster, service: &Service) -> String {
    format!("{} {service}", cluster.fingerprint)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

    use super::*;
    use crate::{base::text, kube::kubeconfig::Choice};

    #[tokio::test]
    async fn a_target_finds_the_logins_that_format_version_1_saved_for_it() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1");
        let choice = Choice { kubeconfig: Some(fixtures.join("kubeconfig")), ..Choice::default() };
        let cluster = Cluster::pin(&choice, Arc::default()).unwrap();
        let service = Service {
            namespace: "argocd".into(),
            name: "argocd-server".into(),
            selector: String::new(),
            target_port: IntOrString::Int(8080),
        };
        assert!(fixtures.join("state/logins").join(text::digest(&login_identity(&cluster, &service))).is_dir());
    }
}
