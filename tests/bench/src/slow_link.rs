//! 500 applications behind a link of 20 Mbit/s and 50 ms, beside kubectl.

use std::{cell::Cell, time::Duration};

use argotether_sim::{
    daemon::{Finished, User},
    estate,
};
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    lab,
    rounds::{Tunnel, compare, milliseconds, rounds},
    table::{Samples, Table},
    wire::Connection,
};

const APPLICATIONS: usize = 500;
const ROUNDS: usize = 11;
/// For what is far from its goal, and takes kubectl long.
const FEW_ROUNDS: usize = 3;
const NOISY_APPLICATIONS: usize = 10;
/// Terraform's default parallelism.
const PARALLEL_READS: usize = 10;

pub async fn run(table: &mut Table) {
    Table::head(&["Work", "argotether", "Peer", "Times better (quartiles)"]);
    lab::add_estate(0..APPLICATIONS).await;
    let user = lab::user_behind_slow_link().await;
    lists(table, &user).await;
    let tunnels = Tunnel::pair(&user).await;
    terraform(table, &tunnels).await;
    opening_a_watch(table, &tunnels).await;
    beside_a_download(table, &tunnels, "the list", "bench=estate").await;
    lab::add_applications(
        "noise",
        0..NOISY_APPLICATIONS,
        &json!([{ "name": "noise", "value": estate::noise(1 << 20, 1) }]),
    )
    .await;
    lab::until_listed("bench=noise", NOISY_APPLICATIONS).await;
    beside_a_download(table, &tunnels, "10 MiB of noise", "bench=noise").await;
    lab::remove_applications("noise").await;
    lab::remove_applications("estate").await;
}

/// Each time through a tunnel that has just started, and so knows nothing of the link yet.
async fn lists(table: &mut Table, user: &User) {
    let [ours, kubectl, direct] = rounds(ROUNDS, async |way| {
        let (tunnel, mut command) = (Tunnel::start(user, way.min(1)).await, user.program("argocd"));
        command.args(["app", "list", "--insecure", "--server", if way < 2 { &tunnel.address } else { lab::SERVICE }]);
        milliseconds(async { assert!(Finished::of(&mut command).await.ok().lines().count() > APPLICATIONS) }).await
    })
    .await;
    compare(table, "`argocd app list`", "ms", &ours, ("kubectl", &kubectl), Some(5.0));
    compare(table, "`argocd app list`", "ms", &ours, ("no tunnel and no link", &direct), None);
    let [ours, kubectl] = rounds(FEW_ROUNDS, async |way| {
        let tunnel = Tunnel::start(user, way).await;
        milliseconds(async {
            let mut connection = Connection::open(&tunnel.address, false).await.unwrap();
            assert!(connection.list("bench=estate", &lab::token()).await.0 > APPLICATIONS * 29_000);
        })
        .await
    })
    .await;
    compare(table, "The REST list, without gzip", "ms", &ours, ("kubectl", &kubectl), Some(8.0));
}

/// The provider reads each application with a List by name.
async fn terraform(table: &mut Table, tunnels: &[Tunnel; 2]) {
    let token = lab::token();
    let [ours, kubectl] = rounds(ROUNDS, async |way| {
        milliseconds(async {
            let connection = Connection::open(&tunnels[way].address, true).await.unwrap();
            let read =
                async |number| assert!(connection.share().list_one(&format!("estate-{number}"), &token).await > 15_000);
            stream::iter(0..200).for_each_concurrent(PARALLEL_READS, read).await;
        })
        .await
    })
    .await;
    compare(table, "200 reads as Terraform makes them", "ms", &ours, ("kubectl", &kubectl), Some(1.0));
}

async fn opening_a_watch(table: &mut Table, tunnels: &[Tunnel; 2]) {
    let (token, path) = (lab::token(), estate::ui_watch(&lab::list_version().await));
    let [ours, kubectl] = rounds(FEW_ROUNDS, async |way| {
        let before = lab::bytes_received().await;
        let mut connection = Connection::open(&tunnels[way].address, false).await.unwrap();
        let answered = timeout(Duration::from_secs(2), connection.watch(&path, &token)).await;
        assert!(answered.is_err(), "the watch was answered although nothing changed");
        (lab::bytes_received().await - before) as f64 / 1e3
    })
    .await;
    below(table, "Bytes for opening the UI's watch", "kB", [&ours, &kubectl], 100.0);
}

/// Small calls follow one another for as long as the download lasts, and the slowest counts.
async fn beside_a_download(table: &mut Table, tunnels: &[Tunnel; 2], what: &str, selector: &str) {
    let token = lab::token();
    for (protocol, is_grpc) in [("REST", false), ("gRPC", true)] {
        let [ours, kubectl] = rounds(FEW_ROUNDS, async |way| {
            let open = async |_| Connection::open(&tunnels[way].address, is_grpc).await.unwrap();
            let [mut downloader, mut caller] = join_all((0..2).map(open)).await.try_into().ok().unwrap();
            let (is_done, mut slowest) = (Cell::new(false), 0.0_f64);
            let download = async {
                downloader.list(selector, &token).await;
                is_done.set(true);
            };
            let calls = async {
                while !is_done.get() {
                    slowest = slowest.max(milliseconds(caller.version()).await);
                    sleep(Duration::from_millis(10)).await;
                }
            };
            tokio::join!(download, calls);
            slowest
        })
        .await;
        below(table, &format!("The slowest small {protocol} call beside {what}"), "ms", [&ours, &kubectl], 400.0);
    }
}

fn below(table: &mut Table, work: &str, unit: &str, [ours, kubectl]: [&Samples; 2], limit: f64) {
    let [ours, kubectl] = [ours, kubectl].map(Samples::median);
    let cells = [work.into(), format!("{ours:.0} {unit}"), format!("kubectl: {kubectl:.0} {unit}"), String::new()];
    table.row(&cells, &format!("{limit} {unit}"), ours < limit);
}
