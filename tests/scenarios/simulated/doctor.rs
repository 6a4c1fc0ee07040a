//! `doctor` stops at the first step that is broken, and names it.

use argotether_sim::kubernetes::TOKEN;
use serde_json::{Value, json};

use super::world;
use crate::support::{Protocol, User, assert_mentions};

async fn steps(user: &User, flags: &[&str]) -> Vec<Value> {
    let listen = if flags.contains(&"--listen") { &[][..] } else { &["--listen", "127.0.0.1:0"] };
    let finished = user.run(&[&["doctor", "--json"], listen, flags].concat()).await;
    let steps = serde_json::from_str::<Value>(&finished.stdout).unwrap()["steps"].as_array().unwrap().clone();
    assert_eq!(finished.code, Some((steps.last().unwrap()["outcome"] == "failed").into()), "{finished:?}");
    steps
}

async fn fails_at(user: &User, flags: &[&str], step: &str, mentions: &[&str]) {
    let last = steps(user, flags).await.pop().unwrap();
    assert!(last["step"] == step && last["outcome"] == "failed" && last["remedy"].is_string(), "{last}");
    assert_mentions(&last.to_string(), mentions);
}

#[tokio::test]
async fn a_sound_path_passes_every_step_and_a_blocked_form_is_only_a_warning() {
    let world = world().await;
    world.cluster().state().blocked_forms = vec!["websocket"];
    let steps = steps(&world.user.clone().with("ARGOCD_AUTH_TOKEN", &world.token), &[]).await;
    let each = |fits: fn(&Value) -> bool| {
        steps.iter().filter(|step| fits(step)).map(|step| step["step"].as_str().unwrap()).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(
        each(|_| true),
        "kubeconfig, credentials, API server, identity, permissions, Service, pods, websocket, spdy, legacy, TLS, version, token, local port"
    );
    // The simulator answers no access reviews, which must not pass for permission.
    assert_eq!(each(|step| step["outcome"] != "ok"), "permissions, websocket");
    assert!(!json!(steps).to_string().contains(&world.token));
}

#[tokio::test]
async fn each_broken_step_is_named_with_its_cause() {
    let world = world().await;
    let user = &world.user;
    fails_at(user, &["--context", "nope"], "kubeconfig", &["no context"]).await;
    world.log_in_as(&json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1", "command": "false" } }));
    fails_at(user, &[], "credentials", &["plugin false failed"]).await;
    world.log_in_as(&json!({ "token": "expired" }));
    fails_at(user, &[], "identity", &["rejects the credentials"]).await;
    world.log_in_as(&json!({ "token": TOKEN }));
    fails_at(user, &["-n", "team"], "Service", &["no argocd-server Service in namespace team"]).await;
    fails_at(&user.clone().with("ARGOCD_AUTH_TOKEN", "stale"), &[], "token", &["from ARGOCD_AUTH_TOKEN"]).await;
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    fails_at(user, &["--listen", &taken.local_addr().unwrap().to_string()], "local port", &["already in use"]).await;
    world.cluster().state().blocked_forms = vec!["websocket", "spdy", "legacy"];
    fails_at(user, &[], "legacy", &["gateway"]).await;
    world.cluster().state().pods.clear();
    fails_at(user, &[], "pods", &["there is none"]).await;
    world.link.set(|link| link.refuses = true);
    fails_at(user, &[], "API server", &["VPN"]).await;
}

#[tokio::test]
async fn a_port_that_leads_to_another_cluster_is_a_failure() {
    let (world, other) = (world().await, world().await);
    let daemon = world.user.start(&[]).await;
    let same = steps(&world.user, &["--listen", &daemon.address]).await.pop().unwrap();
    assert_mentions(&same.to_string(), &["\"ok\"", "serves context"]);
    let config = world.user.write("other", other.user.read(".kube/config"));
    let flags = ["--listen", &daemon.address, "--kubeconfig", config.to_str().unwrap()];
    fails_at(&world.user, &flags, "local port", &["another cluster"]).await;
}

#[tokio::test]
async fn the_token_is_found_where_the_cli_keeps_it_however_that_was_saved() {
    let world = world().await;
    let config = format!(
        "current-context: lab\ncontexts:\n- {{name: old, server: a, user: old}}\n- {{name: lab, server: b, user: lab}}\n\
         users:\n- {{name: old, auth-token: stale}}\n- {{name: lab, auth-token: {}}}\n",
        world.token
    );
    world.user.write(".config/argocd/config", format!("\u{feff}{}", config.replace('\n', "\r\n")));
    let token_step = async |user: &User| {
        steps(user, &[]).await.into_iter().find(|step| step["step"] == "token").unwrap().to_string()
    };
    let named = |context| world.user.clone().with("ARGOCD_OPTS", format!("--argocd-context {context}"));
    // Both were saved for other servers, so neither is sent, though this Argo CD would accept one.
    for user in [world.user.clone(), named("lab"), named("old")] {
        let step = token_step(&user).await;
        assert!(step.contains("warning") && !step.contains("the saved login"), "{step}");
    }
    world.client(&world.user.start(&[]).await, Protocol::Grpc).await.list().await.unwrap();
    for user in [world.user.clone(), named("lab")] {
        assert_mentions(&token_step(&user).await, &["user ci, from the saved login lab"]);
    }
    assert!(!token_step(&named("old")).await.contains("the saved login"));
}

#[tokio::test]
async fn what_cannot_be_checked_exits_with_2_and_says_so_in_the_json() {
    let world = world().await;
    let finished = world.user.run(&["doctor", "app", "quick", "--json", "--context", "nope"]).await;
    finished.failed(2, &["no context"]);
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert!(report["findings"] == json!([]) && report["skipped"][0]["check"] == "all", "{report}");
}
