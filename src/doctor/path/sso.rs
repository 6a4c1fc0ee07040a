//! Whether `argotether login` could reach the identity provider, where Argo CD has one.

use super::Walk;
use crate::{
    auth::sso::{DexRoute, Provider, Sso, SsoSettings},
    base::Fault,
    client::Session,
    config::GatewaySettings,
};

impl Walk<'_> {
    /// A problem is only a warning, since a token or a password may be all that is used.
    pub(super) async fn sso(&mut self, session: &Session) {
        if self.settings.lending.is_some() {
            return;
        }
        // The step for the token says why Argo CD does not answer.
        let Ok(settings) = session.argocd.as_nobody().get::<SsoSettings>("settings").await else { return };
        let Some(sso) = settings.sso() else { return };
        match self.way_to(sso, &Provider::trusting_as(session.config().logins.as_deref())).await {
            Ok(detail) => self.pass("SSO", detail),
            Err(fault) => self.warn("SSO", fault),
        }
    }

    async fn way_to(&self, sso: Sso<'_>, provider: &Provider) -> Result<String, Fault> {
        let target = self.settings.gateway.as_ref().map(GatewaySettings::url);
        Ok(match sso {
            Sso::Issuer(oidc) => {
                provider.discover(&oidc.issuer).await?;
                format!("the issuer {} answers", oidc.issuer)
            }
            Sso::Dex(url) => match DexRoute::to(url, &target.unwrap_or_default(), provider).await? {
                DexRoute::Loopback(_) => format!("Dex is at {url}, where `argotether login` serves it"),
                DexRoute::Direct => format!("Dex is at {url}, where a browser has to reach it directly"),
            },
        })
    }
}
