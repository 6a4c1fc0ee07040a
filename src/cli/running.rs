//! Finds the running daemon that a command is about. Among several, it never guesses.

use std::path::PathBuf;

use clap::Args;

use super::{Failure, shell_target};
use crate::{
    admin::Report,
    base::{Fault, ci_job, text},
    config::{Address, DEFAULT_TARGET, Settings},
    control::{self, ClientConfig},
    telemetry::Snapshot,
};

pub const NOT_RUNNING: u8 = 3;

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

pub struct Running {
    pub socket: PathBuf,
    /// If not, the socket is a sibling's.
    pub has_started: bool,
    pub status: Snapshot,
}

fn not_running(fault: Fault) -> Failure {
    Failure(fault, NOT_RUNNING)
}

/// The targets behind these sockets, and why one of them did not answer, if one did not.
pub async fn at(sockets: Vec<PathBuf>) -> (Vec<Running>, Option<Fault>) {
    let (mut found, mut silent) = (Vec::<Running>::new(), None);
    for socket in sockets {
        let report = control::ask::<Report>(&socket, "GET /status").await.unwrap_or_else(|fault| {
            silent = Some(fault);
            None
        });
        for (place, status) in report.into_iter().flat_map(|report| report.targets).enumerate() {
            if !found.iter().any(|known| (known.status.pid, &known.status.name) == (status.pid, &status.name)) {
                found.push(Running { socket: socket.clone(), has_started: place == 0, status });
            }
        }
    }
    (found, silent)
}

impl DaemonSelector {
    pub fn is_narrowed(&self) -> bool {
        self.target.is_some() || self.listen.is_some()
    }

    /// One of the targets that fit, which must all be in one process, and how many they are.
    pub async fn one_process(&self) -> Result<(Running, usize), Failure> {
        let mut found = self.all().await?;
        let count = found.len();
        if found.iter().any(|running| running.status.pid != found[0].status.pid) {
            return Err(several_fit(&found));
        }
        Ok((found.swap_remove(0), count))
    }

    /// Every running target that fits; at least one.
    pub async fn all(&self) -> Result<Vec<Running>, Failure> {
        self.search().await?.map_err(not_running)
    }

    /// The inner error says that certainly none fits, and the outer one that this cannot be told.
    async fn search(&self) -> Result<Result<Vec<Running>, Fault>, Failure> {
        let sockets = match (std::env::var_os(control::VARIABLE), &self.listen) {
            (_, Some(address)) => vec![control::path_for(address, false).map_err(not_running)?],
            (Some(paths), None) => std::env::split_paths(&paths).collect(),
            (None, None) => control::all_paths().map_err(not_running)?,
        };
        let (mut found, silent) = at(sockets).await;
        // In a CI job, another job's daemon is never the one that is meant, and the job's own comes before the host's.
        let job = ci_job::current().filter(|_| self.listen.is_none() && std::env::var_os(control::VARIABLE).is_none());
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
            return Err(not_running(fault));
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
    pub async fn at_most_one(&self) -> Result<Option<Running>, Failure> {
        if self.listen.is_none() && control::all_paths().is_err() && std::env::var_os(control::VARIABLE).is_none() {
            return Ok(None);
        }
        match self.search().await? {
            Ok(found) => self.choose(found, true).map(Some),
            Err(absent) if self.listen.is_some() => Err(not_running(absent)),
            Err(_) => Ok(None),
        }
    }

    pub async fn only_one(&self) -> Result<Running, Failure> {
        self.choose(self.all().await?, true)
    }

    /// For `env`, which replaces the shell's target, so that one need not be running.
    pub async fn for_shell(&self) -> Result<Running, Failure> {
        self.choose(self.all().await?, false)
    }

    /// Without a flag, the shell's target is meant, or else the default one.
    fn choose(&self, mut found: Vec<Running>, needs_shells: bool) -> Result<Running, Failure> {
        if self.is_narrowed() || std::env::var_os(control::VARIABLE).is_some() {
            return only(found);
        }
        let mut prefer = |is_meant: &dyn Fn(&Snapshot) -> bool| {
            let exists = found.iter().any(|running| is_meant(&running.status));
            found.retain(|running| !exists || is_meant(&running.status));
            exists
        };
        let shells = shell_target::current().or_else(|fault| if needs_shells { Err(fault) } else { Ok(None) })?;
        if let Some((name, address)) = shells {
            // Every daemon without a config file has a target of the same name, so there only the address tells.
            let is_there = prefer(&|status| status.name == name && status.listen == address)
                || (name != DEFAULT_TARGET && prefer(&|status| status.name == name));
            if !is_there && needs_shells {
                let cause = format!("this shell's target, {name} on {address}, is not running");
                return Err(not_running(Fault::config(
                    cause,
                    "choose one with --target, or run `argotether env` again",
                )));
            }
        }
        prefer(&|status| status.is_default);
        only(found)
    }
}

fn only(found: Vec<Running>) -> Result<Running, Failure> {
    <[Running; 1]>::try_from(found).map(|[only]| only).map_err(|several| several_fit(&several))
}

fn several_fit(several: &[Running]) -> Failure {
    let flag = |Running { status, .. }: &Running| match several
        .iter()
        .filter(|other| other.status.name == status.name)
        .count()
    {
        1 => format!("--target {}", status.name),
        _ => format!("--listen {}", status.listen),
    };
    let choices = several.iter().map(flag).collect::<Vec<_>>().join(", or ");
    Failure(Fault::config(format!("{} targets are running", several.len()), format!("choose one: {choices}")), 2)
}

impl Running {
    pub async fn ask<T: serde::de::DeserializeOwned>(&self, request: &str) -> Result<T, Failure> {
        let stopped = || not_running(Fault::config("the daemon has just stopped", "start it again"));
        control::ask(&self.socket, request).await.map_err(|fault| Failure(fault, 1))?.ok_or_else(stopped)
    }

    /// Otherwise the socket would answer for a sibling.
    fn require_started(&self) -> Result<(), Failure> {
        let fault = || Fault::config(format!("{} has not started", self.status.name), self.status.reason());
        self.has_started.then_some(()).ok_or_else(|| Failure(fault(), 1))
    }

    pub async fn client_config(&self) -> Result<ClientConfig, Failure> {
        self.require_started()?;
        self.ask("GET /handout").await
    }

    pub async fn settings(&self) -> Result<Settings, Failure> {
        self.require_started()?;
        self.ask("GET /settings").await
    }

    pub async fn status_now(&self) -> Result<Snapshot, Failure> {
        Ok(self.ask::<Report>("GET /status").await?.targets.into_iter().next().unwrap_or_default())
    }

    /// The path of a link for a browser.
    pub async fn invite(&self) -> Result<String, Failure> {
        self.ask("POST /invite").await
    }
}
