//! Links that are bad but alive, and an API server that spreads its load with GOAWAY.

use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use serde_json::json;

use crate::{
    real::{core::core_install, lab},
    simulated::gateways::reconnects_at_a_round_trip_of,
    support::{Client, Protocol},
};

#[tokio::test]
#[ignore = "takes minutes"]
async fn six_megabytes_at_256_kilobits() {
    let world = lab().await;
    for number in 0..6 {
        let mut spec = json!(world.app("large").spec);
        spec["info"] = json!([{ "name": "filler", "value": argotether_sim::estate::noise(1 << 20, number) }]);
        let metadata = json!({ "name": format!("large-{number}"), "labels": { "test": "true" } });
        let manifest =
            json!({ "apiVersion": "argoproj.io/v1alpha1", "kind": "Application", "metadata": metadata, "spec": spec });
        world.user.write("large.json", manifest.to_string());
        world.user.shell("kubectl create --validate=false -f large.json").await.ok();
    }
    let daemon = world.user.start(&[]).await;
    for (large, small) in [(Protocol::Rest, Protocol::Grpc), (Protocol::Grpc, Protocol::Rest)] {
        world.link.set(|link| (link.bytes_per_second, link.round_trip) = (Some(32_000), Duration::from_millis(100)));
        let (mut downloader, mut caller) = (world.client(&daemon, large).await, world.client(&daemon, small).await);
        let before = world.link.bytes_delivered();
        let beside = async {
            crate::support::eventually("the download is under way", async || {
                world.link.bytes_delivered() > before + 100_000
            })
            .await;
            caller.get("quick").await.unwrap();
        };
        tokio::join!(downloader.list(), beside).0.unwrap();
        assert!((5 << 20..7 << 20).contains(&(world.link.bytes_delivered() - before)));
        assert_eq!(daemon.status().await["outages"], 0);
    }
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_round_trip_of_seconds() {
    let world = lab().await;
    for form in ["websocket", "spdy", "legacy"] {
        reconnects_at_a_round_trip_of(&world, Duration::from_millis(3200), form).await;
    }
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn goaway_fails_no_write_in_core_mode() {
    let world = core_install().await;
    world.admin("lab restart-apiserver 0 --goaway-chance=0.02").await;
    let daemon = world.user.start(&["--core"]).await;
    let token = world.user.shell(r#"eval "$("$ARGOTETHER" env)"; printf %s "$ARGOCD_AUTH_TOKEN""#).await.ok();
    let before = world.link.connections_opened();
    let writers = (0..10).map(async |writer| {
        let mut client = Client::connect(&daemon.address, Protocol::Rest, true, &token).await;
        for number in 0..30 {
            let project =
                json!({ "project": { "metadata": { "name": format!("goaway-{writer}-{number}") }, "spec": {} } });
            let request = Request::post("/api/v1/projects").header("content-type", "application/json");
            assert_eq!(
                client.send(request.body(argotether_sim::full(project.to_string())).unwrap()).await.unwrap().status(),
                200
            );
        }
    });
    join_all(writers).await;
    assert!(world.link.connections_opened() > before, "the API server sent no GOAWAY");
    world
        .admin(
            "kubectl get appprojects -o name | grep goaway | xargs kubectl delete --wait=false; lab restart-apiserver",
        )
        .await;
}
