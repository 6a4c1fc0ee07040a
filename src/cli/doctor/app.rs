//! `argotether doctor app`

use std::io::Write;

use clap::Args;
use serde_json::json;

use crate::{
    base::{Fault, text},
    cli::{Failure, client::ClientOptions, print},
    client::session::ArgoCd,
    config::{CallOptions, Span},
    control::Running,
    doctor::app::{self, Commands, RuleOptions},
    telemetry::Snapshot,
};

const FOUND: u8 = 1;
const UNCHECKED: u8 = 2;

#[derive(Args)]
#[command(after_help = "\
It uses the running daemon, unless there is none or a flag describes a target. It changes nothing.
Exits with 0 when it finds no fault, 1 on an error or a warning, and 2 when it found none but could not check everything.

Examples:
  argotether doctor app shop
  argotether doctor app --all --json --context prod --core")]
pub struct DoctorAppArguments {
    /// The application or set, as NAME or NAMESPACE/NAME
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    name: Option<String>,
    /// Examine every application
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How long a rollout, a sync or a deletion may take before it is a finding
    #[arg(long, env = "ARGOTETHER_STUCK_AFTER", value_name = "DURATION", default_value = "10m")]
    stuck_after: Span,
    /// Also print the words of Argo CD and Kubernetes, which may hold secrets
    #[arg(long)]
    show_messages: bool,
    #[command(flatten)]
    client: ClientOptions,
}

pub async fn main(mut arguments: DoctorAppArguments) -> Result<u8, Failure> {
    arguments.client.general.start_quiet_logs();
    let examined = async {
        let (argocd, status, commands) = connect(&arguments.client).await?;
        tell(&format!("reading Argo CD {}", status.place()));
        if arguments.show_messages {
            tell("warning: Argo CD's messages may hold secrets, so mind where this output goes");
        }
        let options = RuleOptions {
            stuck_after: arguments.stuck_after.0.try_into().unwrap_or_default(),
            shows_messages: arguments.show_messages,
            commands,
        };
        app::diagnose(&argocd, arguments.name.as_slice(), &options, &tell).await
    };
    let report = Box::pin(examined).await.map_err(|fault| {
        // Whoever reads the JSON alone must not take its absence for health.
        if arguments.json {
            let skipped = json!({ "application": arguments.name, "check": "all", "reason": fault.to_string() });
            print(&format!("{:#}\n", json!({ "findings": [], "pending": [], "skipped": [skipped] })));
        }
        Failure(fault, UNCHECKED)
    })?;
    if arguments.json {
        print(&format!("{:#}\n", json!(report)));
    } else {
        let _ = write!(anstream::stdout(), "{report}");
    }
    Ok(match (report.findings.is_empty(), report.skipped.is_empty()) {
        (false, _) => FOUND,
        (true, false) => UNCHECKED,
        (true, true) => 0,
    })
}

fn tell(progress: &str) {
    let _ = writeln!(std::io::stderr(), "argotether: {}", text::one_line(progress));
}

async fn connect(client: &ClientOptions) -> Result<(ArgoCd, Snapshot, Commands), Fault> {
    let daemon = client.daemon().await?;
    let argocd = match &daemon {
        // A call would start its local argocd-server, perhaps for the first time.
        Some(Running { status, .. }) if status.lends && status.namespace.is_none() && !status.by_url => {
            return Err(Fault::config(
                format!("the running target {} has not connected", status.name),
                status.reason(),
            ));
        }
        Some(running) => ArgoCd::through(running.client_config().await?),
        None => ArgoCd::connect(client.settings(CallOptions::default())?).await?,
    };
    let status = daemon.as_ref().map(|running| running.status.clone()).or(argocd.status()).unwrap_or_default();
    let commands = client.commands(daemon.as_ref(), &argocd, &status);
    Ok((argocd, status, commands))
}
