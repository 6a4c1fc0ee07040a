//! What earlier format versions stored still works. The README of each in `tests/fixtures` says how it was made.

use std::{fs, path::Path, process::Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::world;
use crate::support::{Client, Protocol, World, assert_mentions};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// A stored file, moved to this user's home.
fn stored(world: &World, name: impl AsRef<Path>) -> String {
    let text = fs::read_to_string(Path::new(FIXTURES).join(name)).unwrap();
    text.replace("/home/user/", &world.user.path("").display().to_string())
}

#[tokio::test]
async fn a_saved_login_is_still_handed_to_the_cli() {
    let world = world().await;
    let inside = async |script| world.user.run(&["exec", "--", "sh", "-c", script]).await.ok();
    let folder = inside(r#"printf %s "$ARGOCD_CONFIG_DIR""#).await;
    let saved = fs::read_dir(format!("{FIXTURES}/v1/state/logins")).unwrap().next().unwrap().unwrap().path();
    for name in ["config", "known"] {
        fs::copy(saved.join(name), Path::new(&folder).join(name)).unwrap();
    }
    let token = |config: &str| serde_json::from_str::<Value>(config).unwrap()["users"][0]["auth-token"].clone();
    let before = token(&stored(&world, saved.join("config")));
    assert!(before.is_string());
    // The first run rewrites the file, and the second reads what that left.
    for _ in 0..2 {
        assert_eq!(token(&inside(r#"cat "$ARGOCD_CONFIG_DIR/config""#).await), before);
    }
}

#[tokio::test]
async fn a_refresh_token_in_a_saved_login_stays_there_unless_it_is_a_copy() {
    let world = world().await;
    let inside = async |script| world.user.run(&["exec", "--", "sh", "-c", script]).await.ok();
    let folder = inside(r#"printf %s "$ARGOCD_CONFIG_DIR""#).await;
    let config = stored(&world, "v1/state/logins/785266550649e7b4/config");
    let config = config.replace(r#""auth-token""#, r#""refresh-token": "for-sso", "auth-token""#);
    fs::write(Path::new(&folder).join("config"), &config).unwrap();
    for _ in 0..2 {
        assert!(inside(r#"cat "$ARGOCD_CONFIG_DIR/config""#).await.contains("for-sso"));
    }
    let in_prepared_shell = r#""$ARGOTETHER" exec -- sh -c 'cat "$ARGOCD_CONFIG_DIR/config"'"#;
    assert!(inside(in_prepared_shell).await.contains("for-sso"));
    world.user.write(".config/argocd/config", config);
    let left = inside(r#"cat "$ARGOCD_CONFIG_DIR/config""#).await;
    assert!(left.contains("auth-token") && !left.contains("for-sso"), "{left}");
}

#[tokio::test]
async fn a_certificate_that_users_trust_is_still_served() {
    for version in ["v1", "v2"] {
        serves_its_certificate(version).await;
    }
}

async fn serves_its_certificate(version: &str) {
    let world = world().await;
    let stored = |name| stored(&world, Path::new(version).join(name));
    world.user.write(".local/state/argotether/localhost.pem", stored("state/localhost.pem"));
    let daemon = world.user.start(&[]).await;
    let served = world.user.shell(&format!("openssl s_client -connect {} | openssl x509", daemon.address)).await.ok();
    assert_eq!(served.trim(), stored("state/localhost.crt").trim());
}

#[tokio::test]
async fn a_service_file_still_starts_the_targets_of_its_config_file() {
    for version in ["v1", "v2"] {
        starts_its_service(version).await;
    }
}

async fn starts_its_service(version: &str) {
    let world = world().await;
    let stored = |name| stored(&world, Path::new(version).join(name));
    world.user.write(
        ".kube/config",
        world.user.read(".kube/config").replace(r#""simulated""#, if version == "v1" { r#""p""# } else { r#""lead""# }),
    );
    let config = stored("config.toml").replace(":8080", ":0").replace(":8079", ":0");
    world.user.write(".config/argotether/config.toml", config);
    world.user.shell(r#"mkdir bin; ln -s "$ARGOTETHER" bin/argotether"#).await.ok();

    let unit = stored("argotether.service");
    let systemd = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().to_owned();
    let plist = stored("argotether.plist");
    let arguments = plist.split("<array>").nth(1).unwrap().split("</array>").next().unwrap();
    let launchd = arguments.replace("<string>", "'").replace("</string>", "'").replace('\n', " ");
    for command in [systemd, launchd] {
        let mut service = world.user.program("sh");
        let mut service = service.args(["-c", &format!("exec {command}")]).stderr(Stdio::null()).spawn().unwrap();
        world.user.run(&["wait"]).await.ok();
        let address = world.user.shell(r#"eval "$("$ARGOTETHER" env)"; printf %s "$ARGOCD_SERVER""#).await.ok();
        Client::connect(&address, Protocol::Rest, true, &world.token).await.get("quick").await.unwrap();
        world.user.run(&["stop"]).await.ok();
        assert!(service.wait().await.unwrap().success());
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_daemon_of_another_version_is_shown_and_stopped_but_not_used() {
    let world = world().await;
    let socket = world.user.path("older.sock");
    let listener = tokio::net::UnixListener::bind(&socket).unwrap();
    let daemon = async move {
        let target = json!({ "name": "default", "listen": "localhost:1", "pid": 7, "program": { "version": "0.0.1" } });
        loop {
            let (mut stream, _) = listener.accept().await.unwrap();
            let mut request = Vec::with_capacity(4096);
            stream.read_buf(&mut request).await.unwrap();
            let is_stop = request.starts_with(b"POST /stop/ ");
            let (code, json) = if is_stop {
                (200, json!("stopping"))
            } else if request.starts_with(b"GET /status ") {
                (200, json!({ "ready": true, "targets": [target] }))
            } else {
                (400, json!({ "kind": "config", "cause": "unknown command", "remedy": "none" }))
            };
            stream.write_all(format!("HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{json}").as_bytes()).await.unwrap();
            if is_stop {
                return;
            }
        }
    };
    let user = world.user.clone().with("ARGOTETHER_CONTROL", socket.to_str().unwrap());
    let commands = async {
        assert_mentions(&user.run(&["status"]).await.stdout, &["(process 7) is older than this program"]);
        user.run(&["reload"]).await.failed(1, &["another version", "argotether stop"]);
        user.run(&["env"]).await.failed(1, &["another version", "argotether stop"]);
        user.run(&["stop"]).await.ok();
    };
    tokio::join!(daemon, commands);
}

#[tokio::test]
async fn a_login_of_version_2_is_lent_and_its_folder_is_found_by_the_same_name() {
    let world = world().await;
    world.user.shell(&format!("mkdir -p .local/state; cp -r {FIXTURES}/v2/state .local/state/argotether")).await.ok();
    let daemon = world.user.launch(&["--server", "https://10.96.0.10", "--lazy"]).await;
    assert_eq!(daemon.status().await["saved_login"], true);

    let folder = world.user.run(&["exec", "--", "sh", "-c", r#"printf %s "$ARGOCD_CONFIG_DIR""#]).await.ok();
    let login = stored(&world, "v2/state/logins/7d9534dfdbf256c0/login.json");
    let token = serde_json::from_str::<Value>(&login).unwrap()["token"].as_str().unwrap().to_owned();
    world.cluster().apps.accounts().sessions.push((token, i64::MAX));
    fs::write(Path::new(&folder).join("login.json"), login).unwrap();
    let get = r#"curl -fsk -H "Authorization: Bearer $ARGOCD_AUTH_TOKEN" "https://$ARGOCD_SERVER/api/v1/applications""#;
    assert!(world.user.run(&["exec", "--", "sh", "-c", get]).await.ok().contains("quick"));
}
