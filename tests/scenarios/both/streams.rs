//! A stream goes on across a gap, and its client ends with the true state.

use futures_util::future::join_all;

use crate::support::{Daemon, Fault, Protocol, Query, World, traffic::Watcher};

/// Changes things while argotether can hear nothing of it.
pub async fn in_a_gap(world: &World, daemon: &Daemon, change: impl Future<Output = ()>) {
    world.link.set(|link| link.refuses = true);
    world.link.cut();
    daemon.until("the gap has begun", |status| status["ready"] == false).await;
    change.await;
    world.link.set(|link| link.refuses = false);
}

#[tokio::test]
async fn what_changed_in_a_gap_arrives_once() {
    let world = World::start().await;
    let name = |role| format!("{role}-{}", world.suffix);
    for role in ["changed", "deleted", "replaced"] {
        world.put_app(&name(role), "before").await;
    }
    let daemon = world.user.start(&[]).await;
    let watchers =
        join_all(Protocol::ALL.map(async |protocol| Watcher::start(world.client(&daemon, protocol).await))).await;
    join_all(watchers.iter().map(|watcher| watcher.until_it_has_the_truth(&world))).await;
    in_a_gap(&world, &daemon, async {
        world.remove_app(&name("deleted")).await;
        world.remove_app(&name("replaced")).await;
        for role in ["changed", "replaced", "new"] {
            world.put_app(&name(role), "after").await;
        }
    })
    .await;
    join_all(watchers.iter().map(|watcher| watcher.until_it_has_the_truth(&world))).await;
}

#[tokio::test]
async fn a_watch_that_began_from_a_list_hears_of_a_deletion_in_a_gap() {
    let world = World::start().await;
    let doomed = format!("doomed-{}", world.suffix);
    world.put_app(&doomed, "before").await;
    let daemon = world.user.start(&["--log-level", "debug"]).await;
    let mut client = world.client(&daemon, Protocol::Browser).await;
    let version = client.list().await.unwrap().metadata.resource_version;
    let events = tokio::spawn(async move {
        let mut events = client.watch(Query { name: None, resource_version: Some(version) }).await.unwrap();
        loop {
            let event = events.next().await.unwrap().unwrap();
            assert_ne!(event.kind, "ADDED", "the List already had it");
            if event.kind == "DELETED" {
                break event.application.metadata.name;
            }
        }
    });
    daemon.until_logged(&["caught up"]).await;
    in_a_gap(&world, &daemon, world.remove_app(&doomed)).await;
    assert_eq!(events.await.unwrap(), doomed);
}

#[tokio::test]
async fn a_named_watch_goes_on_at_the_replacement_pod() {
    let world = World::start().await;
    let name = format!("shop-{}", world.suffix);
    world.put_app(&name, "before").await;
    let daemon = world.user.start(&[]).await;
    let mut streams = join_all(
        Protocol::ALL
            .map(async |protocol| world.client(&daemon, protocol).await.watch(Query::named(&name)).await.unwrap()),
    )
    .await;
    world.inflict(Fault::ScaleToZero, &daemon).await;
    world.put_app(&name, "after").await;
    for events in &mut streams {
        assert_eq!(events.next().await.unwrap().unwrap().kind, "ADDED");
        loop {
            let event = events.next().await.unwrap().unwrap();
            assert_eq!(event.kind, "MODIFIED");
            if event.application.metadata.labels["mark"] == "after" {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_named_watch_hears_of_a_deletion_in_a_gap() {
    let world = World::start().await;
    let name = format!("doomed-{}", world.suffix);
    world.put_app(&name, "before").await;
    let daemon = world.user.start(&[]).await;
    let watch = async |protocol| world.client(&daemon, protocol).await.watch(Query::named(&name)).await.unwrap();
    let mut streams = join_all(Protocol::ALL.map(watch)).await;
    in_a_gap(&world, &daemon, world.remove_app(&name)).await;
    for events in &mut streams {
        while events.next().await.unwrap().unwrap().kind != "DELETED" {}
    }
}
