//! Lent access, its local guard, and whose token goes where.

use std::os::unix::fs::PermissionsExt;

use argotether_sim::argocd::TOKEN;
use http::Request;
use serde_json::json;

use super::world;
use crate::support::{Client, Failure, Protocol, assert_mentions};

#[tokio::test]
async fn only_the_local_token_or_a_one_time_link_borrows_the_daemons_access() {
    let world = world().await;
    world.user.write("token", format!("\u{feff}{TOKEN}\r\n"));
    let daemon = world.user.start(&["--token-file", "token", "--local-token-file", "local"]).await;
    let local = world.user.read("local");
    assert_eq!(world.user.path("local").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_mentions(
        &world.user.run(&["env"]).await.ok(),
        &[&format!("export ARGOCD_AUTH_TOKEN='{local}'"), &daemon.address],
    );
    for protocol in Protocol::ALL {
        let refusal = world.client(&daemon, protocol).await.list().await.unwrap_err();
        assert_eq!(refusal.code, Failure::UNAUTHENTICATED);
        assert_mentions(
            &refusal.message,
            &[if protocol == Protocol::Browser { "argotether open" } else { "argotether env" }],
        );
        Client::connect(&daemon.address, protocol, true, &local).await.list().await.unwrap();
    }

    let link = world.user.run(&["open", "--print", "--by-address"]).await.ok();
    let (path, mut browser) = (
        link.trim().split_once(&daemon.address).unwrap().1,
        Client::connect(&daemon.address, Protocol::Browser, true, "").await,
    );
    let welcome = browser.fetch(Request::get(path)).await;
    let cookie = welcome.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    assert!(!cookie.contains(&local) && !cookie.contains(TOKEN));
    assert_eq!(
        browser.fetch(Request::get("/api/v1/applications").header("cookie", format!("a=b; {cookie}"))).await.status(),
        200
    );
    assert_eq!(browser.fetch(Request::get(path)).await.status(), 401);
}

#[tokio::test]
async fn a_token_that_argocd_refuses_shows_in_status_until_its_file_is_mended() {
    let world = world().await;
    world.user.write("token", "expired");
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.1").launch(&["--token-file", "token"]).await;
    assert_eq!(daemon.until("it says why", |status| status["fault"]["kind"] == "rejected").await["ready"], false);
    world.user.write("token", TOKEN);
    daemon.until("it is ready", |status| status["ready"] == true).await;
}

#[tokio::test]
async fn a_token_command_that_fails_shows_in_status_without_its_output_until_it_works() {
    let world = world().await;
    let flags = ["--token-command", "cat printed", "--local-token-file", "local"];
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.1").launch(&flags).await;
    let says = async |words: &str| {
        daemon.until(words, |status| status["fault"]["cause"].as_str().is_some_and(|it| it.contains(words))).await
    };
    says("--token-command failed").await;
    world.user.write("printed", "Bearer secret");
    assert!(!says("printed no token").await.to_string().contains("secret") && !daemon.log().contains("secret"));
    world.user.write("printed", format!("\u{feff}{TOKEN}\r\n"));
    daemon.until("it is ready", |status| status["ready"] == true).await;
    Client::connect(&daemon.address, Protocol::Grpc, true, &world.user.read("local")).await.list().await.unwrap();
    world.user.run(&["login"]).await.failed(2, &["needs no login"]);
}

#[tokio::test]
async fn settings_that_contradict_each_other_are_refused() {
    let world = world().await;
    for (flags, mention) in [
        (&["--core", "--initial-admin"][..], "--core and --initial-admin"),
        (&["--username", "ci"], "no password"),
        (&["--token-secret", "no-key"], "NAME/KEY"),
        (&["--token-file", "absent"], "absent"),
        (&["--lazy"], "--kubeconfig or --context"),
    ] {
        world.user.run(&[&["run"], flags].concat()).await.failed(2, &[mention]);
    }
}

#[tokio::test]
async fn a_lazy_target_is_pinned_at_the_first_call_and_not_before() {
    let world = world().await;
    let daemon = world.user.launch(&["--lazy", "--kubeconfig", "later"]).await;
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    assert_mentions(&client.list().await.unwrap_err().message, &["later", "No such file"]);
    assert_eq!(world.link.connections_opened(), 0);
    world.user.write("later", world.user.read(".kube/config"));
    client.list().await.unwrap();
}

#[tokio::test]
async fn a_saved_token_goes_only_to_the_target_that_accepted_it() {
    let (world, other) = (world().await, world().await);
    let saved = json!({
        "current-context": "localhost:8080",
        "contexts": [{ "name": "localhost:8080", "server": "localhost:8080", "user": "me" }],
        "servers": [{ "server": "localhost:8080", "core": true }],
        "users": [{ "name": "me", "auth-token": TOKEN, "refresh-token": "for-sso" }],
    });
    world.user.write(".config/argocd/config", saved.to_string());
    world.user.write("other", other.user.read(".kube/config"));
    let config_for = async |kubeconfig| {
        world
            .user
            .run(&["exec", "--kubeconfig", kubeconfig, "--", "sh", "-c", r#"cat "$ARGOCD_CONFIG_DIR/config""#])
            .await
            .ok()
    };
    assert!(!config_for(".kube/config").await.contains(TOKEN));
    world.client(&world.user.start(&[]).await, Protocol::Grpc).await.list().await.unwrap();
    let ours = config_for(".kube/config").await;
    // The refresh token stays with the CLI, since whoever spent a copy would end both logins.
    assert!(ours.contains(TOKEN) && !ours.contains("for-sso") && !ours.contains("core"), "{ours}");
    assert!(!config_for("other").await.contains(TOKEN));

    // An Argo CD with anonymous access refuses no token, which does not make this one its own.
    other.cluster().apps.accounts().allows_anonymous = true;
    other.cluster().apps.accounts().revoked.insert(TOKEN.into());
    world.client(&world.user.start(&["--kubeconfig", "other"]).await, Protocol::Grpc).await.list().await.unwrap();
    assert!(!config_for("other").await.contains(TOKEN));
}
