//! A fake Argo CD in memory, for running whole commands on a paused clock.
//!
//! A test pushes commits, runs a command, and then asks what the fake has applied. It never judges by the status that
//! the fake serves, since that is what the command itself reads.

mod api;
mod controller;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::{Instant, sleep};

pub use self::{api::SECRET, controller::FakeState};
use super::ApiClient;
use crate::base::{self, Task, lock};

/// How often the controllers look.
const TICK: Duration = Duration::from_millis(100);

/// What the repository holds for one application.
#[derive(Clone, Default, PartialEq)]
pub struct FakeFolder {
    pub value: u32,
    /// A comparison does not see it.
    pub hook: Option<u32>,
    pub flaw: Option<FakeFlaw>,
    /// How long it is Progressing after a sync.
    pub rollout: Duration,
    pub apps: Vec<FakeAppSpec>,
    pub sets: Vec<FakeSetSpec>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FakeFlaw {
    DoesNotRender,
    IsInvalid,
    /// It is Degraded once its rollout's time is over.
    NeverReady,
}

#[derive(Clone, Default, PartialEq)]
pub struct FakeAppSpec {
    /// Also its folder, and the value of its label `app`. Its label `team` is `shop`.
    pub name: &'static str,
    pub is_automated: bool,
    /// Its destination, by name. Argo CD knows its own cluster as `hub`.
    pub cluster: Option<&'static str>,
}

#[derive(Clone, Default, PartialEq)]
pub struct FakeSetSpec {
    pub name: &'static str,
    pub namespace: Option<&'static str>,
    pub apps: Vec<FakeAppSpec>,
    /// One application for each step of a `RollingSync`.
    pub steps: Vec<&'static str>,
}

pub enum FakeOutage {
    /// The tether says that it cannot reach Argo CD.
    Refused,
    Silent,
}

pub struct FakeArgoCd {
    state: Arc<Mutex<FakeState>>,
    _controllers: Task,
}

pub fn manual(name: &'static str) -> FakeAppSpec {
    FakeAppSpec { name, ..FakeAppSpec::default() }
}

pub fn automated(name: &'static str) -> FakeAppSpec {
    FakeAppSpec { is_automated: true, ..manual(name) }
}

impl FakeArgoCd {
    /// These applications and sets exist, with all below them, and all is Synced and Healthy at the value 0.
    pub async fn start(top: FakeFolder, folders: impl IntoIterator<Item = (&'static str, FakeFolder)>) -> Self {
        let state = Arc::new(Mutex::new(FakeState::new(&top, BTreeMap::from_iter(folders))));
        let controlled = state.clone();
        let controllers = base::spawn(async move {
            loop {
                lock(&controlled).reconcile();
                sleep(TICK).await;
            }
        });
        sleep(TICK).await;
        Self { state, _controllers: controllers }
    }

    pub async fn with_apps(apps: &[FakeAppSpec]) -> Self {
        Self::start(FakeFolder { apps: apps.to_vec(), ..FakeFolder::default() }, []).await
    }

    pub fn client(&self) -> ApiClient {
        ApiClient::new(Arc::new(api::FakeApi(self.state.clone())))
    }

    pub fn state(&self) -> MutexGuard<'_, FakeState> {
        lock(&self.state)
    }

    /// Commits this value to every folder, and whatever `change` does to the folder `name`. Argo CD is not told.
    pub fn push(&self, value: u32, name: &'static str, change: impl FnOnce(&mut FakeFolder)) {
        let mut state = self.state();
        let mut commit = state.commits.last().unwrap().clone();
        for name in state.apps.keys() {
            let folder = commit.entry(name).or_default();
            folder.value = value;
            folder.flaw = None;
        }
        change(commit.entry(name).or_default());
        state.commits.push(commit);
    }

    pub fn go_away(&self, outage: FakeOutage, after: Duration, length: Duration) {
        let from = Instant::now() + after;
        self.state().outage = Some((outage, from..from + length));
    }

    /// The value that the cluster has from this application.
    pub fn applied(&self, name: &str) -> Option<u32> {
        Some(self.state().apps.get(name)?.applied.as_ref()?.0.value)
    }

    /// Whether the cluster has this value from the application, and its workload is ready.
    pub fn is_running(&self, name: &str, value: u32) -> bool {
        let state = self.state();
        let applied = state.apps.get(name).and_then(|app| app.applied.as_ref());
        applied.is_some_and(|(folder, at)| {
            folder.value == value && folder.flaw.is_none() && at.elapsed() >= folder.rollout
        })
    }
}
