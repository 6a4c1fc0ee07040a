//! What the doctor says of applications, as JSON and as text. Every string in it is one harmless line.

use std::fmt;

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

use super::estate::{Branch, Estate};
use crate::base::text::one_line;

/// Deeper branches are indented no further.
const INDENT_LIMIT: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub rule: &'static str,
    pub severity: Severity,
    pub application: String,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: String,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Skipped {
    application: Option<String>,
    check: &'static str,
    reason: String,
}

#[derive(Serialize)]
pub struct AppReport {
    /// Each line's indented name, and its state.
    #[serde(skip)]
    tree: Vec<(String, String)>,
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

impl Skipped {
    pub fn new(application: Option<&str>, check: &'static str, reason: &str) -> Self {
        Self { application: application.map(one_line), check, reason: one_line(reason) }
    }
}

impl AppReport {
    pub fn new(estate: &Estate, tree: &[Branch<'_>], findings: Vec<Finding>, mut skipped: Vec<Skipped>) -> Self {
        let line = |branch: &Branch<'_>| {
            let label = one_line(&estate.label(&branch.id));
            let state = match branch.application.map(|app| &app.status) {
                _ if branch.is_repeat => "(see above)".to_owned(),
                None => "not among Argo CD's applications".to_owned(),
                Some(status) if status.sync.status.is_empty() => "not compared yet".to_owned(),
                Some(status) => {
                    let phase = &status.operation_state.phase;
                    let sync = if ["", "Succeeded"].contains(&phase.as_str()) {
                        String::new()
                    } else {
                        format!(", sync {phase}")
                    };
                    format!("{}, {}{sync}", status.sync.status, status.health.status)
                }
            };
            let rules = findings.iter().filter(|finding| finding.application == label && !branch.is_repeat);
            let rules: String = rules.flat_map(|finding| [" <- ", finding.rule]).collect();
            ("  ".repeat(branch.depth.min(INDENT_LIMIT)) + &label, one_line(&(state + &rules)))
        };
        skipped.sort();
        skipped.dedup();
        Self { tree: tree.iter().map(line).collect(), findings, skipped }
    }
}

impl fmt::Display for AppReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.tree.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        for (name, state) in &self.tree {
            writeln!(out, "{name:width$}  {state}")?;
        }
        let bold = Style::new().bold();
        for Finding { rule, severity, application, summary, evidence, fix } in &self.findings {
            let (word, colour) =
                if *severity == Severity::Error { ("error", AnsiColor::Red) } else { ("warning", AnsiColor::Yellow) };
            let style = colour.on_default().bold();
            writeln!(out, "\n{style}{word}{style:#} {bold}{rule}{bold:#} in {application}\n  {summary}")?;
            evidence.iter().try_for_each(|line| writeln!(out, "  - {line}"))?;
            writeln!(out, "  {bold}Fix:{bold:#} {fix}")?;
        }
        writeln!(out)?;
        for Skipped { application, check, reason } in &self.skipped {
            writeln!(out, "skipped {} ({check}): {reason}", application.as_deref().unwrap_or("in general"))?;
        }
        let count = |severity| self.findings.iter().filter(|finding| finding.severity == severity).count();
        match (count(Severity::Error), count(Severity::Warning), self.skipped.len()) {
            (0, 0, 0) => writeln!(out, "Nothing is wrong."),
            (errors, warnings, skipped) => writeln!(out, "Errors: {errors}. Warnings: {warnings}. Skipped: {skipped}."),
        }
    }
}
