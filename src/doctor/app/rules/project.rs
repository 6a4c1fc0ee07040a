//! The rule about what a project forbids. The verdict is always Argo CD's own; its matching is never redone here.

use std::collections::BTreeMap;

use super::{Diagnosis, Subject, Topic, listed};
use crate::client::{Condition, ObjectId, Source, without_login};

pub fn forbids_app(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let app = subject.app;
    let mut by_cause = BTreeMap::new();
    for condition in app.errors().filter(|condition| condition.kind != "DeletionError") {
        by_cause.extend(forbidden_by_condition(subject, condition).map(|cause| (cause, condition)));
    }
    let by_condition = by_cause.into_iter().map(|((mut summary, fix), condition)| {
        // Argo CD deletes nothing of an application that it cannot match with its project.
        let holds_deletion = app.is_deleting() && app.errors().any(|it| it.kind == "DeletionError");
        let mut fix = format!("{fix} Argo CD notices at its next refresh, or at {}.", subject.refresh());
        if holds_deletion {
            summary += " It is being deleted, and Argo CD cannot do that without the project.";
            fix += " The deletion then goes on.";
        } else if app.is_deleting() {
            summary += " It is being deleted.";
        }
        let found = subject.diagnosis(summary, fix).seen([format!("Argo CD reports it as {}", condition.kind)]);
        let found = found.quoting([&condition.message]).explains(app, Topic::Condition(condition.kind.clone()));
        if holds_deletion { found.explains(app, Topic::Deletion) } else { found }
    });
    let mut by_fix: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, outcome) in app.failures().filter(|(id, _)| subject.is_object_open(id)) {
        if outcome.message.has("is not permitted in project") {
            let is_namespace = outcome.message.has(&format!("namespace {} is not", id.namespace));
            let fix = if is_namespace { allow_destination(subject, &id.namespace) } else { allow_kind(subject, id) };
            by_fix.entry(fix).or_default().push(id);
        }
    }
    let by_result = by_fix.into_iter().map(|(fix, ids)| {
        let summary = format!("Project {} does not permit {}.", app.spec.project, listed(&ids));
        let found = subject.diagnosis(summary, format!("{fix} Then sync it, unless it is still retrying."));
        found.seen(["its sync was refused for that".into()]).explains_objects(app, ids)
    });
    by_condition.chain(by_result).collect()
}

fn forbidden_by_condition(subject: &Subject<'_>, condition: &Condition) -> Option<(String, String)> {
    let app = subject.app;
    let project = &app.spec.project;
    let message = &condition.message;
    let is_missing = condition.says_project_is_missing();
    // The project has been made since, or a controller of Argo CD 2.12 looked before it had loaded the projects.
    Some(if is_missing && subject.facts.project.is_object() {
        let summary =
            format!("Argo CD did not find its project, {project}, at its last comparison, but it exists now.");
        (summary, String::new())
    } else if is_missing {
        let fix = format!(
            "Create the project {project} in namespace {}, or correct spec.project.",
            subject.estate.installation.home
        );
        (format!("Its project, {project}, does not exist."), fix)
    } else if message.has("not permitted to use project") {
        let namespace = &app.metadata.namespace;
        let fix = format!("Add {namespace:?} to spec.sourceNamespaces of project {project}.");
        (format!("Project {project} takes no applications from namespace {namespace}."), fix)
    } else if message.has("do not match any of the allowed destinations") {
        let fix = allow_destination(subject, &app.spec.destination.namespace);
        (format!("Project {project} does not permit its destination."), fix)
    } else if message.has("is not permitted in project") {
        let sources = app.sources();
        let source = sources.iter().find(|source| message.has(&format!("repo {} is", source.text("repoURL"))));
        let url = source.or(sources.first()).map(Source::repository).unwrap_or_default();
        let fix =
            format!("Add {url:?} to spec.sourceRepos of project {project}. A `*` within a pattern there stops at `/`.");
        (format!("Project {project} does not permit the repository {url}."), fix)
    } else {
        return None;
    })
}

fn allow_destination(subject: &Subject<'_>, namespace: &str) -> String {
    let spec = &subject.app.spec;
    let destination = &subject.app.spec.destination;
    let cluster = if destination.server.is_empty() {
        format!("name: {:?}", destination.name)
    } else {
        format!("server: {:?}", without_login(&destination.server))
    };
    format!("Add {{{cluster}, namespace: {namespace:?}}} to spec.destinations of project {}.", spec.project)
}

/// Namespaced kinds are all permitted until their whitelist has an entry, so adding a first one would forbid the rest.
fn allow_kind(subject: &Subject<'_>, ObjectId { group, kind, namespace, .. }: &ObjectId) -> String {
    let scope = if namespace.is_empty() { "cluster" } else { "namespace" };
    let allowed = format!("{scope}ResourceWhitelist");
    let denied = format!("{scope}ResourceBlacklist");
    let entry = format!("{{group: {group:?}, kind: {kind:?}}}");
    let name = &subject.app.spec.project;
    let project = &subject.facts.project;
    let has = |list: &str| project[list].as_array().is_some_and(|entries| !entries.is_empty());
    match (has(&allowed) || namespace.is_empty(), has(&denied)) {
        _ if project.is_null() => format!(
            "In project {name}, add {entry} to spec.{allowed} if that list is in use, and see that spec.{denied} does not cover it."
        ),
        (true, false) => format!("Add {entry} to spec.{allowed} of project {name}."),
        (true, true) => format!(
            "See that {entry} is in spec.{allowed} of project {name}, and that spec.{denied} does not cover it."
        ),
        (false, _) => format!("Remove the entry that covers {entry} from spec.{denied} of project {name}."),
    }
}
