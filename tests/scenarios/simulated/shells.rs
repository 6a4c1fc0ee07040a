//! Which target a shell is on, and what it holds of others.

use argotether_sim::argocd::TOKEN;
use serde_json::json;

use super::fleet::{start, target, three_clusters};
use crate::support::{Client, Protocol, assert_mentions};

#[tokio::test]
async fn commands_follow_the_shells_target_and_a_failed_env_leads_nowhere() {
    let (_worlds, user) = three_clusters("default-target = \"dev\"").await;
    let (_daemon, _clients) = start(&user).await;
    let user = user.clone().with("ARGOTETHER_CONFIG", "argotether.toml");
    assert_mentions(&user.run(&["open", "--print"]).await.ok(), &["https://dev.localhost:"]);
    let on_prod = r#"eval "$("$ARGOTETHER" env --target prod)""#;
    let script = format!(
        r#"{on_prod}; "$ARGOTETHER" open --print; "$ARGOTETHER" exec -- "$ARGOTETHER" wait --target prod; "$ARGOTETHER" status"#
    );
    assert_mentions(&user.shell(&script).await.ok(), &["https://prod.localhost:", "dev*", "staging"]);

    let nested =
        ["exec", "--target", "prod", "--", "sh", "-c", r#""$ARGOTETHER" exec -- "$ARGOTETHER" wait --target prod"#];
    user.run(&nested).await.ok();
    let elsewhere = user.clone().with("ARGOTETHER_SHELL_TARGET", "default@localhost:1");
    elsewhere.run(&["open", "--print"]).await.failed(3, &["default on localhost:1, is not running"]);
    elsewhere.run(&["exec", "--", "true"]).await.failed(125, &["there are 3 targets"]);

    let piped =
        r#""$ARGOTETHER" exec --config <(cat argotether.toml) -- "$ARGOTETHER" wait --target dev --timeout 30s"#;
    user.shell(piped).await.ok();

    for mistake in ["--target prdo", "prod"] {
        let script = format!(
            r#"{on_prod}; eval "$("$ARGOTETHER" env {mistake})" || echo "failed on $ARGOCD_SERVER"
            "$ARGOTETHER" exec -- true || echo "exec $?"; "$ARGOTETHER" open --print"#
        );
        let finished = user.shell(&script).await;
        assert_eq!(finished.stdout, "failed on argotether-env-failed.invalid:443\nexec 125\n");
        finished.failed(2, &["this shell leads to no Argo CD", "this shell has no target"]);
    }
    // A shell that had no target keeps whatever it had.
    assert_eq!(user.run(&["env", "--target", "prdo"]).await.stdout, "false\n");
}

#[tokio::test]
async fn a_login_made_before_a_target_was_found_goes_to_no_other_and_is_not_lost() {
    let (worlds, user) = three_clusters("").await;
    for world in &worlds {
        world.link.set(|link| link.refuses = true);
    }
    let _daemon = user.launch(&["--config", "argotether.toml"]).await;
    let inside = async |name, script| user.run(&["env", "--target", name, "--", "sh", "-c", script]).await.ok();
    let folder = r#"printf %s "$ARGOCD_CONFIG_DIR""#;
    crate::support::eventually("all listen", async || target(&user, "prod").await["listen"].is_string()).await;
    let (for_dev, for_prod) = (inside("dev", folder).await, inside("prod", folder).await);
    assert_ne!(for_dev, for_prod);

    for world in &worlds {
        world.link.set(|link| link.refuses = false);
    }
    user.run(&["wait"]).await.ok();
    let saved = json!({
        "current-context": "a",
        "contexts": [{ "name": "a", "server": "a", "user": "a" }],
        "users": [{ "name": "a", "auth-token": TOKEN }],
    });
    std::fs::write(format!("{for_dev}/config"), saved.to_string()).unwrap();
    let address = target(&user, "dev").await["listen"].as_str().unwrap().to_owned();
    Client::connect(&address, Protocol::Grpc, true, TOKEN).await.list().await.unwrap();
    let config = r#"cat "$ARGOCD_CONFIG_DIR/config""#;
    assert!(inside("dev", config).await.contains(TOKEN) && !inside("prod", config).await.contains(TOKEN));
}
