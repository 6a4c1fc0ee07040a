//! How `doctor app` and `deploy` choose their Argo CD: the running daemon's, or else the one that the flags describe.

use clap::Args;
use serde_json::{Value, json};

use super::{General, several_targets, shell_target};
use crate::{
    base::Fault,
    client::session::ArgoCd,
    config::{Address, CallOptions, ListenOptions, Options, Settings, TargetOptions},
    control::{DaemonSelector, Running},
    doctor::app::Commands,
    kube::kubeconfig::IN_CLUSTER,
    telemetry::Snapshot,
};

#[derive(Args)]
pub struct ClientOptions {
    /// Use the daemon on this address
    #[arg(long, env = "ARGOTETHER_LISTEN", value_name = "ADDRESS")]
    listen: Option<Address>,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    pub general: General,
}

impl ClientOptions {
    pub fn take_username(&mut self) -> Option<String> {
        self.target.lending.username.take()
    }

    /// `None` if the command is to start a tether of its own.
    pub async fn daemon(&self) -> Result<Option<Running>, Fault> {
        if self.target.says_anything() || self.general.config.is_some() {
            return Ok(None);
        }
        let which = DaemonSelector { target: self.general.target_name.clone(), listen: self.listen.clone() };
        Ok(which.at_most_one().await?)
    }

    /// For a tether of the command's own.
    pub fn settings(&self, calls: CallOptions) -> Result<Settings, Fault> {
        let options = Options { target: self.target.clone(), calls, listener: ListenOptions::private() };
        let targets = shell_target::load(&self.general.sources(options))?;
        <[_; 1]>::try_from(targets).map(|[only]| only).map_err(|several| several_targets(&several, "choose one"))
    }

    /// The words that lead another command to what this one has reached.
    pub fn commands(&self, daemon: Option<&Running>, argocd: &ArgoCd, status: &Snapshot) -> Commands {
        let (subcommand, flags) = if let Some(running) = daemon {
            ("env", json!([{ "target": running.status.name, "listen": self.listen }]))
        } else {
            let config = self.general.config.as_ref().map(|path| path.to_string_lossy());
            let target = serde_json::to_value(&self.target).unwrap_or_default();
            ("exec", json!([{ "config": config, "target": self.general.target_name }, target]))
        };
        let given = flags.as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
        let flags = given.flat_map(|(name, value)| match value {
            // These may be secrets, so the reader has to fill them in.
            Value::String(_) | Value::Array(_) if name.starts_with("header") || name == "token-command" => {
                vec![format!("--{name}"), "...".into()]
            }
            Value::String(text) => vec![format!("--{name}"), text.clone()],
            Value::Bool(true) => vec![format!("--{name}")],
            Value::Bool(false) => vec![format!("--{name}=false")],
            _ => Vec::new(),
        });
        let kubeconfig = argocd
            .client_config
            .kubeconfig
            .as_ref()
            .filter(|_| !status.by_url)
            .map(|path| ["--kubeconfig".to_owned(), path.display().to_string()]);
        // Behind a URL the cluster is unknown, and kubectl must not fall back on the current one.
        let context = if status.by_url { "CONTEXT-OF-ARGO-CD" } else { &status.context };
        let context = (context != IN_CLUSTER).then(|| ["--context".to_owned(), context.to_owned()]);
        Commands {
            wrapper: ["argotether".to_owned(), subcommand.to_owned()]
                .into_iter()
                .chain(flags)
                .chain(["--".to_owned()])
                .collect(),
            cluster_flags: kubeconfig.into_iter().chain(context).flatten().collect(),
        }
    }
}
