//! Applications of the size that real ones have, and the requests that the web UI makes for them.

use serde_json::{Value, json};

/// What the UI's list page asks its watch for (`APP_WATCH_FIELDS` in `applications-list.tsx`).
const UI_FIELDS: [&str; 17] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.annotations",
    "metadata.labels",
    "metadata.creationTimestamp",
    "metadata.deletionTimestamp",
    "spec",
    "operation.sync",
    "status.sourceHydrator",
    "status.sync.status",
    "status.sync.revision",
    "status.health",
    "status.operationState.phase",
    "status.operationState.finishedAt",
    "status.operationState.operation.sync",
    "status.summary",
    "status.resources",
];
const PARTS: [&str; 10] =
    ["api", "worker", "cache", "web", "cron", "search", "mailer", "gateway", "billing", "reports"];
const KINDS: [(&str, &str); 7] = [
    ("apps", "Deployment"),
    ("", "Service"),
    ("", "ConfigMap"),
    ("", "Secret"),
    ("", "ServiceAccount"),
    ("networking.k8s.io", "Ingress"),
    ("autoscaling", "HorizontalPodAutoscaler"),
];

/// The path of the UI's watch, after a List that had this version.
pub fn ui_watch(version: &str) -> String {
    let fields = UI_FIELDS.map(|field| format!("result.application.{field}")).join(",");
    format!("/api/v1/stream/applications?resourceVersion={version}&fields=result.type,{fields}&selector=&appNamespace=")
}

/// The manifest of `estate-NUMBER`, about 30 kB: 70 resources, their last sync, and ten entries of history.
pub fn application(number: usize, labels: &Value) -> Value {
    let (name, mut random) = (format!("estate-{number}"), fastrand::Rng::with_seed(number as u64));
    let commits: [String; 10] = std::array::from_fn(|_| (0..40).map(|_| random.digit(16)).collect());
    let (revision, minute) = (&commits[9], number % 60);
    let repository = "file:///platform/deployments.git";
    let source =
        json!({ "repoURL": repository, "path": format!("services/{name}/production"), "targetRevision": "main" });
    let destination = json!({ "server": "https://kubernetes.default.svc", "namespace": name });
    let (mut resources, mut results) = (Vec::new(), Vec::new());
    for (part, (group, kind)) in PARTS.into_iter().flat_map(|part| KINDS.map(|kind| (part, kind))) {
        let own = format!("{name}-{part}");
        let mut resource = json!({ "group": group, "version": "v1", "kind": kind, "namespace": name, "name": own, "status": "Synced" });
        let mut result = resource.clone();
        resource["health"] = json!({ "status": "Healthy" });
        result["message"] = format!("{}/{own} configured", kind.to_lowercase()).into();
        (result["hookPhase"], result["syncPhase"]) = ("Running".into(), "Sync".into());
        resources.push(resource);
        results.push(result);
    }
    let time = |day: usize, second: u8| format!("2026-01-{}T10:{minute:02}:{second:02}Z", day + 10);
    let history = commits.iter().enumerate().map(|(id, commit)| {
        json!({
            "id": id, "revision": commit, "source": source, "initiatedBy": { "username": "ci" },
            "deployStartedAt": time(id, 0), "deployedAt": time(id, 30),
        })
    });
    json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Application",
        "metadata": { "name": name, "labels": labels },
        "spec": { "project": "default", "source": source, "destination": destination },
        "status": {
            "resources": resources,
            "sync": { "status": "Synced", "revision": revision, "comparedTo": { "source": source, "destination": destination } },
            "health": { "status": "Healthy" },
            "history": history.collect::<Vec<_>>(),
            "operationState": {
                "operation": { "sync": { "revision": revision } },
                "phase": "Succeeded",
                "message": "successfully synced (all tasks run)",
                "startedAt": time(9, 0),
                "finishedAt": time(9, 30),
                "syncResult": { "revision": revision, "source": source, "resources": results },
            },
        },
    })
}

/// Text that compresses as little as text can.
pub fn noise(length: usize, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.char('#'..='~')).filter(|it| !"<>&\\".contains(*it)).take(length).collect()
}
