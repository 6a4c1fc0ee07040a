//! Wires one target together, from its listener to its cluster, and takes it apart in the right order.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, info, warn};

use super::{Progress, Purpose, upstream::Upstream};
use crate::{
    admin::{Hub, Target, control},
    base::{self, Fault, Task, platform::LocalListener, text},
    calls::Calls,
    config::{Address, Settings},
    core_server::child,
    discover::Cluster,
    listen::{Listener, Server, certificate},
    login::{Lender, LocalAccess},
    pool,
    route::{Router, guard::Guard},
    telemetry::StatusStore,
};

/// After the last call, how long clients get to read what was written to them.
const FLUSH: Duration = Duration::from_millis(500);

pub struct Tether {
    pub target: Arc<Target>,
    pub control_socket: Option<PathBuf>,
    pub progress: watch::Receiver<Progress>,
    server: Arc<Server>,
    drain: Duration,
    listening: Vec<Task>,
    _upstream: Task,
}

impl Tether {
    /// Fails on anything that is wrong locally. What the cluster has to say arrives through `progress`.
    pub fn start(
        settings: &Settings,
        status_store: Arc<StatusStore>,
        hub: Arc<Hub>,
        purpose: Purpose,
        is_patient: bool,
    ) -> Result<Self, Fault> {
        let cluster =
            match (!settings.is_lazy).then(|| Cluster::pin(&settings.cluster, status_store.clone())).transpose() {
                Err(_) if is_patient => None,
                pinned => pinned?,
            };
        settings.core.as_ref().map(|core| child::find_program(core.program.as_deref())).transpose()?;
        let lender = settings
            .lending
            .clone()
            .map(|source| Lender::new(source, status_store.clone(), settings.is_lazy || is_patient))
            .transpose()?;
        let tls = (!settings.is_plaintext_only)
            .then(|| certificate::acceptor(settings.certificate.as_ref(), &settings.allowed_hosts))
            .transpose()?;
        let (listener, address) = Listener::bind(&settings.listen, settings.allow_remote)?;
        let local = lender
            .as_ref()
            .map(|_| LocalAccess::new(settings.local_token_file.as_deref(), &address.to_string()).map(Arc::new))
            .transpose()?;
        status_store.update(|status| {
            (status.listen, status.plaintext_only) = (address.to_string(), settings.is_plaintext_only)
        });

        let (pool, control) = pool::new(status_store.clone());
        let calls = Calls::new(pool, status_store.clone(), settings, lender);
        let router = Router {
            guard: Guard::new(settings.allowed_hosts.clone()),
            local: local.clone(),
            calls: calls.clone(),
            status_store: status_store.clone(),
        };
        let server = Arc::new(Server { router, tls, closing: CancellationToken::new(), clients: TaskTracker::new() });
        let (report, progress) = watch::channel(Progress::Looking(None));
        let upstream = Upstream {
            settings: settings.clone(),
            cluster,
            status_store: status_store.clone(),
            calls: calls.clone(),
            progress: report,
        };
        let target = Arc::new(Target {
            address,
            is_plaintext_only: settings.is_plaintext_only,
            status_store,
            calls,
            hub,
            local,
        });
        let mut listening = vec![base::spawn(server.clone().accept_all(listener).in_current_span())];
        let control_socket =
            open_control_socket(&target.address, purpose == Purpose::Private).map(|(path, listener)| {
                listening.push(base::spawn(control::serve(listener, target.clone())));
                path
            });
        info!("listening on {}", target.address);
        let upstream = base::spawn(upstream.run(control).in_current_span());
        Ok(Self { target, control_socket, progress, server, drain: settings.drain, listening, _upstream: upstream })
    }

    /// Closes its port and its control socket, so that another target can have them at once.
    pub async fn release_addresses(&mut self) {
        for task in self.listening.drain(..) {
            task.abort();
            let _ = task.await;
        }
    }

    /// Stops accepting, ends the endless streams, and lets the other calls finish. The tunnels close on drop.
    pub async fn drain(&self) {
        let Router { calls, status_store, .. } = &self.server.router;
        self.server.closing.cancel();
        calls.draining.cancel();
        status_store.update(|status| status.is_draining = true);
        let finished = async || {
            while status_store.calls.get() > 0 {
                sleep(Duration::from_millis(10)).await;
            }
        };
        if timeout(FLUSH, finished()).await.is_err() {
            info!(
                "waiting up to {} for {} calls; signal again to exit now",
                text::duration(self.drain),
                status_store.calls.get()
            );
            if timeout(self.drain.saturating_sub(FLUSH), finished()).await.is_err() {
                warn!("giving up on {} calls", status_store.calls.get());
            }
        }
        self.stop().await;
        self.server.clients.close();
        let _ = timeout(FLUSH, self.server.clients.wait()).await;
    }

    /// Fails whatever still waits, and gives back the leases.
    pub async fn stop(&self) {
        let calls = &self.server.router.calls;
        calls.stopped.cancel();
        calls.queues.closed().await;
    }
}

/// Serving does not depend on it, so a read-only file system costs only `status`.
fn open_control_socket(address: &Address, is_private: bool) -> Option<(PathBuf, LocalListener)> {
    let opened = control::path_for(address, is_private).and_then(|path| match LocalListener::bind(&path) {
        Ok(listener) => Ok((path, listener)),
        Err(error) => Err(Fault::config(
            format!("cannot create {}: {error}", path.display()),
            "set XDG_RUNTIME_DIR to a short, writable path",
        )),
    });
    opened.inspect_err(|fault| warn!("`argotether status` will not work: {fault}")).ok()
}
