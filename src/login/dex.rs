//! Sends the browser from Dex's loopback `url` on to the target, for as long as a login takes.

use std::convert::Infallible;

use http::StatusCode;

use super::browser::serve;
use crate::{
    auth::sso::{DexRoute, Provider, Sso},
    base::{self, Fault, Task},
    config::Address,
    control::{self, ClientConfig, Running},
    listen::{Listener, certificate::Certificates},
    route::{
        detour::{DETOUR_LASTS, to_dex_at},
        pages::page,
    },
    telemetry::Snapshot,
};

#[derive(Default)]
pub struct DexRedirect {
    task: Option<Task<Infallible>>,
    /// The target that has the address, if one has.
    holder: Option<Running>,
}

impl DexRedirect {
    /// It does nothing where the browser gets to the provider without help.
    pub async fn start(
        sso: &Sso<'_>,
        provider: &Provider,
        target: &ClientConfig,
        status: &Snapshot,
    ) -> Result<Self, Fault> {
        let Sso::Dex(url) = sso else { return Ok(Self::default()) };
        let own_url = if status.by_url { &status.server } else { "" };
        let DexRoute::Loopback(address) = DexRoute::to(url, own_url, provider).await? else {
            return Ok(Self::default());
        };
        let is_there = |other: &Address| {
            *other == address
                || (other.localhost_port().is_some() && other.localhost_port() == address.localhost_port())
        };
        if is_there(&target.address) {
            return Ok(Self::default());
        }
        let destination = target.server()?;
        let mut daemons = control::all_running().await.unwrap_or_default().into_iter();
        if let Some(holder) =
            daemons.find(|it| it.has_started && it.status.listen.parse().is_ok_and(|it| is_there(&it)))
        {
            holder.detour(Some(destination.clone())).await?;
            let renewing = holder.clone();
            let task = base::spawn(async move {
                loop {
                    tokio::time::sleep(DETOUR_LASTS / 4).await;
                    let _ = renewing.detour(Some(destination.clone())).await;
                }
            });
            return Ok(Self { task: Some(task), holder: Some(holder) });
        }
        let (listener, _) = Listener::bind(&address, false).map_err(|fault| {
            let cause = format!("Dex takes logins only at `url` in argocd-cm, and {}", fault.cause);
            Fault::config(cause, "free that address for the login, or set `url` to another port of localhost")
        })?;
        let tls = Certificates::load(None, &[])?.acceptor(None)?;
        let elsewhere = || page(StatusCode::NOT_FOUND, "Only for a login", "once it is done, run `argotether open`");
        let served =
            serve(listener, Some(tls), move |head, _| (to_dex_at(&destination, head).unwrap_or_else(elsewhere), None));
        Ok(Self { task: Some(base::spawn(served)), holder: None })
    }

    pub async fn end(self) {
        drop(self.task);
        if let Some(holder) = self.holder {
            let _ = holder.detour(None).await;
        }
    }
}
