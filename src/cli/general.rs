//! The flags of every command that starts a daemon.

use std::path::PathBuf;

use clap::Args;
use tracing::level_filters::LevelFilter;

use crate::{
    config::{Options, Sources},
    telemetry::logs::{self, Format, Prefix},
};

#[derive(Args)]
#[command(next_help_heading = "General")]
pub struct General {
    /// The config file [default: ~/.config/argotether/config.toml, unless a flag names a cluster]
    #[arg(long, env = "ARGOTETHER_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Only this one of the file's targets
    #[arg(long = "target", env = "ARGOTETHER_TARGET", value_name = "NAME")]
    pub target_name: Option<String>,
    /// How logs are written to stderr
    #[arg(long, env = "ARGOTETHER_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: Format,
    /// One of error, warn, info and debug
    #[arg(long, env = "ARGOTETHER_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
}

impl General {
    pub fn sources(&self, flags: Options) -> Sources {
        Sources { file: self.config.clone(), target: self.target_name.clone(), flags }
    }

    /// An error that stops the program is printed at every level.
    pub fn start_logs(&self, prefix: Prefix) {
        logs::start(self.log_format, self.log_level.max(LevelFilter::ERROR), prefix);
    }

    /// For a command whose own output says all that its tether would log, so only `--log-level debug` shows that too.
    pub fn start_quiet_logs(&mut self) {
        if self.log_level < LevelFilter::DEBUG {
            self.log_level = LevelFilter::ERROR;
        }
        self.start_logs(Prefix::Name);
    }
}
