//! `argotether status`

use std::io::Write;

use clap::{
    Args,
    builder::styling::{AnsiColor, Style},
};

use super::{Failure, running::Which};
use crate::{admin::Report, base::text, telemetry::Snapshot};

const COLUMNS: [&str; 10] =
    ["TARGET", "STATE", "ADDRESS", "IDENTITY", "POD", "TRANSPORT", "ROUND TRIP", "CLIENTS", "HELD", "QUEUED"];
const STATE_COLUMN: usize = 1;

#[derive(Args)]
#[command(after_help = "Exits with 0 when every target is ready, 1 when one is not, and 3 when no daemon is running.")]
pub struct StatusArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    which: Which,
}

pub async fn main(arguments: StatusArguments) -> Result<u8, Failure> {
    let report = Report::new(arguments.which.all().await?.into_iter().map(|running| running.status).collect());
    if arguments.json {
        super::print(&format!("{}\n", serde_json::to_string_pretty(&report).unwrap_or_default()));
    } else {
        let notes: String = report.targets.iter().flat_map(notes).collect();
        let gap = if notes.is_empty() { "" } else { "\n" };
        // It drops the colours for a pipe, and for NO_COLOR.
        let _ = write!(anstream::stdout(), "{}{gap}{notes}", table(&report.targets));
    }
    Ok(u8::from(!report.ready))
}

fn row(target: &Snapshot) -> [String; 10] {
    let known = |value: Option<String>| value.map_or("-".to_owned(), |value| text::one_line(&value));
    [
        target.name.clone(),
        if target.ready { "ready" } else { "not ready" }.into(),
        text::one_line(&target.listen),
        known(target.identity.clone()),
        known(target.pod.clone().or(target.by_url.then(|| target.server.clone()))),
        known(target.transport.clone()),
        known(target.round_trip_ms.map(|milliseconds| format!("{milliseconds} ms"))),
        target.clients.to_string(),
        target.held_calls.to_string(),
        target.queued().to_string(),
    ]
}

fn table(targets: &[Snapshot]) -> String {
    let has_url = targets.iter().any(|target| target.by_url);
    let titles = COLUMNS.map(|title| if title == "POD" && has_url { "POD OR URL" } else { title }.to_owned());
    let rows: Vec<_> = std::iter::once(titles).chain(targets.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |(number, row): (usize, &[String; 10])| {
        let cell = |(column, text): (usize, &String)| {
            let style = match (number, column) {
                (0, _) => Style::new().bold(),
                (_, STATE_COLUMN) => if text == "ready" { AnsiColor::Green } else { AnsiColor::Red }.on_default(),
                _ => Style::new(),
            };
            format!("{style}{text:<0$}{style:#}", if column + 1 < COLUMNS.len() { width(column) } else { 0 })
        };
        row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ") + "\n"
    };
    rows.iter().enumerate().map(line).collect()
}

fn notes(target: &Snapshot) -> Vec<String> {
    let queues = target.queues.iter().map(|queue| {
        let blocker =
            queue.blocked_by.as_ref().zip(queue.since).map(|(what, since)| format!(" for {what} (since {since:.0})"));
        format!("{} has {} waiting{}", queue.application, queue.waiting, blocker.unwrap_or_default())
    });
    let fault = if target.ready {
        target.last_fault.as_ref().map(|fault| format!("last fault: {fault}"))
    } else {
        Some(target.reason())
    };
    let buffering =
        (target.buffers_streams == Some(true)).then(|| "the gateway buffers streams, so they are polled".into());
    fault
        .into_iter()
        .chain(buffering)
        .chain(queues)
        .map(|note| format!("{}: {}\n", target.name, text::one_line(&note)))
        .collect()
}
