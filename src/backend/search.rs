//! The search for a target's Argo CD. It outlasts every driver, so none can swap what an earlier one has found.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tokio::{sync::watch, time::timeout};

use crate::{
    base::{Fault, lock},
    config::{Choice, Settings},
    kube::{Cluster, service::Service},
    telemetry::StatusStore,
};

type FaultFilter = fn(&Fault) -> bool;

pub struct Search {
    /// Absent for a target behind a URL.
    choice: Option<Choice>,
    status_store: Arc<StatusStore>,
    cluster: OnceLock<Arc<Cluster>>,
    /// argocd-server's, or in core mode repo-server's.
    pub service: OnceLock<Service>,
    /// Of the last attempt, until one has found Argo CD.
    outcome: watch::Sender<Option<Result<(), Fault>>>,
    /// The faults with which a command that is waiting for the outcome will stop.
    fatal: Mutex<Option<FaultFilter>>,
}

impl Search {
    pub fn new(settings: &Settings, status_store: Arc<StatusStore>) -> Self {
        Self {
            choice: settings.gateway.is_none().then(|| settings.cluster.clone()),
            status_store,
            cluster: OnceLock::new(),
            service: OnceLock::new(),
            outcome: watch::Sender::default(),
            fatal: Mutex::default(),
        }
    }

    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.cluster.get()
    }

    pub fn has_yet_to_pin(&self) -> bool {
        self.choice.is_some() && self.cluster().is_none()
    }

    /// The kubeconfig is read only until this has succeeded once.
    pub fn pin(&self) -> Result<Arc<Cluster>, Fault> {
        if let Some(cluster) = self.cluster() {
            return Ok(cluster.clone());
        }
        let choice = self.choice.as_ref().ok_or_else(|| Fault::config("a URL has no cluster", "drop --server"))?;
        let pinned = Cluster::pin(choice, self.status_store.clone())?;
        Ok(self.cluster.get_or_init(|| pinned).clone())
    }

    pub fn is_found(&self) -> bool {
        *self.outcome.borrow() == Some(Ok(()))
    }

    pub(super) fn note(&self, outcome: Result<(), Fault>) {
        if !self.is_found() {
            self.outcome.send_replace(Some(outcome));
        }
    }

    /// Whether a command is about to stop with this fault. It prints that itself, so the log need not.
    pub(super) fn ends_command(&self, fault: &Fault) -> bool {
        !self.is_found() && lock(&self.fatal).is_some_and(|is_fatal| is_fatal(fault))
    }

    pub async fn until_found(&self) {
        let _ = self.outcome.subscribe().wait_for(|outcome| *outcome == Some(Ok(()))).await;
    }

    /// Waits for the first attempt to end, and fails only if that is with a fatal fault.
    pub async fn first_attempt(&self, is_fatal: FaultFilter) -> Result<(), Fault> {
        self.await_outcome(is_fatal, |_| true).await;
        self.last_fault().filter(is_fatal).map_or(Ok(()), Err)
    }

    /// After the first attempt, waits out a fault that waiting can mend, for up to `patience`.
    pub async fn found_within(&self, patience: Duration) -> Result<(), Fault> {
        self.first_attempt(if patience.is_zero() { |_| true } else { Fault::is_lasting }).await?;
        let _ = timeout(patience, self.await_outcome(Fault::is_lasting, Fault::is_lasting)).await;
        self.last_fault().map_or(Ok(()), Err)
    }

    async fn await_outcome(&self, is_fatal: FaultFilter, ends_wait: FaultFilter) {
        *lock(&self.fatal) = Some(is_fatal);
        let is_over = |outcome: &Result<(), Fault>| outcome.as_ref().err().is_none_or(ends_wait);
        let _ = self.outcome.subscribe().wait_for(|outcome| outcome.as_ref().is_some_and(is_over)).await;
        *lock(&self.fatal) = None;
    }

    fn last_fault(&self) -> Option<Fault> {
        self.outcome.borrow().clone()?.err()
    }
}
