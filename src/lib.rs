//! One address on localhost that always leads to Argo CD.
//!
//! The product is the binary; this library only hands it its entry point. `docs/architecture.md` maps the modules.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod admin;
mod argo;
mod backend;
mod base;
mod calls;
mod cli;
mod config;
mod core_server;
mod daemon;
mod deploy;
mod dial;
mod discover;
mod doctor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod listen;
mod login;
mod pool;
mod route;
mod telemetry;

/// Runs the `argotether` command line with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
