//! `argotether run`

use clap::Args;
use tracing::info;

use super::{Failure, General};
use crate::{
    base::{
        Fault, Kind,
        platform::{Signal, Signals},
    },
    config::{self, CallOptions, ListenOptions, Options, TargetOptions},
    daemon::{Progress, Tether},
    telemetry::logs::Prefix,
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  argotether run                              in place of kubectl port-forward svc/argocd-server -n argocd 8080:443
  argotether run --context prod -n gitops --listen localhost:9090")]
pub struct Arguments {
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    listener: ListenOptions,
    #[command(flatten)]
    calls: CallOptions,
    #[command(flatten)]
    general: General,
}

pub async fn main(Arguments { target, listener, calls, general }: Arguments) -> Result<u8, Failure> {
    general.start_logs(Prefix::Time);
    let failure = |fault: Fault| {
        let code = if fault.kind == Kind::Config { 2 } else { 1 };
        Failure(fault, code)
    };
    let mut signals =
        Signals::listen(&[Signal::Interrupt, Signal::Terminate]).map_err(|error| failure(super::no_signals(&error)))?;
    let settings = config::load(general.config.as_deref(), &Options { target, calls, listener }).map_err(failure)?;
    let tether = Tether::start(&settings, false).map_err(failure)?;
    tokio::select! {
        Some(fault) = refusal_at_start(&tether) => return Err(failure(fault)),
        _ = signals.next() => {}
    }
    info!("stopping");
    tokio::select! {
        () = tether.drain() => Ok(0),
        _ = signals.next() => Ok(1),
    }
}

/// Only the cluster's first answer can stop the daemon. One that started offline keeps trying, and a credential
/// plugin may be failing for the same reason.
async fn refusal_at_start(tether: &Tether) -> Option<Fault> {
    let mut progress = tether.progress.clone();
    let first = progress.wait_for(|progress| !matches!(progress, Progress::Looking(None))).await.ok()?.clone();
    match first {
        Progress::Looking(Some(fault)) if fault.is_lasting() && fault.kind != Kind::Credentials => Some(fault),
        _ => None,
    }
}
