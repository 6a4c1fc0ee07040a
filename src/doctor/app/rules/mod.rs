//! The rules, in the order in which they may claim a cause. Each is a pure function of what was collected.

mod blocked;
mod drift;
mod ownership;
mod placement;
mod project;
mod sources;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, fmt::Display};

pub use self::placement::suspect_workloads;
use super::{
    collect::{Evidence, Facts},
    compare::Compared,
    estate::Estate,
    model::{Application, ObjectId},
    report::{
        Finding,
        Severity::{self, Error, Warning},
    },
};
use crate::base::text::one_line;

const LIST_LIMIT: usize = 10;

type Rule = fn(&Subject<'_>) -> Vec<Diagnosis>;

const RULES: [(&str, Severity, Rule); 15] = [
    ("directory-mode-hides-renderer", Error, sources::directory_mode_hides_renderer),
    ("render-failed", Error, sources::render_failed),
    ("source-renders-nothing", Warning, sources::renders_nothing),
    ("parent-targets-remote-cluster", Error, placement::parent_targets_remote_cluster),
    ("app-namespace-unwatched", Error, placement::namespace_unwatched),
    ("project-forbids-app", Error, project::forbids_app),
    ("parent-deploys-workloads", Warning, placement::parent_deploys_workloads),
    ("zero-value-drift", Warning, drift::zero_value),
    ("app-spec-contested", Error, ownership::spec_contested),
    ("shared-resource", Error, ownership::shared_resource),
    ("duplicate-resource", Warning, ownership::duplicate_resource),
    ("nondeterministic-render", Warning, drift::nondeterministic_render),
    ("field-contested", Warning, drift::field_contested),
    ("sync-loop", Error, drift::sync_loop),
    ("sync-blocked", Error, blocked::sync_blocked),
];

/// Something about an application that a finding can account for.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Topic {
    /// What its sources render, and so all that follows from it.
    Source,
    /// Its conditions of one type.
    Condition(String),
    Object(ObjectId),
    Loop,
}

struct Subject<'a> {
    estate: &'a Estate,
    evidence: &'a Evidence,
    app: &'a Application,
    facts: &'a Facts,
    explained: &'a HashSet<(ObjectId, Topic)>,
}

struct Diagnosis {
    about: ObjectId,
    summary: String,
    evidence: Vec<String>,
    fix: String,
    explains: Vec<(ObjectId, Topic)>,
}

pub fn run(estate: &Estate, examined: &[&Application], evidence: &Evidence) -> Vec<Finding> {
    let (mut findings, mut explained) = (Vec::new(), HashSet::new());
    for (rule, severity, check) in RULES {
        for &app in examined {
            let Some(facts) = evidence.get(&app.id()) else { continue };
            for found in check(&Subject { estate, evidence, app, facts, explained: &explained }) {
                explained.extend(found.explains);
                findings.push(Finding {
                    rule,
                    severity,
                    application: one_line(&estate.label(&found.about)),
                    summary: one_line(&found.summary),
                    evidence: found.evidence.iter().map(|line| one_line(line)).collect(),
                    fix: one_line(&found.fix),
                });
            }
        }
    }
    findings
}

impl Subject<'_> {
    fn name(&self) -> String {
        self.estate.label(&self.app.id())
    }

    fn is_open(&self, topic: Topic) -> bool {
        [Topic::Source, topic].into_iter().all(|topic| !self.explained.contains(&(self.app.id(), topic)))
    }

    fn is_object_open(&self, id: &ObjectId) -> bool {
        self.is_open(Topic::Object(id.clone()))
    }

    /// The objects that differ, and that no earlier finding accounts for.
    fn drifting(&self) -> impl Iterator<Item = &Compared> {
        self.facts.compared.iter().filter(|object| object.differs() && self.is_object_open(&object.id))
    }

    fn diagnosis(&self, summary: impl Into<String>, fix: impl Into<String>) -> Diagnosis {
        Diagnosis {
            about: self.app.id(),
            summary: summary.into(),
            evidence: Vec::new(),
            fix: fix.into(),
            explains: Vec::new(),
        }
    }

    /// A failing automated sync retries its old revision for five minutes, and is then not tried again.
    fn after_a_failed_sync(&self) -> String {
        match self.app.status.operation_state.phase.as_str() {
            _ if self.app.failures().next().is_none() => String::new(),
            "Running" => format!(
                " After a commit, end the sync that is retrying the old one: `argocd app terminate-op {}`.",
                self.name()
            ),
            _ => format!(" Then commit, or run `argocd app sync {}`.", self.name()),
        }
    }
}

impl Diagnosis {
    fn about(self, about: &ObjectId) -> Self {
        Self { about: about.clone(), ..self }
    }

    fn seen(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    fn explains(mut self, app: &Application, topic: Topic) -> Self {
        // A spec that is fought over makes the child sync again and again too.
        if let Topic::Object(child) = &topic
            && child.is_application()
        {
            self.explains.push((child.clone(), Topic::Loop));
        }
        self.explains.push((app.id(), topic));
        self
    }

    fn explains_objects<'a>(self, app: &Application, ids: impl IntoIterator<Item = &'a ObjectId>) -> Self {
        ids.into_iter().fold(self, |found, id| found.explains(app, Topic::Object(id.clone())))
    }
}

/// `a`, `a and b`, or `a, b and c`; a long list ends in a count.
fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut words: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    words.dedup();
    if words.len() > LIST_LIMIT {
        let more = format!("{} more", words.len() - LIST_LIMIT + 1);
        words.splice(LIST_LIMIT - 1.., [more]);
    }
    match words.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => words.concat(),
    }
}
