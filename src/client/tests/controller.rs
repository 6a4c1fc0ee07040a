//! What the fake holds, and what its application controller and set controller do with that.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{FakeAppSpec, FakeFlaw, FakeFolder, FakeOutage, FakeSetSpec};
use crate::base::clock;

const SYNC_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct FakeState {
    /// A revision is a place in this list.
    pub(super) commits: Vec<BTreeMap<&'static str, FakeFolder>>,
    pub(super) apps: BTreeMap<&'static str, FakeApp>,
    pub(super) sets: BTreeMap<&'static str, FakeSetSpec>,
    pub(super) outage: Option<(FakeOutage, Range<Instant>)>,
    /// What the token may not do, as `get NAME` or `sync NAME`.
    pub denied: Vec<&'static str>,
    /// A call with this in its path gets an internal error.
    pub broken_path: Option<&'static str>,
    pub refuses_token: bool,
    pub has_progressive_syncs_off: bool,
    /// The applications that a client has synced, and those that one has refreshed.
    pub synced_by_client: Vec<&'static str>,
    pub refreshed_by_client: Vec<&'static str>,
}

#[derive(Default)]
pub struct FakeApp {
    pub spec: FakeAppSpec,
    pub owner: Option<FakeSetSpec>,
    /// The revision of its last comparison.
    pub compared: usize,
    /// What is in the cluster, and since when.
    pub applied: Option<(FakeFolder, Instant)>,
    pub operation: Option<FakeOperation>,
    pub history: Vec<usize>,
}

pub struct FakeOperation {
    pub revision: usize,
    pub by: &'static str,
    pub phase: &'static str,
    pub started_at: Timestamp,
    ends_at: Instant,
}

impl FakeApp {
    pub fn is_syncing(&self) -> bool {
        self.operation.as_ref().is_some_and(|operation| operation.phase == "Running")
    }

    pub fn health(&self) -> &'static str {
        match &self.applied {
            None => "Missing",
            Some((folder, at)) if at.elapsed() < folder.rollout => "Progressing",
            Some((folder, _)) if folder.flaw == Some(FakeFlaw::NeverReady) => "Degraded",
            Some(_) => "Healthy",
        }
    }
}

impl FakeState {
    pub(super) fn new(top: &FakeFolder, commit: BTreeMap<&'static str, FakeFolder>) -> Self {
        let mut state = Self { commits: vec![commit], ..Self::default() };
        state.create(top);
        while let Some(name) = state.apps.values().find(|app| app.applied.is_none()).map(|app| app.spec.name) {
            state.start_sync(name, "admin");
            state.end_sync(name);
        }
        state
    }

    pub(super) fn folder(&self, name: &str, revision: usize) -> FakeFolder {
        self.commits[revision].get(name).cloned().unwrap_or_default()
    }

    pub(super) fn sync_status(&self, app: &FakeApp) -> &'static str {
        let wanted = self.folder(app.spec.name, app.compared);
        match &app.applied {
            _ if wanted.flaw == Some(FakeFlaw::DoesNotRender) => "Unknown",
            Some((applied, _)) if *applied == FakeFolder { hook: applied.hook, ..wanted } => "Synced",
            _ => "OutOfSync",
        }
    }

    pub fn refresh(&mut self, name: &str) {
        self.apps.get_mut(name).unwrap().compared = self.commits.len() - 1;
    }

    pub fn start_sync(&mut self, name: &str, by: &'static str) {
        self.refresh(name);
        let app = self.apps.get_mut(name).unwrap();
        let ends_at = Instant::now() + SYNC_TIME;
        app.operation =
            Some(FakeOperation { revision: app.compared, by, phase: "Running", started_at: clock::now(), ends_at });
    }

    fn end_sync(&mut self, name: &str) {
        let revision = self.apps[name].operation.as_ref().unwrap().revision;
        let folder = self.folder(name, revision);
        let has_failed = matches!(folder.flaw, Some(FakeFlaw::IsInvalid | FakeFlaw::DoesNotRender));
        let app = self.apps.get_mut(name).unwrap();
        app.operation.as_mut().unwrap().phase = if has_failed { "Failed" } else { "Succeeded" };
        if !has_failed {
            app.applied = Some((folder.clone(), Instant::now()));
            app.history.push(revision);
            self.create(&folder);
        }
    }

    fn create(&mut self, folder: &FakeFolder) {
        let generated = folder.sets.iter().flat_map(|set| set.apps.iter().map(move |spec| (spec, Some(set))));
        for (spec, owner) in folder.apps.iter().map(|spec| (spec, None)).chain(generated) {
            let compared = self.commits.len() - 1;
            let app = self.apps.entry(spec.name).or_insert_with(|| FakeApp { compared, ..FakeApp::default() });
            app.spec = spec.clone();
            app.owner = owner.cloned();
        }
        self.sets.extend(folder.sets.iter().map(|set| (set.name, set.clone())));
    }

    /// Neither controller tries a revision twice.
    fn wants_sync(&self, app: &FakeApp) -> bool {
        let has_tried = app.operation.as_ref().is_some_and(|operation| operation.revision == app.compared);
        self.sync_status(app) == "OutOfSync" && !app.is_syncing() && !has_tried
    }

    pub(super) fn reconcile(&mut self) {
        for name in self.apps.keys().copied().collect::<Vec<_>>() {
            let app = &self.apps[name];
            if app.is_syncing() && app.operation.as_ref().is_some_and(|it| it.ends_at <= Instant::now()) {
                self.end_sync(name);
            } else if app.spec.is_automated && self.wants_sync(app) {
                self.start_sync(name, "auto-sync");
            }
        }
        if self.has_progressive_syncs_off {
            return;
        }
        // Like the real one, this controller takes a step that has not seen a commit for one that has passed it.
        for set in self.sets.clone().into_values() {
            let has_passed = |app: &&FakeApp| self.sync_status(app) == "Synced" && app.health() == "Healthy";
            let current = set.steps.iter().map(|name| &self.apps[name]).find(|app| !has_passed(app));
            if let Some(app) = current.filter(|app| self.wants_sync(app)) {
                self.start_sync(app.spec.name, "applicationset-controller");
            }
        }
    }
}
