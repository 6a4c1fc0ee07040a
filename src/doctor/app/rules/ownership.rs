//! Rules about an object that is defined more than once.

use std::collections::BTreeMap;

use super::{Diagnosis, Subject, Topic, listed};
use crate::{
    client::{Application, ObjectId},
    doctor::app::{compare::Presence, loops::Loop},
};

pub fn spec_contested(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let estate = subject.estate;
    let own = subject.app.id();
    let children = estate.children(subject.app).filter(|child| **child != own && subject.is_object_open(child));
    let is_own_open =
        estate.parents(&own).iter().all(|parent| !subject.scope.is_explained(&parent.id(), Topic::Object(own.clone())));
    let contested = |child: &ObjectId| wrapper_of_itself(subject, child).or_else(|| defined_twice(subject, child));
    children.chain(is_own_open.then_some(&own)).filter_map(contested).collect()
}

fn defined_twice(subject: &Subject<'_>, child: &ObjectId) -> Option<Diagnosis> {
    let parents = Some(subject.estate.parents(child)).filter(|parents| parents.len() > 1)?;
    let names = labels(subject, &parents);
    let turns = subject.estate.get(child).map(|app| Loop::recent_syncs(app, subject.facts.now)).unwrap_or_default();
    let alternation = Loop::alternation(&turns)
        .map(|paths| format!("{} automated syncs of one revision, while {} alternates", turns.len(), listed(paths)));
    let fix = format!("Of {names}, let one define {}, and delete or rename it in the source of the other.", child.name);
    let found = subject.diagnosis(format!("{names} each define it, and overwrite each other."), fix).about(child);
    let found = found.seen([format!("it is among the resources of {names}")]).seen(alternation);
    let found = found.seen(fight(subject, &parents, &[child]));
    Some(parents.into_iter().fold(found, |found, parent| found.explains_objects(parent, [child])))
}

/// A child that renders its own name replaces its spec with that, and then prunes itself. So it is mostly absent.
fn wrapper_of_itself(subject: &Subject<'_>, child: &ObjectId) -> Option<Diagnosis> {
    let estate = subject.estate;
    let parent = estate.parents(child).into_iter().find(|parent| parent.id() != *child)?;
    let facts = subject.scope.evidence.facts.get(&parent.id());
    let lists_itself =
        estate.get(child).is_some_and(|app| app.status.resources.iter().any(|object| object.id == *child));
    let rivalry = format!(
        "Application/{} is part of applications {}/{} and ",
        child.name, parent.metadata.namespace, parent.metadata.name
    );
    let is_self_marked =
        parent.condition(&rivalry).is_some_and(|found| found.message.ends_with(&format!(" {}", estate.label(child))));
    let looping = facts.and_then(|facts| facts.looping.as_ref()).filter(|found| !found.is_full);
    let compared = facts.and_then(|facts| facts.compared.iter().find(|object| object.id == *child));
    let was_healed = parent.sync_results().any(|outcome| outcome.id == *child);
    let is_recreated = looping.zip(compared).is_some_and(|(found, object)| match object.presence {
        Presence::Live { created, .. } => created > Some(found.since),
        Presence::Missing => was_healed,
    });
    let signs = [
        (lists_itself, "it is among its own resources"),
        (is_self_marked, "it has marked itself as its own owner"),
        (is_recreated, "it is deleted and made anew from one sync to the next"),
    ];
    let seen: Vec<_> = signs.into_iter().filter(|(holds, _)| *holds).map(|(_, sign)| sign.to_owned()).collect();
    let name = &child.name;
    let parent_name = estate.label(&parent.id());
    let summary = format!(
        "{parent_name} defines it, and so does its own source: {parent_name} and {name} overwrite each other over its spec."
    );
    let fix = format!(
        "Rename the wrapper in the source of {parent_name}, say to {name}-wrapper. Or delete the Application {name} from its own source."
    );
    let mut found = subject.diagnosis(summary, fix).about(child).seen(Some(seen).filter(|seen| !seen.is_empty())?);
    // While it has replaced its own spec, nothing else about it means anything.
    found.explains.extend([Topic::Source, Topic::Progress].map(|topic| (child.clone(), topic)));
    let found = found.seen(looping.map(|found| format!("{parent_name}: {}", found.describe())));
    Some(estate.parents(child).into_iter().fold(found, |found, parent| found.explains_objects(parent, [child])))
}

pub fn shared_resource(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let mut by_owners: BTreeMap<_, (Vec<_>, Vec<_>)> = BTreeMap::new();
    for object in subject.app.objects().filter(|object| subject.is_object_open(&object.id)) {
        let mut owners = subject.estate.owners(subject.app, &object.id);
        owners.retain(|owner| !subject.scope.is_explained(&owner.id(), Topic::Source));
        owners.dedup_by_key(|owner| owner.id());
        if owners.len() > 1 {
            by_owners.entry(labels(subject, &owners)).or_insert((owners, Vec::new())).1.push(&object.id);
        }
    }
    let diagnose = |(names, (owners, ids)): (String, (Vec<&Application>, Vec<&ObjectId>))| {
        let fix = "Choose one owner, and remove or rename it in the source of the other. Then add FailOnSharedResource=true to \
                   spec.syncPolicy.syncOptions, so that the next clash stops a sync.";
        let found = subject.diagnosis(format!("{names} each deploy {}.", listed(&ids)), fix);
        let found = found
            .seen([format!("it is among the resources of {names}, on one cluster")])
            .seen(fight(subject, &owners, &ids));
        owners.into_iter().fold(found, |found, owner| found.explains_objects(owner, ids.iter().copied()))
    };
    by_owners.into_iter().map(diagnose).collect()
}

fn labels(subject: &Subject<'_>, apps: &[&Application]) -> String {
    listed(apps.iter().map(|app| subject.estate.label(&app.id())))
}

/// Over which fields these owners differ, and how often each has taken them back.
fn fight(subject: &Subject<'_>, owners: &[&Application], ids: &[&ObjectId]) -> Vec<String> {
    let facts = || {
        owners.iter().filter_map(|owner| {
            Some((subject.estate.label(&owner.id()), subject.scope.evidence.facts.get(&owner.id())?))
        })
    };
    let objects = facts().flat_map(|(_, facts)| &facts.compared).filter(|object| ids.contains(&&object.id));
    let (marks, fields): (Vec<_>, Vec<_>) = objects
        .flat_map(|object| &object.differences)
        .map(|difference| &difference.path)
        .partition(|path| path.is_tracking_mark());
    let mut paths: Vec<_> = if fields.is_empty() { marks } else { fields }.iter().map(ToString::to_string).collect();
    paths.sort();
    let over = (!paths.is_empty()).then(|| format!("they fight over {}", listed(paths)));
    let turns = facts().filter_map(|(name, facts)| Some(format!("{name}: {}", facts.looping.as_ref()?.describe())));
    over.into_iter().chain(turns).collect()
}

/// With several sources, a later one may override an earlier one on purpose.
pub fn duplicate_resource(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let app = subject.app;
    let warnings: Vec<_> =
        app.status.conditions.iter().filter(|condition| condition.kind == "RepeatedResourceWarning").collect();
    let repeated = |id: &ObjectId| {
        let opening = format!("Resource {}/{}/{}/{} appeared ", id.group, id.kind, id.namespace, id.name);
        let times =
            warnings.iter().find_map(|warning| warning.message.name_between(&opening, " times")?.parse::<usize>().ok());
        let times = times.filter(|times| *times > app.sources().len().max(1) && subject.is_object_open(id))?;
        let summary = format!("Its source defines {id} more than once, and only the last copy is applied.");
        let fix = format!("Search the source for the {} called {}, and remove all but one.", id.kind, id.name);
        let seen = format!("Argo CD's render has it {times} times");
        Some(subject.diagnosis(summary, fix).seen([seen]).explains_objects(app, [id]))
    };
    app.objects().filter(|_| !warnings.is_empty()).filter_map(|object| repeated(&object.id)).collect()
}
