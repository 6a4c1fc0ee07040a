//! A deploy from its start to its verdict: the lock, the rounds, and the time limit.

use tokio::time::{Instant, timeout, timeout_at};

use super::{
    DeployOptions, DeployReport, Outcome, PAUSE, ProgressDisplay, family::Family, judgement::MemberState, named,
    report::MemberReport,
};
use crate::{
    base::{Fault, limits, text},
    calls::LockError,
    client::ApiClient,
    daemon::Tether,
};

/// `tether` is the command's own, if it has one. Only that can hold a lock.
pub async fn run(
    argocd: &ApiClient,
    tether: Option<&Tether>,
    options: &DeployOptions,
    deadline: Instant,
    display: &mut ProgressDisplay,
) -> DeployReport {
    let began = Instant::now();
    let lock_holder = tether.filter(|_| !options.locks.is_empty()).map(|tether| &tether.target.calls);
    if let Some(calls) = lock_holder {
        display.note("taking the lock");
        let token = argocd.users_token().map(|token| token.value.as_str());
        // The lock's own limit is the same, and its error names the holder.
        match timeout_at(deadline + limits::ANSWER / 2, calls.lock(&options.locks, token)).await {
            Ok(Ok(_)) => {}
            Ok(Err(LockError::TimedOut(fault))) => return DeployReport::bare(Outcome::TimedOut, &fault),
            Ok(Err(LockError::Failed(fault))) => return DeployReport::bare(Outcome::Unchecked, &fault),
            Err(_) => return DeployReport::bare(Outcome::TimedOut, &"it waited for its lock"),
        }
    }
    let mut family = None;
    let mut members = Vec::new();
    let work = async {
        let (installation, named) = named::find(argocd, options).await?;
        follow(family.insert(Family::new(argocd, options, installation, named)), &mut members, display).await
    };
    let ended = tokio::select! {
        ended = timeout_at(deadline, Box::pin(work)) => ended.unwrap_or(Ok(Outcome::TimedOut)),
        Some(fault) = async { Some(lock_holder?.until_lock_is_lost().await) } => Err(fault),
    };
    // What Argo CD last said is no verdict if it has long been silent when the time runs out.
    let silence = family.as_ref().map_or(began, |family| family.answered_at.get()).elapsed();
    let ended = match (ended, family.as_ref().and_then(Family::read_fault)) {
        (Ok(Outcome::TimedOut), Some(fault)) => Err(fault.clone()),
        (Ok(Outcome::TimedOut), None) if members.is_empty() || silence > limits::ANSWER => {
            let cause = format!("Argo CD had not answered for {} when the time ran out", text::duration(silence));
            let fault = tether.and_then(|tether| tether.target.status_store.snapshot().fault);
            Err(Fault::config(cause, fault.map_or("see `argotether status`".to_owned(), |fault| fault.to_string())))
        }
        (ended, _) => ended,
    };
    let revisions = family.as_ref().and_then(|it| Some(it.wanted.as_ref()?.all.clone())).unwrap_or_default();
    let mut report = match ended {
        Ok(outcome) => DeployReport::new(outcome, revisions, members),
        Err(ref fault) => DeployReport { revisions, ..DeployReport::bare(Outcome::Unchecked, fault) },
    };
    if let Some(family) = family.filter(|_| ended.is_ok()) {
        report.notes = family.notes();
        if !matches!(report.outcome, Outcome::Live | Outcome::Superseded) {
            report.examine = family.root_names();
        }
    }
    if let Some(calls) = lock_holder {
        calls.unlock().await;
    }
    report
}

fn outcome_of(members: &[MemberReport]) -> Option<Outcome> {
    let has = |state| members.iter().any(|member| member.state == state);
    let is_top_unchecked = members.iter().any(|it| it.depth == 0 && it.state == MemberState::Unchecked);
    match () {
        () if has(MemberState::Superseded) => Some(Outcome::Superseded),
        () if has(MemberState::Failed) => Some(Outcome::Failed),
        // The others may yet fail, which says more.
        () if has(MemberState::Waiting) && !is_top_unchecked => None,
        () if has(MemberState::Unchecked) => Some(Outcome::Unchecked),
        () if has(MemberState::Blocked) || members.is_empty() => None,
        () => Some(Outcome::Live),
    }
}

/// Makes rounds until one that has read every member gives a verdict. Settled members are read only now and then.
async fn follow(
    family: &mut Family<'_>,
    members: &mut Vec<MemberReport>,
    display: &mut ProgressDisplay,
) -> Result<Outcome, Fault> {
    let mut read_all_at = Instant::now();
    let mut confirmed = Vec::new();
    loop {
        let began = Instant::now();
        let reads_all = began >= read_all_at;
        family.round(reads_all).await?;
        *members = family.members();
        // A child may have failed on a later commit, for which its parents have a new spec that they have not seen.
        let failed_child = members.iter().find(|it| it.depth > 0 && it.state == MemberState::Failed);
        let failure = failed_child.map(|it| (it.name.clone(), it.revisions.clone()));
        match (outcome_of(members), failure) {
            (_, Some(failure)) if !confirmed.contains(&failure) => {
                confirmed.push(failure);
                family.distrust_roots();
            }
            (Some(outcome), _) if reads_all => return Ok(outcome),
            (Some(_), _) => read_all_at = began,
            (None, _) => {
                display.show(members);
                if reads_all {
                    read_all_at = Instant::now() + limits::PING.max(began.elapsed() * 4);
                }
                // Each Get costs argocd-server a call to Kubernetes, so a large family is read at most half the time.
                let _ = timeout(began.elapsed().clamp(PAUSE, limits::PING), family.news.notified()).await;
            }
        }
    }
}
