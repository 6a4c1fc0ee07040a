//! Through nginx at a distance, against the CLI's own way through the same gateway.

use std::time::Duration;

use argotether_sim::{daemon::Finished, gateway::Gateway, link::Link};

use crate::{
    lab,
    rounds::{compare, milliseconds, rounds},
    table::Table,
};

const ROUNDS: usize = 21;

pub async fn run(table: &mut Table) {
    Table::head(&["Work", "argotether", "Peer", "Times better (quartiles)"]);
    for (description, name) in [("nginx grpc", "gRPC"), ("nginx", "HTTP/1.1 only")] {
        let gateway = Gateway::start(description).await;
        let link = Link::to(gateway.address).await;
        link.set(|link| link.round_trip = Duration::from_millis(50));
        let (address, authority) = (link.address.to_string(), format!("{}/pki/ca.crt", lab::folder()));
        let user = lab::user(0).await.with("ARGOTETHER_SERVER", &address).with("ARGOTETHER_SERVER_CA", &authority);
        let (daemon, get) = (user.start(&[]).await, ["app", "get", "quick"]);
        // We verify the gateway's certificate, and `env` tells the CLI not to verify ours, which is on loopback.
        let [ours, direct, exec, unverified] = rounds(ROUNDS, async |way| {
            let mut command = if way == 2 { user.command(&["exec", "--", "argocd"]) } else { user.program("argocd") };
            command.args(get).args(match way {
                0 => vec!["--server", &daemon.address, "--insecure"],
                1 => vec!["--server", &address, "--grpc-web", "--server-crt", &authority],
                2 => vec![],
                _ => vec!["--server", &address, "--grpc-web", "--insecure"],
            });
            milliseconds(async { assert!(Finished::of(&mut command).await.ok().contains("argocd/quick")) }).await
        })
        .await;
        compare(table, &format!("`argocd app get`, 50 ms, {name}"), "ms", &ours, ("`--grpc-web`", &direct), Some(2.0));
        compare(
            table,
            &format!("`argocd app get`, 50 ms, {name}"),
            "ms",
            &ours,
            ("the same with `--insecure`", &unverified),
            None,
        );
        compare(table, &format!("`exec` around it, 50 ms, {name}"), "ms", &exec, ("`--grpc-web`", &direct), None);
    }
}
