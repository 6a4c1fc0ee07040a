//! Keeps a link to an Argo CD that is behind a URL: an Ingress, a load balancer or an authenticating proxy.
//!
//! Whatever answers at the URL is called the gateway here, even if it is argocd-server itself.

mod channel;
mod h2_pool;
mod header_source;
mod link;
mod monitor;
mod negotiate;
mod origin;
mod rewrite;
mod socket;
mod web;

use std::{
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::Uri;
use rustls::sign::CertifiedKey;
use tokio::time::{sleep, timeout};

use self::header_source::HeaderSource;
pub use self::link::GatewayLink;
use super::{Buffering, Connection, LeaseStore, Site, leases::ClusterLeases, pool::Control};
use crate::{
    base::{Fault, clock, files},
    config::{GatewaySettings, Settings},
    kube::{Cluster, kubeconfig::Choice, retry_after::RetryAfter},
    net::{connect::ApiDialer, tls},
};

/// However many calls are waiting, a failing gateway is tried no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const REPORT_EVERY: Duration = Duration::from_secs(5);

/// What all links to one URL have in common.
pub struct Gateway {
    settings: GatewaySettings,
    headers: HeaderSource,
    retry_after: RetryAfter,
    buffering: Buffering,
    lease_place: Result<(Choice, Arc<str>), Fault>,
    /// The kubeconfig is read only when a Lease is first needed, and then never again.
    lease_cluster: OnceLock<Arc<Cluster>>,
}

/// The way to a gateway, as its files are now.
pub struct Route {
    pub dialer: ApiDialer,
    pub certificate: Option<Arc<CertifiedKey>>,
}

impl Route {
    pub fn load(settings: &GatewaySettings) -> Result<Self, Fault> {
        let read = |path: &Path, flag: &str| {
            let remedy = format!("check {flag}");
            files::read_pem(path).map_err(|it| Fault::config(format!("cannot read {}: {it}", path.display()), remedy))
        };
        let unusable = |path: &Path, problem: String, remedy: &str| {
            Fault::config(format!("cannot use {}: {problem}", path.display()), remedy)
        };
        let authorities = settings.authorities.as_deref().map(|path| {
            tls::certificates(&read(path, "--server-ca")?)
                .map_err(|problem| unusable(path, problem, "give --server-ca a file of PEM certificates"))
        });
        let certificate = settings.client_certificate.as_ref().map(|(certificate, key)| {
            let remedy = "give --client-cert a PEM certificate and --client-key its unencrypted PEM key";
            tls::certified_key(&read(certificate, "--client-cert")?, &read(key, "--client-key")?)
                .map_err(|problem| unusable(certificate, problem, remedy))
        });
        let url = settings.origin.parse::<Uri>().map_err(|error| Fault::config(error, "correct --server"))?;
        Ok(Self {
            dialer: ApiDialer::for_gateway(&url, authorities.transpose()?, settings.skips_verification)?,
            certificate: certificate.transpose()?.map(Arc::new),
        })
    }
}

/// Only a client's token can make Argo CD tell its namespace.
pub fn site(settings: &GatewaySettings) -> Site {
    Site {
        namespace: "".into(),
        root_path: settings.root_path.as_str().into(),
        uses_tls: settings.origin.starts_with("https:"),
    }
}

impl Gateway {
    pub fn new(settings: &GatewaySettings, target: &Settings) -> Result<Arc<Self>, Fault> {
        Ok(Arc::new(Self {
            settings: settings.clone(),
            headers: HeaderSource::new(settings)?,
            retry_after: RetryAfter::default(),
            buffering: Buffering::default(),
            lease_place: target.lease_namespace().map(|namespace| (target.cluster.clone(), namespace.into())),
            lease_cluster: OnceLock::new(),
        }))
    }

    pub fn leases(&self) -> Result<Arc<dyn LeaseStore>, Fault> {
        let (choice, namespace) = self.lease_place.clone()?;
        let cluster = match self.lease_cluster.get() {
            Some(cluster) => cluster,
            // The target's status is about the URL, so the cluster gets a store of its own to write to.
            None => Cluster::pin(&choice, Arc::default()).map(|pinned| self.lease_cluster.get_or_init(|| pinned))?,
        };
        Ok(Arc::new(ClusterLeases { cluster: cluster.clone(), namespace }))
    }

    /// Never returns. `attempted` hears how each attempt to make a link has ended.
    pub async fn supervise(self: Arc<Self>, mut control: Control, attempted: impl Fn(Option<&Fault>)) {
        let mut failures = 0;
        loop {
            let established = Box::pin(GatewayLink::establish(self.clone())).await.map(Arc::new);
            let fault = match established {
                Ok(link) => {
                    control.serve(&link.about, link.clone());
                    attempted(None);
                    loop {
                        match timeout(REPORT_EVERY, link.lifecycle().retired()).await {
                            Ok(fault) => break fault,
                            Err(_) => control.report_readings(),
                        }
                        failures = 0;
                    }
                }
                Err(fault) => {
                    attempted(Some(&fault));
                    // Whoever hears of it may be about to stop with this very fault, which should be printed once.
                    sleep(Duration::from_millis(1)).await;
                    fault
                }
            };
            control.fail(fault);
            // A link that was lost at once counts too, or a gateway that wavers would be dialled without a pause.
            failures += 1;
            if failures > 1 {
                let pause = clock::backoff(failures + 2, clock::retry_cap(control.outage()));
                let _ = tokio::join!(sleep(SHORTEST_PAUSE), timeout(pause, control.retry_requested()));
            }
        }
    }
}
