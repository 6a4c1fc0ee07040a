//! Kubernetes credentials are renewed, for the same identity only.

use std::{os::unix::fs::PermissionsExt, time::Duration};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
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

fn runs(world: &World) -> u64 {
    world.user.read("runs").lines().count() as u64
}

#[tokio::test]
async fn a_plugin_that_fails_without_the_network_is_an_outage_that_ends_unprompted() {
    let world = world().await;
    use_plugin(&world, "[ ! -e offline ] || { echo 'no such host' >&2; exit 1; }");
    let expiry = Timestamp::now() + Duration::from_secs(2);
    issue(&world, "token", "developer", &json!({ "token": "token", "expirationTimestamp": expiry }));
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.02").start(&[]).await;
    world.user.write("offline", "");
    world.link.set(|link| link.refuses = true);
    world.link.cut();
    eventually("the plugin has used up its runs", async || runs(&world) > 6).await;
    let fault = daemon.status().await["fault"].clone();
    assert!(fault["kind"] == "unreachable" && fault.to_string().contains("no such host"), "{fault}");
    std::fs::remove_file(world.user.path("offline")).unwrap();
    world.link.set(|link| link.refuses = false);
    daemon.until("it serves again, with no call to prompt it", |status| status["ready"] == true).await;
}

#[tokio::test]
async fn a_plugin_whose_tokens_are_refused_keeps_its_gap_however_many_calls_wait() {
    let world = world().await;
    use_plugin(&world, "");
    issue(&world, "token", "developer", &json!({ "token": "token" }));
    let began = tokio::time::Instant::now();
    let daemon = world.user.start(&[]).await;
    world.cluster().state().users.clear();
    world.link.cut();
    let mut client = world.client(&daemon, Protocol::Rest).await;
    eventually("it has run a few times", async || client.list().await.is_err() && runs(&world) > 3).await;
    assert!(runs(&world) <= 1 + began.elapsed().as_secs() / 3);
}

#[tokio::test]
async fn wait_runs_a_plugin_again_that_had_been_given_up() {
    let world = world().await;
    use_plugin(&world, "[ -e mended ] || exit 1");
    issue(&world, "token", "developer", &json!({ "token": "token" }));
    let _daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.01").launch(&[]).await;
    eventually("it has given up", async || runs(&world) == 6).await;
    world.user.write("mended", "");
    world.user.run(&["wait"]).await.ok();
}

#[tokio::test]
async fn detach_and_exec_show_a_device_code_while_the_plugin_waits() {
    for command in
        ["run --detach --listen 127.0.0.1:0 --hold 1s --log-level error", "exec --hold 1s --log-level error -- true"]
    {
        let world = world().await;
        use_plugin(&world, "printf 'Enter the code WXYZ' >&2; until grep -q WXYZ shown; do sleep 0.05; done");
        issue(&world, "token", "developer", &json!({ "token": "token" }));
        world.user.shell(&format!(r#""$ARGOTETHER" {command} 2>shown; "$ARGOTETHER" stop || true"#)).await.ok();
    }
}

#[tokio::test]
async fn daemons_that_share_an_oidc_login_spend_its_refresh_token_once() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let world = world().await;
    let fresh = format!("a.{}.c", URL_SAFE_NO_PAD.encode(r#"{"exp": 4102444800}"#));
    world.cluster().state().users = [(fresh.clone(), "developer".into())].into();
    let issuer = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", issuer.local_addr().unwrap());
    let reply = json!({ "token_endpoint": url, "id_token": fresh, "refresh_token": "second" }).to_string();
    // It answers one discovery and one refresh, and is then gone.
    tokio::spawn(async move {
        for _ in 0..2 {
            let (mut client, _) = issuer.accept().await.unwrap();
            client.read_u8().await.unwrap();
            let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{reply}", reply.len());
            client.write_all(response.as_bytes()).await.unwrap();
            let _ = client.read_to_end(&mut Vec::new()).await;
        }
    });
    let config = json!({ "idp-issuer-url": url, "client-id": "cli", "refresh-token": "first" });
    world.log_in_as(&json!({ "auth-provider": { "name": "oidc", "config": config } }));
    let daemons = futures_util::future::join_all((0..4).map(|_| world.user.start(&[]))).await;
    for daemon in daemons {
        assert_eq!(daemon.status().await["last_fault"], Value::Null);
    }
    assert_mentions(&world.user.read(".kube/config"), &["refresh-token: second"]);
}
