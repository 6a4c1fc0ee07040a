//! Finds the applications that a deploy was asked for, by their names or their labels.

use tokio::time::sleep;

use super::{DeployOptions, PAUSE};
use crate::{
    argo::Code,
    base::Fault,
    client::{ApiClient, ApiError, Application, Estate, Installation, ObjectId},
    config::AppName,
};

pub async fn find(argocd: &ApiClient, options: &DeployOptions) -> Result<(Installation, Vec<ObjectId>), Fault> {
    let installation = Installation::new(&patiently(|| argocd.get("settings")).await?, Vec::new());
    let mut named = match &options.selector {
        Some(selector) => by_labels(argocd, selector).await?,
        None => Vec::new(),
    };
    for name in &options.names {
        let id = by_name(argocd, &installation, name).await?;
        if !named.contains(&id) {
            named.push(id);
        }
    }
    Ok((installation, named))
}

async fn by_labels(argocd: &ApiClient, selector: &str) -> Result<Vec<ObjectId>, Fault> {
    let listed = match patiently(|| argocd.applications("selector", selector)).await {
        Err(error) if error.says("selector") => {
            let cause = format!("{selector:?} is not a label selector");
            return Err(Fault::config(cause, "write it like team=shop,tier!=test"));
        }
        listed => listed?,
    };
    if listed.is_empty() {
        let cause = format!("this token sees no application with the labels {selector}");
        return Err(Fault::config(cause, "check them with `argocd app list -l`"));
    }
    Ok(listed.iter().map(Application::id).collect())
}

async fn by_name(argocd: &ApiClient, installation: &Installation, given: &AppName) -> Result<ObjectId, Fault> {
    let id = ObjectId::of_application(given.namespace.as_ref().unwrap_or(&installation.home), &given.name);
    if patiently(|| argocd.application(&id)).await?.is_some() {
        return Ok(id);
    }
    let sets = argocd.list("applicationsets").await.unwrap_or_default();
    let mut found = Estate::new(installation.clone(), argocd.list("applications").await?, sets).named(given)?;
    found.retain(|found| found.name == given.name);
    if found.is_empty() {
        let cause = format!("{given} does not exist yet, or this token may not read it");
        return Err(Fault::config(cause, "deploy the application that defines it"));
    }
    let remedy = "name its parent, or choose its applications with --selector";
    found
        .into_iter()
        .find(ObjectId::is_application)
        .ok_or(Fault::config(format!("{given} is an ApplicationSet"), remedy))
}

/// Repeats a read for as long as waiting may mend it.
async fn patiently<T, F: Future<Output = Result<T, ApiError>>>(read: impl Fn() -> F) -> Result<T, ApiError> {
    loop {
        match read().await {
            Err(error) if error.code() == Code::Unavailable => sleep(PAUSE).await,
            answer => return answer,
        }
    }
}
