//! Why Argo CD cannot be reached, in words for the person who has to mend it.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Fault {
    pub kind: Kind,
    pub cause: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A flag, variable or file is wrong.
    Config,
    /// Credentials could not be obtained.
    Credentials,
    /// Credentials were presented and refused.
    Rejected,
    /// A person has to log in to Argo CD.
    Login,
    /// The address now leads to another cluster, or the credentials to another user.
    WrongCluster,
    /// TLS cannot be agreed on, or a certificate is unfit.
    Tls,
    /// RBAC, a policy, a proxy or a gateway refuses the request.
    Denied,
    /// No Service, or several; or no Argo CD at a URL.
    NoService,
    /// The API server does not answer.
    Unreachable,
    /// No pod is ready.
    NoPod,
    /// The tunnel could not be opened, or broke.
    Tunnel,
    /// The tunnel stands, but argocd-server does not answer.
    Server,
    /// A gateway answers in Argo CD's place, or breaks off, and another try may pass.
    Gateway,
    /// A gateway, or our own limit, has ended one call for its age, while others get through.
    Timeout,
    /// We are shutting down. `status --json` has no value of its own for that.
    #[serde(rename(serialize = "tunnel"))]
    Stopping,
}

impl Fault {
    pub fn new(kind: Kind, cause: impl Display, remedy: impl Display) -> Self {
        let printable = |words: String| text::one_line(&text::redact_urls(&words));
        Self { kind, cause: printable(cause.to_string()), remedy: printable(remedy.to_string()) }
    }

    pub fn config(cause: impl Display, remedy: impl Display) -> Self {
        Self::new(Kind::Config, cause, remedy)
    }

    pub fn shutting_down() -> Self {
        Self::new(Kind::Stopping, "it is shutting down", "start it again")
    }

    pub fn task_died(job: &str) -> Self {
        Self::new(Kind::Tunnel, format!("the task for {job} died"), "it is being started again; please report the bug")
    }

    /// Whether a person has to act: waiting alone will not mend it.
    pub fn is_lasting(&self) -> bool {
        use Kind::{Gateway, NoPod, Server, Stopping, Timeout, Tunnel, Unreachable};
        !matches!(self.kind, Unreachable | NoPod | Tunnel | Server | Gateway | Timeout | Stopping)
    }
}

/// The innermost message of an error, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    innermost.to_string().split(": https://docs.rs").take(1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_shows_a_shutdown_as_a_fault_of_the_tunnel() {
        let shown = serde_json::to_value(Fault::shutting_down()).unwrap();
        assert_eq!(shown["kind"], "tunnel");
        assert!(!serde_json::from_value::<Fault>(shown).unwrap().is_lasting());
    }
}
