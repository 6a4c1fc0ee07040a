//! What doing nothing costs.

use std::{fmt::Write, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::{lab, table::Table, wire::Connection};

const CLIENTS: usize = 1000;
const TARGETS: usize = 20;
/// Long enough for every regular timer to fire at least twice.
const QUIET: Duration = Duration::from_secs(30);

pub async fn run(table: &mut Table) {
    Table::head(&["Idle", "Measured"]);
    let user = lab::user(0).await;
    for (protocol, is_grpc) in [("gRPC", true), ("HTTP/1.1", false)] {
        let daemon = user.start(&[]).await;
        let connect = async |_| {
            let mut connection = Connection::open(&daemon.address, is_grpc).await.unwrap();
            connection.version().await;
            connection
        };
        let _clients: Vec<_> = stream::iter(0..CLIENTS).map(connect).buffer_unordered(50).collect().await;
        assert_eq!(daemon.status().await["clients"], CLIENTS);
        let memory = lab::memory(daemon.id(), "VmRSS");
        let work = format!("1,000 {protocol} clients over TLS, each after one call");
        table.row(&[work, format!("{memory:.1} MiB")], "64 MiB", memory <= 64.0);
    }

    let mut config = String::new();
    for number in 0..TARGETS {
        writeln!(config, "[targets.t{number}]\nlisten = \"127.0.0.1:0\"").unwrap();
    }
    let daemon = user.launch(&["--config", user.write("twenty.toml", config).to_str().unwrap()]).await;
    user.run(&["wait"]).await.ok();
    let before = lab::cpu_time(daemon.id());
    sleep(QUIET).await;
    let share = lab::cpu_time(daemon.id()).saturating_sub(before).div_duration_f64(QUIET) * 100.0;
    assert_eq!(user.run(&["status"]).await.ok().matches(" ready ").count(), TARGETS);
    let measured = format!("{share:.2}% of a core, {:.1} MiB", lab::memory(daemon.id(), "VmRSS"));
    table.row(&["20 targets".into(), measured], "1%", share < 1.0);
}
