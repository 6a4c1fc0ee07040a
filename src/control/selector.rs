//! Chooses the running daemon that a command is about. Among several, it never guesses.

use clap::Args;

use super::{DaemonError, Running, VARIABLE, running_at, shell_target, socket};
use crate::{
    base::{Fault, ci_job, text},
    config::{Address, DEFAULT_TARGET},
    telemetry::Snapshot,
};

#[derive(Args)]
#[command(next_help_heading = "Daemon")]
pub struct DaemonSelector {
    /// The target with this name
    #[arg(long, env = "ARGOTETHER_TARGET", value_name = "NAME")]
    pub target: Option<String>,
    /// The daemon on this address
    #[arg(long, env = "ARGOTETHER_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<Address>,
}

impl DaemonSelector {
    pub fn is_narrowed(&self) -> bool {
        self.target.is_some() || self.listen.is_some()
    }

    /// The targets that fit, which must all be in one process; at least one.
    pub async fn one_process(&self) -> Result<Vec<Running>, DaemonError> {
        let found = self.all().await?;
        if found.iter().any(|running| running.status.pid != found[0].status.pid) {
            return Err(several_fit(&found));
        }
        Ok(found)
    }

    /// Every running target that fits; at least one.
    pub async fn all(&self) -> Result<Vec<Running>, DaemonError> {
        self.search().await?.map_err(DaemonError::NotRunning)
    }

    /// The inner error says that certainly none fits, and the outer one that this cannot be told.
    async fn search(&self) -> Result<Result<Vec<Running>, Fault>, DaemonError> {
        let sockets = match (std::env::var_os(VARIABLE), &self.listen) {
            (_, Some(address)) => vec![socket::path_for(address, false).map_err(DaemonError::NotRunning)?],
            (Some(paths), None) => std::env::split_paths(&paths).collect(),
            (None, None) => socket::paths(&[socket::SHARED]).map_err(DaemonError::NotRunning)?,
        };
        let (mut found, silent) = running_at(sockets).await;
        // In a CI job, another job's daemon is never the one that is meant, and the job's own comes before the host's.
        let job = ci_job::current().filter(|_| self.listen.is_none() && std::env::var_os(VARIABLE).is_none());
        found.retain(|running| job.is_none() || running.status.job.is_none() || running.status.job == job);
        let names: Vec<_> = found.iter().map(|running| running.status.name.clone()).collect();
        found.retain(|running| self.target.as_ref().is_none_or(|name| *name == running.status.name));
        let has_own = job.is_some() && found.iter().any(|running| running.status.job == job);
        if has_own {
            found.retain(|running| running.status.job == job);
        }
        found.retain(|running| running.has_started || self.listen.is_none());
        found.sort_by(|a, b| a.status.name.cmp(&b.status.name));
        // A daemon that does not answer might be the one that is meant.
        if let Some(fault) = silent.filter(|_| !has_own && (found.is_empty() || self.target.is_none())) {
            return Err(DaemonError::NotRunning(fault));
        }
        Ok(if found.is_empty() { Err(self.absent(&names)) } else { Ok(found) })
    }

    fn absent(&self, names: &[String]) -> Fault {
        match &self.target {
            Some(name) if !names.is_empty() => {
                let near = text::nearest(name, names.iter().map(String::as_str), 10);
                Fault::config(
                    format!("no running target is called {name}"),
                    format!("choose one of: {}", near.join(", ")),
                )
            }
            _ => {
                let place = self.listen.as_ref().map(|address| format!(" on {address}")).unwrap_or_default();
                Fault::config(format!("no daemon is running{place}"), "start one with `argotether run`")
            }
        }
    }

    /// `None` if certainly none is running, and no address was named.
    pub async fn at_most_one(&self) -> Result<Option<Running>, DaemonError> {
        if self.listen.is_none() && socket::paths(&[socket::SHARED]).is_err() && std::env::var_os(VARIABLE).is_none() {
            return Ok(None);
        }
        match self.search().await? {
            Ok(found) => self.choose(found, true).map(Some),
            Err(absent) if self.listen.is_some() => Err(DaemonError::NotRunning(absent)),
            Err(_) => Ok(None),
        }
    }

    pub async fn only_one(&self) -> Result<Running, DaemonError> {
        self.choose(self.all().await?, true)
    }

    /// For `env`, which replaces the shell's target, so that one need not be running.
    pub async fn for_shell(&self) -> Result<Running, DaemonError> {
        self.choose(self.all().await?, false)
    }

    /// Without a flag, the shell's target is meant, or else the default one.
    fn choose(&self, mut found: Vec<Running>, needs_shells: bool) -> Result<Running, DaemonError> {
        if self.is_narrowed() || std::env::var_os(VARIABLE).is_some() {
            return only(found);
        }
        let shells = match shell_target::current() {
            Err(fault) if needs_shells => return Err(DaemonError::Ambiguous(fault)),
            current => current.unwrap_or_default(),
        };
        if let Some((name, address)) = shells {
            // Every daemon without a config file has a target of the same name, so there only the address tells.
            let is_there = prefer(&mut found, |status| status.name == name && status.listen == address)
                || (name != DEFAULT_TARGET && prefer(&mut found, |status| status.name == name));
            if !is_there && needs_shells {
                let cause = format!("this shell's target, {name} on {address}, is not running");
                let remedy = "choose one with --target, or run `argotether env` again";
                return Err(DaemonError::NotRunning(Fault::config(cause, remedy)));
            }
        }
        prefer(&mut found, |status| status.is_default);
        only(found)
    }
}

/// Keeps only the targets that are meant, and returns `true`, unless there are none.
fn prefer(found: &mut Vec<Running>, is_meant: impl Fn(&Snapshot) -> bool) -> bool {
    let exists = found.iter().any(|running| is_meant(&running.status));
    found.retain(|running| !exists || is_meant(&running.status));
    exists
}

fn only(found: Vec<Running>) -> Result<Running, DaemonError> {
    <[Running; 1]>::try_from(found).map(|[only]| only).map_err(|several| several_fit(&several))
}

fn several_fit(several: &[Running]) -> DaemonError {
    let flag = |Running { status, .. }: &Running| {
        let namesakes = several.iter().filter(|other| other.status.name == status.name);
        if namesakes.count() == 1 { format!("--target {}", status.name) } else { format!("--listen {}", status.listen) }
    };
    let choices = several.iter().map(flag).collect::<Vec<_>>().join(", or ");
    let cause = format!("{} targets are running", several.len());
    DaemonError::Ambiguous(Fault::config(cause, format!("choose one: {choices}")))
}
