//! What a browser is shown.

use argotether_sim::{argocd::TOKEN, daemon::Finished};
use http::Request;

use super::{
    fleet::{start, three_clusters},
    world,
};
use crate::support::{Client, Protocol, Setup, World, assert_mentions, eventually};

#[tokio::test]
async fn a_page_goes_to_https_only_where_argocd_would_send_it_there() {
    for (is_plaintext, flags, accept, expected) in [
        (false, &[][..], "text/html", 307),
        (false, &[], "*/*", 200),
        (false, &["--plaintext"], "text/html", 200),
        (true, &[], "text/html", 200),
    ] {
        let world = World::simulated(Setup { is_plaintext, ..Setup::default() }).await;
        let daemon = world.user.start(flags).await;
        let mut browser = Client::connect(&daemon.address, Protocol::Browser, false, "").await;
        let reply = browser.fetch(Request::get("/?a=b").header("accept", accept)).await;
        assert_eq!(reply.status(), expected, "{is_plaintext} {flags:?} {accept}");
        assert!(expected != 307 || reply.headers()["location"] == format!("https://{}/?a=b", daemon.address));
    }
}

#[tokio::test]
async fn the_open_ui_is_led_to_a_page_that_says_what_to_run() {
    let world = world().await;
    world.user.write("token", TOKEN);
    let daemon = world.user.start(&["--token-file", "token"]).await;
    let mut browser = Client::connect(&daemon.address, Protocol::Browser, true, "").await;
    let mut fetch = async |path, accept| {
        let reply = browser.fetch(Request::get(path).header("accept", accept)).await;
        format!("{} {}", reply.status().as_u16(), String::from_utf8_lossy(reply.body()))
    };
    assert_mentions(&fetch("/api/v1/applications", "*/*").await, &["401 {"]);
    assert_mentions(&fetch("/api/v1/session/userinfo", "*/*").await, &[r#"200 {"loggedIn":false,"iss":"argotether"}"#]);
    assert_mentions(&fetch("/api/v1/settings", "*/*").await, &["200", "oidcConfig"]);
    assert_mentions(&fetch("/auth/login", "text/html").await, &["401 <!doctype", "<code>argotether open --listen"]);
}

#[tokio::test]
#[ignore = "needs Chromium and Node.js; .ci/run runs it"]
async fn targets_keep_their_cookies_apart_in_a_browser() {
    let (worlds, user) = three_clusters("token-file = \"token\"\nhold = \"1s\"").await;
    user.write("token", TOKEN);
    let (_daemon, _clients) = start(&user).await;
    let mut browser = user.program("node");
    browser.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/page/targets.js"));
    let disturb = async {
        eventually("the pages have loaded", async || user.path("loaded").exists()).await;
        worlds[0].link.set(|link| link.refuses = true);
        worlds[0].link.cut();
        user.write("cut", "");
    };
    tokio::join!(async { Finished::of(&mut browser).await.ok() }, disturb);
}
