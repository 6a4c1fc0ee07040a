//! `argotether exec`

pub mod witness;

use std::{ffi::OsString, io, time::Duration};

use clap::Args;
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use self::witness::Witness;
use super::{
    Failure, General,
    variables::{self, Variables},
};
use crate::{
    admin::control,
    base::{
        Fault,
        platform::{self, Signal, Signals},
    },
    config::{self, Address, CallOptions, ListenOptions, Options, TargetOptions},
    daemon::{Progress, Tether},
    telemetry::logs::Prefix,
};

// As with `env` and `timeout`, so that ours can be told from the command's own.
const OUR_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NO_SUCH_COMMAND: u8 = 127;

#[derive(Args)]
#[command(after_help = "\
Exits with the command's code, or with 125 if argotether itself fails.

Examples:
  argotether exec -- argocd app sync shop
  argotether exec --context prod -- terraform apply")]
pub struct Arguments {
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    calls: CallOptions,
    #[command(flatten)]
    general: General,
}

pub async fn main(Arguments { command, target, calls, general }: Arguments) -> Result<u8, Failure> {
    general.start_logs(Prefix::Name);
    let ours = |fault| Failure(fault, OUR_FAILURE);
    let mut signals = Signals::listen(&Signal::ALL).map_err(|error| ours(super::no_signals(&error)))?;
    let listener = ListenOptions { listen: Some(Address::Ip(([127, 0, 0, 1], 0).into())), ..ListenOptions::default() };
    let settings = config::load(general.config.as_deref(), &Options { target, calls, listener }).map_err(ours)?;
    let tether = Tether::start(&settings, true).map_err(ours)?;
    let is_found = async { if settings.is_lazy { Ok(()) } else { found(&tether, settings.hold).await } };
    let mut witness = tokio::select! {
        started = async { tokio::try_join!(Witness::start(), is_found) } => started.map_err(ours)?.0,
        signal = signals.next() => return Ok(platform::exit_code_for(signal)),
    };

    let scratch = tempfile::tempdir().map_err(|error| {
        ours(Fault::config(format!("cannot make a folder: {error}"), "set TMPDIR to a writable one"))
    })?;
    let variables = variables::for_clients(&tether.target.handout(), scratch.path()).map_err(ours)?;
    let mut child = start(&command, &tether, variables)?;
    witness.watch_over(child.id()).await;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status,
            () = witness.pass_on(&mut signals) => {}
        }
    };
    tokio::join!(witness.dismiss(), tether.stop());
    status
        .map(platform::exit_code)
        .map_err(|error| ours(Fault::config(format!("lost track of the command: {error}"), "run it again")))
}

/// The command need not wait for a pod, since its calls will. But a wrong target stops it from starting at all.
async fn found(tether: &Tether, hold: Duration) -> Result<(), Fault> {
    let mut progress = tether.progress.clone();
    let _ = progress.wait_for(|progress| !matches!(progress, Progress::Looking(None))).await;
    let is_settled = |progress: &Progress| !matches!(progress, Progress::Looking(Some(fault)) if !fault.is_lasting());
    let _ = timeout(hold, progress.wait_for(is_settled)).await;
    match progress.borrow().clone() {
        Progress::Looking(Some(fault)) => Err(fault),
        _ => Ok(()),
    }
}

fn start(words: &[OsString], tether: &Tether, variables: Variables) -> Result<Child, Failure> {
    let (program, arguments) =
        words.split_first().map_or((OsString::new(), words), |(first, rest)| (first.clone(), rest));
    let mut command = Command::new(&program);
    command.args(arguments);
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.envs(tether.control_socket.as_ref().map(|path| (control::VARIABLE, path)));
    command.spawn().map_err(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { NO_SUCH_COMMAND } else { CANNOT_RUN };
        Failure(Fault::config(format!("cannot run {}: {error}", program.display()), "check its name and PATH"), code)
    })
}
