//! Makes a revision live in a family of applications, and says truly whether it is. See `docs/releases.md`.

mod api;
mod application;
mod display;
mod family;
mod git;
mod judgement;
mod member;
mod report;
mod revisions;
mod rollout;
mod set;
mod tracker;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::{api::Api, family::Family, judgement::MemberState, report::MemberReport};
pub use self::{
    display::{Display, tell},
    report::{DeployReport, Outcome},
};
use crate::{
    argo::Code,
    base::{Fault, text},
    client::session::{ArgoCd, ReadError},
    config::AppName,
    doctor::app::{self, model::ObjectId},
};

const PAUSE: Duration = Duration::from_millis(400);
/// The members that are settled are read this often, and always before a verdict.
const READ_ALL_EVERY: Duration = Duration::from_secs(5);
/// If Argo CD has not answered for this long when the time runs out, what it last said is no verdict.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct DeployOptions {
    pub names: Vec<AppName>,
    pub selector: Option<String>,
    pub revision: Option<String>,
    pub syncs: bool,
    pub syncs_children: bool,
    pub prunes: bool,
    pub allows_older: bool,
    pub degraded_grace: Duration,
    pub shows_messages: bool,
}

/// `stopped` ends it early, with no verdict.
pub async fn run(
    argocd: Arc<ArgoCd>,
    options: &DeployOptions,
    deadline: Instant,
    stopped: impl Future<Output = Fault>,
    display: &mut Display,
) -> DeployReport {
    let (api, mut family, mut members) = (Arc::new(Api::new(argocd)), None, Vec::new());
    let work = async {
        let (home, named) = find_named(&api, options).await?;
        follow(family.insert(Family::new(api.clone(), options, home, named)), &mut members, display).await
    };
    let ended = tokio::select! {
        ended = Box::pin(work) => ended,
        fault = stopped => Err(fault),
        () = sleep_until(deadline) => Ok(Outcome::TimedOut),
    };
    let silence = || {
        let cause = format!("Argo CD had not answered for {} when the time ran out", text::duration(api.silence()));
        let fault = api.argocd.status().and_then(|status| status.fault);
        Fault::config(cause, fault.map_or("see `argotether status`".to_owned(), |fault| fault.to_string()))
    };
    let ended = match (ended, family.as_ref().and_then(Family::read_fault)) {
        (Ok(Outcome::TimedOut), Some(fault)) => Err(fault.clone()),
        (Ok(Outcome::TimedOut), None) if members.is_empty() || api.silence() > SILENCE_LIMIT => Err(silence()),
        (ended, _) => ended,
    };
    let revisions = family.as_ref().and_then(|family| family.wanted.as_ref()).map(|wanted| wanted.all.clone());
    match (ended, family) {
        (Ok(outcome), Some(family)) => {
            DeployReport::new(outcome, revisions.unwrap_or_default(), members, family.notes(), family.root_labels())
        }
        (ended, _) => DeployReport {
            revisions: revisions.unwrap_or_default(),
            ..DeployReport::bare(Outcome::Unchecked, &ended.err().unwrap_or_else(silence))
        },
    }
}

/// Repeats a read for as long as waiting may mend it.
async fn patiently<T>(read: impl AsyncFn() -> Result<T, ReadError>) -> Result<T, ReadError> {
    loop {
        match read().await {
            Err(error) if error.code == Code::Unavailable => sleep(PAUSE).await,
            answer => return answer,
        }
    }
}

/// Also returns Argo CD's own namespace.
async fn find_named(api: &Api, options: &DeployOptions) -> Result<(String, Vec<ObjectId>), Fault> {
    let (home, mut named) = (patiently(async || api.home().await).await.map_err(|error| error.fault)?, Vec::new());
    if let Some(selector) = &options.selector {
        let listed = patiently(async || api.list("selector", selector).await).await.map_err(|error| {
            let unparsed =
                Fault::config(format!("{selector:?} is not a label selector"), "write it like team=shop,tier!=test");
            if error.words.contains("selector") { unparsed } else { error.fault }
        })?;
        named.extend(listed.iter().map(app::model::Application::id));
        if named.is_empty() {
            let cause = format!("this token sees no application with the labels {selector}");
            return Err(Fault::config(cause, "check them with `argocd app list -l`"));
        }
    }
    for AppName { namespace, name } in &options.names {
        let mut id = ObjectId::of_argocd("Application", namespace.as_ref().unwrap_or(&home), name);
        if patiently(async || api.application(&id).await).await.map_err(|error| error.fault)?.is_none() {
            let given = namespace.as_ref().map_or(name.clone(), |namespace| format!("{namespace}/{name}"));
            let mut found = app::look_up(&api.argocd, &given).await?;
            found.retain(|found| found.name == *name);
            id = match found.iter().find(|found| found.is_application()) {
                Some(elsewhere) => elsewhere.clone(),
                None if found.is_empty() => {
                    let cause = format!("{given} does not exist yet, or this token may not read it");
                    return Err(Fault::config(cause, "deploy the application that defines it"));
                }
                None => {
                    let remedy = "name its parent, or choose its applications with --selector";
                    return Err(Fault::config(format!("{given} is an ApplicationSet"), remedy));
                }
            };
        }
        if !named.contains(&id) {
            named.push(id);
        }
    }
    Ok((home, named))
}

fn outcome_of(members: &[MemberReport]) -> Option<Outcome> {
    let has = |state| members.iter().any(|member| member.state == state);
    match () {
        () if has(MemberState::Superseded) => Some(Outcome::Superseded),
        () if has(MemberState::Failed) => Some(Outcome::Failed),
        // The others may yet fail, which says more.
        () if has(MemberState::Waiting)
            && !members.iter().any(|it| it.depth == 0 && it.state == MemberState::Unchecked) =>
        {
            None
        }
        () if has(MemberState::Unchecked) => Some(Outcome::Unchecked),
        () if has(MemberState::Blocked) || members.is_empty() => None,
        () => Some(Outcome::Live),
    }
}

/// Makes rounds until one that has read every member gives a verdict.
async fn follow(
    family: &mut Family<'_>,
    members: &mut Vec<MemberReport>,
    display: &mut Display,
) -> Result<Outcome, Fault> {
    let (mut read_all_at, mut confirmed) = (Instant::now(), Vec::new());
    loop {
        let (began, reads_all) = (Instant::now(), Instant::now() >= read_all_at);
        family.round(reads_all).await?;
        *members = family.members();
        // A child may have failed on a later commit, for which its parents have a new spec that they have not seen.
        let failed_child = members.iter().find(|it| it.depth > 0 && it.state == MemberState::Failed);
        let unconfirmed =
            failed_child.map(|it| (it.name.clone(), it.revisions.clone())).filter(|it| !confirmed.contains(it));
        match (outcome_of(members), unconfirmed) {
            (_, Some(failure)) => {
                confirmed.push(failure);
                family.distrust_roots();
            }
            (Some(outcome), None) if reads_all => return Ok(outcome),
            (Some(_), None) => read_all_at = began,
            (None, None) => {
                display.show(members);
                if reads_all {
                    read_all_at = Instant::now() + READ_ALL_EVERY.max(began.elapsed() * 4);
                }
                // Each Get costs argocd-server a call to Kubernetes, so a large family is read at most half the time.
                let _ = timeout(PAUSE.max(began.elapsed().min(READ_ALL_EVERY)), family.news.notified()).await;
            }
        }
    }
}
