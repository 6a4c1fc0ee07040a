//! Gets a token from wherever the settings say: a file, a Secret, a command, a password, a stored login, or the
//! install's signing key.

use std::{path::Path, sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use super::{StoredLogin, mint, renewal};
use crate::{
    argo::{Code, Doc, Encoding, Key, caller},
    backend::Connection,
    base::{self, Fault, Kind, clock, files, shell},
    config::{Lending, Origin},
    kube::Cluster,
};

/// Five wrong passwords lock an account for five minutes, so a refused one is not tried again within that time.
const LOCKOUT_WINDOW: Duration = Duration::from_secs(310);
/// Short of the lender's own limit, so that this cause is the one to be told.
const COMMAND_DEADLINE: Duration = Duration::from_secs(15);

pub struct Fetched {
    pub token: String,
    /// Where the token comes from one.
    pub login: Option<StoredLogin>,
}

#[derive(Default)]
pub struct TokenFetcher {
    refused_password: Option<(Instant, String, Fault)>,
}

/// Checks the files, which is all that can be checked without the cluster.
pub fn check_files(source: &Lending) -> Result<(), Fault> {
    match source {
        Lending::Token(Origin::File(path)) => read_file(path, true).map(drop),
        Lending::Password { password: Origin::File(path), .. } => read_file(path, false).map(drop),
        _ => Ok(()),
    }
}

pub fn unanswered(reason: impl std::fmt::Display) -> Fault {
    Fault::new(Kind::Server, format!("cannot log in to Argo CD: {reason}"), "argotether keeps trying")
}

impl TokenFetcher {
    /// `refused` is a token that Argo CD has just refused.
    pub async fn fetch(
        &mut self,
        source: &Lending,
        refused: Option<&str>,
        connection: &Arc<dyn Connection>,
    ) -> Result<Fetched, Fault> {
        let token = match source {
            Lending::Token(origin) => read(origin, connection, true).await,
            Lending::Command(line) => run(&line.0).await,
            Lending::Password { user, password } => {
                self.log_in(user, &read(password, connection, false).await?, connection).await
            }
            Lending::Minted { account } => {
                mint::token(cluster_of(connection)?, &connection.site().namespace, account.as_deref()).await
            }
            Lending::Stored { folder, command } => {
                let login = renewal::current(folder, command, refused, connection).await?;
                return Ok(Fetched { token: login.token.clone(), login: Some(login) });
            }
        };
        Ok(Fetched { token: token?, login: None })
    }

    async fn log_in(&mut self, user: &str, password: &str, connection: &Arc<dyn Connection>) -> Result<String, Fault> {
        if let Some((at, refused, fault)) = &self.refused_password
            && refused == password
            && at.elapsed() < LOCKOUT_WINDOW
        {
            return Err(fault.clone());
        }
        let request =
            Doc::empty(Encoding::Protobuf).with_text(Key(1, "username"), user).with_text(Key(2, "password"), password);
        match connection.call("/session.SessionService/Create", HeaderMap::new(), &request).await? {
            Ok(reply) => Ok(reply.text(Key(1, "token"))),
            Err(status)
                if matches!(status.code, Code::Unauthenticated | Code::InvalidArgument | Code::PermissionDenied) =>
            {
                let fault = Fault::new(
                    Kind::Rejected,
                    format!("Argo CD refuses to log {user} in: {}", status.message),
                    "check the user and the password",
                );
                self.refused_password = Some((Instant::now(), password.to_owned(), fault.clone()));
                Err(fault)
            }
            Err(status) => Err(unanswered(status.message)),
        }
    }
}

/// Why nothing can be lent, once Argo CD has refused what was fetched.
pub fn refusal(source: &Lending, Fetched { token, login }: &Fetched) -> Fault {
    let Lending::Stored { command, .. } = source else {
        let cause = format!("Argo CD does not accept the token from {source}");
        return Fault::new(Kind::Rejected, cause, "it may have expired or been revoked, so replace it");
    };
    let cause = match login.as_ref().and_then(|login| login.refusal.as_ref()) {
        Some(refusal) => format!("your Argo CD login has ended, as {refusal}"),
        None if caller::expiry(token).is_some_and(|at| at <= clock::now()) => "your Argo CD login has expired".into(),
        None => "Argo CD no longer accepts your login".into(),
    };
    renewal::must_log_in(cause, command)
}

async fn run(line: &str) -> Result<String, Fault> {
    let failed = |problem: String| {
        let remedy = "run it by hand to see why: it has to print one token and exit with 0; no restart is needed";
        Fault::new(Kind::Credentials, format!("--token-command {problem}"), remedy)
    };
    let printed = shell::secret_from(line, COMMAND_DEADLINE).await.map_err(|error| failed(error.to_string()))?;
    files::token_in(&printed).map_err(|problem| failed(format!("printed no token, as {problem}")))
}

fn cluster_of(connection: &Arc<dyn Connection>) -> Result<&Cluster, Fault> {
    let no_cluster = || Fault::config("this target has no Kubernetes access to read a Secret with", "lend from a file");
    connection.cluster().map(Arc::as_ref).ok_or_else(no_cluster)
}

/// A password may have spaces in it, so only its line end is dropped.
fn read_file(path: &Path, is_token: bool) -> Result<String, Fault> {
    let text = if is_token {
        files::read_token(path)
    } else {
        files::read_text(path).map(|text| text.trim_end_matches('\n').to_owned())
    };
    let text = text.and_then(|text| if text.is_empty() { Err(std::io::Error::other("it is empty")) } else { Ok(text) });
    let what = if is_token { "token" } else { "password" };
    text.map_err(|error| {
        Fault::config(
            format!("cannot read {}: {error}", path.display()),
            format!("put the Argo CD {what} in that file, on one line"),
        )
    })
}

async fn read(origin: &Origin, connection: &Arc<dyn Connection>, is_token: bool) -> Result<String, Fault> {
    let (name, key) = match origin.clone() {
        Origin::File(path) => return base::blocking(move || read_file(&path, is_token)).await,
        Origin::Secret { name, key } => (name, key),
    };
    let namespace = &connection.site().namespace;
    let mut data = cluster_of(connection)?.secret(namespace, &name).await?;
    let keys = data.keys().cloned().collect::<Vec<_>>().join(", ");
    let absent = || {
        let found =
            if keys.is_empty() { "is missing or empty".to_owned() } else { format!("has no key {key}, only {keys}") };
        Fault::config(format!("the Secret {namespace}/{name} {found}"), "create it, or name another")
    };
    let text = String::from_utf8_lossy(&data.remove(&key).ok_or_else(absent)?).into_owned();
    Ok(text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(|c: char| c == '\n' || c == '\r' || (is_token && c.is_whitespace()))
        .to_owned())
}
