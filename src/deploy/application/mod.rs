//! Judges one application. It does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

use super::{
    git::{self, Relation},
    judgement::{
        Applied, Judgement,
        MemberState::{Failed, Live, Superseded, Unchecked, Waiting},
        NextCall,
    },
    revisions::{Position, short},
    rollout::Rollout,
};
use crate::{base::limits, client::Application};

/// The controller compares against its own copy of the cluster, which can be a moment behind what it has applied.
pub const CACHE_LAG: Duration = Duration::from_secs(5);
/// An error with these words is about a part that is away, and says nothing of the commit.
pub const OUTAGE: [&str; 8] = [
    "code = Unavailable",
    "code = DeadlineExceeded",
    "connection refused",
    "connection reset",
    "i/o timeout",
    "TLS handshake timeout",
    "failed to get cluster version",
    "apiserver not ready",
];
/// A sync that fails like this may only have come before another application's, and then a retry mends it.
const TOO_EARLY: [&str; 5] =
    ["not found", "no matches for kind", "could not find", "failed calling webhook", "the object has been modified"];
/// Syncs of ours that may fail for a reason that has passed.
const SYNC_LIMIT: u32 = 3;
/// Git hosts fail for a moment in too many ways to list, and some of those are also how a wrong address fails.
pub const GIT_FAILURE: [&str; 3] = ["failed to list refs", "Failed to fetch", "failed to fetch"];
const GIT_GRACE: Duration = limits::ANSWER.saturating_mul(2);

/// Who may sync an application that auto-sync leaves alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syncer {
    Us,
    /// It was named with `--no-sync`.
    SomebodyElse,
    #[default]
    Nobody,
}

/// How far the application's status can be trusted, by the refreshes that we have made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freshness {
    #[default]
    Stale,
    /// It was compared with its present spec.
    OfSpec,
    /// It was also compared after its last operation.
    OfOperation,
}

/// What is known besides the application itself.
#[derive(Clone, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Situation {
    pub freshness: Freshness,
    /// Another refresh has resolved to the same revisions.
    pub is_revision_confirmed: bool,
    /// `None` until the wanted revisions are known.
    pub positions: Option<Vec<Position>>,
    /// It is one whose source decided what is wanted.
    pub is_root: bool,
    pub syncer: Syncer,
    /// Its set comes before the `syncer`.
    pub rollout: Option<Rollout>,
    pub prunes: bool,
    /// A later commit does not count.
    pub is_exact: bool,
    /// Its last operation had ended before we first looked.
    pub is_operation_old: bool,
    /// When its parent began to apply the present revision.
    pub parent_began: Option<Timestamp>,
    /// Our syncs of the present revisions and spec.
    pub syncs: u32,
    pub have_hooks_changed: Option<bool>,
    pub is_waiting_for_children: bool,
    /// A child on which its last sync gave up has no verdict yet.
    pub is_waiting_for_degraded: bool,
    pub degraded_grace: Duration,
}

pub fn judge(app: &Application, it: &Situation) -> Judgement {
    if app.spec.other["sourceHydrator"].is_object() {
        return Unchecked.because("uses the source hydrator, which deploy cannot follow");
    }
    if app.is_reconcile_skipped() {
        return Unchecked.because("has the annotation skip-reconcile, so its status is not kept up to date");
    }
    if app.is_deleting() {
        return Waiting.because("is being deleted");
    }
    if it.freshness == Freshness::Stale {
        return Waiting.because("is waiting for Argo CD to refresh it").then(NextCall::Refresh);
    }
    if let Some(judgement) = by_errors(app) {
        return judgement;
    }
    if app.was_synced_from_local_files() {
        if app.has_operation() {
            return Waiting.because("is syncing");
        }
        return sync_needed(app, it, "was last synced from local files");
    }
    let Some(positions) = &it.positions else {
        return Judgement { is_refreshed: true, ..Waiting.because("has been refreshed") };
    };
    if it.is_root && positions.is_empty() {
        return Superseded.because("has been given another source");
    }
    if let Some(judgement) = positions.iter().find_map(|position| by_position(position, it)) {
        return judgement;
    }
    if app.has_operation() {
        return by_running_operation(app).having(Applied::Partly);
    }
    if it.freshness < Freshness::OfOperation {
        return Waiting.because("is waiting to be compared after its sync").then(NextCall::Refresh);
    }
    by_failed_operation(app, it, positions)
        .or_else(|| by_sync_status(app, it, positions))
        .unwrap_or_else(|| by_health(app, it, positions).having(Applied::All))
}

fn by_errors(app: &Application) -> Option<Judgement> {
    let error = app.errors().find(|error| error.kind != "SyncError")?;
    let is_render = error.message.has("Failed to load target state");
    Some(if error.message.has_any(&OUTAGE) && !error.message.has("(cached)") {
        Waiting.because("cannot be compared while repo-server, Git or its cluster is away").then(NextCall::RefreshAgain)
    } else if error.message.has_any(&GIT_FAILURE) && !error.message.has_any(&["authentication", "not found"]) {
        Failed.because("cannot be rendered, as its repository does not answer").after(GIT_GRACE)
    } else if is_render {
        Failed.because("cannot be rendered")
    } else {
        // Its project or its cluster may have been created a moment ago.
        Failed.because(format!("has the condition {}", error.kind)).after(CACHE_LAG)
    })
}

fn by_position(position: &Position, it: &Situation) -> Option<Judgement> {
    let revision = short(&position.revision);
    let wanted = short(&position.wanted);
    let target = &position.target;
    let is_pinned =
        position.revision.starts_with(target.as_str()) && (git::is_hash(target) || position.revision == *target);
    Some(match position.relation {
        Relation::Later if it.is_exact => Superseded.because(format!(
            "follows {target}, which is at {revision}; to go back to {wanted}, revert the later commits or pin it"
        )),
        Relation::Same | Relation::Later => return None,
        _ if !it.is_revision_confirmed => {
            Waiting.because("is waiting for Argo CD to refresh it").then(NextCall::Refresh)
        }
        Relation::Earlier if is_pinned => Failed.because(format!("is pinned to {revision}, which is before {wanted}")),
        Relation::Earlier if !position.was_reached => {
            let detail = format!("follows {target}, which is still at {revision}; has {wanted} been pushed there?");
            Waiting.because(detail).then(NextCall::RefreshAgain)
        }
        Relation::Earlier => {
            Superseded.because(format!("follows {target}, which has gone back from {wanted} to {revision}"))
        }
        Relation::Apart => Superseded.because(format!("follows {target}, which is at {revision} and lacks {wanted}")),
        Relation::Unknown => {
            let detail = format!("is at {revision}, and no Git checkout here can tell whether that contains {wanted}");
            if position.was_reached { Superseded } else { Unchecked }.because(detail)
        }
    })
}

/// Whether its last operation was of the very revisions and sources that it is compared with now.
fn has_attempted_this(app: &Application) -> bool {
    let result = &app.status.operation_state.sync_result;
    let sync = &app.status.sync;
    result.at == sync.at && result.of.as_spec() == sync.compared_to.as_spec()
}

/// Whether its sync failed only because a child was Degraded, which the child may have been before this commit.
fn gave_up_on_children(app: &Application) -> bool {
    let mut degraded = app.degraded_in_sync().peekable();
    degraded.peek().is_some()
        && degraded.all(|id| id.is_application() || id.is_set())
        && app.failures().next().is_none()
}

fn by_running_operation(app: &Application) -> Judgement {
    let operation = &app.status.operation_state;
    let is_between_tries = app.is_syncing() && operation.retry_count > 0 && operation.finished_at.is_some();
    let is_of_another = app.is_syncing() && !operation.sync_result.at.all().is_empty() && !has_attempted_this(app);
    // Auto-sync tries five more times unasked, over five minutes, and all that time the phase is Running.
    let is_retry_unasked =
        operation.request["initiatedBy"]["automated"] == true && app.spec.sync_policy["retry"].is_null();
    let may_pass_later =
        operation.message.has_any(&OUTAGE) || operation.message.has_any(&TOO_EARLY) || gave_up_on_children(app);
    match () {
        () if is_of_another => Waiting.because("is waiting for a sync of another revision or spec to end"),
        () if is_between_tries && is_retry_unasked && !may_pass_later => {
            Failed.because("failed to sync, though auto-sync will try again")
        }
        () if operation.retry_count > 0 && app.is_syncing() => Waiting.because("is retrying a sync that failed"),
        () => Waiting.because("is syncing"),
    }
}

fn by_failed_operation(app: &Application, it: &Situation, positions: &[Position]) -> Option<Judgement> {
    let operation = &app.status.operation_state;
    if !app.has_last_sync_failed() || operation.request["sync"]["dryRun"] == true {
        return None;
    }
    let is_synced = app.status.sync.status == "Synced";
    let synced_to = operation.sync_result.at.all();
    // With a later commit that changes nothing, no other sync will come.
    let was_of_wanted = is_synced && positions.iter().any(|it| synced_to.iter().any(|to| to.starts_with(&it.wanted)));
    let is_of_this = has_attempted_this(app) || was_of_wanted || (synced_to.is_empty() && !it.is_operation_old);
    let is_of_release = !positions.is_empty()
        || !it.is_operation_old
        || it.parent_began.is_some_and(|began| operation.started_at >= Some(began));
    if is_of_this && gave_up_on_children(app) && it.is_waiting_for_degraded {
        return Some(Waiting.because("gave up its sync on a child that was Degraded").having(Applied::Partly));
    }
    let was_spoilt = (operation.message.has_any(&OUTAGE) || gave_up_on_children(app)) && it.syncs < SYNC_LIMIT;
    // Its children stay in sight, so that one which has failed is the one that is named.
    let applied = if is_of_this && gave_up_on_children(app) { Applied::Partly } else { Applied::Nothing };
    let deserves_another = was_spoilt || (it.syncs == 0 && (it.is_operation_old || !is_of_this));
    if it.syncer == Syncer::Us && it.rollout.is_none() && deserves_another && (is_of_this || is_synced) {
        return Some(Waiting.because("is waiting for its turn to sync").then(NextCall::Sync).having(applied));
    }
    // Any other application would be synced again here, but a set's controller leaves one alone that is Synced.
    if it.syncer == Syncer::Us && it.rollout.is_some() && is_synced && !is_of_this {
        return Some(
            Failed.because("failed its last sync, and its set rolls out only what is OutOfSync; sync it by hand"),
        );
    }
    (is_of_this && (is_of_release || !is_synced)).then(|| Failed.because("failed to sync").having(applied))
}

fn sync_needed(app: &Application, it: &Situation, why: &str) -> Judgement {
    if let Some(rollout) = it.rollout {
        return rollout.judge(app, why);
    }
    match it.syncer {
        Syncer::Us if it.syncs == 0 => Waiting.because("is waiting for its turn to sync").then(NextCall::Sync),
        Syncer::Us => Failed.because(format!("{why}, even after a sync")).after(CACHE_LAG),
        Syncer::SomebodyElse => Waiting.because(format!("{why}, and is waiting for somebody else to sync it")),
        Syncer::Nobody => Failed.because(format!("{why}, and needs a manual sync; add --sync-children")),
    }
}

fn by_sync_status(app: &Application, it: &Situation, positions: &[Position]) -> Option<Judgement> {
    match app.status.sync.status.as_str() {
        "OutOfSync" => Some(by_difference(app, it, positions)),
        "Synced" if it.syncer != Syncer::Us || it.syncs > 0 || app.has_synced_as_it_is() => None,
        // A comparison leaves hooks out, so a commit that changes only a migration would never be run.
        "Synced" => match it.have_hooks_changed {
            None => Some(Waiting.because("is having its hooks compared").then(NextCall::CompareHooks)),
            Some(true) if it.rollout.is_some_and(|rollout| rollout != Rollout::Unknown) => {
                let detail =
                    "has hooks that have not run, and its set rolls out only what is OutOfSync; sync it by hand";
                Some(Failed.because(detail).after(CACHE_LAG))
            }
            Some(has_changed) => has_changed.then(|| sync_needed(app, it, "has hooks that have not run")),
        },
        _ => Some(Waiting.because("has an unknown sync status").then(NextCall::RefreshAgain)),
    }
}

/// Follows `autoSync` in Argo CD's controller/appcontroller.go.
fn by_difference(app: &Application, it: &Situation, positions: &[Position]) -> Judgement {
    let policy = &app.spec.sync_policy["automated"];
    let operation = &app.status.operation_state;
    let differing = || app.status.resources.iter().filter(|resource| resource.status == "OutOfSync");
    let needs_only_pruning = differing().next().is_some() && differing().all(|resource| resource.requires_pruning);
    let has_attempted = has_attempted_this(app);
    if app.condition("auto-sync will wipe out all resources").is_some() {
        return Failed.because("renders nothing, and auto-sync will not delete all that it has");
    }
    if needs_only_pruning && has_attempted && operation.request["sync"]["prune"] == true {
        let is_kept = app.sync_results().any(|result| result.status == "PruneSkipped");
        return if is_kept {
            Failed.because("has objects that are no longer in its source, and that Prune=false keeps")
        } else {
            Waiting.because("is waiting for what it has pruned to go").then(NextCall::RefreshAgain)
        };
    }
    let is_automatic = app.is_automated() && (policy["prune"] == true || !needs_only_pruning);
    // With this annotation, Argo CD 3 takes a commit that changes other paths for one that it has tried already.
    let is_passed_over = !app.metadata.annotations["argocd.argoproj.io/manifest-generate-paths"].is_null()
        && it.is_revision_confirmed
        && operation.sync_result.of.as_spec() == app.status.sync.compared_to.as_spec();
    let has_given_up = app.condition("Failed last sync attempt").is_some();
    if is_automatic && !has_given_up && (!(has_attempted || is_passed_over) || policy["selfHeal"] == true) {
        return Waiting.because("is waiting for auto-sync to start").then(NextCall::RefreshAgain);
    }
    if let Some(rollout) = it.rollout {
        return rollout.judge(app, "is OutOfSync");
    }
    // What was seen just after a sync may be from before it.
    let grace = if has_attempted && !it.is_operation_old { CACHE_LAG } else { Duration::ZERO };
    if needs_only_pruning && !it.prunes && it.syncer != Syncer::SomebodyElse {
        let flags = if it.syncer == Syncer::Us { "--prune" } else { "--sync-children and --prune" };
        return Failed.because(format!("has objects that are no longer in its source; add {flags} to delete them"));
    }
    let deployed = app.status.history.last().map(|last| last.at.all()).unwrap_or_default();
    let is_overtaken =
        |it: &&Position| it.relation == Relation::Later && deployed.iter().any(|to| to.starts_with(&it.wanted));
    match (positions.iter().find(is_overtaken), it.syncer) {
        (Some(Position { wanted, revision, .. }), Syncer::Nobody) => Superseded.because(format!(
            "was synced to {}, and now needs a manual sync to {}",
            short(wanted),
            short(revision)
        )),
        (_, Syncer::Nobody) if !grace.is_zero() => Failed.because("is OutOfSync, even after a sync").after(grace),
        _ => sync_needed(app, it, "is OutOfSync"),
    }
}

fn by_health(app: &Application, it: &Situation, positions: &[Position]) -> Judgement {
    match app.status.health.status.as_str() {
        "Healthy" => {
            let at = |it: &Position| match (it.relation, short(&it.revision)) {
                (Relation::Later, later) => format!(" at {later}, which contains {}", short(&it.wanted)),
                (_, revision) => format!(" at {revision}"),
            };
            let mut places: Vec<_> = positions.iter().map(at).collect();
            places.dedup();
            Live.because(format!("is Synced and Healthy{}", places.join(" and")))
        }
        // Its health may only be that of a child, which has a verdict of its own.
        "Degraded" if !it.is_waiting_for_children => Failed.because("is Degraded").after(it.degraded_grace),
        "" => Waiting.because("has no health yet"),
        other => Waiting.because(format!("is {other}")),
    }
}
