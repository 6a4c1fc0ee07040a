//! `argotether login` and `argotether logout`

mod browser;
mod logout;
mod sso;

use std::{
    io::{IsTerminal, Read},
    path::PathBuf,
};

use clap::Args;

pub use self::logout::{LogoutArguments, log_out};
use super::{Failure, client::ClientOptions, shell_target};
use crate::{
    argo::Code,
    auth::{self, LoginLock, LoginPlace, Provider, SsoSettings, StoredLogin},
    base::{self, Fault, Kind, clock, text},
    client::{ApiError, ArgoClient, Session, SessionTarget},
    config::Settings,
    control,
    telemetry::Snapshot,
};

const PASSWORD_LIMIT: u64 = 4096;

#[derive(Args)]
#[command(after_help = "\
It logs in by SSO, or with --username by password. The login is kept for this target, and renewed while it is in use.

Examples:
  argotether login --target prod
  argotether login --username admin
  argotether login --context prod --username ci --password-stdin < password.txt")]
#[command(mut_arg("username", |it| it.help("Log in to this account with a password, in place of SSO")))]
pub struct LoginArguments {
    /// Read the password from stdin, instead of asking for it
    #[arg(long, requires = "username")]
    password_stdin: bool,
    #[command(flatten)]
    sso: sso::SsoOptions,
    #[command(flatten)]
    client: ClientOptions,
}

/// The target of a login: a running daemon's, or the one that the flags describe.
struct LoginTarget {
    chosen: SessionTarget,
    settings: Settings,
}

impl LoginTarget {
    async fn choose(client: &mut ClientOptions) -> Result<Self, Failure> {
        client.general.start_quiet_logs();
        let chosen = client.target().await?;
        let settings = chosen.settings().await?;
        if let Some(source) = &settings.lending {
            let cause = format!("this target needs no login, as it gets its token from {source}");
            return Err(Fault::config(cause, "remove that setting to use a login of your own").into());
        }
        Ok(Self { chosen, settings })
    }
}

/// The target's state and its folder, as they are once Argo CD has answered.
async fn found(session: &Session) -> Result<(Snapshot, PathBuf), Fault> {
    let (status, config) = session.look_again().await?;
    Ok((status, config.logins.ok_or_else(auth::saved::no_folder)?))
}

pub async fn log_in(LoginArguments { password_stdin, sso, mut client }: LoginArguments) -> Result<u8, Failure> {
    // Here it names the account, and says nothing about the target.
    let username = client.take_username();
    let target = LoginTarget::choose(&mut client).await?;
    let session = Session::open(&target.chosen).await?;
    let argocd = session.argocd.as_nobody();
    let settings = argocd.get::<SsoSettings>("settings").await.map_err(Fault::from)?;
    let (status, folder) = found(&session).await?;
    let (token, provider, refresh_token) = match (username, settings.sso()) {
        (Some(username), _) => {
            let password =
                read_password(format!("Password of {username} {}: ", status.place()), password_stdin).await?;
            (create_session(&argocd, &username, &password).await?, None, None)
        }
        (None, Some(kind)) => {
            let (provider, grant) =
                sso::log_in(&session, &status, kind, Provider::trusting_as(Some(&folder)), &sso).await?;
            (grant.id_token, Some(provider), grant.refresh_token)
        }
        (None, None) => {
            let cause = format!("Argo CD {} has no SSO", status.place());
            return Err(Fault::config(cause, "log in with a password: add --username, such as --username admin").into());
        }
    };
    let user = accepted_user(&argocd, &token).await?;
    let cannot_renew = provider.is_some() && refresh_token.is_none();
    let place = LoginPlace::of(&status, &target.settings.wanted);
    let login = StoredLogin { place, provider, token, refresh_token, obtained_at: clock::now(), refusal: None };
    LoginLock::take(&folder).await?.write(&login)?;
    control::announce_login(&folder).await;
    super::print(&format!("{}\n", text::one_line(&format!("Logged in as {user} {}.", status.place()))));
    if cannot_renew {
        eprintln!("argotether: warning: the provider gave no refresh token, so this login ends with its first token");
    }
    let has_local_token = std::env::var("ARGOCD_AUTH_TOKEN").is_ok_and(|token| auth::is_local_token(&token));
    if auth::has_own_credentials() {
        eprintln!(
            "argotether: warning: the Argo CD token or user name in this shell's variables comes first; unset it"
        );
    } else if std::env::var(shell_target::VARIABLE) == Ok(shell_target::value_for(&status)) && !has_local_token {
        super::print("This shell uses it once you have run `eval \"$(argotether env)\"` again.\n");
    }
    Ok(0)
}

async fn read_password(prompt: String, is_piped: bool) -> Result<String, Fault> {
    let unread = |problem: String| {
        Fault::config(format!("cannot read the password: {problem}"), "pipe it, on one line, to --password-stdin")
    };
    if !is_piped && !std::io::stdin().is_terminal() {
        return Err(unread("there is no terminal to ask at".into()));
    }
    let read = move || {
        if !is_piped {
            return rpassword::prompt_password(format!("{} ", text::one_line(&prompt)));
        }
        let mut bytes = Vec::new();
        std::io::stdin().take(PASSWORD_LIMIT).read_to_end(&mut bytes)?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches(['\r', '\n']).to_owned())
    };
    let password = base::blocking(read).await.map_err(|error| unread(error.to_string()))?;
    if password.is_empty() { Err(unread("it is empty".into())) } else { Ok(password) }
}

async fn create_session(argocd: &ArgoClient, username: &str, password: &str) -> Result<String, Fault> {
    argocd.create_session(username, password).await.map_err(|error| match error {
        ApiError::ArgoCd { code, message, .. } if code != Code::Unavailable => {
            let cause = format!("Argo CD refuses to log {username} in: {}", message.reveal());
            Fault::new(Kind::Rejected, cause, "check the user and the password")
        }
        other => other.into(),
    })
}

/// Only Argo CD can say that a token is good.
async fn accepted_user(argocd: &ArgoClient, token: &str) -> Result<String, Fault> {
    match argocd.with_token(token).user_info().await {
        Ok(user) if user.logged_in => Ok(user.username),
        Err(error) if error.code() != Code::Unauthenticated => Err(error.into()),
        _ => Err(Fault::new(
            Kind::Rejected,
            "Argo CD does not accept the token that the login gave, so nothing was saved",
            "argocd-server's log says why; check `allowedAudiences`, and that it can reach the provider",
        )),
    }
}
