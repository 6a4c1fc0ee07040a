//! `init`

use argotether_sim::argocd::TOKEN;
use serde_json::{Value, json};

use super::world;
use crate::support::{Client, Protocol, World, assert_mentions};

const CONFIG: &str = ".config/argotether/config.toml";

/// A kubeconfig with a context of each name, for that world's cluster and with that user.
fn write_contexts(home: &World, contexts: &[(&str, &World, Option<Value>)]) {
    let mut merged = json!({ "current-context": contexts[0].0, "clusters": [], "users": [], "contexts": [] });
    for (name, world, user) in contexts {
        let own: Value = serde_json::from_str(&world.user.read(".kube/config")).unwrap();
        let mut add = |list: &str, entry| merged[list].as_array_mut().unwrap().push(entry);
        add("clusters", json!({ "name": name, "cluster": own["clusters"][0]["cluster"] }));
        add("users", json!({ "name": name, "user": user.as_ref().unwrap_or(&own["users"][0]["user"]) }));
        add("contexts", json!({ "name": name, "context": { "cluster": name, "user": name } }));
    }
    home.user.write("contexts", merged.to_string());
}

#[tokio::test]
async fn it_adds_the_contexts_that_have_argocd_and_starts_no_login() {
    let (home, empty) = (world().await, world().await);
    empty.cluster().state().services.clear();
    let plugin = json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": ["ran"], "interactiveMode": "Never" } });
    let twin = |region| format!("arn:aws:eks:{region}:1:cluster/prod");
    let (west, east) = (twin("eu-west-1"), twin("us-east-1"));
    let mut contexts =
        vec![(&*east, &*home, None), (&west, &home, None), ("bare", &empty, None), ("sso", &home, Some(plugin))];
    write_contexts(&home, &contexts);
    let user = home.user.clone().with("KUBECONFIG", home.user.path("contexts"));
    let first = user.run(&["init"]).await;
    assert_mentions(&first.stderr, &["Added prod-eu-west-1 on localhost:8081", "Left out bare", "Added sso"]);
    assert_mentions(&first.ok(), &["The default target is prod-us-east-1"]);
    assert!(!user.path("ran").exists() && user.read(CONFIG).ends_with("lazy = true\n"));
    assert_mentions(&user.run(&["init"]).await.ok(), &["nothing to add"]);

    let edited = user.read(CONFIG).replace("localhost:8079", "localhost:0") + "# Mine.\nhold = \"9s\"";
    user.write(CONFIG, format!("\u{feff}{}", edited.replace('\n', "\r\n")));
    contexts.extend(["a", "b", "c"].map(|name| (name, &*home, None)));
    write_contexts(&home, &contexts);
    user.run(&["init", "--default", "typo"]).await.failed(2, &["nothing was written"]);
    assert_mentions(&user.run(&["init", "--default", "c"]).await.stderr, &["Added c on localhost:8086"]);
    assert_mentions(&user.read(CONFIG), &["# Mine.\nhold = \"9s\"\n", "default-target = \"c\""]);
    let script = r#""$ARGOTETHER" status --json"#;
    assert_mentions(&user.run(&["exec", "--", "sh", "-c", script]).await.stdout, &[r#""name": "c""#]);
    let daemon = user.start(&["--target", "prod-eu-west-1"]).await;
    Client::connect(&daemon.address, Protocol::Rest, true, TOKEN).await.get("quick").await.unwrap();
}

#[tokio::test]
async fn it_gives_no_new_target_the_secret_of_another() {
    let world = world().await;
    world.user.write(CONFIG, "token-file = \"mine\"\n[targets.old]\ncontext = \"old\"\n");
    let before = world.user.read(CONFIG);
    world.user.run(&["init"]).await.failed(2, &["`token-file` stands above"]);
    assert_eq!(world.user.read(CONFIG), before);
}
