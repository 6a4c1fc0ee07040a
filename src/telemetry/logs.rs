//! Logs on stderr: one calm line for each thing that a person would want to know, or JSON.

use std::{fmt, io};

use tracing::{Event, Level, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::base::{stderr, text};

/// The target of lines that a person may have to act on. They are written at every level.
pub const PROMPTS: &str = "prompts";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// What begins each line of text.
#[derive(Clone, Copy)]
pub enum Prefix {
    /// For a daemon that has stderr to itself.
    Time,
    /// For lines among those of another program.
    Name,
}

pub fn start(format: Format, level: LevelFilter, prefix: Prefix) {
    // Libraries stay silent at every level: some of them log headers, and with them tokens.
    let ours = tracing_subscriber::registry()
        .with(Targets::new().with_target("argotether", level).with_target(PROMPTS, LevelFilter::WARN));
    let layer = tracing_subscriber::fmt::layer().with_writer(|| LogLine).log_internal_errors(false);
    let _ = match format {
        Format::Text => ours.with(layer.with_ansi(false).event_format(prefix)).try_init(),
        Format::Json => ours.with(layer.json().flatten_event(true).with_target(false).with_span_list(false)).try_init(),
    };
    // The default hook writes to stderr itself, and would block on a full one.
    std::panic::set_hook(Box::new(|panic| tracing::error!("this is a bug in argotether; please report it: {panic}")));
}

/// Takes each event in one write.
struct LogLine;

impl io::Write for LogLine {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        stderr::write(text::redact_urls(&String::from_utf8_lossy(line)).as_bytes());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<S, N> FormatEvent<S, N> for Prefix
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match self {
            Self::Time => write!(line, "{:.0} ", jiff::Timestamp::now())?,
            Self::Name => write!(line, "argotether: ")?,
        }
        if let Some(span) = context.lookup_current()
            && let Some(fields) = span.extensions().get::<FormattedFields<N>>()
        {
            write!(line, "[{}] ", fields.trim_start_matches("target="))?;
        }
        match *event.metadata().level() {
            Level::ERROR => write!(line, "error: ")?,
            Level::WARN => write!(line, "warning: ")?,
            _ => {}
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(line, "{}", text::one_line(&message))
    }
}
