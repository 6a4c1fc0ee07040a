//! Kubernetes credentials are renewed, for the same identity only.

use std::{os::unix::fs::PermissionsExt, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::world;
use crate::support::{Protocol, World, assert_mentions, eventually};

/// A plugin that notes each run, then runs `script`, then prints the file `issued`.
fn use_plugin(world: &World, script: &str) {
    let path = world.user.write(".kube/plugin", format!("#!/bin/sh\necho run >> runs\n{script}\ncat issued\n"));
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o700)).unwrap();
    world.log_in_as(&json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin" } }));
}

/// Makes `secret` the only one that the cluster accepts, and has the plugin hand out `status`.
fn issue(world: &World, secret: &str, user: &str, status: &Value) {
    world.cluster().state().users = [(secret.into(), user.into())].into();
    world.user.write("issued", json!({ "kind": "ExecCredential", "status": status }).to_string());
}

fn issue_certificate(world: &World, lifetime: Duration) -> Timestamp {
    let ((certificate, key), expiry) = (world.cluster().authority.issue(), Timestamp::now() + lifetime);
    let status = json!({ "clientCertificateData": certificate.pem(), "clientKeyData": key.serialize_pem(), "expirationTimestamp": expiry });
    issue(world, &STANDARD.encode(certificate.der()), "ci-deployer", &status);
    expiry
}

#[tokio::test]
async fn an_expired_certificate_is_renewed_and_a_failed_renewal_never_goes_anonymous() {
    let world = world().await;
    use_plugin(&world, "[ ! -e broken ] || { echo 'the vault is sealed' >&2; exit 1; }");
    let expiry = issue_certificate(&world, Duration::from_secs(3));
    let daemon = world.user.start(&["--hold", "2s"]).await;
    eventually("the certificate has expired", async || Timestamp::now() > expiry).await;

    world.user.write("broken", "");
    world.link.cut();
    daemon.until("it says why", |status| status["fault"]["kind"] == "credentials").await;
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    assert_mentions(&client.list().await.unwrap_err().message, &["the vault is sealed", "no restart"]);

    issue_certificate(&world, Duration::from_secs(3600));
    std::fs::remove_file(world.user.path("broken")).unwrap();
    eventually("calls succeed again", async || client.list().await.is_ok()).await;
    assert!(world.cluster().state().requests.iter().all(|request| request.starts_with("ci-deployer ")));
}

#[tokio::test]
async fn a_plugin_that_waits_for_a_person_runs_alone_and_shows_its_hint() {
    let world = world().await;
    use_plugin(
        &world,
        "[ ! -e expired ] || { echo 'Open https://login.test' >&2; until [ -e marker ]; do sleep 0.05; done; }",
    );
    issue(&world, "first", "developer", &json!({ "token": "first" }));
    let daemon = world.user.start(&[]).await;
    assert_eq!(world.user.read("runs"), "run\n");

    world.user.write("expired", "");
    issue(&world, "second", "developer", &json!({ "token": "second" }));
    world.link.cut();
    let mut client = world.client(&daemon, Protocol::Rest).await;
    let call = tokio::spawn(async move { client.list().await });
    daemon
        .until("the hint shows", |status| status["hint"] == "Open https://login.test" && status["held_calls"] == 1)
        .await;
    world.user.write("marker", "");
    call.await.unwrap().unwrap();
    assert_eq!(world.user.read("runs"), "run\nrun\n");
}

#[tokio::test]
async fn a_plugin_that_never_finishes_is_ended_and_runs_again_only_for_a_call() {
    let world = world().await;
    use_plugin(&world, "[ -e marker ] || exec sleep 600");
    issue(&world, "token", "developer", &json!({ "token": "token" }));
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.01").launch(&["--log-level", "debug"]).await;
    eventually("it has given up several attempts", async || daemon.log().matches("did not finish within").count() > 2)
        .await;
    assert_eq!(world.user.read("runs"), "run\n");
    world.user.write("marker", "");
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    eventually("calls succeed", async || client.list().await.is_ok()).await;
}

#[tokio::test]
async fn a_new_login_in_the_file_is_taken_only_for_the_same_identity() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    world.cluster().state().users =
        [("of-admin".into(), "admin".into()), ("renewed".into(), "developer".into())].into();
    world.log_in_as(&json!({ "token": "of-admin" }));
    world.link.cut();
    let status = daemon.until("it objects", |status| status["fault"]["kind"] == "wrong-cluster").await;
    assert_mentions(&status["fault"].to_string(), &["now belong to admin", "developer"]);
    assert!(
        !world
            .cluster()
            .state()
            .requests
            .iter()
            .any(|request| request.starts_with("admin") && request.contains("pods"))
    );

    world.log_in_as(&json!({ "token": "renewed" }));
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    eventually("calls succeed again", async || client.list().await.is_ok()).await;
}

#[tokio::test]
async fn refused_credentials_or_a_missing_plugin_stop_it_at_start() {
    let world = world().await;
    world.log_in_as(&json!({ "token": "expired" }));
    world
        .user
        .run(&["run", "--listen", "127.0.0.1:0"])
        .await
        .failed(1, &["rejects the credentials of user developer", "log in"]);
    world.log_in_as(&json!({ "exec": { "command": "absent-plugin", "installHint": "brew install it" } }));
    world.user.run(&["run", "--listen", "127.0.0.1:0"]).await.failed(2, &["absent-plugin", "brew install it"]);
}
