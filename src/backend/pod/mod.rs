//! Argo CD's own argocd-server, in a pod behind a Service.

use std::{convert::Infallible, sync::Arc};

use futures_util::future::BoxFuture;
use tokio::sync::{Notify, watch};
use tracing::info;

use super::{
    Driver,
    pool::PoolControl,
    replicas::{self, Connector},
};
use crate::{
    base::Fault,
    config::Settings,
    kube::{
        Cluster, Found, pods,
        port_forward::Dialer,
        service::{self, Service},
    },
    telemetry::StatusStore,
};

pub struct PodDriver<'a, F> {
    pub settings: &'a Settings,
    pub status_store: &'a Arc<StatusStore>,
    /// Is called once for a target, before anyone else learns that Argo CD has been found.
    pub on_found: F,
}

impl<F: Fn(&Cluster, &Service) + Send + Sync> Driver for PodDriver<'_, F> {
    fn run<'a>(&'a self, control: &'a mut PoolControl) -> BoxFuture<'a, Result<Infallible, Fault>> {
        Box::pin(async move {
            let cluster = control.pin_cluster()?;
            let service = if let Some(known) = control.search().service.get() {
                known.clone()
            } else {
                let found = Box::pin(self.find(&cluster)).await?;
                control.search().service.get_or_init(|| found).clone()
            };
            control.found();
            let dialer = Dialer::new(cluster.clone(), self.settings.transport, self.status_store.clone());
            let connector = Connector::new(dialer, self.settings.root_path.as_deref());
            let (publish, found) = watch::channel(Found::default());
            let retry_now = Arc::new(Notify::new());
            tokio::select! {
                () = pods::follow(cluster, service, publish, retry_now.clone()) => {}
                () = replicas::supervise(control, connector, found, retry_now) => {}
            }
            Err(Fault::task_died("following the pods"))
        })
    }
}

impl<F: Fn(&Cluster, &Service)> PodDriver<'_, F> {
    async fn find(&self, cluster: &Cluster) -> Result<Service, Fault> {
        let service = service::find(cluster, &self.settings.wanted, &service::SERVER).await?;
        info!("found Service {service}");
        self.status_store.update(|status| {
            status.namespace = Some(service.namespace.clone());
            status.service = Some(service.name.clone());
        });
        (self.on_found)(cluster, &service);
        Ok(service)
    }
}
