//! One port for every kind of client, and one pool behind them all.

use futures_util::future::join_all;
use http::Request;
use tokio::io::AsyncWriteExt;

use crate::support::{Client, Failure, Protocol, Query, Setup, World, assert_mentions};

#[tokio::test]
async fn every_client_reaches_every_kind_of_server() {
    for setup in [
        Setup::default(),
        Setup { is_plaintext: true, ..Setup::default() },
        Setup { root_path: "/gitops", ..Setup::default() },
    ] {
        let world = World::with(setup).await;
        let daemon = world.user.start(&[]).await;
        let status = daemon.status().await;
        let uses_tls = !setup.is_plaintext || world.gateway.is_some();
        assert!(status["upstream_tls"] == uses_tls && status["root_path"] == setup.root_path, "{status}");
        for (protocol, tls) in Protocol::ALL.into_iter().flat_map(|protocol| [(protocol, true), (protocol, false)]) {
            let mut client = Client::connect(&daemon.address, protocol, tls, &world.for_daemon(&world.token)).await;
            assert_eq!(client.get("quick").await.unwrap().metadata.name, "quick");
            assert_eq!(
                client.get("absent").await.unwrap_err(),
                Failure::new(Failure::PERMISSION_DENIED, "permission denied")
            );
            let first = client.watch(Query::named("quick")).await.unwrap().next().await.unwrap().unwrap();
            assert_eq!(first.kind, "ADDED");
        }
        let mut browser = world.client(&daemon, Protocol::Browser).await;
        assert_eq!(browser.fetch(Request::get(format!("{}/api/version", setup.root_path))).await.status(), 200);
        if !setup.root_path.is_empty() {
            assert_eq!(browser.fetch(Request::get("/")).await.headers()["location"], "/gitops/");
        }
    }
}

#[tokio::test]
async fn two_hundred_clients_open_no_more_tunnels_than_one() {
    let world = World::start().await;
    for form in ["websocket", "spdy"] {
        let daemon = world.user.start(&["--transport", form]).await;
        let connections = world.link.connections_opened();
        let calls = Protocol::ALL
            .into_iter()
            .cycle()
            .take(200)
            .map(async |protocol| world.client(&daemon, protocol).await.list().await.unwrap());
        join_all(calls).await;
        let status = daemon.status().await;
        assert!(status["transport"] == form && status["tunnels_opened"] == 2, "{status}");
        assert_eq!(world.link.connections_opened(), connections);
    }
}

#[tokio::test]
async fn a_login_that_probes_for_tls_disturbs_nobody() {
    for is_plaintext in [true, false] {
        let world = World::with(Setup { is_plaintext, ..Setup::default() }).await;
        let daemon = world.user.start(&[]).await;
        let name = format!("probe-{}", world.suffix);
        world.put_app(&name, "before").await;
        let mut events = world.client(&daemon, Protocol::Grpc).await.watch(Query::named(&name)).await.unwrap();
        for opening in [&b"\x16\x03\x01\x02\x00\x01"[..], b"nonsense\r\n\r\n", b""] {
            tokio::net::TcpStream::connect(&daemon.address).await.unwrap().write_all(opening).await.unwrap();
        }
        Client::connect(&daemon.address, Protocol::Grpc, false, &world.for_daemon(&world.token))
            .await
            .list()
            .await
            .unwrap();
        world.put_app(&name, "after").await;
        while events.next().await.unwrap().unwrap().application.metadata.labels["mark"] != "after" {}
        assert_eq!(daemon.status().await["tunnels_opened"], world.tunnels());
    }
}

#[tokio::test]
async fn a_browser_with_many_event_streams_still_loads_pages() {
    let world = World::start().await;
    let daemon = world.user.start(&[]).await;
    let mut browser = world.client(&daemon, Protocol::Browser).await;
    let mut streams =
        join_all((0..50).map(async |_| browser.share().watch(Query::named("quick")).await.unwrap())).await;
    for stream in &mut streams {
        assert_eq!(stream.next().await.unwrap().unwrap().application.metadata.name, "quick");
    }
    assert_eq!(browser.fetch(Request::get("/api/version")).await.status(), 200);
}

#[tokio::test]
async fn a_foreign_host_or_origin_is_refused_unless_it_is_named() {
    let world = World::start().await;
    let daemon = world.user.start(&["--allow-host", "argocd.test"]).await;
    for protocol in Protocol::ALL {
        let mut client = world.client(&daemon, protocol).await;
        client.host = "evil.test".into();
        let failure = client.list().await.unwrap_err();
        assert_eq!(failure.code, Failure::PERMISSION_DENIED);
        assert_mentions(&failure.message, &["evil.test", "--allow-host"]);
        client.host = "argocd.test:8080".into();
        client.list().await.unwrap();
    }
    let mut browser = world.client(&daemon, Protocol::Browser).await;
    for (origin, status) in
        [("https://evil.test", 403), ("https://argocd.test", 200), (&format!("https://{}", daemon.address), 200)]
    {
        assert_eq!(
            browser.fetch(Request::get("/api/version").header("origin", origin)).await.status(),
            status,
            "{origin}"
        );
    }
}

#[tokio::test]
async fn large_headers_pass_and_larger_ones_are_refused_with_the_reason() {
    let world = World::start().await;
    let daemon = world.user.start(&[]).await;
    for protocol in [Protocol::Rest, Protocol::Browser] {
        let mut client = world.client(&daemon, protocol).await;
        let with_cookie =
            |size: usize| Request::get("/api/version").header("cookie", format!("a={}", "x".repeat(size << 10)));
        assert_eq!(client.fetch(with_cookie(64)).await.status(), 200);
        let refusal = client.fetch(with_cookie(129)).await;
        assert_eq!(refusal.status(), 431);
        assert_mentions(&String::from_utf8_lossy(refusal.body()), &["128 KiB"]);
    }
}
