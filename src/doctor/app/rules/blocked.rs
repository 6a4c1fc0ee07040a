//! The last rule: any error that no other accounts for.

use std::collections::BTreeMap;

use super::{Diagnosis, Subject, Topic, listed};
use crate::doctor::app::model::{Message, without_login};

/// A fragment of Argo CD's message, what it means, and what to do. `CLUSTER` stands for the destination.
const CAUSES: [(&[&str], &str, &str); 15] = [
    (
        &["could not find version"],
        "the cluster does not serve that version of the kind",
        "Correct its apiVersion; `kubectl api-resources` lists what is served.",
    ),
    (
        &["Kubernetes API could not find"],
        "the cluster does not know that kind",
        "Install its CRD first, or correct its apiVersion and kind.",
    ),
    (
        &["no clusters with this name"],
        "Argo CD has no cluster called CLUSTER",
        "Correct spec.destination.name, or add the cluster with `argocd cluster add`.",
    ),
    (
        &["cluster \"", "\" not found"],
        "Argo CD has no cluster at CLUSTER",
        "Correct spec.destination.server, or add the cluster with `argocd cluster add`.",
    ),
    (
        &["both name and server"],
        "its destination has both a name and a server",
        "Keep only one of spec.destination.name and spec.destination.server.",
    ),
    (&["Namespace for ", " is missing"], "an object has no namespace", "Set spec.destination.namespace."),
    (
        &["namespaces \"", "\" not found"],
        "its namespace does not exist",
        "Add CreateNamespace=true to spec.syncPolicy.syncOptions, or create the namespace.",
    ),
    (&["illegal base64"], "a value under `data` is not base64", "Encode it, or move it to `stringData`."),
    (
        &["is immutable"],
        "a field that cannot change has changed",
        "Undo that change, or annotate the object with argocd.argoproj.io/sync-options: Force=true,Replace=true.",
    ),
    (
        &["Too long", "262144"],
        "it is too large for client-side apply",
        "Add ServerSideApply=true to spec.syncPolicy.syncOptions.",
    ),
    (
        &["admission webhook"],
        "an admission webhook denies it",
        "Run `kubectl apply --dry-run=server` on its manifest, and correct what that reports.",
    ),
    (
        &["is forbidden"],
        "the cluster forbids it",
        "Grant Argo CD's service account on that cluster the right, or check the namespace's quota.",
    ),
    (
        &["is invalid"],
        "the cluster rejects it as invalid",
        "Run `kubectl apply --dry-run=server` on its manifest, and correct what that reports.",
    ),
    (
        &["cannot be handled as"],
        "a field has the wrong type",
        "Run `kubectl apply --dry-run=server` on its manifest, and correct what that reports.",
    ),
    (
        &["Failed to load live state"],
        "Argo CD cannot read the cluster CLUSTER",
        "Check its address and credentials with `argocd cluster list`.",
    ),
];

pub fn sync_blocked(subject: &Subject<'_>) -> Vec<Diagnosis> {
    let app = subject.app;
    let mut by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, outcome) in app.failures().filter(|(id, _)| subject.is_object_open(id)) {
        let hook = || ("it is a hook, and failed".to_owned(), "Read its log, and correct it.".to_owned());
        let cause = if outcome.status == "SyncFailed" { cause_of(subject, &outcome.message) } else { hook() };
        by_cause.entry(cause).or_default().push(id);
    }
    let by_result = by_cause.into_iter().map(|((cause, fix), ids)| {
        let seen = format!("it failed in the last sync, whose phase is {}", app.status.operation_state.phase);
        subject
            .diagnosis(format!("{} cannot be synced: {cause}.", listed(ids)), fix + &subject.after_a_failed_sync())
            .seen([seen])
    });
    // A SyncError only sums up the results, where there are any.
    let errors = app.errors().filter(|condition| condition.kind != "SyncError" || app.failures().next().is_none());
    let mut by_condition = BTreeMap::new();
    for condition in errors.filter(|condition| subject.is_open(Topic::Condition(condition.kind.clone()))) {
        by_condition.insert(cause_of(subject, &condition.message), &condition.kind);
    }
    let by_condition = by_condition.into_iter().map(|((cause, fix), kind)| {
        subject.diagnosis(format!("It cannot be synced: {cause}."), fix).seen([format!("Argo CD reports it as {kind}")])
    });
    by_result.chain(by_condition).collect()
}

fn cause_of(subject: &Subject<'_>, message: &Message) -> (String, String) {
    let destination = &subject.app.spec.destination;
    let cluster =
        if destination.name.is_empty() { without_login(&destination.server) } else { destination.name.clone() };
    let known = CAUSES.iter().find(|(fragments, ..)| fragments.iter().all(|fragment| message.has(fragment)));
    known.map_or_else(
        || {
            let fix = format!("Read the reason with `argocd app get {}`, and correct that; it is not shown here, as it may quote a secret.", subject.name());
            ("the cause is not one that doctor knows".into(), fix)
        },
        |(_, cause, fix)| (cause.replace("CLUSTER", &cluster), (*fix).to_owned()),
    )
}
