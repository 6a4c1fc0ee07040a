//! argotether beside the other ways to reach Argo CD. They take turns within each round, in a shuffled order.

use std::{process::Stdio, time::Duration};

use argotether_sim::daemon::{Finished, User};
use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    process::Child,
    time::{Instant, sleep},
};

use crate::{
    lab,
    table::{Samples, Table},
    wire::Connection,
};

const ROUNDS: usize = 11;
/// A large reply takes up to twice as long when the server collects garbage meanwhile.
const NOISY_ROUNDS: usize = 41;
const LONG_LINK_MS: u64 = 50;
const CLIENTS: usize = 16;
const BURST: Duration = Duration::from_secs(2);
const LARGE_MIB: usize = 20;

/// argotether or `kubectl port-forward`, running.
struct Tunnel {
    process: Child,
    address: String,
}

impl Tunnel {
    /// Returns with its first reply. The first way is argotether's.
    async fn start(user: &User, way: usize) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let address = format!("127.0.0.1:{port}");
        let mut command = if way == 0 { user.command(&["run", "--listen", &address]) } else { user.program("kubectl") };
        if way != 0 {
            command.args(["port-forward", "svc/argocd-server", "-n", "argocd", &format!("{port}:443")]);
        }
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        for _ in 0..30_000 {
            if let Ok(mut connection) = Connection::open(&address, false).await {
                connection.version().await;
                return Self { process, address };
            }
            sleep(Duration::from_millis(1)).await;
        }
        panic!("nothing listens on {address}");
    }

    async fn pair(user: &User) -> [Self; 2] {
        [Self::start(user, 0).await, Self::start(user, 1).await]
    }

    fn id(&self) -> u32 {
        self.process.id().unwrap()
    }
}

/// A first round warms every way's caches, and is not counted.
async fn rounds<const WAYS: usize>(count: usize, mut measure: impl AsyncFnMut(usize) -> f64) -> [Samples; WAYS] {
    let mut samples = std::array::from_fn(|_| Samples::default());
    // A fixed rotation would fall into step with the server's garbage collector.
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..=lab::setting("BENCH_ROUNDS", count) {
        let mut order: Vec<_> = (0..WAYS).collect();
        random.shuffle(&mut order);
        for way in order {
            let value = measure(way).await;
            samples[way].0.extend((round > 0).then_some(value));
        }
    }
    samples
}

async fn milliseconds<T>(work: impl Future<Output = T>) -> f64 {
    let began = Instant::now();
    let _kept_until_timed = work.await;
    began.elapsed().as_secs_f64() * 1e3
}

/// One row. The ratio is how many times better we are, and more of a rate is better.
fn compare(
    table: &mut Table,
    work: &str,
    unit: &str,
    ours: &Samples,
    (peer, theirs): (&str, &Samples),
    goal: Option<f64>,
) {
    let ratios = if unit == "/s" { ours.over(theirs) } else { theirs.over(ours) };
    let shown = |samples: &Samples| format!("{:.1$} {unit}", samples.median(), usize::from(samples.median() < 100.0));
    let spread = format!("{:.2} ({:.2} to {:.2})", ratios.median(), ratios.quantile(25), ratios.quantile(75));
    let cells = [work.to_owned(), shown(ours), format!("{peer}: {}", shown(theirs)), spread];
    let goal_text = goal.map_or("none".to_owned(), |goal| goal.to_string());
    table.row(&cells, &goal_text, goal.is_none_or(|goal| ratios.median() >= goal));
}

pub async fn run(table: &mut Table) {
    Table::head(&["Work", "argotether", "Peer", "Times better (quartiles)"]);
    let only = std::env::var("BENCH_ONLY").unwrap_or_default();
    let is_wanted = |name: &str| only.is_empty() || only == name;
    if is_wanted("cli") {
        command_line(table).await;
    }
    if is_wanted("start") {
        connecting(table).await;
    }
    if is_wanted("small") {
        small_calls(table).await;
    }
    if is_wanted("large") {
        large_replies(table).await;
    }
}

async fn command_line(table: &mut Table) {
    let user = lab::user(LONG_LINK_MS).await;
    let [ours, kubectl] = Tunnel::pair(&user).await;
    let get = ["argocd", "app", "get", "quick"];
    let ways = [
        [&get[..], &["--insecure", "--server", &ours.address]].concat(),
        [&get[..], &["--insecure", "--server", &kubectl.address]].concat(),
        [&get[..], &["--insecure", "--port-forward", "--port-forward-namespace", "argocd"]].concat(),
        [&get[..], &["--core"]].concat(),
        [&get[..], &["--insecure", "--server", lab::SERVICE]].concat(),
    ];
    let [ours, kubectl, forward, core, direct, exec] = rounds(ROUNDS, async |way| {
        let mut command = match ways.get(way) {
            Some(words) => {
                let mut command = user.program(words[0]);
                command.args(&words[1..]);
                command
            }
            None => user.command(&[&["exec", "--"], &get[..]].concat()),
        };
        milliseconds(async { assert!(Finished::of(&mut command).await.ok().contains("argocd/quick")) }).await
    })
    .await;
    let work = "`argocd app get`, 50 ms";
    compare(table, work, "ms", &ours, ("kubectl", &kubectl), Some(3.3));
    compare(table, work, "ms", &ours, ("`--port-forward`", &forward), None);
    compare(table, work, "ms", &ours, ("`--core`", &core), None);
    // The CLI makes five calls, one after the other.
    let floor = Samples(direct.0.iter().map(|time| time + 5.0 * LONG_LINK_MS as f64).collect());
    compare(table, work, "ms", &ours, ("no tunnel, plus five round trips", &floor), None);
    compare(table, "`exec` around it, 50 ms", "ms", &exec, ("`--port-forward`", &forward), Some(1.0));
}

async fn connecting(table: &mut Table) {
    let user = lab::user(LONG_LINK_MS).await;
    let tunnels = Tunnel::pair(&user).await;
    let call = async |address| Connection::open(address, false).await.unwrap().version().await;
    let [ours, kubectl] = rounds(ROUNDS, async |way| milliseconds(call(&tunnels[way].address)).await).await;
    compare(table, "REST call on a new connection, 50 ms", "ms", &ours, ("kubectl", &kubectl), Some(3.5));
    let [ours, kubectl] = rounds(ROUNDS, async |way| milliseconds(Tunnel::start(&user, way)).await).await;
    compare(table, "Start to first reply, 50 ms", "ms", &ours, ("kubectl", &kubectl), Some(1.0));
    let [ours, kubectl] = rounds(ROUNDS, async |way| {
        let tunnel = Tunnel::start(&user, way).await;
        sleep(Duration::from_millis(500)).await;
        lab::memory(tunnel.id(), "VmRSS")
    })
    .await;
    compare(table, "Idle memory", "MiB", &ours, ("kubectl", &kubectl), Some(4.0));
}

async fn small_calls(table: &mut Table) {
    let tunnels = Tunnel::pair(&lab::user(0).await).await;
    let mut costs = [Samples::default(), Samples::default()];
    let [ours, kubectl, direct] = rounds(ROUNDS, async |way| {
        let tunnel = tunnels.get(way);
        let address = tunnel.map_or(lab::SERVICE, |tunnel| &tunnel.address);
        let mut clients = join_all((0..CLIENTS).map(async |_| Connection::open(address, true).await.unwrap())).await;
        join_all(clients.iter_mut().map(Connection::version)).await;
        let (cpu_before, began) = (tunnel.map(|tunnel| lab::cpu_time(tunnel.id())), Instant::now());
        let keep_calling = |mut client: Connection| async move {
            let mut calls = 0_u32;
            while began.elapsed() < BURST {
                client.version().await;
                calls += 1;
            }
            calls
        };
        let counts = join_all(clients.into_iter().map(|client| tokio::spawn(keep_calling(client)))).await;
        let calls = f64::from(counts.into_iter().map(Result::unwrap).sum::<u32>());
        if let Some((tunnel, before)) = tunnel.zip(cpu_before) {
            costs[way].0.push(lab::cpu_time(tunnel.id()).saturating_sub(before).as_secs_f64() * 1e6 / calls);
        }
        calls / began.elapsed().as_secs_f64()
    })
    .await;
    let work = "Small gRPC calls, 16 clients, no delay";
    compare(table, work, "/s", &ours, ("kubectl", &kubectl), Some(1.2));
    compare(table, work, "/s", &ours, ("no tunnel", &direct), None);
    let [ours, kubectl] = costs.map(|Samples(all)| Samples(all[1..].to_vec()));
    compare(table, "CPU for each of those calls", "µs", &ours, ("kubectl", &kubectl), Some(1.5));
}

async fn large_replies(table: &mut Table) {
    let filler = json!([{ "name": "filler", "value": "x".repeat(1 << 20) }]);
    lab::add_applications("large", 0..LARGE_MIB, &filler).await;
    let token = lab::token();
    let has_all = async || {
        Connection::open(lab::SERVICE, true).await.unwrap().list("bench=large", &token).await.0 > LARGE_MIB << 20
    };
    argotether_sim::eventually("argocd-server has them all", has_all).await;
    for round_trip in [0, LONG_LINK_MS] {
        let tunnels = Tunnel::pair(&lab::user(round_trip).await).await;
        for (protocol, is_grpc) in [("gRPC", true), ("REST", false)] {
            let open = async |tunnel: &Tunnel| Connection::open(&tunnel.address, is_grpc).await.unwrap();
            let mut connections = join_all(tunnels.iter().map(open)).await;
            let mut tails = Samples::default();
            let [ours, kubectl] = rounds(NOISY_ROUNDS, async |way| {
                milliseconds(async {
                    let (size, tail) = connections[way].list("bench=large", &token).await;
                    assert!(size > LARGE_MIB << 20);
                    tails.0.extend((way == 0).then_some(tail.as_secs_f64() * 1e3));
                })
                .await
            })
            .await;
            let work = format!("A 20 MiB reply, {protocol}, {round_trip} ms (handed on in {:.0} ms)", tails.median());
            compare(table, &work, "ms", &ours, ("kubectl", &kubectl), Some(1.0));
        }
    }
    lab::remove_applications("large").await;
}
