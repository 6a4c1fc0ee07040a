//! The calls that a deploy makes to Argo CD.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::try_join_all;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    argo::Code,
    base::{Fault, Kind, lock},
    client::session::{ArgoCd, ReadError, escaped},
    doctor::app::model::{Application, ApplicationSet, ObjectId, Revisions},
};

/// Refreshes at one time. The controller has 20 workers for them by default.
const REFRESH_LIMIT: usize = 16;
/// After this long a refresh is asked for again, in case its answer was lost.
const REFRESH_DEADLINE: Duration = Duration::from_secs(60);
pub const REFRESH_ANNOTATION: &str = "argocd.argoproj.io/refresh";

pub struct Api {
    pub argocd: Arc<ArgoCd>,
    refreshes: Semaphore,
    /// When each application's last refresh for the sake of a later step began.
    step_refreshes: Mutex<HashMap<ObjectId, Arc<tokio::sync::Mutex<Option<Instant>>>>>,
    answered_at: Mutex<Instant>,
}

/// An object, with the JSON that it was read from.
pub struct Stored<T> {
    pub object: T,
    pub json: Value,
}

#[derive(Deserialize)]
struct Items<T> {
    #[serde(alias = "applications", alias = "manifests")]
    items: Option<Vec<T>>,
}

/// Whether the tether, or Argo CD's check of the token, will answer every call like this.
pub fn is_lasting(error: &ReadError) -> bool {
    error.code == Code::Unauthenticated || (error.words.is_empty() && error.code == Code::FailedPrecondition)
}

/// Argo CD answers alike for what does not exist and what the token may not see.
fn is_hidden(error: &ReadError) -> bool {
    !error.words.is_empty()
        && (matches!(error.code, Code::PermissionDenied | Code::NotFound) || error.words.contains("is not permitted"))
}

fn unless_hidden<T>(read: Result<T, ReadError>) -> Result<Option<T>, ReadError> {
    read.map(Some).or_else(|error| if is_hidden(&error) { Ok(None) } else { Err(error) })
}

fn path_of(application: &ObjectId, part: &str) -> String {
    format!("applications/{}{part}?appNamespace={}", escaped(&application.name), escaped(&application.namespace))
}

fn stored<T: DeserializeOwned>(json: Value) -> Result<Stored<T>, ReadError> {
    let unknown = |_| Fault::new(Kind::Server, "Argo CD's reply has an unknown form", "check that it is 2.12 or later");
    let object =
        T::deserialize(&json).map_err(unknown).map_err(|fault| ReadError { code: Code::Internal, ..fault.into() })?;
    Ok(Stored { object, json })
}

impl Api {
    pub fn new(argocd: Arc<ArgoCd>) -> Self {
        Self {
            argocd,
            refreshes: Semaphore::new(REFRESH_LIMIT),
            step_refreshes: Mutex::default(),
            answered_at: Mutex::new(Instant::now()),
        }
    }

    /// How long Argo CD has answered no read.
    pub fn silence(&self) -> Duration {
        lock(&self.answered_at).elapsed()
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ReadError> {
        let read = self.argocd.try_get(path).await;
        if read.as_ref().map_or_else(is_hidden, |_| true) {
            *lock(&self.answered_at) = Instant::now();
        }
        Ok(read?.value)
    }

    /// Argo CD's own namespace.
    pub async fn home(&self) -> Result<String, ReadError> {
        let settings: Value = self.get("settings").await?;
        Ok(settings["controllerNamespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("argocd").to_owned())
    }

    /// A Get asks Kubernetes itself, and so never lags as a List or a watch can.
    pub async fn application(&self, id: &ObjectId) -> Result<Option<Stored<Application>>, ReadError> {
        match unless_hidden(self.get(&path_of(id, "")).await)? {
            Some(json) => stored(json).map(Some),
            // A Get also says "permission denied" when argocd-server cannot reach Kubernetes (`getAppEnforceRBAC` in
            // server/application/application.go). A List is served from its memory.
            None if self.list("name", &id.name).await?.iter().any(|listed| listed.id() == *id) => {
                Err(Fault::new(Kind::Server, "Argo CD lists it, but cannot get it", "read argocd-server's log").into())
            }
            None => Ok(None),
        }
    }

    pub async fn list(&self, filter: &str, value: &str) -> Result<Vec<Application>, ReadError> {
        let query = if value.is_empty() { String::new() } else { format!("?{filter}={}", escaped(value)) };
        Ok(self.get::<Items<_>>(&format!("applications{query}")).await?.items.unwrap_or_default())
    }

    /// Refreshes an application, after those in the `earlier` steps of its set's rollout.
    pub async fn refresh(
        &self,
        id: &ObjectId,
        was_asked_for: bool,
        earlier: &[Vec<ObjectId>],
    ) -> Result<(), ReadError> {
        let asked_at = Instant::now();
        for step in earlier {
            try_join_all(step.iter().map(|id| self.refresh_since(id, asked_at))).await?;
        }
        self.refresh_one(id, was_asked_for).await
    }

    /// The applications of the later steps share one refresh of this one.
    async fn refresh_since(&self, id: &ObjectId, since: Instant) -> Result<(), ReadError> {
        let last_began = lock(&self.step_refreshes).entry(id.clone()).or_default().clone();
        let mut last_began = last_began.lock().await;
        if *last_began < Some(since) {
            let began = Instant::now();
            if let Some(app) = self.application(id).await? {
                self.refresh_one(id, !app.object.metadata.annotations[REFRESH_ANNOTATION].is_null()).await?;
            }
            *last_began = Some(began);
        }
        Ok(())
    }

    /// Returns when a comparison has ended that began after this call.
    ///
    /// A refresh is an annotation, which a comparison removes as it ends. So one that was asked for already may be
    /// answered by a comparison that has read Git before the push.
    async fn refresh_one(&self, id: &ObjectId, was_asked_for: bool) -> Result<(), ReadError> {
        let _turn = self.refreshes.acquire().await;
        for _ in 0..=usize::from(was_asked_for) {
            self.argocd.slow_get::<Value>(&(path_of(id, "") + "&refresh=normal"), REFRESH_DEADLINE).await?;
        }
        Ok(())
    }

    /// It names no revision, so it takes the branch as it is when its turn comes, and cannot undo a later release.
    pub async fn sync(&self, id: &ObjectId, prunes: bool) -> Result<(), ReadError> {
        let request = json!({ "appNamespace": id.namespace, "prune": prunes });
        self.argocd.post::<Value>(&format!("applications/{}/sync", escaped(&id.name)), &request).await.map(drop)
    }

    /// The hooks that an application's sources render at these revisions, which no comparison looks at.
    pub async fn hooks(
        &self,
        id: &ObjectId,
        revisions: &Revisions,
        has_several: bool,
    ) -> Result<Vec<String>, ReadError> {
        let choice = |(revision, position): (&String, usize)| match escaped(revision) {
            revision if has_several => format!("&sourcePositions={position}&revisions={revision}"),
            revision => format!("&revision={revision}"),
        };
        let path = path_of(id, "/manifests") + &revisions.all().iter().zip(1..).map(choice).collect::<String>();
        let mut manifests = self.get::<Items<String>>(&path).await?.items.unwrap_or_default();
        manifests.retain(|manifest| {
            ["\"argocd.argoproj.io/hook\":", "\"helm.sh/hook\":"].iter().any(|it| manifest.contains(it))
        });
        manifests.sort();
        Ok(manifests)
    }

    /// On Argo CD 2, `role:readonly` may not get a set, but may read it as its parent's object.
    pub async fn set(
        &self,
        id: &ObjectId,
        parent: Option<&ObjectId>,
    ) -> Result<Option<Stored<ApplicationSet>>, ReadError> {
        let (name, namespace) = (escaped(&id.name), escaped(&id.namespace));
        let direct = self.get(&format!("applicationsets/{name}?appsetNamespace={namespace}")).await;
        let is_refused = |error: &ReadError| !error.words.is_empty() && !is_lasting(error);
        let json = match (direct, parent) {
            (Ok(json), _) => json,
            (Err(error), Some(parent)) if is_refused(&error) => {
                let object = format!(
                    "&group=argoproj.io&version=v1alpha1&kind=ApplicationSet&namespace={namespace}&resourceName={name}"
                );
                match self.get::<Value>(&(path_of(parent, "/resource") + &object)).await {
                    Ok(found) => {
                        serde_json::from_str(found["manifest"].as_str().unwrap_or_default()).unwrap_or_default()
                    }
                    Err(other) if is_hidden(&other) || other.words.contains("not found") => return Ok(None),
                    Err(other) => return Err(other),
                }
            }
            (Err(error), _) => return unless_hidden(Err(error)),
        };
        stored(json).map(Some)
    }

    /// The applications that a set ought to have now. It writes nothing, but needs the permission to create the set.
    pub async fn generate(&self, set: &Stored<ApplicationSet>) -> Result<Vec<Value>, ReadError> {
        let metadata = &set.object.metadata;
        // With this annotation, a Git generator does not use repo-server's cached revision.
        let annotations = json!({ "argocd.argoproj.io/application-set-refresh": "true" });
        let metadata = json!({ "name": metadata.name, "namespace": metadata.namespace, "annotations": annotations });
        let request = json!({ "applicationSet": { "metadata": metadata, "spec": set.object.spec } });
        Ok(self
            .argocd
            .post::<Items<Value>>("applicationsets/generate", &request)
            .await?
            .value
            .items
            .unwrap_or_default())
    }
}
