//! What a command ends with: its output, or a failure.

use std::io::{self, Write};

use crate::{
    base::{Fault, Kind},
    config::Settings,
    control::DaemonError,
};

/// Why a command stops, and with which exit code.
pub struct Failure(pub Fault, pub u8);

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

/// Prints to stdout. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}

pub fn several_targets(targets: &[Settings], remedy: &str) -> Fault {
    let names: Vec<_> = targets.iter().map(|target| target.name.as_str()).collect();
    Fault::config(format!("there are {} targets", names.len()), format!("{remedy} with --target: {}", names.join(", ")))
}

pub fn no_signals(error: &io::Error) -> Fault {
    Fault::config(format!("cannot listen for signals: {error}"), "check the process's limits")
}
