//! How operations are requested and run, after `processRequestedAppOperation` in controller/appcontroller.go.
//!
//! An operation fails if its first note begins with `fail`.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Store;
use crate::messages::{
    App, Completion, Failure, Info, Operation, OperationState, Resource, SyncOperation, Time, Versioning,
};

#[derive(Default)]
pub(super) struct Controller {
    /// With this, it works at an uneven pace, and operations without a note fail at times.
    random: Option<fastrand::Rng>,
    at_work: HashSet<String>,
    completions: Vec<(String, Completion)>,
}

/// What a JSON merge patch makes of an operation: whatever it leaves out stays.
fn merged(old: Operation, new: Operation) -> Operation {
    let or = |new: String, old: String| if new.is_empty() { old } else { new };
    let (old_sync, new_sync) = (old.sync.unwrap_or_default(), new.sync.unwrap_or_default());
    let mut initiated_by = new.initiated_by;
    initiated_by.username = or(initiated_by.username, old.initiated_by.username);
    initiated_by.automated |= old.initiated_by.automated;
    let sync = SyncOperation {
        revision: or(new_sync.revision, old_sync.revision),
        sync_strategy: new_sync.sync_strategy.or(old_sync.sync_strategy),
    };
    Operation { sync: Some(sync), initiated_by, info: if new.info.is_empty() { old.info } else { new.info } }
}

impl Store {
    pub fn randomize(&self, seed: u64) {
        self.controller.lock().unwrap().random = Some(fastrand::Rng::with_seed(seed));
    }

    /// A sync through the API, by the account `ci`.
    pub fn sync(self: &Arc<Self>, name: &str, info: Vec<Info>) -> Result<App, Failure> {
        self.request(name, Operation { info, ..Operation::by("ci") })
    }

    /// As `SetAppOperation` in util/argo/argo.go, which the API and auto-sync use.
    pub fn request(self: &Arc<Self>, name: &str, operation: Operation) -> Result<App, Failure> {
        let note = operation.note().unwrap_or_default().to_owned();
        let accepted = self.change(name, |app| {
            if app.operation.is_some() {
                return Err(Failure::new(Failure::FAILED_PRECONDITION, "another operation is already in progress"));
            }
            (app.operation, app.status.operation_state) = (Some(operation), None);
            Ok(())
        })?;
        self.record(format!("{name}: {note}"));
        self.wake(name);
        Ok(accepted)
    }

    /// As `kubectl patch --type merge`, which neither waits for a running operation nor clears the last one's record.
    pub fn patch_operation(self: &Arc<Self>, name: &str, operation: Operation) {
        self.edit(name, |app| app.operation = Some(merged(app.operation.take().unwrap_or_default(), operation)));
        self.wake(name);
    }

    pub fn terminate(self: &Arc<Self>, name: &str) -> Result<App, Failure> {
        self.change(name, |app| {
            let state = app.status.operation_state.as_mut().filter(|_| app.operation.is_some());
            let idle = || Failure::new(3, "Unable to terminate operation. No operation is in progress");
            state.ok_or_else(idle)?.phase = "Terminating".into();
            Ok(())
        })
    }

    /// Compares the application with Git and the cluster again.
    pub fn compare(self: &Arc<Self>, name: &str) {
        let health = ["Healthy", "Healthy", "Progressing", "Degraded"][self.pick(&[0, 1, 2, 3])];
        self.edit(name, |app| {
            let is_synced = app.status.operation_state.as_ref().is_some_and(OperationState::has_succeeded);
            let status = if is_synced { "Synced" } else { "OutOfSync" };
            (app.status.sync.status, app.status.health.status) = (status.into(), health.into());
            app.status.resources = vec![Resource { name: name.into(), status: status.into(), health: None }];
            app.status.reconciled_at = Some(Time::now());
        });
    }

    pub(super) fn completions(&self, name: &str) -> Vec<Completion> {
        let controller = self.controller.lock().unwrap();
        controller.completions.iter().filter(|(app, _)| app == name).map(|(_, event)| event.clone()).collect()
    }

    /// The first choice, unless the controller has been made random.
    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.controller.lock().unwrap().random.as_mut().map_or(0, |random| random.usize(..choices.len()))]
    }

    async fn pause(&self, choices_ms: &[u64]) {
        sleep(Duration::from_millis(self.pick(choices_ms))).await;
    }

    fn wake(self: &Arc<Self>, name: &str) {
        if self.controller.lock().unwrap().at_work.insert(name.into()) {
            let (store, name) = (self.clone(), name.to_owned());
            tokio::spawn(async move {
                store.pause(&[5, 1, 30, 400]).await;
                while let Some(app) = store.next_step(&name) {
                    store.step(&name, app).await;
                }
            });
        }
    }

    /// The controller does nothing for an application without a request, even if its record says Running.
    fn next_step(&self, name: &str) -> Option<App> {
        let mut controller = self.controller.lock().unwrap();
        let app = self.get(name).ok().filter(|app| app.operation.is_some());
        if app.is_none() {
            controller.at_work.remove(name);
        }
        app
    }

    /// Works from the application as it was read, whatever is done to it meanwhile.
    async fn step(self: &Arc<Self>, name: &str, app: App) {
        let mut state = app.status.operation_state.clone().unwrap_or_default();
        if app.status.operation_state.is_none() || state.has_ended() {
            let (operation, started_at) = (app.operation.clone().unwrap(), Some(Time::now()));
            state = OperationState { operation, phase: "Running".into(), started_at, ..OperationState::default() };
            self.pause(&[1, 1, 10]).await;
            self.write_state(name, &state);
        }
        self.pause(&[15, 2, 100, 700, 2500]).await;
        let is_paused = *self.is_paused.borrow();
        let is_terminating = state.phase == "Terminating";
        if !is_terminating && (is_paused || self.pick(&[false, true])) {
            if !is_paused {
                self.edit(name, |app| app.status.health.status = "Progressing".into());
            }
            return self.pause(&[5, 5, 300, 300, 6000]).await;
        }
        let request = app.operation.unwrap();
        let fails = request.note().map_or_else(|| self.pick(&[false, true]), |note| note.starts_with("fail"));
        state.phase = if fails || is_terminating { "Failed" } else { "Succeeded" }.into();
        state.finished_at = Some(Time::now());
        self.write_state(name, &state);
        let completion = Completion {
            involved_object: Versioning { resource_version: app.metadata.resource_version },
            reason: "OperationCompleted".into(),
            kind: if state.has_succeeded() { "Normal" } else { "Warning" }.into(),
        };
        self.controller.lock().unwrap().completions.push((name.into(), completion));
        let (store, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move {
            store.pause(&[5, 50, 300, 1500]).await;
            store.compare(&name);
        });
    }

    /// As `setOperationState`, which is a merge patch.
    fn write_state(self: &Arc<Self>, name: &str, state: &OperationState) {
        self.edit(name, |app| {
            let old = app.status.operation_state.take().unwrap_or_default();
            let operation = merged(old.operation, state.operation.clone());
            app.status.operation_state = Some(OperationState { operation, ..state.clone() });
            app.operation.take_if(|_| state.has_ended());
        });
    }
}
