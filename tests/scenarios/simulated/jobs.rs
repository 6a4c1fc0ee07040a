//! CI jobs that share a host, and the record of what they wrote.

use argotether_sim::messages::App;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::Request;
use serde_json::Value;

use super::{lifecycle::admin_address, world};
use crate::support::{Client, Protocol, User, assert_mentions};

#[tokio::test]
async fn two_jobs_on_one_host_never_meet() {
    let world = world().await;
    // Whoever has it, the default port is taken.
    let _taken = tokio::net::TcpListener::bind("127.0.0.1:8080").await;
    let job = |runner: &str| {
        world.user.clone().with("GITHUB_RUN_ID", "1").with("GITHUB_JOB", "ship").with("RUNNER_NAME", runner)
    };
    let (first, second) = (job("one"), job("two"));
    let server = async |user: &User| user.run(&["env", "--", "printenv", "ARGOCD_SERVER"]).await;
    world.user.run(&["run", "--detach"]).await.failed(2, &["8080"]);
    first.clone().with("ARGOCD_SERVER", "localhost:8080").run(&["run", "--detach"]).await.failed(2, &["8080"]);
    first.run(&["run", "--detach"]).await.failed(0, &["localhost:8080 is taken"]);
    second.run(&["stop"]).await.failed(3, &["no daemon"]);
    second.run(&["run", "--detach"]).await.ok();
    second.run(&["run", "--detach"]).await.failed(2, &["already has a daemon"]);
    let address = server(&first).await.ok();
    assert_ne!(address, server(&second).await.ok());
    second.run(&["stop"]).await.ok();
    assert_eq!(address, server(&first).await.ok());
    first.run(&["stop"]).await.ok();
}

#[tokio::test]
async fn each_write_is_logged_counted_and_shown_without_its_values() {
    let world = world().await;
    let daemon = world.user.start(&["--admin", "127.0.0.1:0", "--log-level", "debug"]).await;
    for protocol in [Protocol::Grpc, Protocol::Rest] {
        let mut client = world.client(&daemon, protocol).await;
        client
            .create(App::new(&format!("{protocol:?}").to_lowercase(), "https://me:hunter2@git.test/private"))
            .await
            .unwrap();
        client.sync("quick", "a private note").await.unwrap();
        client.get("absent").await.unwrap_err();
    }
    let forged = format!("e30.{}.x", URL_SAFE_NO_PAD.encode(r#"{"iss":"argocd","sub":"mallory:apiKey"}"#));
    Client::connect(&daemon.address, Protocol::Grpc, true, &forged).await.delete("quick").await.unwrap_err();
    drop(tokio::net::TcpStream::connect(&daemon.address).await);
    daemon
        .until_logged(&[
            r#"call="ApplicationService/Create" object="grpc" outcome="done" held_ms=0"#,
            r#"call="POST /api/v1/applications" object="rest" outcome="done""#,
            r#"call="ApplicationService/Sync" object="quick" outcome="accepted""#,
            r#"call="POST /api/v1/applications/*/sync" object="quick" outcome="accepted""#,
            r#"account="unknown" call="ApplicationService/Delete" object="quick" outcome="failed (Unauthenticated)""#,
        ])
        .await;

    let admin = async |path| {
        let response =
            Client::connect(&admin_address(&daemon), Protocol::Rest, false, "").await.fetch(Request::get(path)).await;
        String::from_utf8_lossy(response.body()).into_owned()
    };
    let (metrics, page) = (admin("/metrics").await, admin("/status.json").await);
    assert_mentions(
        &metrics,
        &[
            r#"argotether_calls_total{target="default",kind="write",result="ok"} 2"#,
            r#"argotether_calls_total{target="default",kind="read",result="error"} 2"#,
            r#"argotether_call_duration_seconds_count{target="default",kind="sync"} 2"#,
            r#"argotether_queue_wait_seconds_count{target="default"} 2"#,
            r#"argotether_sync_results_total{target="default",result="failed"} 0"#,
        ],
    );
    assert!(!metrics.contains(r#"result="succeeded"} 0"#), "{metrics}");
    assert_eq!(serde_json::from_str::<Value>(&page).unwrap()[0]["history"]["writes"].as_array().unwrap().len(), 5);
    for secret in ["hunter2", "private", "mallory", &world.token, "error:", "connection ended"] {
        assert!(!(daemon.log() + &page).contains(secret), "{secret} is in {}", daemon.log());
    }
}
