//! Two daemons take turns through a Lease.

use tokio::time::{Instant, sleep};

use super::rig::{APP, LEASED, ROUND_TRIP, Rig, seconds, until};

#[tokio::test(start_paused = true)]
async fn another_daemon_waits_until_the_caller_has_read_and_no_lease_is_left() {
    let (rig, first) = Rig::with_path(LEASED).await;
    let second = rig.path(LEASED, ROUND_TRIP, None).await;
    let mut caller = first.cli();
    caller.sync(APP, "fail").await.unwrap();
    let next = second.enqueue("next").await;
    sleep(seconds(300)).await;
    assert_eq!((rig.operations().len(), rig.leases.count()), (1, 2), "one is the ticket of the daemon that waits");

    drop(caller);
    next.await.unwrap().unwrap();
    until("no lease is left", || rig.leases.count() == 0).await;
    assert_eq!(rig.operations(), ["fail", "next"]);
}

#[tokio::test(start_paused = true)]
async fn the_lease_of_a_daemon_that_is_cut_off_expires() {
    let (rig, first) = Rig::with_path(LEASED).await;
    let second = rig.path(LEASED, ROUND_TRIP, None).await;
    let mut caller = first.cli();
    caller.sync(APP, "fail").await.unwrap();
    rig.until_phase("Failed").await;
    sleep(seconds(1)).await;
    first.link.go_down(seconds(50));
    let began = Instant::now();
    second.cli().sync(APP, "pass").await.unwrap();
    assert!((seconds(15)..seconds(17)).contains(&began.elapsed()), "{:?}", began.elapsed());
    assert_eq!(first.cli().get(APP).await.unwrap().phase(), "Failed");
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_stops_gives_its_lease_back() {
    let (rig, path) = Rig::with_path(LEASED).await;
    rig.pause(true);
    let mut caller = path.cli();
    caller.sync(APP, "running").await.unwrap();
    assert_eq!(rig.leases.count(), 1);
    path.calls.stop().await;
    assert_eq!(rig.leases.count(), 0);
}
