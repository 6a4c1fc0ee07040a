//! The unmodified `argocd` CLI and REST clients.

use http::Request;

use super::{lab, user_of};
use crate::support::{Protocol, Setup, World, assert_mentions};

#[tokio::test]
#[ignore = "needs the lab"]
async fn every_cli_mode_works_against_every_kind_of_server() {
    for setup in [
        Setup { is_plaintext: true, ..Setup::default() },
        Setup { root_path: "/gitops", ..Setup::default() },
        Setup::default(),
    ] {
        let world = World::lab(setup).await;
        let daemon = world.user.start(&[]).await;
        for mode in ["--insecure", "--plaintext", "--insecure --grpc-web", "--plaintext --grpc-web"] {
            // `login` tries TLS first whatever it is told, and finding it there, asks about the certificate.
            let unasked = if mode.contains("--plaintext") { "--skip-test-tls" } else { "" };
            let script = format!(
                r#"rm -rf .config/argocd
                argocd login {} {mode} {unasked} --username admin --password "$(cat "$LAB_DIR/password")"
                argocd app list; argocd app get quick; argocd app sync quick; argocd app wait quick --timeout 60"#,
                daemon.address
            );
            let finished = world.user.shell(&script).await;
            assert_eq!(finished.stderr, "", "{setup:?} {mode}");
            assert_mentions(&finished.ok(), &["logged in successfully", "argocd/failing", "Succeeded", "Healthy"]);
        }
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_plaintext_login_needs_no_further_flag_where_tls_is_refused() {
    let world = lab().await;
    let daemon = world.user.start(&["--plaintext"]).await;
    let script = format!(
        r#"argocd login {} --plaintext --username admin --password "$(cat "$LAB_DIR/password")""#,
        daemon.address
    );
    assert_mentions(&world.user.shell(&script).await.ok(), &["logged in successfully"]);
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn every_transport_carries_the_cli_and_its_uploads() {
    let world = lab().await;
    for form in ["websocket", "spdy", "legacy", "direct"] {
        // `diff --local --server-side-generate` is the API's one client stream.
        let script = format!(
            r#""$ARGOTETHER" exec --transport {form} -- sh -ec '
            argocd app sync quick; argocd app get quick --grpc-web
            argocd app diff quick --local "$LAB_DIR/repo" --server-side-generate
            "$ARGOTETHER" status --json'"#
        );
        let printed = world.user.clone().with("ARGOCD_AUTH_TOKEN", &world.token).shell(&script).await.ok();
        assert_mentions(&printed, &["Succeeded", &format!(r#""transport": "{form}""#)]);
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn rest_replies_equal_those_from_the_service() {
    let world = lab().await;
    // On the longer link, argotether has the replies compressed.
    for round_trip in [0, 20] {
        world.link.set(|link| link.round_trip = std::time::Duration::from_millis(round_trip));
        compare_rest_replies(&world).await;
    }
}

async fn compare_rest_replies(world: &World) {
    let daemon = world.user.start(&[]).await;
    let (mut ours, mut direct) =
        (world.client(&daemon, Protocol::Rest).await, world.direct_client(Protocol::Rest).await);
    direct.host.clone_from(&ours.host);
    let paths = [
        "/api/version",
        "/api/v1/applications/failing",
        "/api/v1/applications/absent",
        "/api/v1/projects/default",
        "/api/v1/settings",
        "/api/v1/repositories/file%3A%2F%2F%2Fa%2F..%2Fb",
        "/swagger.json",
        "/api/v1/nothing",
        "/healthz",
        "/",
    ];
    for (path, method, encoding) in paths
        .into_iter()
        .flat_map(|path| [(path, "GET", "identity"), (path, "GET", "gzip"), (path, "HEAD", "identity")])
    {
        let request = || {
            Request::builder()
                .method(method)
                .uri(path)
                .header("accept-encoding", encoding)
                .header("content-type", "application/json")
        };
        let [mut through_us, mut expected] = [ours.fetch(request()).await, direct.fetch(request()).await];
        for response in [&mut through_us, &mut expected] {
            assert!(response.headers_mut().remove("date").is_some());
        }
        assert_eq!(
            (through_us.status(), through_us.headers()),
            (expected.status(), expected.headers()),
            "{method} {path}"
        );
        assert!(through_us.body() == expected.body(), "{method} {path}");
    }
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_sync_and_its_wait_outlive_the_pod() {
    let world = lab().await;
    let daemon = world.user.start(&[]).await;
    let cli = user_of(&world, &daemon);
    let disturb = async {
        crate::support::eventually("the sync runs", async || world.apps().await["slow"].operation.is_some()).await;
        world.inflict(crate::support::Fault::Crash, &daemon).await;
    };
    assert_mentions(&tokio::join!(cli.shell("argocd app sync slow --timeout 60"), disturb).0.ok(), &["Succeeded"]);
}
