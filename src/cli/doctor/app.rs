//! `argotether doctor app`

use std::io::Write;

use clap::Args;
use serde_json::json;

use crate::{
    base::{Fault, text},
    cli::{Failure, General, print, running::Which, several_targets},
    config::{Address, CallOptions, ListenOptions, Options, TargetOptions},
    doctor::{ArgoCd, app},
    telemetry::Snapshot,
};

const FOUND: u8 = 1;
const UNCHECKED: u8 = 2;

#[derive(Args)]
#[command(after_help = "\
It uses the running daemon, unless there is none or a flag describes a target. It changes nothing.
Exits with 0 when all is well, 1 on an error or a warning, and 2 when it found none but could not check everything.

Examples:
  argotether doctor app shop
  argotether doctor app --all --json --context prod --core")]
pub struct DoctorAppArguments {
    /// The application, as NAME or NAMESPACE/NAME
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    name: Option<String>,
    /// Examine every application
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Use the daemon on this address
    #[arg(long, env = "ARGOTETHER_LISTEN", value_name = "ADDRESS")]
    listen: Option<Address>,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    general: General,
}

pub async fn main(mut arguments: DoctorAppArguments) -> Result<u8, Failure> {
    super::start_logs(&mut arguments.general);
    let examined = async {
        let (argocd, status) = connect(&arguments).await?;
        tell(&format!("reading Argo CD in context {} ({})", status.context, status.server));
        app::diagnose(&argocd, arguments.name.as_deref(), &tell).await
    };
    let report = Box::pin(examined).await.map_err(|fault| {
        // Whoever reads the JSON alone must not take its absence for health.
        if arguments.json {
            let skipped = json!({ "application": arguments.name, "check": "all", "reason": fault.to_string() });
            print(&format!("{:#}\n", json!({ "findings": [], "skipped": [skipped] })));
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

async fn connect(
    DoctorAppArguments { listen, target, general, .. }: &DoctorAppArguments,
) -> Result<(ArgoCd, Snapshot), Fault> {
    let which = Which { target: general.target_name.clone(), listen: listen.clone() };
    if !target.says_anything() && general.config.is_none() {
        match which.only_one().await {
            // A call would start its local argocd-server, perhaps for the first time.
            Ok(running) if running.status.lends && running.status.namespace.is_none() => {
                let cause = format!("the running target {} has not connected", running.status.name);
                return Err(Fault::config(cause, running.status.reason()));
            }
            Ok(running) => return Ok((ArgoCd::through(running.handout().await.map_err(|it| it.0)?), running.status)),
            Err(Failure(fault, code)) if listen.is_some() || code != crate::cli::running::NOT_RUNNING => {
                return Err(fault);
            }
            Err(_) => {}
        }
    }
    let options = Options { target: target.clone(), calls: CallOptions::default(), listener: ListenOptions::private() };
    let targets = general.sources(options).load()?.targets;
    let [settings] = <[_; 1]>::try_from(targets).map_err(|several| several_targets(&several, "choose one"))?;
    let argocd = ArgoCd::connect(settings).await?;
    let status = argocd.status().unwrap_or_default();
    Ok((argocd, status))
}
