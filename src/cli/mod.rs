//! The command line: one file for each subcommand.

mod client;
mod deploy;
mod detach;
mod doctor;
mod env;
mod exec;
mod init;
mod login;
mod manual;
mod open;
mod other_context;
mod reload;
mod run;
mod service;
mod status;
mod stop;
mod variables;
mod wait;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::{
    base::{Fault, Kind, platform},
    config::{Options, Settings, Sources},
    control::{DaemonError, shell_target},
    net::tls,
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
    Run(run::RunArguments),
    /// Run one command with a private tether to Argo CD
    Exec(exec::ExecArguments),
    /// Make a commit live and healthy in an application and all below it, or fail with the reason
    Deploy(Box<deploy::DeployArguments>),
    /// Log in to Argo CD once, for the CLI, Terraform, curl and the browser
    Login(Box<login::LoginArguments>),
    /// End that login
    Logout(Box<login::LogoutArguments>),
    /// Print the variables that send the CLI and Terraform to a running daemon
    Env(env::EnvArguments),
    /// Open Argo CD in a browser, signed in where the daemon lends its access
    Open(open::OpenArguments),
    /// Show what the running daemons are doing
    Status(status::StatusArguments),
    /// Wait until a running daemon is ready
    Wait(wait::WaitArguments),
    /// Drain and stop a running daemon
    Stop(stop::StopArguments),
    /// Have a running daemon read its config file again
    Reload(reload::ReloadArguments),
    /// Say why the connection or an application is broken, and how to mend it
    Doctor(doctor::DoctorArguments),
    /// Add a target to the config file for each of your contexts that has Argo CD
    Init(init::InitArguments),
    /// Install or remove the background service
    Service(service::ServiceArguments),
    /// Print shell completions
    Completions(manual::Completions),
    /// Print the man page
    Man(manual::Manual),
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
    /// The config file [default: ~/.config/argotether/config.toml, unless a flag names a cluster]
    #[arg(long, env = "ARGOTETHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only this one of the file's targets
    #[arg(long = "target", env = "ARGOTETHER_TARGET", value_name = "NAME")]
    target_name: Option<String>,
    /// How logs are written to stderr
    #[arg(long, env = "ARGOTETHER_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
    /// One of error, warn, info and debug
    #[arg(long, env = "ARGOTETHER_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl General {
    fn sources(&self, flags: Options) -> Sources {
        Sources { file: self.config.clone(), target: self.target_name.clone(), flags }
    }

    /// An error that stops the program is printed at every level.
    fn start_logs(&self, prefix: Prefix) {
        logs::start(self.log_format, self.log_level.max(LevelFilter::ERROR), prefix);
    }

    /// For a command whose own output says all that its tether would log, so only `--log-level debug` shows that too.
    fn start_quiet_logs(&mut self) {
        if self.log_level < LevelFilter::DEBUG {
            self.log_level = LevelFilter::ERROR;
        }
        self.start_logs(Prefix::Name);
    }
}

/// Why a command stops, and with which exit code.
struct Failure(Fault, u8);

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let code = if fault.kind == Kind::Config { 2 } else { 1 };
        Self(fault, code)
    }
}

impl From<DaemonError> for Failure {
    fn from(error: DaemonError) -> Self {
        match error {
            DaemonError::Failed(fault) => Self(fault, 1),
            DaemonError::Ambiguous(fault) => Self(fault, 2),
            DaemonError::NotRunning(fault) => Self(fault, 3),
        }
    }
}

pub fn main() -> ExitCode {
    if let Some(code) = crate::backend::core::k8s_auth::run_if_called() {
        return code;
    }
    let parsed = CommandLine::try_parse().inspect_err(|error| {
        if error.use_stderr() {
            env::on_usage_error();
        }
    });
    let command = parsed.unwrap_or_else(|error| error.exit()).command;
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
            Command::Deploy(arguments) => Box::pin(deploy::main(*arguments)).await,
            Command::Login(arguments) => Box::pin(login::log_in(*arguments)).await,
            Command::Logout(arguments) => Box::pin(login::log_out(*arguments)).await,
            Command::Status(arguments) => status::main(arguments).await,
            Command::Env(arguments) => env::main(arguments).await,
            Command::Open(arguments) => open::main(arguments).await,
            Command::Wait(arguments) => wait::main(arguments).await,
            Command::Stop(arguments) => stop::main(arguments).await,
            Command::Reload(arguments) => reload::main(arguments).await,
            Command::Doctor(arguments) => Box::pin(doctor::main(arguments)).await,
            Command::Init(arguments) => init::main(&arguments).await,
            Command::Service(arguments) => service::main(arguments),
            Command::Completions(arguments) => Ok(manual::completions(&arguments)),
            Command::Man(arguments) => Ok(manual::manual(&arguments)),
            Command::Guard { folder, command } => {
                let guarded = crate::backend::core::child::guard(&folder, &command).await;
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
    runtime.block_on(crate::auth::finish_renewals());
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_timeout(std::time::Duration::from_millis(50));
    crate::base::stderr::flush();
    code.into()
}

/// Prints to stdout. A reader that has left, such as `head`, is no error.
fn print(text: &str) {
    use std::io::Write;
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn several_targets(targets: &[Settings], remedy: &str) -> Fault {
    let names: Vec<_> = targets.iter().map(|target| target.name.as_str()).collect();
    Fault::config(format!("there are {} targets", names.len()), format!("{remedy} with --target: {}", names.join(", ")))
}

fn no_signals(error: &std::io::Error) -> Fault {
    Fault::config(format!("cannot listen for signals: {error}"), "check the process's limits")
}
