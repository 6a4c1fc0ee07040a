//! Why an application is broken, stuck or looping: evidence is collected first, then pure rules are run over it.

mod collect;
mod commands;
mod compare;
mod estate;
mod evidence;
mod loops;
pub mod model;
mod report;
mod resources;
mod rules;
mod windows;
mod workloads;

use self::collect::Collector;
pub use self::{
    commands::Commands,
    estate::{LOCAL_CLUSTER, is_marked_by},
    report::{AppReport, Finding},
    rules::RuleOptions,
};
use crate::{base::Fault, client::session::ArgoCd};

/// Examines these applications or sets and all below them, or with no name every one.
pub async fn diagnose(
    argocd: &ArgoCd,
    names: &[String],
    options: &RuleOptions,
    tell: &dyn Fn(&str),
) -> Result<AppReport, Fault> {
    let collector = Collector::new(argocd, tell);
    let estate = collector.estate(names.is_empty()).await?;
    let named = names.iter().map(|name| estate.named(name)).collect::<Result<Vec<_>, _>>()?;
    let roots = if names.is_empty() { estate.roots() } else { named.concat() };
    let unlisted = collector.unlisted_sets(&estate, &roots).await;
    let estate = estate.with_sets(unlisted);
    let tree = estate.tree(&roots);
    let (evidence, skipped) = collector.evidence(&estate, &tree).await;
    Ok(AppReport::new(&estate, &tree, rules::run(&estate, &tree, &evidence, options), skipped))
}

/// What a name stands for among all that the token can see. The error suggests the nearest names.
pub async fn look_up(argocd: &ArgoCd, name: &str) -> Result<Vec<model::ObjectId>, Fault> {
    Collector::new(argocd, &|_| {}).estate(false).await?.named(name)
}
