//! Takes turns with daemons on other machines, through one Kubernetes Lease for each application.
//!
//! A Lease exists only while it is held. Expiry is judged by how long we have seen it unchanged, never by its own
//! times, so the machines' clocks need not agree.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as KubeLease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::{
    base::{self, Fault, Task, clock, lock, text},
    calls::{Calls, Patience},
    discover::{Access, Cluster},
};

const LIFETIME: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(400);
const RELEASE_DEADLINE: Duration = Duration::from_secs(3);
/// What a killed daemon left, and nobody has wanted since, is deleted once it is this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "argotether");

pub struct Leases {
    holder: String,
    swept: Mutex<Option<Instant>>,
}

impl Default for Leases {
    fn default() -> Self {
        let machine = std::env::var("HOSTNAME").unwrap_or_else(|_| "argotether".into());
        Self { holder: format!("{}-{:08x}", text::one_line(&machine), fastrand::u32(..)), swept: Mutex::default() }
    }
}

/// Renewed until it is released or dropped.
pub struct Lease {
    store: Store,
    name: String,
    holder: String,
    renewing: Task,
}

#[derive(Clone)]
struct Store {
    cluster: Arc<Cluster>,
    namespace: String,
}

fn holder_of(lease: &KubeLease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

impl Leases {
    /// `on_wait` is told each new holder that we have to wait for.
    pub async fn acquire(&self, calls: &Calls, application: &str, on_wait: impl Fn(&str)) -> Result<Lease, Fault> {
        let cluster = calls.link(&mut Patience::default(), None).await?.cluster.clone();
        let store = Store { cluster, namespace: calls.home_namespace() };
        let name = format!("argotether-{}", text::digest(application));
        let (mut unchanged, mut waited_for, mut denied_since) = (None::<(Option<String>, Instant)>, None, None);
        loop {
            let attempt = async {
                let found = store.get(&name).await?;
                if let Some((found, holder)) = found
                    .as_ref()
                    .and_then(|found| Some((found, holder_of(found).filter(|holder| *holder != self.holder)?)))
                {
                    let version = &found.metadata.resource_version;
                    unchanged.take_if(|(seen, _)| seen != version);
                    if unchanged.get_or_insert_with(|| (version.clone(), Instant::now())).1.elapsed()
                        < clock::scaled(LIFETIME)
                    {
                        if waited_for.replace(holder.to_owned()).as_deref() != Some(holder) {
                            on_wait(holder);
                        }
                        return Ok(false);
                    }
                }
                store.claim(found.unwrap_or_else(|| blank(&name, application)), &self.holder).await
            };
            match attempt.await {
                Ok(true) => break,
                Ok(false) => denied_since = None,
                // An API server that has just restarted denies everything for a moment.
                Err(fault)
                    if fault.is_lasting() && denied_since.get_or_insert_with(Instant::now).elapsed() > POLL * 5 =>
                {
                    return Err(fault);
                }
                // While we cannot see the lease, its holder may not be able to renew it.
                Err(_) => unchanged = None,
            }
            sleep(POLL.mul_f64(0.5 + fastrand::f64())).await;
        }
        let is_sweep_due =
            lock(&self.swept).replace(Instant::now()).is_none_or(|last| last.elapsed() > ABANDONED_AFTER / 6);
        let renewing = base::spawn(store.clone().renew(name.clone(), self.holder.clone()));
        if is_sweep_due {
            let _ = store.sweep().await;
        }
        Ok(Lease { store, name, holder: self.holder.clone(), renewing })
    }
}

fn blank(name: &str, application: &str) -> KubeLease {
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some([(LABEL.0.into(), LABEL.1.into())].into()),
        annotations: Some([("argotether/application".into(), application.into())].into()),
        ..ObjectMeta::default()
    };
    KubeLease { metadata, spec: None }
}

impl Lease {
    /// With `will_ask_again`, also leaves the other machines a moment to take it before we ask again.
    pub async fn release(self, will_ask_again: bool) {
        drop(self.renewing);
        let release = async {
            // A renewal that was on its way can still land, and change the version.
            for _ in 0..3 {
                match self.store.get(&self.name).await?.filter(|found| holder_of(found) == Some(&self.holder)) {
                    Some(ours) if !self.store.delete(&ours).await? => {}
                    _ => break,
                }
            }
            Ok::<_, Fault>(())
        };
        if let Ok(Err(fault)) = timeout(RELEASE_DEADLINE, release).await {
            warn!("the lease {} is left to expire: {fault}", self.name);
        }
        if will_ask_again {
            sleep(POLL).await;
        }
    }
}

/// A conflict means that another daemon was quicker, which is an answer and not a fault.
fn unless_conflict<T>(outcome: Result<T, kube::Error>) -> Result<bool, kube::Error> {
    match outcome {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

impl Store {
    async fn call<T, F: Future<Output = Result<T, kube::Error>>>(
        &self,
        verb: &str,
        call: impl Fn(Api<KubeLease>) -> F,
    ) -> Result<Option<T>, Fault> {
        let access = Access::to(verb, "leases.coordination.k8s.io", &self.namespace);
        self.cluster.call(access, |client| call(Api::namespaced(client, &self.namespace))).await
    }

    async fn get(&self, name: &str) -> Result<Option<KubeLease>, Fault> {
        self.call("get", |api| async move { api.get(name).await }).await
    }

    /// Writes the lease as ours, unless it has changed since it was read.
    async fn claim(&self, mut lease: KubeLease, holder: &str) -> Result<bool, Fault> {
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(holder.into()),
            lease_duration_seconds: LIFETIME.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let (lease, params) = (&lease, &PostParams::default());
        let written = match lease.metadata.resource_version.as_ref().and(lease.metadata.name.as_deref()) {
            Some(name) => {
                self.call("update", |api| async move { unless_conflict(api.replace(name, params, lease).await) }).await
            }
            None => self.call("create", |api| async move { unless_conflict(api.create(params, lease).await) }).await,
        };
        Ok(written? == Some(true))
    }

    async fn delete(&self, lease: &KubeLease) -> Result<bool, Fault> {
        let unchanged = Preconditions {
            resource_version: lease.metadata.resource_version.clone(),
            uid: lease.metadata.uid.clone(),
        };
        let (name, params) =
            (lease.metadata.name.as_deref().unwrap_or_default(), &DeleteParams::default().preconditions(unchanged));
        Ok(self.call("delete", |api| async move { unless_conflict(api.delete(name, params).await) }).await?
            != Some(false))
    }

    async fn renew(self, name: String, holder: String) {
        loop {
            sleep(clock::scaled(LIFETIME) / 5).await;
            let renewed = match self.get(&name).await {
                Ok(Some(found)) if holder_of(&found) == Some(&holder) => self.claim(found, &holder).await,
                Ok(_) => {
                    return warn!("the lease {name} expired while we could not renew it; the sync goes on without it");
                }
                Err(fault) => Err(fault),
            };
            if let Err(fault) = renewed {
                debug!("cannot renew the lease {name}: {fault}");
            }
        }
    }

    async fn sweep(&self) -> Result<(), Fault> {
        let ours = &ListParams::default().labels(&format!("{}={}", LABEL.0, LABEL.1)).limit(20);
        let listed = self.call("list", |api| async move { api.list(ours).await }).await?;
        for lease in listed.into_iter().flatten() {
            let renewed =
                lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0).unwrap_or_default();
            if renewed.duration_until(Timestamp::now()).as_secs_f64() > ABANDONED_AFTER.as_secs_f64() {
                self.delete(&lease).await?;
            }
        }
        Ok(())
    }
}
