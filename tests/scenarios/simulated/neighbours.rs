//! No client can stall another, and large bodies arrive whole.

use std::time::Duration;

use argotether_sim::{full, messages::App, pattern};
use futures_util::future::join_all;
use http::Request;
use http_body_util::BodyExt;

use super::{world, world_without_pods};
use crate::support::{Client, Protocol, Query, assert_mentions, eventually};

async fn is_whole_pattern(mut body: argotether_sim::Body, mebibytes: usize) -> bool {
    let mut length = 0;
    while let Some(Ok(frame)) = body.frame().await {
        let bytes = frame.into_data().unwrap_or_default();
        let fits = |offset: usize| usize::from(bytes[offset]) == (length + offset) >> 20;
        assert!(bytes.is_empty() || (fits(0) && fits(bytes.len() - 1)));
        length += bytes.len();
    }
    length == mebibytes << 20
}

async fn download(client: &mut Client, path: &str, mebibytes: usize) -> argotether_sim::Body {
    client
        .send(Request::get(format!("{path}?mebibytes={mebibytes}")).body(full("")).unwrap())
        .await
        .unwrap()
        .into_body()
}

#[tokio::test]
async fn a_reply_of_200_mib_waits_for_a_slow_reader_while_others_go_on() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    let mut slow = Client::connect(&daemon.address, Protocol::Rest, false, &world.token).await;
    let unread = download(&mut slow, "/api/v1/large", 200).await;
    for protocol in Protocol::ALL {
        world.client(&daemon, protocol).await.list().await.unwrap();
    }
    assert!(is_whole_pattern(unread, 200).await);
}

#[tokio::test]
async fn only_a_reader_that_makes_no_progress_is_cut_off() {
    let world = world().await;
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.005").start(&[]).await;
    let mut stalled = world.client(&daemon, Protocol::Rest).await;
    let unread = download(&mut stalled, "/download", 40).await;
    daemon.until_logged(&["stopped reading"]).await;
    assert!(!is_whole_pattern(unread, 40).await);
    assert!(
        is_whole_pattern(download(&mut world.client(&daemon, Protocol::Rest).await, "/download", 2).await, 2).await
    );
    assert_eq!(daemon.status().await["tunnels_opened"], 2);
}

#[tokio::test]
async fn a_request_larger_than_the_replay_buffer_streams_through() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    let mut client = Client::connect(&daemon.address, Protocol::Rest, false, &world.token).await;
    let echoed = client.send(Request::post("/extensions/echo").body(pattern(40)).unwrap()).await.unwrap();
    assert!(is_whole_pattern(echoed.into_body(), 40).await);
}

#[tokio::test]
async fn a_download_that_fills_a_slow_link_kills_no_tunnel() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    // Everything queues behind the download, for longer than silence is otherwise borne.
    world.link.set(|link| (link.bytes_per_second, link.round_trip) = (Some(400_000), Duration::from_millis(100)));
    let (mut downloader, mut caller) =
        (world.client(&daemon, Protocol::Rest).await, world.client(&daemon, Protocol::Grpc).await);
    let body = download(&mut downloader, "/download", 3).await;
    let (is_whole, listed) = tokio::join!(is_whole_pattern(body, 3), caller.list());
    assert!(is_whole && listed.is_ok() && daemon.status().await["outages"] == 0);
}

#[tokio::test]
async fn small_calls_pass_a_download_whether_or_not_it_was_expected() {
    for path in ["/download", "/api/v1/large"] {
        let world = world().await;
        let daemon = world.user.start(&[]).await;
        world.link.set(|link| (link.bytes_per_second, link.queue_limit) = (Some(200_000), Some(Duration::ZERO)));
        let (mut downloader, began) = (world.client(&daemon, Protocol::Rest).await, world.link.bytes_delivered());
        let calls = async {
            eventually("it is under way", async || world.link.bytes_delivered() > began + 200_000).await;
            for protocol in Protocol::ALL {
                let mut client = world.client(&daemon, protocol).await;
                let before = world.link.bytes_delivered();
                client.get("quick").await.unwrap();
                let passed = world.link.bytes_delivered() - before;
                assert!(passed < 600_000, "{protocol:?} waited for {passed} bytes of {path}");
            }
            world.link.set(|link| link.bytes_per_second = None);
        };
        let whole = async { is_whole_pattern(download(&mut downloader, path, 40).await, 40).await };
        assert!(tokio::join!(whole, calls).0);
    }
}

#[tokio::test]
async fn a_read_of_our_own_that_cannot_be_kept_is_made_once_and_the_watch_says_why_at_its_next_gap() {
    let world = world().await;
    let size = 26 << 20;
    let version = world.cluster().apps.create(App::new("large", &"x".repeat(size))).version();
    let daemon = world.user.clone().with("TMPDIR", "/nonexistent").start(&[]).await;
    let mut client = world.client(&daemon, Protocol::Grpc).await;
    let watch = client.watch(Query { resource_version: Some((version + 1).to_string()), ..Query::named("large") });
    let cut = async {
        daemon.until_logged(&["cannot be resumed after a fault"]).await;
        world.link.cut();
    };
    assert_mentions(&tokio::join!(watch, cut).0.err().unwrap().message, &["set TMPDIR to a writable folder"]);
    assert!(world.link.bytes_delivered() < size * 3 / 2);
}

#[tokio::test]
async fn a_reply_cut_off_half_way_is_fetched_again() {
    let world = world().await;
    let daemon = world.user.start(&["--log-level", "debug"]).await;
    world.link.set(|link| link.bytes_per_second = Some(1_000_000));
    let mut client = world.client(&daemon, Protocol::Rest).await;
    let before = world.link.bytes_delivered();
    let cut = async {
        eventually("part of it has passed", async || world.link.bytes_delivered() > before + 100_000).await;
        world.link.set(|link| link.bytes_per_second = None);
        world.link.cut();
    };
    assert!(is_whole_pattern(tokio::join!(download(&mut client, "/api/v1/large", 20), cut).0, 20).await);
    daemon.until_logged(&["sending GET /api/v1/large again"]).await;
}

#[tokio::test]
async fn past_the_limit_on_calls_the_refusal_is_at_once_and_vanished_clients_free_their_places() {
    let world = world_without_pods().await;
    let daemon = world.user.launch(&[]).await;
    let mut flood = tokio::task::JoinSet::new();
    for connection in
        join_all((0..4).map(|_| Client::connect(&daemon.address, Protocol::Grpc, false, &world.token))).await
    {
        for mut caller in (0..2048).map(|_| connection.share()) {
            flood.spawn(async move { caller.list().await });
        }
    }
    daemon.until("all are held", |status| status["held_calls"] == 8192).await;
    let mut client = world.client(&daemon, Protocol::Rest).await;
    assert_mentions(&client.list().await.unwrap_err().message, &["8192 calls are already in progress"]);
    drop(flood);
    daemon.until("their places are free", |status| status["calls"] == 0).await;
    world.cluster().add_pod(|_| {});
    client.list().await.unwrap();
}
