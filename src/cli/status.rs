//! `argotether status`

use clap::Args;

use super::{Failure, running::Which};
use crate::{
    admin::Report,
    base::{Fault, text},
    telemetry::Snapshot,
};

#[derive(Args)]
#[command(after_help = "Exits with 0 when every target is ready, 1 when one is not, and 3 when no daemon is running.")]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    which: Which,
}

pub async fn main(arguments: Arguments) -> Result<u8, Failure> {
    let report = Report::new(arguments.which.all().await?.into_iter().map(|running| running.status).collect());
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
