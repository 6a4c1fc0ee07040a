//! The verdict of a deploy, as text, as JSON and as a step summary. Every string in it is one harmless line.

use std::{fmt, fs::OpenOptions, io::Write};

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

use super::{
    judgement::MemberState,
    revisions::{WantedRevision, short},
};
use crate::{base::text, doctor::app::Finding};

/// Deeper members are indented no further.
const INDENT_LIMIT: usize = 30;
/// The reason names this many members, and counts the rest.
const REASON_LIMIT: usize = 5;
/// GitHub drops a step's summary that is larger than 1 MiB.
const SUMMARY_LIMIT: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Live,
    Failed,
    Unchecked,
    TimedOut,
    Superseded,
}

/// The fields of `deploy --json`. They are a promise to users: add, never rename.
#[derive(Serialize)]
pub struct DeployReport {
    pub outcome: Outcome,
    pub reason: String,
    pub seconds: f64,
    pub revisions: Vec<WantedRevision>,
    pub members: Vec<MemberReport>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    /// The applications at which the doctor should look.
    #[serde(skip)]
    pub examine: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct MemberReport {
    pub name: String,
    pub kind: String,
    pub parent: Option<String>,
    #[serde(skip)]
    pub depth: usize,
    pub state: MemberState,
    pub detail: String,
    pub sync: Option<String>,
    pub health: Option<String>,
    pub revisions: Vec<String>,
    /// It is in a step that is usually over in a moment.
    #[serde(skip)]
    pub is_routine: bool,
}

impl Outcome {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Live => 0,
            Self::Failed => 1,
            Self::Unchecked => 2,
            Self::TimedOut => 4,
            Self::Superseded => 5,
        }
    }

    fn headline(self) -> (&'static str, MemberState) {
        match self {
            Self::Live => ("Live", MemberState::Live),
            Self::Failed => ("Failed", MemberState::Failed),
            Self::Unchecked => ("Could not check", MemberState::Unchecked),
            Self::TimedOut => ("Timed out", MemberState::Waiting),
            Self::Superseded => ("Superseded", MemberState::Superseded),
        }
    }
}

fn mark(state: MemberState) -> (&'static str, Style) {
    match state {
        MemberState::Live => ("live", AnsiColor::Green.on_default()),
        MemberState::Waiting => ("waiting", AnsiColor::Yellow.on_default()),
        MemberState::Blocked => ("blocked", Style::new().dimmed()),
        MemberState::Failed => ("FAILED", AnsiColor::Red.on_default()),
        MemberState::Unchecked => ("unchecked", AnsiColor::Red.on_default()),
        MemberState::Superseded => ("superseded", AnsiColor::Red.on_default()),
    }
}

impl MemberReport {
    pub fn sentence(&self) -> String {
        format!("{}{} {}", if self.kind == "Application" { "" } else { "the set " }, self.name, self.detail)
    }

    /// Its line of the tree, in at most `width` columns.
    pub fn line(&self, width: usize) -> String {
        let ((word, style), indent) = (mark(self.state), "  ".repeat(self.depth.min(INDENT_LIMIT)));
        let words: String = format!("{indent}{}", self.sentence()).chars().take(width.saturating_sub(12)).collect();
        format!("{style}{word:<10}{style:#} {words}\n")
    }
}

impl DeployReport {
    /// For an end with no verdict on any member.
    pub fn bare(outcome: Outcome, reason: &dyn fmt::Display) -> Self {
        let reason = text::one_line(&reason.to_string());
        Self {
            outcome,
            reason,
            seconds: 0.0,
            revisions: vec![],
            members: vec![],
            findings: vec![],
            notes: vec![],
            examine: vec![],
        }
    }

    pub fn new(
        outcome: Outcome,
        revisions: Vec<WantedRevision>,
        members: Vec<MemberReport>,
        notes: Vec<String>,
        roots: Vec<String>,
    ) -> Self {
        let reason = if outcome == Outcome::Live {
            let mut shown: Vec<_> = revisions.iter().map(|wanted| short(&wanted.revision)).collect();
            shown.dedup();
            let count = members.iter().filter(|member| member.kind == "Application").count();
            format!("{} in {count} application{}", shown.join(", "), if count == 1 { "" } else { "s" })
        } else {
            let concerned: Vec<_> = members.iter().filter(|member| member.state == outcome.headline().1).collect();
            let more = concerned
                .len()
                .checked_sub(REASON_LIMIT)
                .filter(|more| *more > 0)
                .map(|more| format!("and {more} more"));
            concerned
                .iter()
                .take(REASON_LIMIT)
                .map(|member| member.sentence())
                .chain(more)
                .collect::<Vec<_>>()
                .join("; ")
        };
        let reason = if reason.is_empty() { "the last check of the family had not ended".to_owned() } else { reason };
        let examine = if matches!(outcome, Outcome::Live | Outcome::Superseded) { Vec::new() } else { roots };
        Self { revisions, members, notes, examine, ..Self::bare(outcome, &reason) }
    }

    /// Does nothing outside GitHub Actions.
    pub fn append_step_summary(&self) -> std::io::Result<()> {
        let Some(path) = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()) else { return Ok(()) };
        // In an indented block, Markdown and HTML are text.
        let (plain, mut block) = (anstream::adapter::strip_str(&self.to_string()).to_string(), String::new());
        let lines: Vec<_> = plain.lines().collect();
        for line in lines.last().into_iter().chain([&""]).chain(&lines[..lines.len().saturating_sub(1)]) {
            if block.len() < SUMMARY_LIMIT {
                block.extend(["    ", line, "\n"]);
            }
        }
        let summary = format!("\n### argotether deploy: {}\n\n{block}", self.outcome.headline().0);
        OpenOptions::new().create(true).append(true).open(path)?.write_all(summary.as_bytes())
    }
}

impl fmt::Display for DeployReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.members.iter().try_for_each(|member| out.write_str(&member.line(usize::MAX)))?;
        self.findings.iter().try_for_each(|finding| write!(out, "\n{finding}"))?;
        if !self.members.is_empty() {
            writeln!(out)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "Note: {note}."))?;
        let (word, state) = self.outcome.headline();
        let style = mark(state).1.bold();
        writeln!(out, "{style}{word}{style:#} after {:.1} s: {}", self.seconds, self.reason)
    }
}
