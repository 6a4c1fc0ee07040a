//! The cluster's side of a target: find the Service, then follow its pods and keep a link to one.

use std::sync::Arc;

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tracing::info;

use crate::{
    base::{Fault, clock},
    config::Settings,
    dial::Dialer,
    discover::{Cluster, Found, pods, service},
    pool::{self, Control, Plan},
    telemetry::Board,
};

/// How far the search for the Service has come.
#[derive(Clone, Debug)]
pub enum Progress {
    /// With what went wrong in the last attempt.
    Looking(Option<Fault>),
    Found,
}

pub async fn run(
    cluster: Arc<Cluster>,
    settings: Settings,
    board: Arc<Board>,
    mut control: Control,
    progress: watch::Sender<Progress>,
) {
    let mut failures = 0;
    let service = loop {
        let fault = match service::find_server(&cluster, &settings.wanted).await {
            Ok(service) => break service,
            Err(fault) => fault,
        };
        progress.send_replace(Progress::Looking(Some(fault.clone())));
        // Whoever waits for `progress` may be about to stop with this very fault, which should then be printed once.
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        control.fail(fault);
        failures += 1;
        let _ = timeout(clock::backoff(failures + 2, clock::retry_cap(control.outage())), control.hurried()).await;
    };
    info!("found Service {service}");
    board.update(|status| {
        (status.namespace, status.service) = (Some(service.namespace.clone()), Some(service.name.clone()))
    });
    progress.send_replace(Progress::Found);

    let plan = Plan::new(Dialer::new(cluster.clone(), settings.transport, board), settings.root_path.as_deref());
    let ((publish, found), hurry) = (watch::channel(Found::default()), Arc::new(Notify::new()));
    tokio::join!(pods::follow(cluster, service, publish, hurry.clone()), pool::supervise(control, plan, found, hurry));
}
