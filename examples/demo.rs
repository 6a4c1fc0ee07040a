//! Starts the real daemon on a simulated cluster, replaces the pod under traffic, and counts the calls that failed.

use std::{process::ExitCode, time::Duration};

use argotether_sim::{
    argocd,
    client::{Client, Protocol},
    daemon::User,
    kubernetes::{self, Cluster},
    messages::App,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

fn main() -> ExitCode {
    // Cargo does not build the binary for an example, so this program starts itself in that role.
    if std::env::args().len() > 1 { argotether::main() } else { demo() }
}

#[tokio::main]
async fn demo() -> ExitCode {
    let cluster = Cluster::start().await;
    cluster.add_pod(|_| {});
    cluster.apps.create(App::new("shop", "https://git.example.com/shop.git"));
    let user = User::new(std::env::current_exe().expect("this program's own path"));
    user.write(
        ".kube/config",
        cluster.kubeconfig(cluster.address, &serde_json::json!({ "token": kubernetes::TOKEN })).to_string(),
    );
    let daemon = user.start(&[]).await;
    println!("argotether serves a simulated Argo CD on {}.", daemon.address);
    println!("Four clients call it without pause. None of them retries or reconnects.\n");

    let stop = CancellationToken::new();
    let clients =
        Protocol::ALL.map(|protocol| tokio::spawn(keep_calling(daemon.address.clone(), protocol, stop.clone())));
    let pause = || sleep(Duration::from_millis(700));
    pause().await;
    println!("A rollout replaces the pod.");
    cluster.roll_out().await;
    pause().await;
    println!("The pod is deleted, and its replacement takes a while to start.");
    cluster.delete_pod(&cluster.pod_names()[0]).await;
    pause().await;
    cluster.add_pod(|_| {});
    pause().await;
    stop.cancel();

    println!("\nargotether's log:\n{}", daemon.log());
    let mut failed_in_all = 0;
    for (protocol, client) in Protocol::ALL.iter().zip(clients) {
        let (made, failed) = client.await.expect("the client's counts");
        println!("{:<8} {made:>4} calls, {failed} failed", format!("{protocol:?}"));
        failed_in_all += failed;
    }
    if failed_in_all == 0 {
        println!("\nNo call failed.");
    }
    ExitCode::from(u8::from(failed_in_all > 0))
}

async fn keep_calling(address: String, protocol: Protocol, stop: CancellationToken) -> (u32, u32) {
    let mut client = Client::connect(&address, protocol, true, argocd::TOKEN).await;
    let (mut made, mut failed) = (0, 0);
    while !stop.is_cancelled() {
        made += 1;
        failed += u32::from(client.get("shop").await.is_err());
        sleep(Duration::from_millis(10)).await;
    }
    (made, failed)
}
