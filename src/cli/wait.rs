//! `argotether wait`

use std::time::Duration;

use clap::Args;
use tokio::time::{sleep, timeout};

use super::{Failure, running::Which};
use crate::{
    base::{Fault, text},
    config::Span,
};

#[derive(Args)]
#[command(after_help = "Exits with 0 once every target, or the one named, is ready, and with 1 at the timeout.")]
pub struct WaitArguments {
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
    #[command(flatten)]
    which: Which,
}

pub async fn main(WaitArguments { timeout: Span(limit), which }: WaitArguments) -> Result<u8, Failure> {
    let mut said = String::new();
    let wait = async {
        loop {
            let reason = match which.all().await {
                Ok(found) => match found.iter().find(|running| !running.status.ready) {
                    Some(running) => format!("{}: {}", running.status.name, running.status.reason()),
                    None => break,
                },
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
