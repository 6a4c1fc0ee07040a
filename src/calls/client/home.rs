//! Argo CD's own namespace, without which `shop` and `argocd/shop` would count as two applications.

use std::sync::Arc;

use super::{ArgoClient, ReadError};
use crate::{
    argo::{
        Key,
        keys::{METADATA, meta},
    },
    base::Fault,
    calls::{
        Call,
        read_request::{AppRef, ReadRequest},
    },
};

impl ArgoClient {
    /// Empty until there has been a connection, or until it has been learned.
    pub fn home_namespace(&self) -> Arc<str> {
        self.learned_home.get().cloned().unwrap_or_else(|| self.backend().site().unwrap_or_default().namespace)
    }

    /// Whether only [`Self::learn_home`] can tell it.
    pub fn lacks_home(&self) -> bool {
        self.learned_home.get().is_none() && self.backend().site().is_some_and(|site| site.namespace.is_empty())
    }

    /// Argo CD tells it to anyone who is logged in (`Get` in server/settings/settings.go). Others can see it in an
    /// application that they get without naming a namespace. It stays unknown if the caller may do neither.
    pub async fn learn_home(&self, caller: &Call, application: &str) -> Result<(), Fault> {
        let read = async |request| match self.read(caller, &request).await {
            Err(ReadError::Undelivered(fault)) => Err(fault),
            answer => Ok(answer.ok()),
        };
        let settings = read(ReadRequest::settings()).await?;
        let mut home = settings.map(|it| it.text(Key(23, "controllerNamespace"))).unwrap_or_default();
        if home.is_empty() && !application.is_empty() {
            let bare = AppRef { name: application.into(), namespace: String::new(), project: String::new() };
            home = read(bare.get()).await?.map(|it| it.at(&[METADATA]).text(meta::NAMESPACE)).unwrap_or_default();
        }
        if !home.is_empty() {
            let _ = self.learned_home.set(home.into());
        }
        Ok(())
    }
}
