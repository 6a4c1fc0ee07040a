//! The target that `env` has prepared this shell for, which other commands then take unless they are told another.
//!
//! `ARGOTETHER_TARGET` would not do: it also narrows `run`, `stop` and `service install`, and conflicts with `--all`.

use crate::{
    base::Fault,
    config::{DEFAULT_TARGET, Settings, Sources},
    telemetry::Snapshot,
};

/// It holds `NAME@ADDRESS`.
pub const VARIABLE: &str = "ARGOTETHER_SHELL_TARGET";
/// Its value after an `env` that failed.
pub const NONE: &str = "none";

pub fn value_for(target: &Snapshot) -> String {
    value(&target.name, &target.listen)
}

pub fn value(name: &str, address: &impl std::fmt::Display) -> String {
    format!("{name}@{address}")
}

/// For the command under `exec --all`, which has no one target, and must not get the default one either.
pub fn value_for_all() -> String {
    format!("{DEFAULT_TARGET}@")
}

/// Its name and address. An error if the last `env` failed, since any guess may then be the wrong cluster.
pub fn current() -> Result<Option<(String, String)>, Fault> {
    let value = std::env::var(VARIABLE).unwrap_or_default();
    if value == NONE {
        let cause = "this shell has no target, as its last `argotether env` failed";
        return Err(Fault::config(cause, "run that again, or give --target"));
    }
    Ok(value.split_once('@').map(|(name, address)| (name.to_owned(), address.to_owned())))
}

/// The settings for a command that starts a tether of its own, and needs one target.
pub fn load(sources: &Sources) -> Result<Vec<Settings>, Fault> {
    if sources.target.is_some() || sources.names_cluster() {
        return Ok(sources.load()?.targets);
    }
    sources.load_one(current()?.map(|(name, _)| name))
}
