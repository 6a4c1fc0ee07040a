//! What leads to a URL, and what may not go with one.

use argotether_sim::client::Rpc;

use super::{Act, Scripted, Seen, client, page};
use crate::support::{Failure, Protocol, Query, assert_mentions};

#[tokio::test]
async fn every_client_gets_the_same_answers_with_native_grpc_or_without() {
    for (passes_grpc, root_path, transport) in
        [(true, "", "grpc"), (false, "", "grpc-web"), (true, "/argo", "grpc-web")]
    {
        let gateway = Scripted::start(passes_grpc, root_path).await;
        gateway.user.write(".kube/config", "not: [a kubeconfig");
        let daemon = gateway.user.start(&[]).await;
        // gRPC-web comes before gRPC, so that it is the one to find out whether their framing is buffered.
        for protocol in Protocol::ALL.into_iter().rev() {
            let mut client = client(&daemon, protocol).await;
            assert_eq!(client.get("quick").await.unwrap().metadata.name, "quick");
            assert_eq!(client.get("absent").await.unwrap_err(), Failure::new(7, "permission denied"));
            assert_eq!(client.watch(Query::named("quick")).await.unwrap().next().await.unwrap().unwrap().kind, "ADDED");
        }
        let status = daemon.status().await;
        assert!(status["transport"] == transport && status["server"] == gateway.url, "{status}");
        assert!(
            status["buffers_streams"] == false && status["pod"].is_null() && status["guarded"] == false,
            "{status}"
        );
        let is_astray =
            |seen: &Seen| seen.headers["host"] != gateway.link.address.to_string() || !seen.path.starts_with(root_path);
        assert!(gateway.seen(is_astray).is_empty());
        assert!(gateway.seen(|seen| seen.headers.get_all("content-type").iter().count() > 1).is_empty());
    }
}

#[tokio::test]
async fn nothing_is_sent_to_a_server_that_is_not_verified_unless_that_is_asked_for() {
    let gateway = Scripted::start(true, "").await;
    let (user, url) = (crate::support::user(), gateway.url.as_str());
    user.run(&["exec", "--server", url, "--", "true"]).await.failed(125, &["is not trusted", "--server-ca"]);
    assert_mentions(&user.run(&["doctor", "--server", url]).await.stdout, &["FAILED   certificate"]);
    let plain = url.replace("https", "http");
    user.run(&["exec", "--server", &plain, "--", "true"]).await.failed(125, &["plain HTTP", "--server-plaintext"]);
    let by_variable = user.clone().with("ARGOCD_SERVER", gateway.link.address.to_string());
    by_variable.run(&["exec", "--", "true"]).await.failed(125, &["kubeconfig"]);
    assert!(gateway.seen(|_| true).is_empty());
    let unverified = user.run(&["exec", "--server", url, "--server-insecure", "--", "true"]).await;
    unverified.failed(0, &["is not verified", "ready: Argo CD"]);
}

#[tokio::test]
async fn what_needs_a_cluster_is_refused_with_the_reason() {
    let gateway = Scripted::start(true, "").await;
    for (flags, reason) in [
        ("--core", "--core runs an argocd-server of its own"),
        ("--queue-lease", "name a cluster for it with --kubeconfig"),
        ("--lock quick", "name a cluster for it with --kubeconfig"),
        ("--context prod", "names another target"),
        ("--initial-admin", "use --token-file"),
        ("--header s3cret", "does not begin with a name and a colon"),
    ] {
        let finished = gateway.user.shell(&format!("$ARGOTETHER exec {flags} -- true")).await;
        finished.failed(125, &[reason]);
        assert!(!finished.stderr.contains("s3cret"));
    }
    gateway.user.write("prod.toml", "context = \"prod\"\nnamespace = \"argocd\"");
    gateway.user.run(&["exec", "--config", "prod.toml", "--", "true"]).await.failed(125, &["leads elsewhere"]);
}

#[tokio::test]
async fn the_doctor_names_the_hop_that_fails() {
    let gateway = Scripted::start(true, "").await;
    let user = gateway.user.clone().with("ARGOCD_AUTH_TOKEN", "wrong");
    let fails_at = async |step: &str, words: &str| {
        let finished = user.run(&["doctor"]).await;
        assert_mentions(&finished.stdout, &[&format!("FAILED   {step} "), words]);
        assert_eq!(finished.code, Some(1));
    };
    fails_at("token", "does not accept the token").await;
    gateway.set_rule(|seen| if seen.path.starts_with("/api/") { Act::Pass } else { Act::Answer(page(403, &[])) });
    fails_at("protocol", "passes REST, but neither gRPC nor gRPC-web").await;
    gateway.set_rule(|seen| if seen.is_native { Act::Pass } else { Act::Answer(page(404, &[])) });
    fails_at("protocol", "REST does not").await;
    gateway.set_rule(|_| Act::Answer(page(503, &[])));
    fails_at("Argo CD", "answers 503").await;
    gateway.set_rule(|_| Act::Answer(page(200, &[])));
    fails_at("Argo CD", "sends a web page").await;
    gateway.set_rule(|_| Act::Answer(super::grpc_error(12, "unknown service")));
    fails_at("Argo CD", "check the URL").await;
    let url = gateway.url.clone();
    gateway.set_rule(move |seen| Act::Answer(page(307, &[("location", &format!("{url}{}", seen.path))])));
    fails_at("Argo CD", &format!("redirects to {}, which", gateway.url)).await;
    gateway.set_rule(|_| Act::Answer(page(401, &[])));
    fails_at("gateway login", "--header").await;
    gateway.link.set(|link| link.refuses = true);
    fails_at("connection", "cannot reach").await;
    let proxied = crate::support::user().with("HTTPS_PROXY", gateway.link.address.to_string());
    assert_mentions(&proxied.run(&["doctor", "--server", "argocd.invalid"]).await.stdout, &["FAILED   proxy"]);
}

#[tokio::test]
async fn the_clis_protocol_check_is_answered_here_but_no_command_succeeds_on_that_alone() {
    let gateway = Scripted::start(true, "").await;
    let daemon = gateway.user.start(&["--hold", "1s"]).await;
    let cli = async || client(&daemon, Protocol::Grpc).await.named_like_the_cli();
    let version = async || {
        let rpc = Rpc { grpc: "version.VersionService/Version", message: (), rest: String::new(), json: None };
        cli().await.call::<argotether_sim::messages::Text>(rpc).await
    };
    let passed_on = || gateway.seen(|seen| seen.is_version() && seen.headers.contains_key("token")).len();
    let known = version().await.unwrap();
    assert_eq!((version().await.unwrap(), passed_on()), (known.clone(), 1));
    cli().await.get("quick").await.unwrap();
    gateway.set_rule(|seen| if seen.headers.contains_key("token") { Act::Answer(page(502, &[])) } else { Act::Pass });
    assert_eq!(version().await.unwrap(), known);
    assert_mentions(&version().await.unwrap_err().message, &["502"]);
}
