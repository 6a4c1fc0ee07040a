//! The rule about Argo CD's own parts. Each cause is one finding, however many applications it touches.

use super::{Diagnosis, RuleScope, Subject, Topic, diagnosis::between, listed};

const CONTROLLER: &str = "argocd-application-controller";

pub fn argocd_unhealthy(scope: &RuleScope<'_>) -> Vec<Diagnosis> {
    [redis(scope), controller(scope), repo_server(scope), cache(scope)].into_iter().flatten().collect()
}

fn redis(scope: &RuleScope<'_>) -> Option<Diagnosis> {
    let error = scope.evidence.components.redis_error.as_ref()?;
    let first = scope.subjects().next()?;
    let fix = format!(
        "Bring Redis back; {} shows its pods. Then restart the controller, which does not fill the cache again by \
         itself: {}.",
        scope.pods("argocd-redis"),
        scope.restart(CONTROLLER)
    );
    let found = first.diagnosis("argocd-server cannot reach Redis, so it can show no resources and no diff.", fix);
    Some(found.seen(["reading a resource tree fails on the connection".into()]).quoting([error]))
}

fn controller(scope: &RuleScope<'_>) -> Option<Diagnosis> {
    let components = &scope.evidence.components;
    let silence = |it: &Subject<'_>| {
        let silent = components.silent_clusters.get(it.estate.cluster(it.app));
        silent.filter(|_| components.redis_error.is_none())
    };
    // With a controller that is known to run, an old comparison may be what `timeout.reconciliation` asks for.
    let is_neglected = |it: &Subject<'_>| {
        let is_asked = it.app.is_refresh_asked_for() || it.app.status.reconciled_at.is_none();
        it.app.is_stale(it.facts.now)
            && (is_asked || !components.reporting_clusters.contains(it.estate.cluster(it.app)))
    };
    let affected: Vec<_> = scope.subjects().filter(|it| silence(it).is_some() || is_neglected(it)).collect();
    let first = affected.first()?;
    let now = scope.evidence.now;
    let fix = format!(
        "Look at its pods with {}. If it has none, scale it up; if one hangs, restart it: {}.",
        scope.pods(CONTROLLER),
        scope.restart(CONTROLLER)
    );
    let seen = [
        silence(first).map(|last| match last {
            Some(at) => format!("its last sign of life was {} ago; it gives one every 20 s", between(*at, now)),
            None => "it has given no sign of life; it gives one every 20 s".to_owned(),
        }),
        Some(match first.app.status.reconciled_at {
            Some(at) => format!("{} was last compared {} ago", first.name(), between(at, now)),
            None => format!("{} has never been compared", first.name()),
        }),
        Some(format!("this holds for {}", listed(affected.iter().map(Subject::name)))),
    ];
    let summary = "The application controller is not reconciling, so the states above may be out of date.";
    let found = first.diagnosis(summary, fix).seen(seen.into_iter().flatten());
    Some(affected.iter().fold(found, |found, subject| found.explains(subject.app, Topic::Progress)))
}

fn repo_server(scope: &RuleScope<'_>) -> Option<Diagnosis> {
    let error = scope.evidence.components.repo_server_error.as_ref()?;
    let first = scope.subjects().next()?;
    let affected: Vec<_> = scope.subjects().filter(|it| it.app.condition("code = Unavailable").is_some()).collect();
    let fix = format!(
        "Look at its pods with {}: scale it up, or mend what stops it. Then have Argo CD try again: {}.",
        scope.pods("argocd-repo-server"),
        affected.first().unwrap_or(&first).refresh()
    );
    let failing = Some(listed(affected.iter().map(Subject::name))).filter(|all| !all.is_empty());
    let found = first.diagnosis("repo-server does not answer, so no commit is noticed and nothing can be synced.", fix);
    let found = found.seen(["argocd-server cannot reach it".into()]).quoting([error]);
    let found = found.seen(failing.map(|all| format!("the manifests of {all} cannot be rendered for that")));
    Some(affected.iter().fold(found, |found, subject| found.explains(subject.app, Topic::Source)))
}

/// The controller writes to Redis only what differs from its own copy (`twolevelclient.go`).
fn cache(scope: &RuleScope<'_>) -> Option<Diagnosis> {
    let uncached = &scope.evidence.components.uncached;
    let first = scope.subjects().find(|it| uncached.contains_key(&it.app.id())).or(scope.subjects().next())?;
    let summary = "Redis has lost Argo CD's cache, as after a restart, so `app diff` and the resource tree fail with \
                   \"cache: key is missing\".";
    let fix = format!(
        "Restart the application controller: {}. No refresh helps, not even a hard one, since the controller believes \
         that Redis still has it.",
        scope.restart(CONTROLLER)
    );
    let seen = format!("it is missing for {}", listed(uncached.keys().map(|id| scope.estate.label(id))));
    Some(first.diagnosis(summary, fix).seen([seen]).quoting([uncached.values().next()?]))
}
