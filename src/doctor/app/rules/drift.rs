//! Rules about objects that will not stay in sync.

use super::{Diagnosis, Subject, Topic, listed};
use crate::{
    client::Application,
    doctor::app::{
        compare::{Compared, Difference, FieldManager, Gap, Presence},
        loops::Loop,
    },
};

fn paths<'a>(differences: impl IntoIterator<Item = &'a Difference>) -> String {
    listed(differences.into_iter().map(|difference| &difference.path))
}

pub fn zero_value(subject: &Subject<'_>) -> Vec<Diagnosis> {
    // One that has never been applied is only waiting for its sync.
    let was_erased = |difference: &Difference| {
        difference.gap == Gap::EmptyNotLive
            && !difference.path.ends_with("automated")
            && (difference.is_as_applied == Some(true) || subject.app.has_synced_as_it_is())
    };
    let children = subject.drifting().filter(|object| object.id.is_application() && !object.differences.is_empty());
    let diagnose = |child: &Compared| {
        let name = subject.estate.label(&child.id);
        let lines = paths(&child.differences);
        let summary =
            format!("Its child {name} spells out empty values, which Argo CD erases, so the child is never in sync.");
        let found = subject.diagnosis(summary, format!("In the definition of {name}, delete {lines}."));
        let found =
            found.seen([format!("all that differs is {lines}: empty in the source, and absent in the cluster")]);
        found.seen(subject.facts.looping.as_ref().map(Loop::describe)).explains_objects(subject.app, [&child.id])
    };
    children.filter(|child| child.differences.iter().all(was_erased)).map(diagnose).collect()
}

pub fn nondeterministic_render(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let is_rendered_anew =
        |difference: &&Difference| difference.is_as_applied == Some(false) && difference.rivals.is_empty();
    let diagnose = |object: &Compared| {
        let is_overwritten = object.differences.iter().any(|difference| difference.path.is_tracking_mark());
        let changed = Some(paths(object.differences.iter().filter(is_rendered_anew)))
            .filter(|paths| !paths.is_empty() && !is_overwritten)?;
        let summary =
            format!("One revision renders {} differently each time, so every fresh render changes it.", object.id);
        let fix = format!(
            "Pin {changed} to a fixed value, or have the chart use an existing Secret. Helm's `lookup` finds nothing under Argo CD."
        );
        let seen = format!(
            "{changed} differs from what was last applied, though revision and source are those of the last sync"
        );
        Some(subject.diagnosis(summary, fix).seen([seen]).explains_objects(subject.app, [&object.id]))
    };
    subject.drifting().filter(|_| subject.app.has_synced_as_it_is()).filter_map(diagnose).collect()
}

pub fn field_contested(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let Some(looping) = &subject.facts.looping else { return Vec::new() };
    let diagnose = |object: &Compared| {
        let taken: Vec<_> = object.differences.iter().filter(|difference| !difference.rivals.is_empty()).collect();
        let mut rivals: Vec<_> = taken.iter().flat_map(|difference| &difference.rivals).collect();
        rivals.sort();
        let name = |rival: &&FieldManager| {
            if rival.is_scaler {
                format!("{} (an autoscaler, or whatever else scales it)", rival.name)
            } else {
                rival.name.clone()
            }
        };
        let id = &object.id;
        let rivals = listed(rivals.iter().map(name));
        let fields = paths(taken.iter().copied());
        let pointers: Vec<_> = taken.iter().map(|difference| difference.path.pointer()).collect();
        let fix = format!(
            "Remove {fields} from the source. Or add {{group: {:?}, kind: {:?}, name: {:?}, jsonPointers: {pointers:?}}} to \
             spec.ignoreDifferences, and RespectIgnoreDifferences=true to spec.syncPolicy.syncOptions.",
            id.group, id.kind, id.name
        );
        let found = subject.diagnosis(format!("Argo CD and {rivals} fight over {fields} of {id}."), fix);
        let found = found.seen([format!("its managedFields give {fields} to {rivals}"), looping.describe()]);
        (!taken.is_empty()).then(|| found.explains_objects(subject.app, [id]))
    };
    subject.drifting().filter_map(diagnose).collect()
}

pub fn sync_loop(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let Some(looping) = subject.facts.looping.as_ref().filter(|_| subject.is_open(Topic::Loop)) else {
        return Vec::new();
    };
    let found = if looping.is_full {
        full_loop(subject).into_iter().collect()
    } else if subject.facts.compared.iter().any(Compared::differs) {
        subject.drifting().map(|object| object_loop(subject, object)).collect()
    } else {
        Vec::from_iter(unseen_loop(subject))
    };
    found.into_iter().map(|found| found.seen([looping.describe()])).collect()
}

fn object_loop(subject: &Subject<'_>, object: &Compared) -> Diagnosis {
    let id = &object.id;
    let differences = &object.differences;
    let never_live = paths(differences.iter().filter(|difference| difference.gap != Gap::OtherValue));
    let (seen, fix) = if object.presence == Presence::Missing {
        let fix = "Stop whatever deletes it. If it is a Job with a time to live, make it a hook.";
        ("it is gone again after each sync".to_owned(), fix.to_owned())
    } else if differences.iter().any(|difference| difference.path.is_tracking_mark()) {
        let fix =
            "Remove it from the application that the mark names, which this token cannot see or another Argo CD runs.";
        ("its tracking mark keeps naming another owner".to_owned(), fix.to_owned())
    } else if !never_live.is_empty() {
        let fix = format!(
            "Correct or delete {never_live}: it is probably misspelled, or unknown to this version of the kind."
        );
        (format!("each sync succeeds, yet {never_live} never appears in the cluster"), fix)
    } else {
        let fields = paths(differences);
        let fix = format!(
            "Write {fields} as the cluster stores it, since a webhook or a default rewrites it. Or list it in spec.ignoreDifferences."
        );
        (format!("{fields} differs again after each sync, and no other manager owns it"), fix)
    };
    subject.diagnosis(format!("It syncs {id} again and again."), fix).seen([seen]).explains_objects(subject.app, [id])
}

/// It stayed in sync while we watched, but has paused as long before.
fn unseen_loop(subject: &Subject<'_>) -> Option<Diagnosis> {
    let healed = subject.app.sync_results().map(|outcome| &outcome.id);
    let healed = Some(listed(healed.filter(|id| subject.is_object_open(id)))).filter(|healed| !healed.is_empty())?;
    let fix = "Run this again while it is OutOfSync, to learn the field and who changes it. Turning selfHeal off keeps it so.";
    let found = subject.diagnosis(format!("It syncs {healed} again and again."), fix);
    Some(found.seen(["it is in sync at the moment".into()]))
}

fn full_loop(subject: &Subject<'_>) -> Option<Diagnosis> {
    let id = subject.app.id();
    let parents = subject.estate.parents(&subject.app.id());
    let holds_still = |parent: &&Application| parent.has_applied(&id);
    let is_over = !parents.is_empty() && parents.iter().all(holds_still) && subject.app.status.sync.status == "Synced";
    let turns = Loop::recent_syncs(subject.app, subject.facts.now);
    let changed = Loop::alternation(&turns).map_or("its spec".to_owned(), listed);
    let show = ["get", "applications.argoproj.io", &id.name, "-o", "yaml", "--show-managed-fields"];
    let show = subject.commands().kubectl(&id.namespace, &show);
    let fix = format!("Let only one tool write {changed}. {show} names the last that did.");
    (!is_over).then(|| {
        subject.diagnosis(format!("Something changes {changed} back and forth, and each change starts a sync."), fix)
    })
}
