//! A call waits for a connection, and a write is sent at most once.

use argotether_sim::{
    client::Protocol,
    messages::{App, Failure},
};
use tokio::time::{Instant, sleep};

use super::rig::{APP, HOLD, QUEUE, Rig, SCRIPTED, assert_fails, seconds};
use crate::base;

#[tokio::test(start_paused = true)]
async fn a_read_waits_out_an_outage_in_every_protocol() {
    for protocol in Protocol::ALL {
        let (rig, path) = Rig::with_path(QUEUE).await;
        path.link.go_down(seconds(50));
        assert_eq!(path.client(protocol).get(APP).await.unwrap(), rig.app());
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_outlasts_the_hold_fails_the_call_with_its_cause() {
    let (_rig, path) = Rig::with_path(QUEUE).await;
    path.link.go_down(seconds(600));
    path.link.cut();
    let began = Instant::now();
    assert_fails(path.client(Protocol::Grpc).get(APP).await, Failure::UNAVAILABLE, "the link is down");
    assert_eq!(began.elapsed(), HOLD);
}

#[tokio::test(start_paused = true)]
async fn the_calls_of_one_cli_command_share_one_hold_and_a_later_call_waits_again() {
    let (_rig, path) = Rig::with_path(QUEUE).await;
    path.link.go_down(HOLD + seconds(10));
    path.link.cut();
    let began = Instant::now();
    for protocol in [Protocol::Grpc, Protocol::GrpcWeb] {
        let probed = path.client(protocol).named_like_the_cli().version().await;
        assert_fails(probed, Failure::FAILED_PRECONDITION, "the link is down");
    }
    assert_fails(path.cli().get(APP).await, Failure::FAILED_PRECONDITION, "the link is down");
    assert_eq!(began.elapsed() + seconds(1), HOLD);
    path.cli().get(APP).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_hears_the_cause_before_its_own_deadline_also_while_it_is_admitted_to_the_queue() {
    for is_noticed in [true, false] {
        let (rig, path) = Rig::with_path(QUEUE).await;
        path.link.go_down(seconds(20));
        if is_noticed {
            path.link.cut();
        }
        let (began, mut client) = (Instant::now(), path.cli().with("grpc-timeout", "2S"));
        assert_fails(client.sync(APP, "late").await, Failure::DEADLINE_EXCEEDED, "argotether:");
        assert!(began.elapsed() < seconds(2));
        sleep(HOLD).await;
        assert_eq!(rig.operations(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_on_a_link_that_had_died_unnoticed_is_sent_on_the_next() {
    let (rig, path) = Rig::with_path(QUEUE).await;
    path.link.freeze();
    path.cli().terminate(APP).await.unwrap_err();
    assert_eq!(path.link.arrivals("TerminateOperation"), 1);
    assert_eq!(path.status_store.snapshot().writes_unknown, 0);
    assert_eq!(rig.app().phase(), "");
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_reply_was_lost_is_read_back_and_not_repeated() {
    for protocol in SCRIPTED {
        let (rig, path) = Rig::with_path(QUEUE).await;
        path.link.lose_reply(if protocol.is_json() { "shop/sync" } else { "/Sync" });
        path.client(protocol).sync(APP, "once").await.unwrap();
        assert_eq!(rig.operations(), ["once"]);
        assert_eq!(path.status_store.snapshot().writes_read_back, 1);
    }
    let (rig, path) = Rig::with_path(QUEUE).await;
    path.link.lose_reply("/Create");
    path.cli().create(App::new("new", "file:///repo")).await.unwrap();
    path.link.lose_reply("/Delete");
    path.cli().delete("new").await.unwrap();
    assert_eq!(rig.store.journal(), ["Create new", "Delete new"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_lost_on_its_way_is_unknown_whatever_else_looks_like_it() {
    let (rig, path) = Rig::with_path(QUEUE).await;
    path.link.lose_request("/Sync");
    let mut client = path.cli();
    let sync = base::spawn(async move { client.sync(APP, "same").await });
    sleep(seconds(1)).await;
    rig.sync_outside("same");
    assert_fails(sync.await.unwrap(), Failure::UNKNOWN, "is unknown");

    // A Get that is refused does not show that the application is gone.
    path.link.lose_request("/Delete");
    rig.store.set_refuses_gets(true);
    assert_fails(path.cli().delete(APP).await, Failure::UNKNOWN, "is unknown");
    assert_eq!(rig.store.journal(), ["shop: same"]);
}
