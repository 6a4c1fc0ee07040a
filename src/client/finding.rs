//! One cause of trouble in an application or a set. Every string in it is one harmless line.

use std::fmt;

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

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
    /// `Application` or `ApplicationSet`.
    pub kind: String,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: String,
    /// Only with `--show-messages`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, severity, application, summary, evidence, fix, messages, .. } = self;
        let bold = Style::new().bold();
        let (word, style) = match severity {
            Severity::Error => ("error", AnsiColor::Red.on_default().bold()),
            Severity::Warning => ("warning", AnsiColor::Yellow.on_default().bold()),
        };
        writeln!(out, "{style}{word}{style:#} {bold}{rule}{bold:#} in {application}\n  {summary}")?;
        evidence.iter().try_for_each(|line| writeln!(out, "  - {line}"))?;
        messages.iter().try_for_each(|line| writeln!(out, "  > {line}"))?;
        writeln!(out, "  {bold}Fix:{bold:#} {fix}")
    }
}
