//! One target and one identity, read as kubectl would, with no fallback.

use argotether_sim::kubernetes::TOKEN;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::world;
use crate::support::{Protocol, assert_mentions};

#[tokio::test]
async fn a_broken_kubeconfig_stops_it_and_the_runners_own_cluster_hears_nothing() {
    let world = world().await;
    let runner = world
        .user
        .clone()
        .with("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .with("KUBERNETES_SERVICE_PORT", world.link.address.port().to_string());
    let broken = runner.write("broken.yaml", "users:\n- name: a\n  user: {token: very-secret}\nclusters: [\n");
    for (path, cause) in
        [(runner.path(".kube"), "directory"), (runner.path("absent"), "No such file"), (broken, "line ")]
    {
        let finished = runner.clone().with("KUBECONFIG", &path).run(&["run"]).await;
        finished.failed(2, &[path.to_str().unwrap(), "KUBECONFIG", cause]);
        assert!(!finished.stderr.contains("very-secret"));
    }
    assert_eq!(world.link.connections_opened(), 0);
    runner.with("KUBECONFIG", "absent").start(&["--kubeconfig", "~/.kube/config"]).await;
}

#[tokio::test]
async fn a_half_empty_kubeconfig_is_named_with_its_field() {
    let world = world().await;
    for (pointer, value, mentions) in [
        ("/current-context", json!(""), &["current-context is not set", "simulated"][..]),
        ("/contexts/0/context/cluster", json!("gone"), &["contexts[simulated].context.cluster", "gone"]),
        ("/contexts/0/context/user", json!("gone"), &["contexts[simulated].context.user", "gone"]),
        ("/clusters/0/cluster/server", json!(""), &["clusters[simulated].cluster.server"]),
        ("/clusters/0/cluster/certificate-authority-data", json!("%"), &["certificate-authority-data is not base64"]),
        ("/users/0/user", json!({}), &["users[developer].user.token"]),
        ("/users/0/user", json!({ "tokenFile": "absent" }), &["users[developer].user.tokenFile", ".kube/absent"]),
        ("/users/0/user", json!({ "client-certificate-data": "YQ==" }), &["users[developer].user.client-key"]),
    ] {
        let mut config = world.kubeconfig(&json!({ "token": TOKEN }));
        *config.pointer_mut(pointer).unwrap() = value;
        world.user.write(".kube/config", config.to_string());
        world.user.run(&["run"]).await.failed(2, &[&[".kube/config"], mentions].concat());
    }
    assert_eq!(world.link.connections_opened(), 0);
}

#[tokio::test]
async fn an_unknown_context_lists_the_near_ones() {
    world()
        .await
        .user
        .run(&["run", "--context", "simulatde"])
        .await
        .failed(2, &["\"simulatde\"", "such as: simulated"]);
}

#[tokio::test]
async fn files_merge_as_in_kubectl_however_they_were_saved() {
    let world = world().await;
    let whole = world.kubeconfig(&json!({ "token": "loses to the first file" }));
    world.user.write("team/token", format!("\u{feff}{TOKEN}\r\n"));
    let first = world
        .user
        .write("team/users.yaml", "\u{feff}users:\r\n- name: developer\r\n  user:\r\n    tokenFile: token\r\n");
    let second = world.user.write("rest.json", whole.to_string());
    let daemon = world
        .user
        .clone()
        .with("KUBECONFIG", format!("{}::absent:{}", first.display(), second.display()))
        .start(&[])
        .await;
    let server = format!("server https://{}", world.link.address);
    daemon
        .until_logged(&[
            "context simulated",
            &server,
            "user developer, identity developer",
            "absent, named by KUBECONFIG",
        ])
        .await;
}

#[tokio::test]
async fn a_context_chosen_later_is_not_followed() {
    let (world, other) = (world().await, world().await);
    let daemon = world.user.start(&[]).await;
    world.user.write(".kube/config", other.kubeconfig(&json!({ "token": "for the other cluster" })).to_string());
    world.link.cut();
    world.client(&daemon, Protocol::Grpc).await.list().await.unwrap();
    assert_eq!(other.link.connections_opened(), 0);
}

#[tokio::test]
async fn a_reload_keeps_the_context_that_was_pinned() {
    let world = world().await;
    world.user.write("settings.toml", "listen = \"127.0.0.1:0\"");
    let _daemon = world.user.start(&["--config", "settings.toml"]).await;
    let mut config = world.kubeconfig(&json!({ "token": TOKEN }));
    config["contexts"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "name": "later", "context": { "cluster": "simulated", "user": "developer" } }));
    config["current-context"] = "later".into();
    world.user.write(".kube/config", config.to_string());
    let reconnecting = "listen = \"127.0.0.1:0\"\ntransport = \"spdy\"";
    let moved = "listen = \"localhost:0\"";
    let held = format!("{moved}\nhold = \"5s\"");
    for (settings, outcome) in
        [(reconnecting, "1 changed in place"), (moved, "1 started"), (&held, "1 changed in place")]
    {
        world.user.write("settings.toml", settings);
        assert_mentions(&world.user.run(&["reload"]).await.ok(), &[outcome]);
        world.user.run(&["wait"]).await.ok();
        assert_mentions(&world.user.run(&["status", "--json"]).await.stdout, &[r#""context": "simulated""#]);
    }
}

#[tokio::test]
async fn another_cluster_at_the_same_address_gets_no_calls() {
    for skips_verification in [false, true] {
        let (world, other) = (world().await, world().await);
        let mut config = world.kubeconfig(&json!({ "token": TOKEN }));
        if skips_verification {
            config["clusters"][0]["cluster"] =
                json!({ "server": format!("https://{}", world.link.address), "insecure-skip-tls-verify": true });
        }
        world.user.write(".kube/config", config.to_string());
        let daemon = world.user.start(&["--hold", "1s"]).await;
        world.link.set(|link| link.server = Some(other.cluster().address));
        world.link.cut();
        daemon.until("it objects", |status| status["fault"]["kind"] == "wrong-cluster").await;
        assert_mentions(
            &world.client(&daemon, Protocol::Rest).await.list().await.unwrap_err().message,
            &["cluster", "restart argotether"],
        );
        assert_eq!(other.cluster().state().tunnels, 0);
    }
}

#[tokio::test]
async fn a_proxy_is_used_whether_the_file_or_a_variable_names_it() {
    let world = world().await;
    let (proxy, server) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.link.address);
    let url = format!("http://me:secret@{}", proxy.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = proxy.accept().await {
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await.unwrap() > 2 {}
                assert_mentions(&head, &["CONNECT cluster.test:6443 ", "Basic bWU6c2VjcmV0"]);
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                let _ =
                    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await.unwrap()).await;
            });
        }
    });
    for (in_file, variable) in [(Value::from(url.clone()), ""), (Value::Null, url.as_str())] {
        let mut config = world.kubeconfig(&json!({ "token": TOKEN }));
        config["clusters"][0]["cluster"]["server"] = "https://cluster.test:6443".into();
        config["clusters"][0]["cluster"]["proxy-url"] = in_file;
        world.user.write(".kube/config", config.to_string());
        let daemon = world.user.clone().with("HTTPS_PROXY", variable).with("NO_PROXY", "other.test").start(&[]).await;
        world.client(&daemon, Protocol::Grpc).await.list().await.unwrap();
    }
}

#[tokio::test]
async fn started_offline_it_keeps_trying() {
    let world = world().await;
    world.link.set(|link| link.refuses = true);
    let daemon = world.user.launch(&[]).await;
    daemon.until("it says why", |status| status["fault"]["kind"] == "unreachable").await;
    world.user.run(&["status"]).await.failed(1, &[]);
    world.link.set(|link| link.refuses = false);
    world.client(&daemon, Protocol::Rest).await.list().await.unwrap();
    assert_mentions(&world.user.run(&["status"]).await.ok(), &["ready", "argocd-server-1"]);
}
