//! `argotether wait`

use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Failure, running::DaemonSelector};
use crate::{
    base::{Fault, Kind, clock, text},
    config::Span,
    telemetry::Snapshot,
};

/// How often a credential plugin that has failed is run again for us.
const RETRY_EVERY: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(after_help = "Exits with 0 once every target, or the one named, is ready, and with 1 at the timeout.")]
pub struct WaitArguments {
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
    #[command(flatten)]
    which: DaemonSelector,
}

pub async fn main(WaitArguments { timeout: Span(limit), which }: WaitArguments) -> Result<u8, Failure> {
    let (mut said, mut retried) = (String::new(), None::<Instant>);
    let wait = async {
        loop {
            let reason = match which.all().await {
                Ok(found) => {
                    let Some(unready) = found.iter().find(|running| !running.status.ready) else { break };
                    let stuck: Vec<_> = found.iter().filter(|running| lacks_credentials(&running.status)).collect();
                    if !stuck.is_empty() && retried.is_none_or(|at| at.elapsed() >= clock::scaled(RETRY_EVERY)) {
                        retried = Some(Instant::now());
                        // A daemon of an earlier version does not know the request, and is just waited for.
                        join_all(stuck.iter().map(|running| running.ask::<String>("POST /retry"))).await;
                    }
                    format!("{}: {}", unready.status.name, unready.status.reason())
                }
                Err(Failure(fault, _)) => format!("a daemon: {}", fault.cause),
            };
            if reason != said {
                eprintln!("argotether: waiting for {}", text::one_line(&reason));
                said = reason;
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    let outcome = timeout(limit.max(Duration::from_millis(200)), wait).await;
    outcome.map(|()| 0).map_err(|_| {
        Failure(
            Fault::config(format!("after {}, still waiting for {said}", text::duration(limit)), "or raise --timeout"),
            1,
        )
    })
}

fn lacks_credentials(status: &Snapshot) -> bool {
    status.hint.is_none()
        && status.fault.as_ref().is_some_and(|it| matches!(it.kind, Kind::Credentials | Kind::Rejected))
}
