//! `argotether status`

use std::path::PathBuf;

use clap::Args;

use super::Failure;
use crate::{
    admin::{Report, control},
    base::{Fault, text},
    config::Address,
    telemetry::Snapshot,
};

#[derive(Args)]
#[command(after_help = "Exits with 0 when every target is ready, 1 when one is not, and 3 when no daemon is running.")]
pub struct Arguments {
    /// Only the daemon on this address [default: all of yours]
    #[arg(long, env = "ARGOTETHER_LISTEN", value_name = "ADDRESS")]
    listen: Option<Address>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn main(arguments: Arguments) -> Result<u8, Failure> {
    let absent = |fault| Failure(fault, 3);
    let paths = match (&arguments.listen, std::env::var_os(control::VARIABLE)) {
        (Some(address), _) => vec![control::path_for(address, false).map_err(absent)?],
        (None, Some(path)) => vec![PathBuf::from(path)],
        (None, None) => control::all_paths().map_err(absent)?,
    };
    let mut targets = Vec::new();
    for path in paths {
        targets.extend(control::status(&path).await.map_err(absent)?.into_iter().flat_map(|report| report.targets));
    }
    if targets.is_empty() {
        let place = arguments.listen.map(|address| format!(" on {address}")).unwrap_or_default();
        return Err(absent(Fault::config(format!("no daemon is running{place}"), "start one with `argotether run`")));
    }
    let report = Report::new(targets);
    if arguments.json {
        super::print(&format!("{}\n", serde_json::to_string_pretty(&report).unwrap_or_default()));
    } else {
        super::print(&report.targets.iter().map(describe).collect::<Vec<_>>().join("\n"));
    }
    Ok(u8::from(!report.ready))
}

fn describe(target: &Snapshot) -> String {
    let rows = [
        ("context", Some(format!("{} ({})", target.context, target.server))),
        ("identity", target.identity.clone()),
        (
            "service",
            target
                .namespace
                .as_ref()
                .zip(target.service.as_ref())
                .map(|(namespace, name)| format!("{namespace}/{name}")),
        ),
        ("pod", target.pod.clone()),
        ("Argo CD", target.argocd_version.clone()),
        ("transport", target.transport.clone()),
        ("round trip", target.round_trip_ms.map(|milliseconds| format!("{milliseconds} ms"))),
        ("clients", Some(format!("{}, with {} calls held", target.clients, target.held_calls))),
        ("plugin says", target.hint.clone()),
        (
            if target.ready { "last fault" } else { "fault" },
            target.fault.as_ref().or(target.last_fault.as_ref()).map(Fault::to_string),
        ),
    ];
    let queues = target.queues.iter().map(|queue| {
        let blocker =
            queue.blocked_by.as_ref().zip(queue.since).map(|(what, since)| format!(" for {what} (since {since:.0})"));
        ("queue", Some(format!("{}: {} waiting{}", queue.application, queue.waiting, blocker.unwrap_or_default())))
    });
    let rows = rows
        .into_iter()
        .chain(queues)
        .filter_map(|(label, value)| Some(format!("  {label:<12}{}\n", text::one_line(&value?))));
    format!("{} is {}\n{}", target.listen, if target.ready { "ready" } else { "not ready" }, rows.collect::<String>())
}
