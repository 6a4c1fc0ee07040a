//! A lent session is renewed out of the way of calls, and never turns into nobody's.

use std::io::Write;

use argotether_sim::{
    client::Protocol,
    messages::{Failure, Query},
};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use super::rig::{APP, CallPath, QUEUE, ROUND_TRIP, Rig, seconds, until};
use crate::config::{Lending, Origin};

async fn lending(rig: &Rig) -> (CallPath, NamedTempFile) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(b"password\n").unwrap();
    let source = Lending::Password { user: "admin".into(), password: Origin::File(file.path().into()) };
    let path = rig.path(QUEUE, ROUND_TRIP, Some(source)).await;
    until("it has logged in", || path.status_store.snapshot().argocd_user.is_some()).await;
    (path, file)
}

#[tokio::test(start_paused = true)]
async fn a_slow_renewal_delays_no_call_whose_token_is_still_good() {
    let rig = Rig::new(0);
    rig.store.accounts().session_lifetime = seconds(60);
    rig.store.accounts().login_takes = seconds(10);
    let (path, _file) = lending(&rig).await;
    for _ in 0..600 {
        let began = Instant::now();
        path.client_with(Protocol::Grpc, "").get(APP).await.unwrap();
        assert!(began.elapsed() <= ROUND_TRIP * 3, "a call took {:?}", began.elapsed());
        sleep(seconds(1) / 2).await;
    }
    assert!(rig.store.accounts().sessions.len() > 5);
}

#[tokio::test(start_paused = true)]
async fn the_target_is_not_ready_from_the_moment_that_its_token_expires_under_a_slow_renewal() {
    let rig = Rig::new(0);
    rig.store.accounts().session_lifetime = seconds(10);
    let (path, _file) = lending(&rig).await;
    path.status_store.update(|status| status.ready = true);
    rig.store.accounts().login_takes = seconds(15);
    sleep(seconds(8)).await;
    assert!(path.status_store.snapshot().ready);
    sleep(seconds(3)).await;
    let status = path.status_store.snapshot();
    assert!(!status.ready && status.reason().contains("expired"), "{status:?}");
    rig.store.accounts().login_takes = seconds(0);
    until("it is ready again", || path.status_store.snapshot().ready).await;
}

#[tokio::test(start_paused = true)]
async fn a_session_that_was_ended_is_replaced_before_any_call_is_served_as_nobody() {
    for (protocol, allows_anonymous) in Protocol::ALL.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let rig = Rig::new(0);
        rig.store.accounts().allows_anonymous = allows_anonymous;
        let (path, _file) = lending(&rig).await;
        let end_session = async || {
            assert_eq!(path.client_with(protocol, "").list().await.unwrap().items.len(), 1);
            rig.store.accounts().end_sessions();
            path.client_with(protocol, "")
        };
        assert_eq!(end_session().await.list().await.unwrap().items.len(), 1, "{protocol:?}");
        end_session().await.watch(Query::named(APP)).await.unwrap().next().await.unwrap().unwrap();
        end_session().await.sync(APP, "lent").await.unwrap();
        assert_eq!(rig.operations(), ["lent"]);
    }
}

#[tokio::test(start_paused = true)]
async fn anonymous_access_that_is_turned_on_later_does_not_hide_a_dead_session() {
    let rig = Rig::new(0);
    let (path, _file) = lending(&rig).await;
    sleep(seconds(2)).await;
    rig.store.accounts().allows_anonymous = true;
    rig.store.accounts().end_sessions();
    assert_eq!(path.client_with(Protocol::Grpc, "").list().await.unwrap().items.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn with_a_password_that_no_longer_works_calls_fail_and_the_status_says_why() {
    let rig = Rig::new(0);
    rig.store.accounts().allows_anonymous = true;
    let (path, file) = lending(&rig).await;
    rig.store.accounts().password = "another".into();
    rig.store.accounts().end_sessions();
    let Failure { message, .. } = path.client_with(Protocol::Grpc, "").list().await.unwrap_err();
    assert!(message.contains("refuses to log admin in"), "{message}");
    assert!(path.status_store.snapshot().fault.is_some());

    std::fs::write(file.path(), "another").unwrap();
    until("the new password is used", || path.status_store.snapshot().fault.is_none()).await;
    assert_eq!(path.client_with(Protocol::Grpc, "").list().await.unwrap().items.len(), 1);
}
