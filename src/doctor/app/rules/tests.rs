//! What the lab's cases cannot stage, or only slowly. The rest is in `tests/doctor`.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::*;
use crate::doctor::app::estate::LOCAL_CLUSTER;

fn application(name: &str, server: &str, status: &Value) -> Application {
    let spec = json!({ "project": "p", "destination": { "server": server }, "source": { "repoURL": "https://ci:hunter2@git.test/a", "path": "." } });
    serde_json::from_value(
        json!({ "metadata": { "name": name, "namespace": "argocd" }, "spec": spec, "status": status }),
    )
    .unwrap()
}

fn parent(name: &str, server: &str, children: &[String]) -> Application {
    let child = |name| json!({ "group": "argoproj.io", "kind": "Application", "namespace": "argocd", "name": name, "status": "Synced" });
    application(name, server, &json!({ "resources": children.iter().map(child).collect::<Vec<_>>() }))
}

/// How many lines the tree has, and the findings.
fn examine(applications: Vec<Application>) -> (usize, Vec<Finding>) {
    let estate = Estate::new("argocd".into(), applications, HashMap::new());
    let tree = estate.tree(&estate.roots());
    let examined = Estate::members(&tree);
    (tree.len(), run(&estate, &examined, &examined.iter().map(|app| (app.id(), Facts::default())).collect()))
}

#[test]
fn a_long_cycle_is_walked_once_and_is_no_finding() {
    let name = |number: usize| format!("link-{}", number % 5000);
    let (lines, findings) =
        examine((0..5000).map(|number| parent(&name(number), LOCAL_CLUSTER, &[name(number + 1)])).collect());
    assert_eq!((lines, findings.len()), (5001, 0));
}

#[test]
fn a_namesake_under_another_clusters_argocd_is_not_our_child() {
    let child = ["shop".to_owned()];
    let estate = |second| {
        vec![parent("hub", LOCAL_CLUSTER, &child), parent("other", second, &child), parent("shop", LOCAL_CLUSTER, &[])]
    };
    assert!(examine(estate("https://edge.test")).1.is_empty());
    let rules: Vec<_> = examine(estate(LOCAL_CLUSTER)).1.iter().map(|finding| finding.rule).collect();
    assert_eq!(rules, ["app-spec-contested"]);
}

#[test]
fn neither_a_message_nor_a_login_in_a_url_is_repeated() {
    for (kind, message) in [
        ("ComparisonError", "failed to generate manifest: something new --set a=hunter2"),
        ("ComparisonError", "failed to generate manifest: Failed to unmarshal \"password: hunter2\""),
        ("InvalidSpecError", "application repo https://ci:hunter2@git.test/a is not permitted in project 'p'"),
        ("SyncError", "error: hunter2\u{1b}[2J"),
    ] {
        let status = json!({ "conditions": [{ "type": kind, "message": message }] });
        let (_, findings) = examine(vec![application("shop", LOCAL_CLUSTER, &status)]);
        assert!(findings.len() == 1 && !format!("{findings:?}").contains("hunter2"), "{findings:?}");
    }
}

#[test]
fn every_rule_has_its_place_in_the_manual() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/doctor.md")).unwrap();
    for (rule, severity, _) in RULES {
        assert!(page.contains(&format!("| `{rule}` | {severity:?} |")), "{rule}");
    }
}
