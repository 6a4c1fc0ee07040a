//! Addresses, certificates, upgrades, settings and shutdown.

use argotether_sim::{argocd::TOKEN, messages::frame, streamed};
use futures_util::{SinkExt, StreamExt};
use http::Request;
use http_body_util::BodyExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio_tungstenite::tungstenite::Message;

use super::world;
use crate::support::{Client, Daemon, Protocol, Query, assert_mentions, eventually};

async fn localhost_includes(ip: &str) {
    let world = world().await;
    let daemon = world.user.start(&["--listen", "localhost:0"]).await;
    Client::connect(&daemon.address.replace("localhost", ip), Protocol::Grpc, true, TOKEN).await.list().await.unwrap();
    let taken = TcpListener::bind(format!("{ip}:0")).await.unwrap();
    let taken = taken.local_addr().unwrap();
    let refused = world.user.run(&["run", "--listen", &format!("localhost:{}", taken.port())]).await;
    refused.failed(2, &[&format!("{taken} is already in use")]);
}

#[tokio::test]
async fn localhost_includes_ipv4_or_stops_and_names_the_taken_address() {
    localhost_includes("127.0.0.1").await;
}

#[tokio::test]
#[ignore = "needs IPv6 on loopback"]
async fn localhost_includes_ipv6_or_stops_and_names_the_taken_address() {
    localhost_includes("[::1]").await;
}

#[tokio::test]
async fn an_address_that_others_can_reach_must_be_asked_for() {
    world().await.user.run(&["run", "--listen", "0.0.0.0:0"]).await.failed(2, &["other machines", "--allow-remote"]);
}

#[tokio::test]
async fn a_unix_socket_works_and_a_stale_one_is_replaced() {
    let world = world().await;
    let path = world.user.path("argocd.sock");
    for _ in 0..2 {
        let mut daemon = world.user.start(&["--listen", &format!("unix:{}", path.display())]).await;
        let io = Box::new(UnixStream::connect(&path).await.unwrap());
        Client::over(io, "localhost", Protocol::Grpc, false, TOKEN).await.list().await.unwrap();
        daemon.process.kill().await.unwrap();
    }
}

async fn certificate_of(daemon: &Daemon) -> Vec<u8> {
    let stream = TcpStream::connect(&daemon.address).await.unwrap();
    let stream =
        argotether_sim::pki::trusting_connector("h2").connect("localhost".try_into().unwrap(), stream).await.unwrap();
    stream.get_ref().1.peer_certificates().unwrap()[0].to_vec()
}

#[tokio::test]
async fn the_certificate_is_kept_between_runs_or_is_the_users_own() {
    let world = world().await;
    let first = certificate_of(&world.user.launch(&[]).await).await;
    assert_eq!(certificate_of(&world.user.launch(&[]).await).await, first);

    let (certificate, key) = world.cluster().authority.issue();
    world.user.write("own.crt", certificate.pem().replace('\n', "\r\n"));
    world.user.write("own.key", format!("\u{feff}{}", key.serialize_pem()));
    world.user.write("other.key", world.cluster().authority.issue().1.serialize_pem());
    assert_eq!(
        certificate_of(&world.user.launch(&["--tls-cert", "own.crt", "--tls-key", "own.key"]).await).await,
        certificate.der().to_vec()
    );
    world.user.run(&["run", "--tls-cert", "own.crt", "--tls-key", "other.key"]).await.failed(2, &["does not belong"]);
}

#[tokio::test]
async fn a_browsers_cookies_are_joined_and_its_host_is_kept() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    let seen = world
        .client(&daemon, Protocol::Browser)
        .await
        .fetch(Request::get("/headers").header("cookie", "a=1").header("cookie", "b=2"))
        .await;
    assert_mentions(
        &String::from_utf8_lossy(seen.body()),
        &["cookie: a=1; b=2\n", &format!("host: {}\n", daemon.address)],
    );
}

#[tokio::test]
async fn a_two_way_stream_flows_and_ends_with_the_reason_when_it_breaks() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    let (sender, receiver) = tokio::sync::mpsc::channel(1);
    let messages = futures_util::stream::unfold(receiver, |mut receiver| async {
        Some((http_body::Frame::data(receiver.recv().await?), receiver))
    });
    let request = Request::post("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        .header("content-type", "application/grpc");
    let mut replies = world
        .client(&daemon, Protocol::Grpc)
        .await
        .send(request.body(streamed(messages)).unwrap())
        .await
        .unwrap()
        .into_body();
    for text in ["one", "two"] {
        sender.send(frame(0, text.as_bytes())).await.unwrap();
        assert_eq!(replies.frame().await.unwrap().unwrap().into_data().unwrap(), frame(0, text.as_bytes()));
    }
    world.link.cut();
    let trailers = replies.frame().await.unwrap().unwrap().into_trailers().unwrap();
    assert_mentions(trailers["grpc-message"].to_str().unwrap(), &["the tunnel broke", "cannot be resumed"]);
}

#[tokio::test]
async fn the_terminal_works_and_closes_with_the_reason_when_it_breaks() {
    let world = world().await;
    let daemon = world.user.start(&[]).await;
    let stream = TcpStream::connect(&daemon.address).await.unwrap();
    let (mut socket, _) =
        tokio_tungstenite::client_async(format!("ws://{}/terminal", daemon.address), stream).await.unwrap();
    for message in [Message::text("ls"), Message::binary(vec![7; 100_000])] {
        socket.send(message.clone()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), message);
    }
    world.link.cut();
    let Message::Close(Some(close)) = socket.next().await.unwrap().unwrap() else { panic!("no close frame") };
    assert_mentions(&close.reason, &["argotether: the tunnel broke"]);
}

#[tokio::test]
async fn flags_override_variables_which_override_the_file() {
    let world = world().await;
    world.user.write(
        "settings.toml",
        "\u{feff}listen = \"127.0.0.1:0\"\r\nTransport = \"Legacy\"\r\nallow_host = \"a.test\"\r\n",
    );
    for (variable, flags, form) in [
        (None, &[][..], "legacy"),
        (Some("spdy"), &[], "spdy"),
        (Some("spdy"), &["--transport", "websocket"], "websocket"),
    ] {
        let user = variable.map_or(world.user.clone(), |form| world.user.clone().with("ARGOTETHER_TRANSPORT", form));
        assert_eq!(
            user.start(&[&["--config", "settings.toml"], flags].concat()).await.status().await["transport"],
            form
        );
    }
    for (content, mentions) in
        [("\nnamspace = \"a\"", ["line 2", "did you mean `namespace`"]), ("hold = 60", ["line 1", "like 60s"])]
    {
        world.user.write("settings.toml", content);
        world.user.run(&["run", "--config", "settings.toml"]).await.failed(2, &mentions);
    }
}

#[tokio::test]
async fn logs_can_be_json_and_never_hold_a_token() {
    let world = world().await;
    let daemon = world.user.start(&["--log-format", "json", "--log-level", "trace"]).await;
    world.link.cut();
    world.client(&daemon, Protocol::Rest).await.list().await.unwrap();
    daemon.until_logged(&["serving again"]).await;
    for line in daemon.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string());
        assert!(!line.contains(TOKEN) && !line.contains(argotether_sim::kubernetes::TOKEN));
    }
}

#[tokio::test]
async fn no_log_line_holds_the_password_in_a_url() {
    let world = world().await;
    let daemon = world.user.start(&["--log-level", "trace"]).await;
    let mut client = world.client(&daemon, Protocol::Rest).await;
    let path = "/api/v1/applications/https%3A%2F%2Fme%3Ahunter2%40git.test%2Fa";
    let request = Request::patch(path).body(argotether_sim::full("{}")).unwrap();
    let has_arrived = async || !world.writes().await.is_empty();
    crate::both::writes::losing_replies(&world, has_arrived, client.send(request)).await.unwrap();
    daemon.until_logged(&["is unknown"]).await;

    let mut config = world.kubeconfig(&serde_json::json!({ "token": "wrong" }));
    config["clusters"][0]["cluster"]["proxy-url"] = format!("ftp://me:hunter2@{}", world.link.address).into();
    world.user.write(".kube/config", config.to_string());
    let refused = world.user.run(&["exec", "--log-level", "trace", "--", "true"]).await;
    assert_mentions(&refused.stderr, &["proxy"]);
    assert!(!daemon.log().contains("hunter2") && !refused.stderr.contains("hunter2"), "{refused:?}");
}

#[tokio::test]
async fn a_stderr_that_nobody_reads_stops_neither_calls_nor_the_exit() {
    let world = world().await;
    let (_unread, mut pipe) = std::os::unix::net::UnixStream::pair().unwrap();
    pipe.set_nonblocking(true).unwrap();
    while std::io::Write::write(&mut pipe, &[0; 1024]).is_ok() {}
    pipe.set_nonblocking(false).unwrap();
    let mut command = world.user.command(&["run", "--listen", "127.0.0.1:0", "--log-level", "debug"]);
    let mut daemon = command.stderr(std::os::fd::OwnedFd::from(pipe)).spawn().unwrap();
    eventually("it is ready", async || world.user.run(&["status"]).await.code == Some(0)).await;
    world.link.cut();
    world.user.run(&["wait"]).await.ok();
    world.user.run(&["stop"]).await.ok();
    assert_eq!(daemon.wait().await.unwrap().code(), Some(0));
}

#[tokio::test]
async fn sigterm_lets_calls_finish_and_a_second_one_does_not() {
    for is_impatient in [false, true] {
        let world = world().await;
        let mut daemon = world.user.start(&[]).await;
        let mut events = world.client(&daemon, Protocol::Grpc).await.watch(Query::named("quick")).await.unwrap();
        events.next().await.unwrap();
        let pod = world.cluster().change_pod("argocd-server-1", |pod| pod.is_ready = false);
        daemon.until("the watch is held", |status| status["held_calls"] == 1).await;
        let mut client = world.client(&daemon, Protocol::Rest).await;
        let call = tokio::spawn(async move { client.list().await });
        daemon.until("the call is held", |status| status["held_calls"] == 2).await;

        daemon.signal("TERM").await;
        assert_mentions(&events.next().await.unwrap_err().message, &["shutting down"]);
        eventually("it accepts no more", async || TcpStream::connect(&daemon.address).await.is_err()).await;
        if is_impatient {
            daemon.signal("TERM").await;
        } else {
            world.cluster().change_pod(&pod.name, |pod| pod.is_ready = true);
        }
        assert_eq!(call.await.unwrap().is_err(), is_impatient);
        assert_eq!(daemon.process.wait().await.unwrap().code(), Some(is_impatient.into()));
        world.user.run(&["status"]).await.failed(3, &["no daemon is running"]);
    }
}
