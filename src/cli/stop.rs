//! `argotether stop`

use std::time::Duration;

use clap::Args;
use tokio::time::{sleep, timeout};

use super::{
    Failure,
    running::{self, DaemonSelector},
};
use crate::base::Fault;

const DEADLINE: Duration = Duration::from_secs(600);

#[derive(Args)]
#[command(
    after_help = "Calls in flight may finish first. With --target or --listen, the daemon's other targets go on."
)]
pub struct StopArguments {
    #[command(flatten)]
    which: DaemonSelector,
}

pub async fn main(StopArguments { which }: StopArguments) -> Result<u8, Failure> {
    let (daemon, count) = which.one_process().await?;
    let only = if count == 1 && which.is_narrowed() { daemon.status.name.as_str() } else { "" };
    daemon.ask::<String>(&format!("POST /stop/{only}")).await?;
    let is_ours = |running: &running::Running| {
        running.status.pid == daemon.status.pid && (only.is_empty() || running.status.name == only)
    };
    let gone = async {
        while running::at(vec![daemon.socket.clone()]).await.0.iter().any(is_ours) {
            sleep(Duration::from_millis(25)).await;
        }
    };
    timeout(DEADLINE, gone).await.map(|()| 0).map_err(|_| {
        Failure(Fault::config("it is still draining after 10 minutes", "send it SIGTERM to end it now"), 1)
    })
}
