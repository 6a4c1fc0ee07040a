//! Why an application is broken or looping: evidence is collected first, then pure rules are run over it.

mod collect;
mod compare;
mod estate;
mod loops;
mod model;
mod report;
mod rules;

use self::{collect::Collector, estate::Estate, report::AppReport};
use super::ArgoCd;
use crate::base::Fault;

/// Examines one application and all below it, or with no name every one.
pub async fn diagnose(argocd: &ArgoCd, name: Option<&str>, tell: &dyn Fn(&str)) -> Result<AppReport, Fault> {
    let collector = Collector::new(argocd, tell);
    let estate = collector.estate(name.is_none()).await?;
    let roots = name.map_or_else(|| Ok(estate.roots()), |name| estate.named(name))?;
    let tree = estate.tree(&roots);
    let examined = Estate::members(&tree);
    let evidence = collector.evidence(&estate, &examined).await;
    let findings = rules::run(&estate, &examined, &evidence);
    Ok(AppReport::new(&estate, &tree, findings, collector.into_skipped()))
}
