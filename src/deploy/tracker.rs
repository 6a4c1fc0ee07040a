//! What a deploy remembers of one application, and the calls that it has under way for it.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::Instant};

use super::{
    application::{Freshness, GIT_FAILURE, OUTAGE, Situation},
    judgement::{Judgement, MemberState, NextCall},
    refresh::Refresher,
};
use crate::{
    argo::Code,
    base::{self, Task, limits::GRACE, text},
    client::{ApiClient, ApiError, Application, Message, ObjectId, Revisions, Spec, app_path, escaped},
};

/// Argo CD also says "permission denied" while it cannot reach Kubernetes, so a refusal is believed only this often.
const REFUSAL_LIMIT: u32 = 3;

/// The state of an application when a call about it began.
#[derive(Clone, PartialEq)]
struct Basis {
    /// With the UID, since an application may be made anew.
    spec: (String, Spec),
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
    pub is_left_to_set: bool,
    refreshing: Option<Job<Result<(), ApiError>>>,
    syncing: Option<Job<Result<(), ApiError>>>,
    comparing: Option<Job<Option<bool>>>,
}

impl Basis {
    fn of(app: &Application) -> Self {
        let last = &app.status.operation_state;
        let operation = json!([app.operation, last.phase, last.started_at, last.finished_at, last.request]);
        Self { spec: (app.metadata.uid.clone(), app.spec.clone()), revisions: app.status.sync.at.clone(), operation }
    }

    fn has_same_source(&self, other: &Self) -> bool {
        self.spec == other.spec && self.revisions == other.revisions
    }
}

fn finished<T>(job: &mut Option<Job<T>>) -> Option<(Basis, T)> {
    let Job { basis, task, .. } = job.take_if(|job| job.task.is_finished())?;
    Some((basis, task.now_or_never()?.ok()?))
}

impl AppTracker {
    /// Takes in the calls that have ended. It comes before the next read, which therefore shows what they did.
    pub fn collect(&mut self) -> Result<(), ApiError> {
        if let Some((basis, has_changed)) = finished(&mut self.comparing) {
            // A sync does no harm, so hooks that cannot be read count as changed. Where we may not sync, that would
            // fail the release, so they are read again.
            let has_changed = has_changed.or((!self.is_left_to_set).then_some(true));
            self.hooks = has_changed.map(|has_changed| (basis, has_changed));
        }
        match finished(&mut self.refreshing) {
            Some((basis, Ok(()))) => self.refreshed = Some((basis, Instant::now())),
            Some((_, Err(error))) => self.note_failure(error)?,
            None => {}
        }
        match finished(&mut self.syncing) {
            Some((basis, Ok(()))) => {
                let count = self.syncs_of(&basis) + 1;
                self.synced = Some((basis, count));
                self.refusals = 0;
            }
            Some((_, Err(error))) => {
                let words = error.message().cloned().unwrap_or_default();
                let is_refusal =
                    matches!(error.code(), Code::PermissionDenied | Code::FailedPrecondition | Code::InvalidArgument)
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
    fn note_failure(&mut self, error: ApiError) -> Result<(), ApiError> {
        self.failed_at = Some(Instant::now());
        if error.is_lasting() { Err(error) } else { Ok(()) }
    }

    fn syncs_of(&self, basis: &Basis) -> u32 {
        self.synced.as_ref().filter(|(synced, _)| synced.has_same_source(basis)).map_or(0, |(_, count)| *count)
    }

    pub fn note_first_sight(&mut self, app: Option<&Application>) {
        self.first_operation.get_or_insert_with(|| app.map(|app| Basis::of(app).operation).unwrap_or_default());
    }

    /// Its status counts again only after another refresh.
    pub fn distrust(&mut self) {
        self.refreshed = None;
        self.refreshing = None;
    }

    /// The part of the situation that comes from our own calls.
    pub fn situation(&self, app: &Application) -> Situation {
        let now = Basis::of(app);
        let refreshed = self.refreshed.as_ref().map(|(basis, _)| basis).filter(|basis| basis.spec == now.spec);
        let of_operation =
            |basis: &Basis| if basis.operation == now.operation { Freshness::OfOperation } else { Freshness::OfSpec };
        Situation {
            freshness: refreshed.map_or(Freshness::Stale, of_operation),
            is_revision_confirmed: refreshed.is_some_and(|basis| basis.revisions == now.revisions),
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
        app: &Application,
        prunes: bool,
        refresher: &Arc<Refresher>,
        ended: &Arc<Notify>,
    ) {
        // A sync that is still queued is withdrawn once another is doing its work. Ours is answered before it runs.
        let is_being_done = app.is_syncing()
            && app.began_applying().is_some()
            && self.syncing.as_ref().is_some_and(|job| job.began.elapsed() > GRACE && !job.task.is_finished());
        if judgement.state == MemberState::Live || is_being_done {
            self.syncing = None;
        }
        if self.failed_at.is_some_and(|at| at.elapsed() < GRACE) {
            return;
        }
        let id = app.id();
        let refresher = refresher.clone();
        let is_recent = self.refreshed.as_ref().is_some_and(|(_, at)| at.elapsed() < GRACE);
        match judgement.action {
            Some(NextCall::RefreshAgain) if is_recent => {}
            Some(NextCall::Refresh | NextCall::RefreshAgain) if self.refreshing.is_none() => {
                let was_asked_for = app.is_refresh_asked_for();
                let earlier = self.earlier_steps.clone();
                let refresh = async move { refresher.refresh(&id, was_asked_for, &earlier).await };
                self.refreshing = Some(start(app, ended, refresh));
            }
            Some(NextCall::Sync) if self.syncing.is_none() => {
                self.syncing = Some(start(app, ended, async move { refresher.argocd.sync(&id, prunes).await }));
            }
            Some(NextCall::CompareHooks) if self.comparing.is_none() => {
                self.comparing = Some(start(app, ended, have_hooks_changed(refresher.argocd.clone(), app)));
            }
            _ => {}
        }
    }
}

fn start<T: Send + 'static>(
    app: &Application,
    ended: &Arc<Notify>,
    call: impl Future<Output = T> + Send + 'static,
) -> Job<T> {
    let ended = ended.clone();
    let task = base::spawn(async move {
        let outcome = call.await;
        ended.notify_one();
        outcome
    });
    Job { basis: Basis::of(app), began: Instant::now(), task }
}

/// Compares the hooks with those of the last sync, since Argo CD's comparison leaves them out. `None` if they
/// cannot be read.
fn have_hooks_changed(argocd: ApiClient, app: &Application) -> impl Future<Output = Option<bool>> + use<> {
    let sync = &app.status.sync;
    let last = app.status.history.last().filter(|last| last.of.as_spec() == sync.compared_to.as_spec());
    let before = last.map(|last| manifests_path(app, &last.at));
    let now = manifests_path(app, &sync.at);
    async move {
        let hooks_now = hooks(&argocd, &now).await?;
        match before {
            _ if hooks_now.is_empty() => Some(false),
            Some(before) => Some(hooks(&argocd, &before).await? != hooks_now),
            None => Some(true),
        }
    }
}

fn manifests_path(app: &Application, revisions: &Revisions) -> String {
    let choice = |(revision, position): (&String, usize)| match escaped(revision) {
        revision if app.spec.sources.is_empty() => format!("&revision={revision}"),
        revision => format!("&sourcePositions={position}&revisions={revision}"),
    };
    app_path(&app.id(), "manifests", &[]) + &revisions.all().iter().zip(1..).map(choice).collect::<String>()
}

async fn hooks(argocd: &ApiClient, manifests_path: &str) -> Option<BTreeSet<String>> {
    let is_hook = |it: &String| it.contains("\"argocd.argoproj.io/hook\":") || it.contains("\"helm.sh/hook\":");
    let Ok(manifests) = argocd.list(manifests_path).await else {
        // The end of this job wakes the next round, which may begin it again.
        tokio::time::sleep(GRACE).await;
        return None;
    };
    Some(manifests.into_iter().filter(is_hook).collect())
}
