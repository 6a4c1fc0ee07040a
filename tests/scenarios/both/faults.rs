//! No client notices a fault.

use std::time::Duration;

use tokio::time::Instant;

use crate::support::{Fault, Protocol, Setup, World, assert_mentions, chaos, traffic::Traffic};

/// Prints how long clients had to wait, which is measured but not judged here.
pub async fn survives(faults: &[Fault], setup: Setup, arguments: &[&str]) {
    let world = World::with(setup).await;
    let daemon = world.user.start(arguments).await;
    let mut traffic = Traffic::start(&world, &daemon).await;
    for fault in faults {
        let since = Instant::now();
        let mended = world.inflict(*fault, &daemon).await;
        let (longest, lag) = traffic.recovered(since, mended).await;
        println!(
            "{:<17} replicas {}  longest call {:>5} ms  served {:>5} ms after the cluster could",
            format!("{fault:?}"),
            setup.replicas,
            longest.as_millis(),
            lag.as_millis()
        );
    }
    println!("{} reads, none failed", traffic.finish().await);
}

macro_rules! survives {
    ($($name:ident: $replicas:literal, $faults:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            survives(&$faults, Setup { replicas: $replicas, ..Setup::default() }, &[]).await;
        }
    )*};
}

survives! {
    one_pod_is_replaced: 1, [Fault::Rollout, Fault::Eviction, Fault::Crash, Fault::ScaleToZero, Fault::Reinstall];
    one_of_two_pods_is_replaced: 2, [Fault::Rollout, Fault::Eviction, Fault::Crash];
    the_listener_restarts_in_place: 1, [Fault::RestartInPlace];
    the_only_pod_hangs_and_is_not_given_up: 1, [Fault::Hang];
    one_of_two_pods_hangs_or_its_node_stalls: 2, [Fault::Hang, Fault::StalledNode];
    the_tunnel_wedges: 1, [Fault::WedgedTunnel];
    the_api_server_restarts_and_the_link_resets: 1, [Fault::ApiServerRestart, Fault::LinkReset];
    the_link_goes_silent: 1, [Fault::Sleep, Fault::LinkDown];
}

#[tokio::test]
async fn the_other_wire_forms_survive_too() {
    for form in ["spdy", "legacy"] {
        survives(&[Fault::Rollout, Fault::LinkReset, Fault::Sleep], Setup::default(), &["--transport", form]).await;
    }
}

#[tokio::test]
async fn a_pod_replaced_while_the_laptop_slept_is_found() {
    let world = World::start().await;
    let daemon = world.user.start(&[]).await;
    let (old, mut client) = (daemon.status().await["pod"].clone(), world.client(&daemon, Protocol::Grpc).await);
    world.link.freeze();
    if world.is_lab() {
        world.admin("kubectl delete pod -l app.kubernetes.io/name=argocd-server --grace-period 1").await;
    } else {
        world.cluster().roll_out().await;
    }
    client.get("quick").await.unwrap();
    // A gateway does not tell which pod has answered.
    assert!(world.gateway.is_some() || daemon.status().await["pod"] != old);
}

#[tokio::test]
async fn a_slow_link_is_not_mistaken_for_a_dead_one() {
    let world = World::start().await;
    let daemon = world.user.start(&[]).await;
    world.link.set(|link| link.round_trip = Duration::from_millis(600));
    let calls = Protocol::ALL.map(async |protocol| {
        let mut client = world.client(&daemon, protocol).await;
        for _ in 0..6 {
            client.list().await.unwrap();
        }
    });
    futures_util::future::join_all(calls).await;
    let status = daemon.status().await;
    assert!(status["tunnels_opened"] == world.tunnels() && status["last_fault"].is_null(), "{status}");
}

#[tokio::test]
async fn a_call_fails_with_the_cause_once_the_hold_is_over() {
    let world = World::start().await;
    let daemon = world.user.start(&["--hold", "1s"]).await;
    world.link.set(|link| link.refuses = true);
    world.link.cut();
    let mut clients = Vec::new();
    for protocol in Protocol::ALL {
        let mut client = world.client(&daemon, protocol).await;
        let failure = client.list().await.unwrap_err();
        assert_eq!(failure.code, 14, "{failure:?}");
        let server = if world.gateway.is_some() { "https://localhost" } else { "the Kubernetes API server" };
        assert_mentions(&failure.message, &[&format!("cannot reach {server}"), "check your network or VPN"]);
        clients.push(client);
    }
    world.link.set(|link| link.refuses = false);
    daemon.until("it is ready", |status| status["ready"] == true).await;
    for client in &mut clients {
        client.list().await.unwrap();
    }
}

#[tokio::test]
async fn chaos() {
    let quick = [Fault::Rollout, Fault::Eviction, Fault::Crash, Fault::RestartInPlace, Fault::LinkReset];
    chaos::run(1, &quick, |count| count < 8).await;
}
