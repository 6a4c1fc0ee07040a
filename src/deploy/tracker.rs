//! What a deploy remembers of one application, and the calls that it has under way for it.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::Instant};

use super::{
    api::{self, Api, REFRESH_ANNOTATION, Stored},
    application::{Freshness, GIT_FAILURE, OUTAGE, Situation},
    judgement::{Action, Judgement, MemberState},
};
use crate::{
    argo::Code,
    base::{self, Task, text},
    client::session::ReadError,
    doctor::app::model::{Application, Message, ObjectId, Revisions},
};

const AGAIN_AFTER: Duration = Duration::from_secs(2);
/// Argo CD also says "permission denied" while it cannot reach Kubernetes, so a refusal is believed only this often.
const REFUSAL_LIMIT: u32 = 3;

/// The state of an application when a call about it began.
#[derive(Clone, PartialEq)]
struct Basis {
    spec: Value,
    revisions: Revisions,
    operation: Value,
}

struct Job<T> {
    basis: Basis,
    began: Instant,
    task: Task<T>,
}

#[derive(Default)]
pub struct AppTracker {
    /// Its last operation when we first looked.
    first_operation: Option<Value>,
    refreshed: Option<(Basis, Instant)>,
    /// Our syncs that were accepted, of these revisions and this spec.
    synced: Option<(Basis, u32)>,
    hooks: Option<(Basis, bool)>,
    refusals: u32,
    refusal: Option<Message>,
    failed_at: Option<Instant>,
    /// The applications that have to be refreshed before it, step by step.
    pub earlier_steps: Vec<Vec<ObjectId>>,
    refreshing: Option<Job<Result<(), ReadError>>>,
    syncing: Option<Job<Result<(), ReadError>>>,
    comparing: Option<Job<bool>>,
}

impl Basis {
    fn of(Stored { object: app, json }: &Stored<Application>) -> Self {
        let operation = &json["status"]["operationState"];
        let fields = ["phase", "startedAt", "finishedAt", "operation"].map(|field| &operation[field]);
        let spec = json!([json["metadata"]["uid"], json["spec"]]);
        Self { spec, revisions: app.status.sync.at.clone(), operation: json!([json["operation"], fields]) }
    }

    fn has_same_source(&self, other: &Self) -> bool {
        self.spec == other.spec && self.revisions == other.revisions
    }
}

fn finished<T>(job: &mut Option<Job<T>>) -> Option<(Basis, T)> {
    let Job { basis, task, .. } = job.take_if(|job| job.task.is_finished())?;
    Some((basis, task.now_or_never()?.ok()?))
}

/// When the application began to apply the revisions that it is compared with now.
pub fn began_applying(app: &Application) -> Option<Timestamp> {
    let operation = &app.status.operation_state;
    operation.started_at.filter(|_| operation.sync_result.at == app.status.sync.at)
}

impl AppTracker {
    /// Takes in the calls that have ended. It comes before the next read, which therefore shows what they did.
    pub fn collect(&mut self) -> Result<(), ReadError> {
        if let Some((basis, has_changed)) = finished(&mut self.comparing) {
            self.hooks = Some((basis, has_changed));
        }
        match finished(&mut self.refreshing) {
            Some((basis, Ok(()))) => self.refreshed = Some((basis, Instant::now())),
            Some((_, Err(error))) => self.note_failure(error)?,
            None => {}
        }
        match finished(&mut self.syncing) {
            Some((basis, Ok(()))) => {
                let count = self.syncs_of(&basis) + 1;
                (self.synced, self.refusals) = (Some((basis, count)), 0);
            }
            Some((_, Err(error))) => {
                let words = Message::from(error.words.clone());
                let is_refusal =
                    matches!(error.code, Code::PermissionDenied | Code::FailedPrecondition | Code::InvalidArgument)
                        && !words.has("already in progress")
                        && !words.has_any(&OUTAGE);
                self.note_failure(error)?;
                self.refusals = if is_refusal { self.refusals + 1 } else { 0 };
                let is_final = self.refusals >= REFUSAL_LIMIT
                    || (is_refusal && !words.has("permission denied") && !words.has_any(&GIT_FAILURE));
                self.refusal = is_final.then_some(words);
            }
            None => {}
        }
        Ok(())
    }

    /// A sync whose outcome is unknown shows in the next reads if it happened, and only otherwise is sent again.
    fn note_failure(&mut self, error: ReadError) -> Result<(), ReadError> {
        self.failed_at = Some(Instant::now());
        if api::is_lasting(&error) { Err(error) } else { Ok(()) }
    }

    fn syncs_of(&self, basis: &Basis) -> u32 {
        self.synced.as_ref().filter(|(synced, _)| synced.has_same_source(basis)).map_or(0, |(_, count)| *count)
    }

    pub fn note_first_sight(&mut self, app: Option<&Stored<Application>>) {
        self.first_operation.get_or_insert_with(|| app.map(|app| Basis::of(app).operation).unwrap_or_default());
    }

    /// Its status counts again only after another refresh.
    pub fn distrust(&mut self) {
        (self.refreshed, self.refreshing) = (None, None);
    }

    /// The part of the situation that comes from our own calls.
    pub fn situation(&self, app: &Stored<Application>) -> Situation {
        let now = Basis::of(app);
        let refreshed = self.refreshed.as_ref().map(|(basis, _)| basis).filter(|basis| basis.spec == now.spec);
        let of_operation =
            |basis: &Basis| if basis.operation == now.operation { Freshness::OfOperation } else { Freshness::OfSpec };
        Situation {
            freshness: refreshed.map_or(Freshness::Stale, of_operation),
            is_revision_confirmed: refreshed.is_some_and(|basis| basis.revisions == now.revisions),
            has_hydrator: app.json["spec"]["sourceHydrator"].is_object(),
            is_operation_old: self.first_operation.as_ref() == Some(&now.operation),
            syncs: self.syncs_of(&now),
            have_hooks_changed: self.hooks.as_ref().filter(|(basis, _)| basis.has_same_source(&now)).map(|it| it.1),
            ..Situation::default()
        }
    }

    /// The failure, if Argo CD has refused our sync.
    pub fn refusal(&self, shows_messages: bool) -> Option<Judgement> {
        let words = self.refusal.as_ref()?;
        let why = match () {
            () if shows_messages => text::redact_urls(&words.reveal()),
            () if words.has("sync window") => "a sync window forbids it".into(),
            () if words.has("permission denied") => "this token may not sync it".into(),
            () => "Argo CD refuses; --show-messages prints why".into(),
        };
        Some(MemberState::Failed.because(format!("cannot be synced: {why}")))
    }

    /// Starts what the judgement calls for, unless that is under way. `ended` is told when a call ends.
    pub fn act(
        &mut self,
        judgement: &Judgement,
        app: &Stored<Application>,
        prunes: bool,
        api: &Arc<Api>,
        ended: &Arc<Notify>,
    ) {
        // A sync that is still queued is withdrawn once another is doing its work. Ours is answered before it runs.
        let is_being_done = app.object.is_syncing()
            && began_applying(&app.object).is_some()
            && self.syncing.as_ref().is_some_and(|job| job.began.elapsed() > AGAIN_AFTER && !job.task.is_finished());
        if judgement.state == MemberState::Live || is_being_done {
            self.syncing = None;
        }
        if self.failed_at.is_some_and(|at| at.elapsed() < AGAIN_AFTER) {
            return;
        }
        let (api, id, object) = (api.clone(), app.object.id(), &app.object);
        let is_recent = self.refreshed.as_ref().is_some_and(|(_, at)| at.elapsed() < AGAIN_AFTER);
        match judgement.action {
            Some(Action::RefreshAgain) if is_recent => {}
            Some(Action::Refresh | Action::RefreshAgain) if self.refreshing.is_none() => {
                let was_asked_for = !object.metadata.annotations[REFRESH_ANNOTATION].is_null();
                let earlier = self.earlier_steps.clone();
                self.refreshing =
                    Some(start(app, ended, async move { api.refresh(&id, was_asked_for, &earlier).await }));
            }
            Some(Action::Sync) if self.syncing.is_none() => {
                self.syncing = Some(start(app, ended, async move { api.sync(&id, prunes).await }));
            }
            Some(Action::CompareHooks) if self.comparing.is_none() => {
                let (sync, has_several) = (&object.status.sync, !object.spec.sources.is_empty());
                let last = object.status.history.last().filter(|last| last.of.as_spec() == sync.compared_to.as_spec());
                let (now, before) = (sync.at.clone(), last.map(|last| last.at.clone()));
                // When in doubt, a sync does no harm.
                let has_changed = async move {
                    match (api.hooks(&id, &now, has_several).await, before) {
                        (Ok(hooks), _) if hooks.is_empty() => false,
                        (Ok(hooks), Some(before)) => api.hooks(&id, &before, has_several).await.ok() != Some(hooks),
                        _ => true,
                    }
                };
                self.comparing = Some(start(app, ended, has_changed));
            }
            _ => {}
        }
    }
}

fn start<T: Send + 'static>(
    app: &Stored<Application>,
    ended: &Arc<Notify>,
    call: impl Future<Output = T> + Send + 'static,
) -> Job<T> {
    let ended = ended.clone();
    Job { basis: Basis::of(app), began: Instant::now(), task: base::spawn(call.inspect(move |_| ended.notify_one())) }
}
