//! Takes turns with daemons on other machines, through one Kubernetes Lease for each application.
//!
//! A Lease exists only while it is held. Expiry is judged by how long we have seen it unchanged, never by its own
//! times, so the machines' clocks need not agree. One task sees a claim through from its first read to its deletion,
//! and never abandons a write: one that was on its way could otherwise land after the clean-up.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1::{Lease as KubeLease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, debug, warn};

use crate::{
    backend::LeaseStore,
    base::{Fault, Observable, clock, lock, text},
    calls::client::{ArgoClient, HoldDeadline},
};

const LIFETIME: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(400);
/// What a killed daemon left, and nobody has wanted since, is deleted once it is this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "argotether");

pub struct Leases {
    holder: String,
    swept: Arc<Mutex<Option<Instant>>>,
}

/// A claim to a Lease, which may not have succeeded yet. Dropping it gives the Lease back.
pub struct Lease {
    standing: Arc<Observable<Standing>>,
    wanted: DropGuard,
    task: JoinHandle<()>,
}

enum Standing {
    Asking,
    Behind(String),
    Held,
    Failed(Fault),
}

struct Claim {
    store: Arc<dyn LeaseStore>,
    name: String,
    application: String,
    holder: String,
    standing: Arc<Observable<Standing>>,
    unwanted: CancellationToken,
    /// A write has been sent, whatever came of it.
    may_be_ours: bool,
}

impl Default for Leases {
    fn default() -> Self {
        let machine = std::env::var("HOSTNAME").unwrap_or_else(|_| "argotether".into());
        Self { holder: format!("{}-{:08x}", text::one_line(&machine), fastrand::u32(..)), swept: Arc::default() }
    }
}

fn holder_of(lease: &KubeLease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

impl Leases {
    pub fn claim(&self, client: ArgoClient, application: &str) -> Lease {
        let (standing, unwanted) = (Arc::new(Observable::new(Standing::Asking)), CancellationToken::new());
        let (report, wanted) = (standing.clone(), unwanted.clone().drop_guard());
        let (application, holder, swept) = (application.to_owned(), self.holder.clone(), self.swept.clone());
        let run = async move {
            let Some(store) = unwanted.run_until_cancelled(store_of(&client)).await else { return };
            let store = match store {
                Ok(store) => store,
                Err(fault) => return report.update(|standing| *standing = Standing::Failed(fault)),
            };
            let name = format!("argotether-{}", text::digest(&application));
            let mut claim = Claim { store, name, application, holder, standing: report, unwanted, may_be_ours: false };
            if claim.acquire().await.is_some() {
                claim.keep(&swept).await;
            }
            if claim.may_be_ours {
                claim.give_back().await;
            }
        };
        Lease { standing, wanted, task: tokio::spawn(run.in_current_span()) }
    }
}

async fn store_of(client: &ArgoClient) -> Result<Arc<dyn LeaseStore>, Fault> {
    let no_cluster = || Fault::config("this target has no Kubernetes access for a Lease", "drop --queue-lease");
    client.connect(&mut HoldDeadline::default()).await?.leases().ok_or_else(no_cluster)
}

impl Lease {
    /// Returns who holds it, once that is no longer `known`, and `None` once we do. Cancel safe.
    pub async fn next_holder(&self, known: Option<&str>) -> Result<Option<String>, Fault> {
        let news = |standing: &Standing| match standing {
            Standing::Behind(holder) if Some(holder.as_str()) != known => Some(Ok(Some(holder.clone()))),
            Standing::Asking | Standing::Behind(_) => None,
            Standing::Held => Some(Ok(None)),
            Standing::Failed(fault) => Some(Err(fault.clone())),
        };
        self.standing.wait_for(news).await
    }

    /// Returns once it has been given back. With `will_ask_again`, also leaves the other machines a moment to take it.
    pub async fn release(self, will_ask_again: bool) {
        drop(self.wanted);
        let _ = self.task.await;
        if will_ask_again && self.standing.read(|standing| matches!(standing, Standing::Held)) {
            sleep(POLL).await;
        }
    }
}

impl Claim {
    fn report(&self, news: Standing) {
        self.standing.update(|standing| *standing = news);
    }

    /// `None` if the claim was given up, or has failed.
    async fn acquire(&mut self) -> Option<()> {
        let (mut unchanged, mut denied_since) = (None::<(Option<String>, Instant)>, None);
        loop {
            let found = self.unwanted.run_until_cancelled(self.store.get(&self.name)).await?;
            let rival = found.as_ref().ok().and_then(Option::as_ref).and_then(|found| {
                let holder = holder_of(found).filter(|holder| *holder != self.holder)?;
                let version = &found.metadata.resource_version;
                unchanged.take_if(|(seen, _)| seen != version);
                let (_, since) = unchanged.get_or_insert_with(|| (version.clone(), Instant::now()));
                (since.elapsed() < clock::scaled(LIFETIME)).then(|| holder.to_owned())
            });
            let attempt = match (found, rival) {
                (_, Some(holder)) => {
                    self.report(Standing::Behind(holder));
                    Ok(false)
                }
                (Ok(found), None) => self.write(found).await,
                (Err(fault), None) => Err(fault),
            };
            match attempt {
                Ok(true) => break,
                Ok(false) => denied_since = None,
                // An API server that has just restarted denies everything for a moment.
                Err(fault)
                    if fault.is_lasting() && denied_since.get_or_insert_with(Instant::now).elapsed() > POLL * 5 =>
                {
                    self.report(Standing::Failed(fault));
                    return None;
                }
                // While we cannot see the lease, its holder may not be able to renew it.
                Err(_) => unchanged = None,
            }
            self.unwanted.run_until_cancelled(sleep(POLL.mul_f64(0.5 + fastrand::f64()))).await?;
        }
        self.report(Standing::Held);
        Some(())
    }

    /// Writes the lease as ours, unless it has changed since it was read.
    async fn write(&mut self, found: Option<KubeLease>) -> Result<bool, Fault> {
        let blank = || ObjectMeta {
            name: Some(self.name.clone()),
            labels: Some([(LABEL.0.into(), LABEL.1.into())].into()),
            annotations: Some([("argotether/application".into(), self.application.clone())].into()),
            ..ObjectMeta::default()
        };
        let spec = LeaseSpec {
            holder_identity: Some(self.holder.clone()),
            lease_duration_seconds: LIFETIME.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(clock::now())),
            ..LeaseSpec::default()
        };
        let lease = KubeLease { metadata: found.map_or_else(blank, |found| found.metadata), spec: Some(spec) };
        self.may_be_ours = true;
        self.store.put(&lease).await
    }

    /// Renews it until it is unwanted or lost.
    async fn keep(&mut self, swept: &Mutex<Option<Instant>>) -> Option<()> {
        let mut renewed_at = Instant::now();
        if lock(swept).is_none_or(|last| last.elapsed() > ABANDONED_AFTER / 6) {
            *lock(swept) = Some(Instant::now());
            let _ = self.unwanted.run_until_cancelled(timeout(clock::scaled(LIFETIME) / 5, self.sweep())).await?;
        }
        loop {
            self.unwanted.run_until_cancelled(clock::until(Some(renewed_at + clock::scaled(LIFETIME) / 5))).await?;
            renewed_at = Instant::now();
            let renewed = match self.unwanted.run_until_cancelled(self.store.get(&self.name)).await? {
                Ok(Some(found)) if holder_of(&found) == Some(&self.holder) => self.write(Some(found)).await,
                Ok(_) => {
                    warn!("the lease {} expired while we could not renew it; the sync goes on without it", self.name);
                    return None;
                }
                Err(fault) => Err(fault),
            };
            if let Err(fault) = renewed {
                debug!("cannot renew the lease {}: {fault}", self.name);
            }
        }
    }

    /// Keeps trying for as long as the Lease would stand in anybody's way.
    async fn give_back(&self) {
        let began = Instant::now();
        let delete = async || match self.store.get(&self.name).await? {
            Some(found) if holder_of(&found) == Some(&self.holder) => self.store.delete(&found).await,
            _ => Ok(true),
        };
        loop {
            match delete().await {
                Ok(true) => return,
                Err(fault) if fault.is_lasting() => return warn!("the lease {} is left to expire: {fault}", self.name),
                _ if began.elapsed() > clock::scaled(LIFETIME) => {
                    return warn!("the lease {} is left to expire", self.name);
                }
                _ => sleep(POLL).await,
            }
        }
    }

    async fn sweep(&self) -> Result<(), Fault> {
        for lease in self.store.list(&format!("{}={}", LABEL.0, LABEL.1)).await? {
            let renewed =
                lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0).unwrap_or_default();
            if renewed.duration_until(clock::now()).as_secs_f64() > ABANDONED_AFTER.as_secs_f64() {
                self.store.delete(&lease).await?;
            }
        }
        Ok(())
    }
}
