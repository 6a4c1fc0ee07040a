//! The right Service and the right pod, or a clear stop.

use argotether_sim::kubernetes::{TOKEN, server_service, service};
use serde_json::json;

use super::{world, world_without_pods};
use crate::support::{Protocol, assert_mentions};

const RUN: [&str; 3] = ["run", "--listen", "127.0.0.1:0"];

#[tokio::test]
async fn a_renamed_server_with_a_named_port_is_found_and_its_metrics_twin_is_not() {
    let world = world_without_pods().await;
    world.cluster().state().services = vec![
        service(
            "argocd",
            "delivery-argo-cd-server-metrics",
            "delivery",
            &json!([{ "name": "http-metrics", "port": 8083 }]),
        ),
        service(
            "argocd",
            "delivery-argo-cd-server",
            "delivery",
            &json!([{ "name": "http", "port": 80, "targetPort": "server" }]),
        ),
    ];
    world.cluster().add_pod(|pod| pod.app_label = "delivery".into());
    for arguments in [&[][..], &["--service", "svc/delivery-argo-cd-server"]] {
        assert_eq!(world.user.start(arguments).await.status().await["service"], "delivery-argo-cd-server");
    }
}

#[tokio::test]
async fn the_contexts_namespace_comes_first_then_argocd_then_the_only_one() {
    let world = world().await;
    let mut config = world.kubeconfig(&json!({ "token": TOKEN }));
    config["contexts"][0]["context"]["namespace"] = "team".into();
    world.user.write(".kube/config", config.to_string());
    for namespaces in [&["team", "argocd", "gitops"][..], &["argocd", "gitops"], &["gitops"]] {
        world.cluster().state().services =
            namespaces.iter().map(|namespace| server_service(namespace, "my-server")).collect();
        let found = world.user.launch(&[]).await.until("it has chosen", |status| status["namespace"].is_string()).await;
        assert_eq!(found["namespace"], namespaces[0]);
    }
}

#[tokio::test]
async fn what_is_named_never_falls_through_and_several_are_listed() {
    let world = world().await;
    world
        .user
        .run(&[&RUN[..], &["-n", "team"]].concat())
        .await
        .failed(1, &["no argocd-server Service in namespace team"]);
    world
        .user
        .run(&[&RUN[..], &["-n", "argocd", "--service", "argo-server"]].concat())
        .await
        .failed(1, &["no Service argo-server", "nearest there: argocd-server"]);
    world.user.run(&[&RUN[..], &["-n", ""]].concat()).await.failed(2, &["--namespace"]);
    world.cluster().state().services = vec![server_service("a", "one-server"), server_service("b", "two-server")];
    world.user.run(&RUN).await.failed(1, &["-n a --service one-server", "-n b --service two-server"]);
    assert_eq!(world.cluster().state().tunnels, 0);
}

#[tokio::test]
async fn a_denied_call_names_its_verb_and_resource() {
    let world = world().await;
    world.cluster().state().denied = vec!["list services", "get services"];
    world
        .user
        .run(&[&RUN[..], &["-n", "argocd"]].concat())
        .await
        .failed(1, &["developer may not list services in namespace argocd"]);
    for (denied, named) in [
        (vec!["list pods"], "list pods"),
        (vec!["get pods/portforward", "create pods/portforward"], "create pods/portforward"),
    ] {
        world.cluster().state().denied = denied;
        let daemon = world.user.launch(&[]).await;
        let failure = world.client(&daemon, Protocol::Grpc).await.list().await.unwrap_err();
        assert_mentions(&failure.message, &[&format!("may not {named} in namespace argocd"), "Role"]);
        assert_eq!(daemon.status().await["ready"], false);
    }
}

#[tokio::test]
async fn a_role_written_for_kubectl_is_enough() {
    let world = world().await;
    world.cluster().state().denied =
        vec!["list services everywhere", "list services", "get namespaces", "watch pods", "get pods/portforward"];
    let daemon = world.user.start(&[]).await;
    assert_eq!(daemon.status().await["transport"], "spdy");
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    world.cluster().roll_out().await;
    client.list().await.unwrap();
    daemon.until_logged(&["may not watch pods", "polled"]).await;
}

#[tokio::test]
async fn a_departing_pod_gets_no_traffic() {
    let world = world_without_pods().await;
    let staying = world.cluster().add_pod(|_| {});
    let departing = world.cluster().add_pod(|pod| pod.is_terminating = true);
    let daemon = world.user.launch(&[]).await;
    world.client(&daemon, Protocol::Rest).await.list().await.unwrap();
    assert_eq!(daemon.status().await["pod"], staying.name);
    assert_eq!(departing.server.connections.load(std::sync::atomic::Ordering::Relaxed), 0);
}

#[tokio::test]
async fn a_call_waits_for_a_pod_that_runs_but_is_not_ready() {
    let world = world_without_pods().await;
    let pod = world.cluster().add_pod(|pod| pod.is_ready = false);
    let impatient = world.user.launch(&["--hold", "1s"]).await;
    assert_mentions(
        &world.client(&impatient, Protocol::GrpcWeb).await.list().await.unwrap_err().message,
        &["is running but not ready", "kubectl"],
    );

    let daemon = world.user.launch(&[]).await;
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    let call = tokio::spawn(async move { client.list().await });
    daemon.until("the call is held", |status| status["held_calls"] == 1 && status["fault"]["kind"] == "no-pod").await;
    world.cluster().change_pod(&pod.name, |pod| pod.is_ready = true);
    call.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_node_that_acknowledges_no_stream_is_passed_over_and_tried_again_later() {
    let world = world_without_pods().await;
    let healthy = world.cluster().add_pod(|_| {});
    let stalled = world.cluster().add_pod(|pod| pod.is_stalled = true);
    let daemon = world.user.launch(&[]).await;
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    client.list().await.unwrap();
    assert_eq!(daemon.status().await["pod"], healthy.name);
    world.cluster().change_pod(&stalled.name, |pod| pod.is_stalled = false);
    world.cluster().delete_pod(&healthy.name).await;
    client.list().await.unwrap();
    assert_eq!(daemon.status().await["pod"], stalled.name);
}
