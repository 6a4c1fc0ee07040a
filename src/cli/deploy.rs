//! `argotether deploy`

use std::{io::Write, sync::Arc, time::Duration};

use clap::Args;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::level_filters::LevelFilter;

use super::{Failure, client::ClientOptions};
use crate::{
    base::{
        Fault, Kind,
        platform::{self, Signal, Signals},
        stderr, text,
    },
    calls::LockError,
    client::session::ArgoCd,
    config::{AppName, CallOptions, Settings, Span},
    control::Running,
    deploy::{self, DeployOptions, DeployReport, Display, Outcome},
    doctor::app::{self, Commands, RuleOptions},
    telemetry::logs::Prefix,
};

const DOCTOR_DEADLINE: Duration = Duration::from_secs(40);

#[derive(Args)]
#[command(after_help = "\
It uses the running daemon, unless there is none or a flag describes a target.
Exits with 0 when the revision is live, 1 when it failed, 2 when it could not be checked, 4 when the time ran out, and
5 when another revision has superseded it.

Examples:
  argotether deploy shop --revision \"$(git rev-parse HEAD)\"
  argotether deploy -l team=payments --sync-children --prune --context prod
  argotether deploy shop --no-sync --json")]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct DeployArguments {
    /// The applications, as NAME or NAMESPACE/NAME
    #[arg(value_name = "APP", required_unless_present = "selector", conflicts_with = "selector")]
    names: Vec<AppName>,
    /// Deploy the applications with these labels
    #[arg(short = 'l', long, value_name = "SELECTOR", value_parser = not_blank)]
    selector: Option<String>,
    /// The commit or chart version that is to be live [default: what the source resolves to at the start]
    #[arg(long, value_name = "REV", value_parser = not_blank)]
    revision: Option<String>,
    /// How long it may take in all
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = not_zero)]
    timeout: Span,
    /// Only refresh and observe
    #[arg(long, conflicts_with_all = ["sync_children", "prune", "allow_older"])]
    no_sync: bool,
    /// Also sync the children that have no auto-sync
    #[arg(long)]
    sync_children: bool,
    /// Let its syncs delete what is no longer in the source
    #[arg(long)]
    prune: bool,
    /// Let a sync take an application back to where its branch was reset to; a later commit then does not count
    #[arg(long)]
    allow_older: bool,
    /// How long an application may be Degraded before that is a failure
    #[arg(long, value_name = "DURATION", default_value = "15s")]
    degraded_grace: Span,
    /// Hold this application's turn until the verdict, across machines; may be repeated
    #[arg(long = "lock", value_name = "APP")]
    locks: Vec<AppName>,
    /// Take turns with other machines, through a Kubernetes Lease
    #[arg(long, env = "ARGOTETHER_QUEUE_LEASE", value_parser = clap::builder::BoolishValueParser::new())]
    queue_lease: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also print the words of Argo CD and Kubernetes, which may hold secrets
    #[arg(long)]
    show_messages: bool,
    #[command(flatten)]
    client: ClientOptions,
}

/// In a pipeline, an empty value is usually a variable that was meant to be set.
fn not_blank(given: &str) -> Result<String, &'static str> {
    Some(given.trim().to_owned()).filter(|value| !value.is_empty()).ok_or("it is empty; is a variable unset?")
}

/// The `argocd` CLI takes 0 for no limit, and here every wait has one.
fn not_zero(given: &str) -> Result<Span, String> {
    Some(given.parse::<Span>()?).filter(|span| !span.0.is_zero()).ok_or("it has to be longer than 0".into())
}

pub async fn main(mut arguments: DeployArguments) -> Result<u8, Failure> {
    let (began, mut display) = (Instant::now(), Display::new(arguments.client.general.log_level < LevelFilter::DEBUG));
    let deadline = began + arguments.timeout.0;
    if display.is_live() {
        arguments.client.general.log_level = LevelFilter::ERROR;
    }
    arguments.client.general.start_logs(Prefix::Name);
    let unchecked = |fault| Failure(fault, Outcome::Unchecked.exit_code());
    let mut signals = Signals::listen(&[Signal::Interrupt, Signal::Terminate])
        .map_err(|error| unchecked(super::no_signals(&error)))?;
    let connected = tokio::select! {
        connected = connect(&arguments) => connected,
        signal = signals.next() => return Ok(platform::exit_code_for(signal)),
    };
    let mut report = match connected {
        Ok((argocd, commands)) => {
            let argocd = Arc::new(argocd);
            let work = async {
                let report = release(&argocd, &arguments, deadline, &mut display).await;
                display.clear();
                explain(&argocd, report, commands, arguments.show_messages).await
            };
            let ended = tokio::select! {
                report = Box::pin(work) => Ok(report),
                signal = signals.next() => Err(signal),
            };
            if let Some(tether) = argocd.own_tether() {
                tether.stop().await;
            }
            match ended {
                Ok(report) => report,
                Err(signal) => {
                    let cause = "it was interrupted before its verdict";
                    let fault = Fault::config(cause, "a sync that has started goes on in Argo CD");
                    return Err(Failure(fault, platform::exit_code_for(signal)));
                }
            }
        }
        Err(fault) => DeployReport::bare(Outcome::Unchecked, &fault),
    };
    report.seconds = (began.elapsed().as_secs_f64() * 10.0).round() / 10.0;
    if let Err(error) = report.append_step_summary() {
        tracing::warn!("cannot write the step summary to GITHUB_STEP_SUMMARY: {error}");
    }
    stderr::flush();
    if arguments.json {
        super::print(&format!("{:#}\n", serde_json::json!(report)));
    } else {
        let _ = write!(anstream::stdout(), "{report}");
    }
    Ok(report.outcome.exit_code())
}

async fn connect(arguments: &DeployArguments) -> Result<(ArgoCd, Commands), Fault> {
    let (client, limit) = (&arguments.client, arguments.timeout.0);
    let own = async |mut settings: Settings| {
        (settings.queue.wait, settings.queue.is_timeout) = (limit, true);
        settings.queue.uses_lease |= arguments.queue_lease;
        settings.queue.is_on |= arguments.queue_lease;
        if settings.gateway.is_some() && (arguments.queue_lease || !arguments.locks.is_empty()) {
            settings.lease_namespace()?;
        }
        let patience = settings.hold.min(limit);
        ArgoCd::connect_within(settings, patience).await
    };
    let daemon = client.daemon().await?;
    let argocd = match &daemon {
        None => own(client.settings(CallOptions::default())?).await?,
        Some(running) => match twin_settings(running, arguments).await? {
            None => ArgoCd::through(running.client_config().await?),
            Some(settings) => require_same_cluster(own(settings).await?, running)?,
        },
    };
    let status = argocd.status().or(daemon.as_ref().map(|running| running.status.clone())).unwrap_or_default();
    // A tether of our own has logged as much.
    if argocd.own_tether().is_none() || client.general.log_level < LevelFilter::INFO {
        deploy::tell(&format!("using Argo CD {}", status.place()));
    }
    let commands = client.commands(daemon.as_ref(), &argocd, &status);
    Ok((argocd, commands))
}

/// A daemon's other clients are not inside our lock, so a lock takes a tether of our own to the same target.
async fn twin_settings(running: &Running, arguments: &DeployArguments) -> Result<Option<Settings>, Fault> {
    if arguments.locks.is_empty() && !arguments.queue_lease {
        return Ok(None);
    }
    let mut settings = running.settings().await?;
    if !settings.cluster.in_cluster && !running.status.context.is_empty() {
        settings.cluster.context = Some(running.status.context.clone());
    }
    settings.wanted.namespace = running.status.namespace.clone().or(settings.wanted.namespace);
    Ok((!arguments.locks.is_empty() || !settings.queue.uses_lease).then_some(settings))
}

fn require_same_cluster(argocd: ArgoCd, Running { status, .. }: &Running) -> Result<ArgoCd, Fault> {
    let own = argocd.status().unwrap_or_default();
    if status.server.is_empty() || (&own.server, &own.user) == (&status.server, &status.user) {
        return Ok(argocd);
    }
    let cause = format!("the context {} is not the same here as for the running daemon", status.context);
    Err(Fault::new(Kind::WrongCluster, cause, "name the target with --kubeconfig and --context"))
}

async fn release(
    argocd: &Arc<ArgoCd>,
    arguments: &DeployArguments,
    deadline: Instant,
    display: &mut Display,
) -> DeployReport {
    let calls = argocd.own_tether().filter(|_| !arguments.locks.is_empty()).map(|tether| &tether.target.calls);
    if let Some(calls) = calls {
        display.note("taking the lock");
        let token = argocd.token.as_ref().map(|token| token.value.as_str());
        // The lock's own limit is the same, and its error names the holder.
        match timeout_at(deadline + Duration::from_secs(5), calls.lock(&arguments.locks, token)).await {
            Ok(Ok(_)) => {}
            Ok(Err(LockError::TimedOut(fault))) => return DeployReport::bare(Outcome::TimedOut, &fault),
            Ok(Err(LockError::Failed(fault))) => return DeployReport::bare(Outcome::Unchecked, &fault),
            Err(_) => return DeployReport::bare(Outcome::TimedOut, &"it waited for its lock"),
        }
    }
    let options = DeployOptions {
        names: arguments.names.clone(),
        selector: arguments.selector.clone(),
        revision: arguments.revision.clone(),
        syncs: !arguments.no_sync,
        syncs_children: arguments.sync_children,
        prunes: arguments.prune,
        allows_older: arguments.allow_older,
        degraded_grace: arguments.degraded_grace.0,
        shows_messages: arguments.show_messages,
    };
    let lock_lost = async {
        match calls {
            Some(calls) => calls.until_lock_is_lost().await,
            None => std::future::pending().await,
        }
    };
    let report = deploy::run(argocd.clone(), &options, deadline, lock_lost, display).await;
    if let Some(calls) = calls {
        calls.unlock().await;
    }
    report
}

/// Adds what the doctor finds, unless the verdict says all.
async fn explain(argocd: &ArgoCd, mut report: DeployReport, commands: Commands, shows_messages: bool) -> DeployReport {
    if report.examine.is_empty() {
        return report;
    }
    // When the time has run out, whatever is still under way has taken too long.
    let stuck_after = if report.outcome == Outcome::TimedOut { Duration::ZERO } else { Duration::from_secs(600) };
    let options = RuleOptions { stuck_after: stuck_after.try_into().unwrap_or_default(), shows_messages, commands };
    match timeout(DOCTOR_DEADLINE, app::diagnose(argocd, &report.examine, &options, &deploy::tell)).await {
        Ok(Ok(found)) => report.findings = found.findings,
        Ok(Err(fault)) => report.notes.push(format!("the doctor could not look: {fault}")),
        Err(_) => report.notes.push(format!("the doctor had not finished after {}", text::duration(DOCTOR_DEADLINE))),
    }
    report
}
