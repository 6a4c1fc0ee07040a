//! The command line: one file for each subcommand.

mod env;
mod exec;
mod open;
mod run;
mod running;
mod status;
mod variables;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::{
    base::{Fault, platform, tls},
    telemetry::logs::{self, Format, Prefix},
};

/// One address on localhost that always leads to Argo CD.
#[derive(Parser)]
#[command(name = "argotether", version, max_term_width = 120)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve Argo CD on localhost until stopped
    Run(run::Arguments),
    /// Run one command with a private tether to Argo CD
    Exec(exec::Arguments),
    /// Print the variables that send the CLI and Terraform to a running daemon
    Env(env::Arguments),
    /// Open Argo CD in a browser, signed in where the daemon lends its access
    Open(open::Arguments),
    /// Show what the running daemons are doing
    Status(status::Arguments),
    #[command(hide = true)]
    Witness,
    #[command(hide = true)]
    Guard {
        folder: PathBuf,
        #[arg(last = true)]
        command: Vec<std::ffi::OsString>,
    },
}

/// What every command that starts a daemon takes.
#[derive(Args)]
#[command(next_help_heading = "General")]
struct General {
    /// A TOML file with the same settings as the flags
    #[arg(long, env = "ARGOTETHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// How logs are written to stderr
    #[arg(long, env = "ARGOTETHER_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
    /// One of error, warn, info and debug
    #[arg(long, env = "ARGOTETHER_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl General {
    /// An error that stops the program is printed at every level.
    fn start_logs(&self, prefix: Prefix) {
        logs::start(self.log_format, self.log_level.max(LevelFilter::ERROR), prefix);
    }
}

/// Why a command stops, and with which exit code.
struct Failure(Fault, u8);

pub fn main() -> ExitCode {
    let command = CommandLine::parse().command;
    tls::install_provider();
    platform::raise_descriptor_limit();
    // One thread: the work is all I/O, and handing it between threads would cost more than it shares.
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            eprintln!("argotether: error: cannot start: {error}");
            return ExitCode::FAILURE;
        }
    };
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(arguments) => run::main(arguments).await,
            Command::Exec(arguments) => exec::main(arguments).await,
            Command::Status(arguments) => status::main(arguments).await,
            Command::Env(arguments) => env::main(arguments).await,
            Command::Open(arguments) => open::main(arguments).await,
            Command::Guard { folder, command } => {
                let guarded = crate::core_server::child::guard(&folder, &command).await;
                guarded.map(|()| 0).map_err(|error| Failure(Fault::config(error, "check --argocd-bin"), 1))
            }
            Command::Witness => exec::witness::main().await,
        }
    });
    let code = outcome.unwrap_or_else(|Failure(fault, code)| {
        logs::start(Format::Text, LevelFilter::ERROR, Prefix::Name);
        tracing::error!("{fault}");
        code
    });
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_timeout(std::time::Duration::from_millis(50));
    code.into()
}

/// Prints to stdout. A reader that has left, such as `head`, is no error.
fn print(text: &str) {
    use std::io::Write;
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn no_signals(error: &std::io::Error) -> Fault {
    Fault::config(format!("cannot listen for signals: {error}"), "check the process's limits")
}
