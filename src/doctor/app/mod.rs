//! Why an application is broken, stuck or looping: evidence is collected first, then pure rules are run over it.

mod collect;
mod commands;
mod compare;
mod estate;
mod evidence;
mod loops;
mod model;
mod report;
mod resources;
mod rules;
mod windows;
mod workloads;

use self::{collect::Collector, report::AppReport};
pub use self::{commands::Commands, rules::RuleOptions};
use super::ArgoCd;
use crate::base::Fault;

/// Examines one application or set and all below it, or with no name every one.
pub async fn diagnose(
    argocd: &ArgoCd,
    name: Option<&str>,
    options: &RuleOptions,
    tell: &dyn Fn(&str),
) -> Result<AppReport, Fault> {
    let collector = Collector::new(argocd, tell);
    let estate = collector.estate(name.is_none()).await?;
    let roots = name.map_or_else(|| Ok(estate.roots()), |name| estate.named(name))?;
    let unlisted = collector.unlisted_sets(&estate, &roots).await;
    let estate = estate.with_sets(unlisted);
    let tree = estate.tree(&roots);
    let (evidence, skipped) = collector.evidence(&estate, &tree).await;
    Ok(AppReport::new(&estate, &tree, rules::run(&estate, &tree, &evidence, options), skipped))
}
