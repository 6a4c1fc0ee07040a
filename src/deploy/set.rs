//! Judges an `ApplicationSet`, and says which applications it stands for.
//!
//! A set's status does not tell which of its specs, or which commit, its controller has acted on. So argocd-server is
//! asked what the set ought to generate, and each application counts only once it is so. Where it cannot be asked,
//! there are only signs that the controller has been at work.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde_json::json;
use tokio::time::Instant;

use super::{
    application::CACHE_LAG,
    judgement::{
        Applied, Judgement,
        MemberState::{Failed, Live, Unchecked, Waiting},
    },
    refresh::Refresher,
    report::applications,
    rollout,
};
use crate::{
    argo::{Doc, Encoding, compare},
    base::{self, Task, limits},
    client::{ApiClient, ApiError, Application, ApplicationSet, ObjectId, Spec},
};

/// What the controller gets to finish a pass that it has begun.
const PASS: Duration = Duration::from_millis(1500);
/// A running controller shows within a few seconds that it has acted, even on a large set.
pub const SIGN_DEADLINE: Duration = Duration::from_secs(15);

enum Generated {
    /// Each with the part of its spec that [`essentials`] keeps.
    Applications(BTreeMap<ObjectId, Doc>),
    Error,
    Unavailable,
}

#[derive(Default)]
pub struct SetTracker {
    /// When we first looked; 0 if it did not exist.
    first_generation: Option<u64>,
    generation: u64,
    generated: Option<(Generated, Instant)>,
    /// Where nothing was generated: the applications that it owns.
    owned: Vec<ObjectId>,
    /// When the controller was last seen or made to begin a pass.
    pass_began: Option<Instant>,
    has_been_woken: bool,
    waking: Option<(Task, Instant)>,
}

/// The fields that decide what an application deploys. A rollout strategy changes others.
fn essentials(Spec { source, sources, destination: to, project, .. }: &Spec) -> Doc {
    Doc::new(Encoding::Json, json!([source, sources, to.server, to.name, to.namespace, project]).to_string())
}

impl SetTracker {
    pub fn note_first_sight(&mut self, set: Option<&ApplicationSet>) {
        self.first_generation.get_or_insert(set.map_or(0, |set| set.metadata.generation));
    }

    /// What it generates has to be found out again.
    pub fn distrust(&mut self) {
        *self = Self { first_generation: self.first_generation, generation: self.generation, ..Self::default() };
    }

    /// Whether its applications are taken as its controller has left them.
    pub fn is_unverified(&self) -> bool {
        matches!(self.generated, Some((Generated::Unavailable, _)))
    }

    pub fn children(&self, set: &ApplicationSet) -> Vec<ObjectId> {
        match &self.generated {
            Some((Generated::Applications(all), _)) => all.keys().cloned().collect(),
            _ => set.listed().chain(self.owned.clone()).collect::<BTreeSet<_>>().into_iter().collect(),
        }
    }

    /// Whether the controller has yet to write this child as it is generated. One that the set lists and that we
    /// cannot read is hidden, and not behind.
    pub fn is_behind(&self, set: &ApplicationSet, id: &ObjectId, child: Option<&Application>) -> bool {
        let Some((Generated::Applications(all), _)) = &self.generated else { return false };
        match child {
            Some(child) => all.get(id).is_none_or(|spec| !compare::is_equivalent(&essentials(&child.spec), spec)),
            None => !set.listed().any(|listed| listed == *id),
        }
    }

    /// `is_behind` says that one of its applications was last seen not to be as generated.
    pub async fn judge(
        &mut self,
        refresher: &Arc<Refresher>,
        set: &ApplicationSet,
        is_behind: bool,
    ) -> Result<Judgement, ApiError> {
        if set.metadata.deletion_timestamp.is_some() {
            return Ok(Waiting.because("is being deleted"));
        }
        if self.generation != set.metadata.generation {
            self.generation = set.metadata.generation;
            self.distrust();
        }
        let is_in_doubt = is_behind || set.error().is_some() || self.has_failed_to_generate();
        if self.generated.as_ref().is_none_or(|(_, at)| is_in_doubt && at.elapsed() > limits::GRACE) {
            self.generated = Some((generate(&refresher.argocd, set).await?, Instant::now()));
        }
        let reads_git = set.generators().iter().any(|(kind, _)| *kind == "git");
        if is_in_doubt || (reads_git && self.is_unverified() && !self.has_been_woken) {
            self.wake(refresher, set);
        }
        if let Some(error) = set.error() {
            let is_of_generating =
                ["ApplicationGenerationFromParamsError", "RenderTemplateParamsError"].contains(&&*error.reason);
            let failed = Failed.because("fails to generate its applications");
            return Ok(match self.generated {
                Some((Generated::Applications(_), _)) if is_of_generating => {
                    Waiting.because("is waiting for its controller to try again")
                }
                Some((Generated::Error, _)) => failed,
                _ if self.has_changed(set) && error.last_transition_time >= set.metadata.spec_written_at() => failed,
                // The error may be the last release's.
                _ => failed.after(CACHE_LAG),
            });
        }
        if self.has_failed_to_generate() {
            let detail = "cannot be generated by argocd-server, though its controller reports no error";
            return Ok(Unchecked.because(detail).after(SIGN_DEADLINE));
        }
        if self.is_unverified()
            && let Some(waiting) = self.await_pass(&refresher.argocd, set).await?
        {
            return Ok(waiting);
        }
        Ok(Live.because(format!("generates {}", applications(self.children(set).len()))).having(Applied::All))
    }

    fn has_failed_to_generate(&self) -> bool {
        matches!(self.generated, Some((Generated::Error, _)))
    }

    fn has_changed(&self, set: &ApplicationSet) -> bool {
        self.first_generation != Some(set.metadata.generation)
    }

    /// The API cannot refresh a set. But its controller makes a pass whenever an annotation of one of its applications
    /// changes (`shouldRequeueForApplication` in Argo CD's `applicationset_controller.go`), as in a refresh of that.
    fn wake(&mut self, refresher: &Arc<Refresher>, set: &ApplicationSet) {
        let is_due = self.waking.as_ref().is_none_or(|(task, at)| task.is_finished() && at.elapsed() > limits::GRACE);
        if let Some(child) = set.listed().next().filter(|_| is_due) {
            let refresher = refresher.clone();
            let earlier = rollout::earlier_steps(set, &child.name);
            let refresh = async move { drop(refresher.refresh(&child, false, &earlier).await) };
            self.waking = Some((base::spawn(refresh), Instant::now()));
            self.has_been_woken = true;
            self.pass_began = None;
        }
    }

    /// `None` once the controller seems to have acted on the set as it is.
    async fn await_pass(&mut self, argocd: &ApiClient, set: &ApplicationSet) -> Result<Option<Judgement>, ApiError> {
        let waiting = Some(Waiting.because("is waiting for its controller"));
        let project = set.spec["template"]["spec"]["project"].as_str().filter(|name| !name.contains("{{"));
        let mut owned = argocd.applications("projects", project.unwrap_or_default()).await?;
        owned.retain(|app| app.set() == Some(set.id()));
        self.owned = owned.iter().map(Application::id).collect();
        let last_sign =
            owned.iter().map(|app| app.metadata.spec_written_at()).chain([set.metadata.status_written_at()]).max();
        let has_answered = last_sign.flatten() >= set.metadata.spec_written_at();
        if !has_answered && (self.has_changed(set) || set.status.conditions.is_empty()) {
            let detail = "has changed, and its controller has not been seen to act on that";
            return Ok(Some(Unchecked.because(detail).after(SIGN_DEADLINE)));
        }
        if self.waking.as_ref().is_some_and(|(task, _)| !task.is_finished()) {
            return Ok(waiting);
        }
        // It may also have been changed just before we first looked.
        let may_be_in_pass = self.has_changed(set) || self.has_been_woken || !has_answered;
        let is_in_pass = may_be_in_pass && self.pass_began.get_or_insert_with(Instant::now).elapsed() < PASS;
        Ok(waiting.filter(|_| is_in_pass))
    }
}

async fn generate(argocd: &ApiClient, set: &ApplicationSet) -> Result<Generated, ApiError> {
    // These let an application differ from what is generated, for good.
    if set.spec["ignoreApplicationDifferences"].is_array()
        || ["create-only", "create-delete"].iter().any(|policy| set.spec["syncPolicy"]["applicationsSync"] == *policy)
    {
        return Ok(Generated::Unavailable);
    }
    let describe = |app: &Application| {
        (ObjectId::of_application(&set.metadata.namespace, &app.metadata.name), essentials(&app.spec))
    };
    // argocd-server may lack the network or the secrets that other generators need.
    let is_self_contained = set.generators().iter().all(|(kind, _)| ["git", "list"].contains(kind));
    match argocd.generate(set).await {
        Ok(all) => Ok(Generated::Applications(all.iter().map(describe).collect())),
        Err(error) if error.is_lasting() || error.says("code = Unavailable") => Err(error),
        Err(error) if error.says("unable to generate") && is_self_contained => Ok(Generated::Error),
        // Argo CD 2.12 has no such call, and a token may lack the permission.
        Err(ApiError::ArgoCd { .. }) => Ok(Generated::Unavailable),
        Err(error) => Err(error),
    }
}
