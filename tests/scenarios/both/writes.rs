//! A write happens at most once, and is reported as what it was.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::support::{Daemon, Protocol, World, eventually};

/// Cuts the link when the writes have reached the server, and their replies are still on their way back.
///
/// A reply passes only if the writes were seen not to have arrived after it was sent, so theirs never does.
pub async fn losing_replies<T>(
    world: &World,
    mut have_arrived: impl AsyncFnMut() -> bool,
    writes: impl Future<Output = T>,
) -> T {
    let mut checked_at = Instant::now();
    world.link.hold_replies_from(Some(checked_at));
    let cut = async {
        eventually("the writes have arrived", async || {
            world.link.hold_replies_from(Some(std::mem::replace(&mut checked_at, Instant::now())));
            have_arrived().await
        })
        .await;
        world.link.cut();
        world.link.hold_replies_from(None);
    };
    tokio::join!(writes, cut).0
}

async fn prepared(count: usize) -> (Arc<World>, Daemon, Vec<String>) {
    let world = World::start().await;
    let names: Vec<_> = (0..count).map(|number| format!("write-{}-{number}", world.suffix)).collect();
    let daemon = world.user.start(&[]).await;
    (world, daemon, names)
}

#[tokio::test]
async fn a_lost_reply_is_read_back_and_nothing_is_sent_twice() {
    let (world, daemon, names) = prepared(3).await;
    for (protocol, name) in Protocol::ALL.into_iter().zip(&names) {
        let mut client = world.client(&daemon, protocol).await;
        let state = async || world.apps().await.remove(name);
        let created = losing_replies(&world, async || state().await.is_some(), client.create(world.app(name))).await;
        assert_eq!(created.unwrap().metadata.uid, state().await.unwrap().metadata.uid);

        let has_begun =
            async || state().await.is_some_and(|app| app.operation.is_some() || app.status.operation_state.is_some());
        let synced = losing_replies(&world, has_begun, client.sync(name, "ours")).await.unwrap();
        assert_eq!(
            synced.operation.or(synced.status.operation_state.map(|state| state.operation)).unwrap().info[0].value,
            "ours"
        );

        // The server logs a call as it begins, and a cut at that point can still cancel the delete.
        losing_replies(&world, async || world.is_deleted(name).await, client.delete(name)).await.unwrap();
        for method in ["Create", "Sync", "Delete"] {
            assert_eq!(world.executions(&format!("{method} {name}")).await, 1, "{method} over {protocol:?}");
        }
    }
    assert_eq!(daemon.until_logged_times("reading back shows that it succeeded", 9).await, 9);
}

#[tokio::test]
async fn deletes_that_meet_a_dead_link_wait_and_happen_once() {
    let (world, daemon, names) = prepared(10).await;
    join_all(names.iter().map(|name| world.put_app(name, "doomed"))).await;
    let mut clients =
        join_all(Protocol::ALL.into_iter().cycle().take(10).map(|protocol| world.client(&daemon, protocol))).await;
    // Silent, so that nothing but the writes themselves can find out.
    world.link.freeze();
    for outcome in join_all(clients.iter_mut().zip(&names).map(|(client, name)| client.delete(name))).await {
        outcome.unwrap();
    }
    for name in &names {
        assert_eq!(world.executions(&format!("Delete {name}")).await, 1);
    }
}

#[tokio::test]
async fn a_write_that_cannot_be_read_back_is_unknown_and_invites_no_retry() {
    let (world, daemon, names) = prepared(1).await;
    let (name, mut client) = (&names[0], world.client(&daemon, Protocol::Rest).await);
    world.put_app(name, "before").await;
    let patch = serde_json::json!({ "name": name, "patchType": "merge", "patch": r#"{"metadata":{"labels":{"mark":"after"}}}"# });
    let request =
        http::Request::patch(format!("/api/v1/applications/{name}")).header("content-type", "application/json");
    let request = request.body(argotether_sim::full(patch.to_string())).unwrap();
    let response =
        losing_replies(&world, async || world.executions(&format!("Patch {name}")).await > 0, client.send(request))
            .await
            .unwrap();
    assert_eq!(response.status(), 424);
    let text = http_body_util::BodyExt::collect(response.into_body()).await.unwrap().to_bytes();
    crate::support::assert_mentions(&String::from_utf8_lossy(&text), &["\"code\":2", "is unknown", "check with"]);
    client.list().await.unwrap();
    assert_eq!(world.executions(&format!("Patch {name}")).await, 1);
}
