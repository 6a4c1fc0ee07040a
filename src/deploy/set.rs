//! Judges an `ApplicationSet`, and says which applications it stands for.
//!
//! A set's status does not tell which of its specs, or which commit, its controller has acted on. So argocd-server is
//! asked what the set ought to generate, and each application counts only once it is so. Where it cannot be asked,
//! there are only signs that the controller has been at work.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    api::{self, Api, Stored},
    application::CACHE_LAG,
    judgement::{
        Applied, Judgement,
        MemberState::{Failed, Live, Unchecked, Waiting},
    },
    rollout,
};
use crate::{
    argo::{Doc, Encoding, compare},
    base::{self, Task},
    client::session::ReadError,
    doctor::app::model::{Application, ApplicationSet, ObjectId},
};

/// While an application differs from what was generated, this often the set is generated again and woken.
const AGAIN_AFTER: Duration = Duration::from_secs(3);
/// What the controller gets to finish a pass that it has begun.
const PASS: Duration = Duration::from_millis(1500);
pub const SIGN_DEADLINE: Duration = Duration::from_secs(15);

enum Generated {
    /// Each with the part of its spec that [`essentials`] keeps.
    Applications(Vec<(ObjectId, Value)>),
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
    owned: BTreeSet<ObjectId>,
    /// When the controller was last seen or made to begin a pass.
    pass_began: Option<Instant>,
    has_been_woken: bool,
    waking: Option<(Task, Instant)>,
}

/// The fields that decide what an application deploys. A rollout strategy changes others.
fn essentials(spec: &Value) -> Value {
    json!([spec["source"], spec["sources"], spec["destination"], spec["project"]])
}

pub fn is_as_generated(spec: &Value, generated: &Value) -> bool {
    let doc = |value: &Value| Doc::new(Encoding::Json, json!({ "spec": value }).to_string());
    compare::is_equivalent(&doc(&essentials(spec)), &doc(generated))
}

/// The applications that its status lists.
pub fn listed(set: &ApplicationSet) -> impl Iterator<Item = ObjectId> {
    set.status.resources.iter().map(|it| ObjectId::of_argocd("Application", &set.metadata.namespace, &it.name))
}

impl SetTracker {
    pub fn note_first_sight(&mut self, set: Option<&Stored<ApplicationSet>>) {
        self.first_generation.get_or_insert(set.map_or(0, |set| set.object.metadata.generation));
    }

    /// What it generates has to be found out again.
    pub fn distrust(&mut self) {
        *self = Self { first_generation: self.first_generation, generation: self.generation, ..Self::default() };
    }

    /// Whether its applications are taken as its controller has left them.
    pub fn is_unverified(&self) -> bool {
        matches!(self.generated, Some((Generated::Unavailable, _)))
    }

    /// Each with what its spec has to be, where that is known.
    pub fn children(&self, set: &ApplicationSet) -> Vec<(ObjectId, Option<Value>)> {
        match &self.generated {
            Some((Generated::Applications(all), _)) => {
                all.iter().map(|(id, spec)| (id.clone(), Some(spec.clone()))).collect()
            }
            _ => listed(set)
                .chain(self.owned.clone())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|id| (id, None))
                .collect(),
        }
    }

    /// `is_behind` says that one of its applications was last seen not to be as generated.
    pub async fn judge(
        &mut self,
        api: &Arc<Api>,
        stored: &Stored<ApplicationSet>,
        is_behind: bool,
    ) -> Result<Judgement, ReadError> {
        let set = &stored.object;
        if set.metadata.deletion_timestamp.is_some() {
            return Ok(Waiting.because("is being deleted"));
        }
        if std::mem::replace(&mut self.generation, set.metadata.generation) != set.metadata.generation {
            self.distrust();
        }
        let is_in_doubt = is_behind || set.error().is_some() || self.has_failed_to_generate();
        if self.generated.as_ref().is_none_or(|(_, at)| is_in_doubt && at.elapsed() > AGAIN_AFTER) {
            self.generated = Some((generate(api, stored).await?, Instant::now()));
        }
        let reads_git = set.generators().iter().any(|(kind, _)| *kind == "git");
        if is_in_doubt || (reads_git && self.is_unverified() && !self.has_been_woken) {
            self.wake(api, set);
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
            && let Some(waiting) = self.await_pass(api, set).await?
        {
            return Ok(waiting);
        }
        let count = self.children(set).len();
        Ok(Live
            .because(format!("generates {count} application{}", if count == 1 { "" } else { "s" }))
            .having(Applied::All))
    }

    fn has_failed_to_generate(&self) -> bool {
        matches!(self.generated, Some((Generated::Error, _)))
    }

    fn has_changed(&self, set: &ApplicationSet) -> bool {
        self.first_generation != Some(set.metadata.generation)
    }

    /// The API cannot refresh a set. But its controller makes a pass whenever an annotation of one of its applications
    /// changes (`shouldRequeueForApplication` in Argo CD's `applicationset_controller.go`), as in a refresh of that.
    fn wake(&mut self, api: &Arc<Api>, set: &ApplicationSet) {
        let is_due = self.waking.as_ref().is_none_or(|(task, at)| task.is_finished() && at.elapsed() > AGAIN_AFTER);
        if let Some(child) = listed(set).next().filter(|_| is_due) {
            let api = api.clone();
            let earlier = rollout::earlier_steps(set, &child.name);
            let refresh = async move { drop(api.refresh(&child, false, &earlier).await) };
            self.waking = Some((base::spawn(refresh), Instant::now()));
            (self.has_been_woken, self.pass_began) = (true, None);
        }
    }

    /// `None` once the controller seems to have acted on the set as it is.
    async fn await_pass(&mut self, api: &Api, set: &ApplicationSet) -> Result<Option<Judgement>, ReadError> {
        let waiting = Some(Waiting.because("is waiting for its controller"));
        let project = set.spec["template"]["spec"]["project"].as_str().filter(|name| !name.contains("{{"));
        let mut owned = api.list("projects", project.unwrap_or_default()).await?;
        owned.retain(|app| app.set() == Some(set.id()));
        self.owned = owned.iter().map(Application::id).collect();
        let last_sign =
            owned.iter().map(|app| app.metadata.spec_written_at()).chain([set.metadata.status_written_at()]).max();
        let has_answered = last_sign.flatten() >= set.metadata.spec_written_at();
        if !has_answered && (self.has_changed(set) || set.status.conditions.is_empty()) {
            return Ok(Some(
                Unchecked
                    .because("has changed, and its controller has not been seen to act on that")
                    .after(SIGN_DEADLINE),
            ));
        }
        if self.waking.as_ref().is_some_and(|(task, _)| !task.is_finished()) {
            return Ok(waiting);
        }
        // It may also have been changed just before we first looked.
        let may_be_in_pass = self.has_changed(set) || self.has_been_woken || !has_answered;
        Ok(waiting.filter(|_| may_be_in_pass && self.pass_began.get_or_insert_with(Instant::now).elapsed() < PASS))
    }
}

async fn generate(api: &Api, stored: &Stored<ApplicationSet>) -> Result<Generated, ReadError> {
    let set = &stored.object;
    // These let an application differ from what is generated, for good.
    if set.spec["ignoreApplicationDifferences"].is_array()
        || ["create-only", "create-delete"].iter().any(|policy| set.spec["syncPolicy"]["applicationsSync"] == *policy)
    {
        return Ok(Generated::Unavailable);
    }
    let describe = |app: &Value| {
        let name = app["metadata"]["name"].as_str().unwrap_or_default();
        (ObjectId::of_argocd("Application", &set.metadata.namespace, name), essentials(&app["spec"]))
    };
    // argocd-server may lack the network or the secrets that other generators need.
    let is_self_contained = set.generators().iter().all(|(kind, _)| ["git", "list"].contains(kind));
    match api.generate(stored).await {
        Ok(all) => Ok(Generated::Applications(all.iter().map(describe).collect())),
        Err(error)
            if error.words.is_empty() || api::is_lasting(&error) || error.words.contains("code = Unavailable") =>
        {
            Err(error)
        }
        Err(error) if error.words.contains("unable to generate") && is_self_contained => Ok(Generated::Error),
        // Argo CD 2.12 has no such call, and a token may lack the permission.
        Err(_) => Ok(Generated::Unavailable),
    }
}
