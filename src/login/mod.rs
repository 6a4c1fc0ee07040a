//! `login` and `logout`: gets a login for one target, has Argo CD confirm it, and stores or ends it.

mod api;
mod browser;
mod dex;
mod logout;
mod sso;
#[cfg(test)]
mod tests;

pub use self::{logout::log_out, sso::SsoOptions};
use crate::{
    auth::{
        LoginFolder, LoginPlace, StoredLogin, sessions,
        sso::{Provider, SsoSettings},
    },
    base::{Fault, Kind, clock},
    client::{ApiClient, Session, SessionTarget},
    config::Settings,
    control,
    telemetry::Snapshot,
};

/// The person who logs in.
pub trait Person {
    async fn password(&self, prompt: String) -> Result<String, Fault>;

    /// Has them open this link to the provider. `place` says which Argo CD it is for.
    fn open(&self, link: &str, place: &str);

    /// The next line that they paste, if any can come. Cancel safe.
    async fn pasted(&mut self) -> Option<String>;

    fn warn(&self, warning: &str);
}

pub enum LoginKind {
    Password { user: String },
    Sso(SsoOptions),
}

pub struct LoggedIn {
    pub user: String,
    pub status: Snapshot,
    /// There was no login before, so a prepared shell has no local token for this one.
    pub is_first: bool,
}

pub async fn log_in(target: &SessionTarget, kind: LoginKind, person: &mut impl Person) -> Result<LoggedIn, Fault> {
    let settings = settings_of(target).await?;
    let session = Session::open(target).await?;
    let argocd = session.argocd.as_nobody();
    let offered: SsoSettings = argocd.get("settings").await?;
    let (status, folder) = found(&session).await?;
    // Nobody should go through a login that cannot be kept.
    folder.lock().await?.reserve()?;
    let place = LoginPlace::of(&status, &settings.wanted);
    let login = match (kind, offered.sso()) {
        (LoginKind::Password { user }, _) => {
            let password = person.password(format!("Password of {user} {}: ", status.place())).await?;
            new_login(place, sessions::create(&argocd, &user, &password).await?)
        }
        (LoginKind::Sso(options), Some(sso)) => {
            let provider = Provider::trusting_as(Some(folder.path()));
            let mut flow = sso::CodeFlow::prepare(&sso, provider, &options).await?;
            let answer = browser::ask(&mut flow, &sso, session.config(), &status, person).await?;
            flow.finish(&argocd, &answer, place).await?
        }
        (LoginKind::Sso(_), None) => {
            let cause = format!("Argo CD {} has no SSO", status.place());
            return Err(Fault::config(cause, "log in with a password: add --username, such as --username admin"));
        }
    };
    let is_first = !folder.has_login();
    let user = keep(&argocd, &folder, &login).await?;
    control::announce_login(folder.path()).await;
    if login.provider.is_some() && login.refresh_token.is_none() {
        person.warn("the provider gave no refresh token, so this login ends with its first token");
    }
    Ok(LoggedIn { user, status, is_first })
}

fn new_login(place: LoginPlace, token: String) -> StoredLogin {
    StoredLogin { place, provider: None, token, refresh_token: None, obtained_at: clock::now(), refusal: None }
}

/// Stores the login and returns its user. Only Argo CD can say that a token is good, so it is asked first.
async fn keep(argocd: &ApiClient, folder: &LoginFolder, login: &StoredLogin) -> Result<String, Fault> {
    let user = sessions::user_of(argocd, &login.token).await?.ok_or_else(|| {
        Fault::new(
            Kind::Rejected,
            "Argo CD does not accept the token that the login gave, so nothing was saved",
            "argocd-server's log says why; check `allowedAudiences`, and that it can reach the provider",
        )
    })?;
    folder.lock().await?.write(login)?;
    Ok(user.name)
}

/// Fails for a target that has no use for a login.
async fn settings_of(target: &SessionTarget) -> Result<Settings, Fault> {
    let settings = target.settings().await?;
    let Some(source) = &settings.lending else { return Ok(settings) };
    let cause = format!("this target needs no login, as it gets its token from {source}");
    Err(Fault::config(cause, "remove that setting to use a login of your own"))
}

/// The target's state and its folder, as they are once Argo CD has answered.
async fn found(session: &Session) -> Result<(Snapshot, LoginFolder), Fault> {
    let (status, config) = session.look_again().await?;
    Ok((status, LoginFolder::at(&config.logins.ok_or_else(LoginFolder::why_missing)?)))
}
