//! What format version 1 stored still works. `tests/fixtures/v1/README.md` says how it was made.

use std::{fs, path::Path, process::Stdio};

use serde_json::Value;

use super::world;
use crate::support::{Client, Protocol, World};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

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
    let saved = fs::read_dir(format!("{FIXTURES}/state/logins")).unwrap().next().unwrap().unwrap().path();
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
    let config = stored(&world, "state/logins/785266550649e7b4/config");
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
    let world = world().await;
    world.user.write(".local/state/argotether/localhost.pem", stored(&world, "state/localhost.pem"));
    let daemon = world.user.start(&[]).await;
    let served = world.user.shell(&format!("openssl s_client -connect {} | openssl x509", daemon.address)).await.ok();
    assert_eq!(served.trim(), stored(&world, "state/localhost.crt").trim());
}

#[tokio::test]
async fn a_service_file_still_starts_the_targets_of_its_config_file() {
    let world = world().await;
    world.user.write(".kube/config", world.user.read(".kube/config").replace(r#""simulated""#, r#""p""#));
    let config = stored(&world, "config.toml").replace(":8080", ":0").replace(":8079", ":0");
    world.user.write(".config/argotether/config.toml", config);
    world.user.shell(r#"mkdir bin; ln -s "$ARGOTETHER" bin/argotether"#).await.ok();

    let unit = stored(&world, "argotether.service");
    let systemd = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap().to_owned();
    let plist = stored(&world, "argotether.plist");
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
