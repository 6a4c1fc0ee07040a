//! What the doctor says of applications, as JSON and as text. Every string in it is one harmless line.

use std::fmt;

use serde::Serialize;

use crate::{
    base::text::one_line,
    client::{Branch, Estate, Finding, Severity, family::INDENT_LIMIT},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PendingState {
    /// It should end by itself.
    UnderWay,
    /// It stays so until someone acts, and that may be meant.
    Waiting,
}

/// What is no fault, and yet not healthy and at rest.
#[derive(Debug, Serialize)]
pub struct Pending {
    pub application: String,
    pub kind: String,
    pub state: PendingState,
    pub summary: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Conclusions {
    pub findings: Vec<Finding>,
    pub pending: Vec<Pending>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Skipped {
    pub application: Option<String>,
    pub check: &'static str,
    pub reason: String,
}

#[derive(Serialize)]
pub struct AppReport {
    /// Each line's indented name, and its state.
    #[serde(skip)]
    tree: Vec<(String, String)>,
    pub findings: Vec<Finding>,
    pub pending: Vec<Pending>,
    pub skipped: Vec<Skipped>,
}

impl AppReport {
    pub fn new(estate: &Estate, tree: &[Branch], conclusions: Conclusions, mut skipped: Vec<Skipped>) -> Self {
        let Conclusions { findings, mut pending } = conclusions;
        let line = |branch: &Branch| {
            let label = one_line(&estate.label(&branch.id));
            let is_own = |it: &&Finding| it.application == label && it.kind == branch.id.kind && !branch.is_repeat;
            let mut rules: Vec<_> = findings.iter().filter(is_own).map(|it| format!(" <- {}", it.rule)).collect();
            rules.dedup();
            ("  ".repeat(branch.depth.min(INDENT_LIMIT)) + &label, one_line(&(state(estate, branch) + &rules.concat())))
        };
        pending.sort_by(|a, b| a.application.cmp(&b.application));
        skipped.sort();
        skipped.dedup();
        Self { tree: tree.iter().map(line).collect(), findings, pending, skipped }
    }

    fn verdict(&self) -> String {
        let found = |severity| self.findings.iter().filter(|finding| finding.severity == severity).count();
        let pending =
            [(PendingState::UnderWay, " Under way"), (PendingState::Waiting, " Waiting")].map(|(state, word)| {
                let count = self.pending.iter().filter(|pending| pending.state == state).count();
                if count == 0 { String::new() } else { format!("{word}: {count}.") }
            });
        match (found(Severity::Error), found(Severity::Warning), self.skipped.len(), pending.concat()) {
            (0, 0, 0, pending) if pending.is_empty() => "Nothing is wrong.".to_owned(),
            (0, 0, 0, pending) => format!("No fault was found, but not all is settled.{pending}"),
            (errors, warnings, skipped, pending) => {
                format!("Errors: {errors}. Warnings: {warnings}. Skipped: {skipped}.{pending}")
            }
        }
    }
}

fn state(estate: &Estate, branch: &Branch) -> String {
    match estate.get(&branch.id) {
        _ if branch.is_repeat => "(see above)".to_owned(),
        _ if estate.set(&branch.id).is_some() => "ApplicationSet".to_owned(),
        None if branch.id.is_set() => "not among Argo CD's ApplicationSets".to_owned(),
        None => "not among Argo CD's applications".to_owned(),
        Some(app) if app.status.sync.status.is_empty() => "not compared yet".to_owned(),
        Some(app) => {
            let status = &app.status;
            let phase = app.status.operation_state.phase.as_str();
            let sync = if ["", "Succeeded"].contains(&phase) { String::new() } else { format!(", sync {phase}") };
            let deletion = if app.is_deleting() { ", being deleted" } else { "" };
            format!("{}, {}{sync}{deletion}", status.sync.status, status.health.status)
        }
    }
}

impl fmt::Display for AppReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.tree.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        for (name, state) in &self.tree {
            writeln!(out, "{name:width$}  {state}")?;
        }
        self.findings.iter().try_for_each(|finding| write!(out, "\n{finding}"))?;
        writeln!(out)?;
        for Pending { application, state, summary, messages, .. } in &self.pending {
            let word = if *state == PendingState::UnderWay { "under way" } else { "waiting" };
            writeln!(out, "{word} in {application}: {summary}")?;
            messages.iter().try_for_each(|line| writeln!(out, "  > {line}"))?;
        }
        for Skipped { application, check, reason } in &self.skipped {
            writeln!(out, "skipped {} ({check}): {reason}", application.as_deref().unwrap_or("in general"))?;
        }
        writeln!(out, "{}", self.verdict())
    }
}
