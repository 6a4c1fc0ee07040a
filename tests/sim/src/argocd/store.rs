//! The applications, and a controller that runs their operations.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use tokio::sync::{broadcast, watch};

use crate::messages::{App, AppList, Event, Failure, Info, ListMetadata, Operation, OperationState};

pub struct Store {
    state: Mutex<State>,
    events: broadcast::Sender<Event>,
    /// While set, operations do not finish.
    pub is_paused: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    apps: BTreeMap<String, App>,
    version: u64,
    /// Each write that a server ran, such as `Sync shop`, and each operation that started, such as `shop: a note`.
    journal: Vec<String>,
}

impl Default for Store {
    fn default() -> Self {
        Self { state: Mutex::default(), events: broadcast::Sender::new(4096), is_paused: watch::Sender::new(false) }
    }
}

fn absent() -> Failure {
    Failure::new(Failure::PERMISSION_DENIED, "permission denied")
}

impl Store {
    pub fn record(&self, entry: String) {
        self.state.lock().unwrap().journal.push(entry);
    }

    pub fn journal(&self) -> Vec<String> {
        self.state.lock().unwrap().journal.clone()
    }

    pub fn list(&self, name: Option<&String>) -> AppList {
        let state = self.state.lock().unwrap();
        let items =
            state.apps.values().filter(|app| name.is_none_or(|name| app.metadata.name == *name)).cloned().collect();
        AppList { metadata: ListMetadata { resource_version: state.version.to_string() }, items }
    }

    pub fn get(&self, name: &str) -> Result<App, Failure> {
        self.state.lock().unwrap().apps.get(name).cloned().ok_or_else(absent)
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub fn create(&self, mut app: App) -> App {
        let state = &mut *self.state.lock().unwrap();
        if let Some(existing) = state.apps.get(&app.metadata.name) {
            return existing.clone();
        }
        (app.metadata.namespace, app.metadata.uid) = ("argocd".into(), format!("uid-{}", state.version));
        self.commit(state, "ADDED", app)
    }

    pub fn change(&self, name: &str, change: impl FnOnce(&mut App) -> Result<(), Failure>) -> Result<App, Failure> {
        let state = &mut *self.state.lock().unwrap();
        let mut app = state.apps.get(name).cloned().ok_or_else(absent)?;
        change(&mut app)?;
        Ok(self.commit(state, "MODIFIED", app))
    }

    pub fn delete(&self, name: &str) -> Result<App, Failure> {
        let state = &mut *self.state.lock().unwrap();
        let app = state.apps.get(name).cloned().ok_or_else(absent)?;
        Ok(self.commit(state, "DELETED", app))
    }

    fn commit(&self, state: &mut State, kind: &str, mut app: App) -> App {
        state.version += 1;
        app.metadata.resource_version = state.version.to_string();
        state.apps.insert(app.metadata.name.clone(), app.clone());
        if kind == "DELETED" {
            state.apps.remove(&app.metadata.name);
        }
        let _ = self.events.send(Event { kind: kind.into(), application: app.clone() });
        app
    }

    /// An operation fails if its first note begins with `fail`.
    pub fn sync(self: &Arc<Self>, name: &str, info: Vec<Info>) -> Result<App, Failure> {
        let note = info.first().map(|info| info.value.clone()).unwrap_or_default();
        let started = self.change(name, |app| {
            if app.operation.is_some() {
                return Err(Failure::new(Failure::FAILED_PRECONDITION, "another operation is already in progress"));
            }
            (app.operation, app.status.operation_state) = (Some(Operation { info }), None);
            Ok(())
        })?;
        self.record(format!("{name}: {note}"));
        let (store, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            let _ = store.is_paused.subscribe().wait_for(|is_paused| !is_paused).await;
            let _ = store.finish(&name, if note.starts_with("fail") { "Failed" } else { "Succeeded" });
        });
        Ok(started)
    }

    fn finish(&self, name: &str, phase: &str) -> Result<App, Failure> {
        self.change(name, |app| {
            app.status.operation_state =
                Some(OperationState { operation: app.operation.take().ok_or_else(absent)?, phase: phase.into() });
            Ok(())
        })
    }
}
