//! `argotether status`

use std::io::Write;

use clap::{
    Args,
    builder::styling::{AnsiColor, Style},
};

use super::Failure;
use crate::{
    base::{clock, text},
    control::{DaemonSelector, Report},
    telemetry::{Program, Snapshot},
};

const WIDTH: usize = 80;
const GAP: &str = "  ";
const STATE_COLUMN: usize = 1;
/// The last column keeps this much, however long a name or a socket's path is.
const NARROWEST_CONTEXT: usize = 20;

#[derive(Args)]
#[command(after_help = "Exits with 0 when every target is ready, 1 when one is not, and 3 when no daemon is running.")]
pub struct StatusArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    which: DaemonSelector,
}

pub async fn main(arguments: StatusArguments) -> Result<u8, Failure> {
    let report = Report::new(arguments.which.all().await?.into_iter().map(|running| running.status).collect());
    if arguments.json {
        super::print(&format!("{}\n", serde_json::to_string_pretty(&report).unwrap_or_default()));
    } else {
        // It drops the colours for a pipe, and for NO_COLOR.
        let _ = write!(anstream::stdout(), "{}", table(&report.targets));
    }
    Ok(u8::from(!report.ready))
}

fn row(target: &Snapshot) -> [String; 4] {
    let place = if target.by_url { &target.server } else { &target.context };
    [
        format!("{}{}", target.name, if target.is_default { "*" } else { "" }),
        if target.ready { "ready" } else { "not ready" }.into(),
        text::one_line(&target.listen),
        if place.is_empty() { "-".into() } else { text::one_line(place) },
    ]
}

/// Without its start, since the end of a context's name or of a path is the telling part.
fn shortened(text: &str, width: usize) -> String {
    match text.chars().count().checked_sub(width).filter(|excess| *excess > 0) {
        Some(excess) => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
        None => text.to_owned(),
    }
}

/// A line for each target, and below it whatever else there is to say.
fn table(targets: &[Snapshot]) -> String {
    let has_url = targets.iter().any(|target| target.by_url);
    let titles = ["TARGET", "STATE", "ADDRESS", if has_url { "CONTEXT OR URL" } else { "CONTEXT" }].map(str::to_owned);
    let rows: Vec<_> = targets.iter().map(row).collect();
    let needed = |column: usize| rows.iter().chain([&titles]).map(|row| row[column].chars().count()).max().unwrap_or(0);
    let room = WIDTH - 3 * GAP.len() - needed(STATE_COLUMN);
    let name = needed(0).min(room - NARROWEST_CONTEXT - needed(2).min(NARROWEST_CONTEXT));
    let address = needed(2).min(room - NARROWEST_CONTEXT - name);
    let widths = [name, needed(STATE_COLUMN), address, room - name - address];
    let line = |row: &[String; 4], style_of: &dyn Fn(usize) -> Style| {
        let cell = |(column, width): (usize, usize)| {
            let style = style_of(column);
            let text = shortened(&row[column], width);
            format!("{style}{text:<0$}{style:#}", if column + 1 < widths.len() { width } else { 0 })
        };
        widths.into_iter().enumerate().map(cell).collect::<Vec<_>>().join(GAP) + "\n"
    };
    let mut printed = line(&titles, &|_| Style::new().bold());
    for (target, row) in targets.iter().zip(&rows) {
        let colour = if target.ready { AnsiColor::Green } else { AnsiColor::Red }.on_default();
        printed += &line(row, &|column| if column == STATE_COLUMN { colour } else { Style::new() });
        let is_cut = row[3].chars().count() > widths[3];
        printed.extend(is_cut.then(|| target.place()).into_iter().chain(notes(target)).map(|it| wrapped(&it, GAP)));
    }
    let mut daemons: Vec<_> = targets.iter().filter_map(outdated).collect();
    daemons.sort();
    daemons.dedup();
    let default = targets.iter().any(|target| target.is_default).then(|| "* is the default target.".to_owned());
    printed.extend(default.into_iter().chain(daemons).map(|note| format!("\n{}", wrapped(&note, ""))));
    printed
}

fn wrapped(note: &str, indent: &str) -> String {
    let further = indent.repeat(2);
    let options = textwrap::Options::new(WIDTH).initial_indent(indent).subsequent_indent(&further);
    textwrap::fill(&text::one_line(note), options.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}

fn outdated(target: &Snapshot) -> Option<String> {
    let is_older = target.program.is_older_than(Program::own());
    is_older.then(|| format!("The daemon (process {}) is older than this program. Restart it to upgrade.", target.pid))
}

fn age(since: jiff::Timestamp) -> String {
    text::duration(since.duration_until(clock::now()).try_into().unwrap_or_default())
}

fn notes(target: &Snapshot) -> Vec<String> {
    let list = |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    let count = |number: usize, what: &str| (number > 0).then(|| format!("{number} {what}"));
    let link = list(&[
        target.pod.as_ref().map(|pod| format!("pod {pod}")),
        target.transport.as_ref().filter(|_| target.ready).map(|transport| format!("by {transport}")),
        target.round_trip_ms.map(|milliseconds| format!("round trip {milliseconds} ms")),
    ]);
    let users = list(&[
        target.identity.as_ref().map(|identity| format!("Kubernetes user {identity}")),
        target.argocd_user.as_ref().filter(|_| target.ready).map(|user| format!("Argo CD user {user}")),
        count(target.clients, "connected"),
        count(target.held_calls, "held"),
        count(target.queued(), "queued"),
    ]);
    let fault = match (&target.fault, &target.last_fault) {
        (_, Some(fault)) if target.ready => {
            let when = target.last_fault_at.map(|at| format!(", {} ago", age(at))).unwrap_or_default();
            vec![format!("last fault{when}: {}", fault.cause)]
        }
        _ if target.ready => Vec::new(),
        (Some(fault), _) if target.hint.is_none() => {
            let since = target.fault_since.map(|since| format!("for {}: ", age(since))).unwrap_or_default();
            // On a line of its own, a command in the remedy is seldom broken.
            vec![format!("{since}{}", fault.cause), fault.remedy.clone()]
        }
        _ => vec![target.reason()],
    };
    let queues = target.queues.iter().map(|queue| {
        let blocker =
            queue.blocked_by.as_ref().zip(queue.since).map(|(what, since)| format!(" for {what} (since {since:.0})"));
        format!("{} has {} waiting{}", queue.application, queue.waiting, blocker.unwrap_or_default())
    });
    let buffering =
        (target.buffers_streams == Some(true)).then(|| "the gateway buffers streams, so they are polled".into());
    let details = [link, users].into_iter().filter(|line| !line.is_empty());
    details.chain(fault).chain(buffering).chain(queues).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Fault;

    #[test]
    fn the_longest_names_fit_and_an_old_fault_and_daemon_show() {
        let context = "arn:aws:eks:eu-west-1:123456789012:cluster/payments-production";
        let target = Snapshot {
            name: "n".repeat(63),
            listen: format!("unix:/{}", "s".repeat(90)),
            context: context.into(),
            fault: Some(Fault::config("c ".repeat(90) + &"w".repeat(200), "run `argotether login`")),
            fault_since: Some(clock::now() - jiff::SignedDuration::from_mins(200)),
            ..Snapshot::default()
        };
        let printed = anstream::adapter::strip_str(&table(&[target])).to_string();
        assert!(printed.lines().all(|line| line.chars().count() <= WIDTH), "{printed}");
        for part in [context, "for 3 h: c", "run `argotether login`", "older than this program"] {
            assert!(printed.contains(part), "{part}: {printed}");
        }
    }
}
