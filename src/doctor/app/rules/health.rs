//! The rule about an application that is not healthy.

use std::collections::BTreeMap;

use super::{Diagnosis, Subject, Topic, listed, trouble::Trouble};
use crate::{client::ObjectId, doctor::app::evidence::Suspect};

pub fn never_healthy(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let app = subject.app;
    let health = app.status.health.status.as_str();
    if ["", "Healthy"].contains(&health) || app.is_deleting() || subject.is_explained(Topic::Progress) {
        return Vec::new();
    }
    // What a sync waits for is that sync's trouble.
    let is_open = |suspect: &&Suspect| {
        !subject.is_explained(Topic::Health(suspect.top.id.clone()))
            && !app.awaited().any(|outcome| outcome.id.matches(&suspect.top.id))
    };
    let mut by_cause: BTreeMap<_, (Trouble, Vec<_>)> = BTreeMap::new();
    for (suspect, trouble) in troubles(subject, subject.facts.suspects.iter().filter(is_open)) {
        let key = (is_finding(subject, suspect, &trouble), trouble.predicate.clone(), trouble.fix.clone());
        by_cause.entry(key).or_insert((trouble, Vec::new())).1.push(suspect);
    }
    let of_objects = by_cause.into_iter().map(|((is_finding, ..), (trouble, suspects))| {
        let tops = listed(suspects.iter().map(|suspect| &suspect.top.id));
        let sentence = sentence(suspects[0], &trouble);
        let state = &suspects[0].top.health.status;
        let alike = (suspects.len() > 1).then(|| format!("the same ails {tops}"));
        match state.as_str() {
            "Suspended" => subject.waiting(format!("{tops} is suspended.")),
            _ if !is_finding => subject.under_way(format!("{sentence}.")).quoting(&trouble.message),
            _ => (subject.diagnosis(format!("{sentence}."), trouble.fix).quoting(&trouble.message))
                .seen([format!("{} is {state}", suspects[0].top.id)])
                .seen(alike),
        }
    });
    of_objects.chain(missing(subject)).chain(without_culprit(subject)).collect()
}

/// A pod and the claim that it mounts wait for each other, and only one of them is the cause.
pub fn troubles<'a>(subject: &Subject<'_>, suspects: impl Iterator<Item = &'a Suspect>) -> Vec<(&'a Suspect, Trouble)> {
    let all: Vec<_> = suspects.map(|suspect| (suspect, Trouble::of(subject, suspect))).collect();
    let mounts = |pod: &Suspect, claim: &Suspect| {
        let ObjectId { kind, namespace, name, .. } = &claim.cause.id;
        let is_named = pod.object.iter().any(|pod| pod.claims().any(|claim| claim == name));
        kind == "PersistentVolumeClaim" && *namespace == pod.cause.id.namespace && is_named
    };
    let is_effect = |(one, trouble): &(&Suspect, Trouble)| {
        all.iter()
            .any(|(other, its)| (mounts(one, other) && !its.awaits_pod) || (mounts(other, one) && trouble.awaits_pod))
    };
    let effects: Vec<_> = all.iter().map(is_effect).collect();
    all.into_iter().zip(effects).filter(|(_, is_effect)| !is_effect).map(|(found, _)| found).collect()
}

pub fn sentence(Suspect { top, cause, .. }: &Suspect, trouble: &Trouble) -> String {
    let owner = if top.id == cause.id { String::new() } else { format!(" of {}", top.id) };
    format!("{}{owner} {}", cause.id, trouble.predicate)
}

/// The time counts from the last change of the cause, so a long rollout whose pods keep arriving is not stuck.
fn is_finding(subject: &Subject<'_>, suspect: &Suspect, trouble: &Trouble) -> bool {
    let is_degraded = subject.app.status.health.status == "Degraded" && suspect.top.health.status == "Degraded";
    let since = suspect.still_since().max(subject.facts.health_since);
    is_degraded || trouble.is_lasting || suspect.top.health.status == "Unknown" || subject.is_overdue(since)
}

fn missing(subject: &Subject<'_>) -> Option<Diagnosis> {
    let Subject { app, facts, .. } = *subject;
    let is_absent = |id: &&ObjectId| facts.live.as_ref().is_none_or(|live| !live.contains(id));
    let absent = app.objects().filter(|object| object.status != "Synced").map(|object| &object.id).filter(is_absent);
    let absent: Vec<_> = absent.filter(|id| subject.is_object_open(id)).collect();
    let since = facts.health_since.or(app.metadata.creation_timestamp);
    if app.status.health.status != "Missing"
        || absent.is_empty()
        || !subject.is_idle()
        || !subject.is_overdue(since)
        || subject.awaits_rolling_sync()
    {
        return None;
    }
    let seen = match (app.status.history.is_empty(), app.is_automated()) {
        (true, false) => "it has never been synced, and its policy is manual",
        (false, false) => "its policy is manual",
        (_, true) => "its automated sync has not created them",
    };
    let fix = format!("Run {}.", subject.argocd("sync"));
    let summary =
        format!("It has been Missing for over {}: the cluster lacks {}.", subject.patience(), listed(&absent));
    Some(subject.diagnosis(summary, fix).seen([seen.to_owned()]).explains_objects(app, absent))
}

/// Its objects could not be read, or have changed since Argo CD judged them, or the health is a child's.
fn without_culprit(subject: &Subject<'_>) -> Option<Diagnosis> {
    let Subject { app, facts, estate, .. } = *subject;
    let health = app.status.health.status.as_str();
    let is_unhealthy = |id: &ObjectId| {
        estate.get(id).is_some_and(|child| child.status.health.status != "Healthy" || child.is_deleting())
            || estate
                .set(id)
                .is_some_and(|set| set.error().is_some() || set.status.conditions.is_empty() || set.is_rolling_out())
    };
    let is_childs = estate.below(&app.id()).into_iter().any(|id| *id != app.id() && is_unhealthy(id));
    if !facts.suspects.is_empty() || is_childs || ["Missing", "Unknown"].contains(&health) {
        return None;
    }
    let summary = format!("It is {health}, and doctor found no object of it that is.");
    let since = facts.health_since.or(app.metadata.creation_timestamp);
    Some(match health {
        "Suspended" => subject.waiting("It is suspended."),
        "Progressing" if !subject.is_overdue(since) => subject.under_way("It is Progressing."),
        _ => subject.diagnosis(summary, format!("Have Argo CD judge it anew: {}.", subject.refresh())),
    })
}
