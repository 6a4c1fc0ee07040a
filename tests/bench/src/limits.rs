//! Goes past each stated limit, under a cap on memory. The simulator is the server, as it can send anything.

use std::{sync::Arc, time::Duration};

use argotether_sim::{
    argocd::TOKEN,
    client::{Client, Protocol},
    daemon::{Daemon, User},
    full,
    kubernetes::{self, Cluster},
    messages::{App, Query},
    pattern,
};
use futures_util::{StreamExt, future::join_all, stream};
use http::Request;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpStream, time::Instant};

use crate::{lab, table::Table};

/// On all that it allocates, whether or not it touches it.
const CAP_MIB: usize = 768;
const QUICK: Duration = Duration::from_secs(1);
/// These are refused only once that much has arrived.
const AFTER_TRANSFER: Duration = Duration::from_secs(60);

struct Trial {
    cluster: Arc<Cluster>,
    daemon: Daemon,
}

impl Trial {
    async fn start() -> Self {
        let cluster = Cluster::start().await;
        cluster.add_pod(|_| {});
        cluster.apps.create(App::new("quick", "file:///repo"));
        let user = User::new(lab::program());
        user.write(
            ".kube/config",
            cluster.kubeconfig(cluster.address, &json!({ "token": kubernetes::TOKEN })).to_string(),
        );
        let daemon = user.start(&[]).await;
        lab::admin(&format!("prlimit --pid {} --data={}", daemon.id(), CAP_MIB << 20)).await;
        Self { cluster, daemon }
    }

    async fn client(&self, protocol: Protocol) -> Client {
        Client::connect(&self.daemon.address, protocol, true, TOKEN).await
    }

    /// `refused` returns what the client was told. `load` is then let go, and the daemon has to serve again.
    async fn judge<T>(
        self,
        table: &mut Table,
        (limit, within): (&str, Duration),
        load: T,
        refused: impl Future<Output = String>,
    ) {
        let began = Instant::now();
        let (said, took) = (refused.await, began.elapsed());
        drop(load);
        self.daemon
            .until("the load has gone", |status| status["clients"].as_u64() < Some(10) && status["calls"] == 0)
            .await;
        self.client(Protocol::Grpc).await.get("quick").await.unwrap();
        let words = said.split_once("argotether: ").map(|(_, words)| words.trim().replace('|', " "));
        let peak = format!("{:.0} MiB", lab::memory(self.daemon.id(), "VmHWM"));
        let cells = [limit.into(), words.clone().unwrap_or(said), format!("{} ms", took.as_millis()), peak];
        table.row(&cells, &format!("{} s", within.as_secs()), words.is_some() && took < within);
    }
}

pub async fn run(table: &mut Table) {
    Table::head(&["Past the limit on", "The client is told", "After", "Peak memory"]);
    clients(table).await;
    calls(table).await;
    queue(table).await;
    headers(table).await;
    uploads(table).await;
    replies(table, "One waiting reply, 512 MiB", 1, 600).await;
    replies(table, "All waiting replies, 2 GiB", 6, 500).await;
    for protocol in [Protocol::Grpc, Protocol::Rest] {
        message(table, protocol).await;
    }
}

async fn clients(table: &mut Table) {
    let trial = Trial::start().await;
    let load: Vec<_> = stream::iter(0..8192).map(|_| trial.client(Protocol::Grpc)).buffered(50).collect().await;
    let address = trial.daemon.address.clone();
    let refused = async {
        let mut said = String::new();
        TcpStream::connect(address).await.unwrap().read_to_string(&mut said).await.unwrap();
        said
    };
    trial.judge(table, ("Clients, 8,192", QUICK), load, refused).await;
}

async fn calls(table: &mut Table) {
    let trial = Trial::start().await;
    let connections = join_all((0..4).map(|_| trial.client(Protocol::Grpc))).await;
    let watch = async |number: usize| connections[number % 4].share().watch(Query::named("quick")).await.unwrap();
    let watches: Vec<_> = stream::iter(0..8192).map(watch).buffered(50).collect().await;
    let mut one_more = trial.client(Protocol::Grpc).await;
    let refused = async { one_more.get("quick").await.unwrap_err().message };
    trial.judge(table, ("Calls in progress, 8,192", QUICK), watches, refused).await;
}

async fn queue(table: &mut Table) {
    let trial = Trial::start().await;
    let occupy = |app: &mut App| {
        app.operation = Some(argotether_sim::messages::Operation::default());
        Ok(())
    };
    trial.cluster.apps.change("quick", occupy).unwrap();
    let mut one_more = trial.client(Protocol::Grpc).await;
    let mut waiting = tokio::task::JoinSet::new();
    for number in 0..500 {
        let mut client = one_more.share();
        waiting.spawn(async move { client.sync("quick", &number.to_string()).await });
    }
    trial.daemon.until("the queue is full", |status| status["queues"][0]["waiting"] == 500).await;
    let refused = async { one_more.sync("quick", "late").await.unwrap_err().message };
    trial.judge(table, ("Queued syncs, 500", QUICK), waiting, refused).await;
}

fn message_in(json: &[u8]) -> String {
    serde_json::from_slice::<serde_json::Value>(json).unwrap_or_default()["message"]
        .as_str()
        .unwrap_or("nothing")
        .to_owned()
}

async fn headers(table: &mut Table) {
    let trial = Trial::start().await;
    let mut client = trial.client(Protocol::Rest).await;
    let refused =
        async { message_in(client.fetch(Request::get("/").header("cookie", "x".repeat(129 << 10))).await.body()) };
    trial.judge(table, ("Headers, 128 KiB", QUICK), (), refused).await;
}

/// Nothing is refused here: what cannot be kept streams through.
async fn uploads(table: &mut Table) {
    let trial = Trial::start().await;
    let upload = async |_| {
        let request = Request::post("/extensions/echo").body(pattern(100)).unwrap();
        let mut client = trial.client(Protocol::Browser).await;
        let (mut echo, mut size) = (client.send(request).await.unwrap().into_body(), 0);
        while let Some(Ok(frame)) = echo.frame().await {
            size += frame.data_ref().map_or(0, hyper::body::Bytes::len);
        }
        size == 100 << 20
    };
    let began = Instant::now();
    let are_whole = join_all((0..10).map(upload)).await.into_iter().all(|is_whole| is_whole);
    let (took, peak) = (began.elapsed().as_millis(), lab::memory(trial.daemon.id(), "VmHWM"));
    let cells = [
        "Kept request bodies, with ten of 100 MiB".into(),
        "Nothing; they pass".into(),
        format!("{took} ms"),
        format!("{peak:.0} MiB"),
    ];
    table.row(&cells, "Whole", are_whole);
}

/// Nobody reads the replies. Those that fit wait on disk.
async fn replies(table: &mut Table, limit: &str, count: usize, mebibytes: usize) {
    let trial = Trial::start().await;
    let mut clients = join_all((0..count).map(|_| trial.client(Protocol::Rest))).await;
    let refused = async {
        let request = || Request::get(format!("/api/v1/large?mebibytes={mebibytes}")).body(full("")).unwrap();
        let replies = join_all(clients.iter_mut().map(async |client| client.send(request()).await.unwrap())).await;
        match replies.into_iter().find(|reply| reply.status() != 200) {
            Some(refusal) => message_in(&refusal.into_body().collect().await.unwrap().to_bytes()),
            None => "nothing".into(),
        }
    };
    trial.judge(table, (limit, AFTER_TRANSFER), (), refused).await;
}

async fn message(table: &mut Table, protocol: Protocol) {
    let trial = Trial::start().await;
    let mut huge = App::new("huge", "file:///repo");
    huge.metadata.labels.insert("filler".into(), "x".repeat(257 << 20));
    trial.cluster.apps.create(huge);
    let mut client = trial.client(protocol).await;
    let refused = async {
        let first = async { client.watch(Query::named("huge")).await?.next().await };
        first.await.map_or_else(|failure| failure.message, |_| "nothing".into())
    };
    trial.judge(table, (&format!("One message of a stream, 256 MiB, {protocol:?}"), AFTER_TRANSFER), (), refused).await;
}
