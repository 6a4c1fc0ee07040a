//! `argotether doctor app`

use std::io::Write;

use clap::Args;
use serde_json::{Value, json};

use crate::{
    base::{Fault, text},
    cli::{Failure, General, print, running::Which, several_targets},
    config::{Address, CallOptions, ListenOptions, Options, Span, TargetOptions},
    discover::kubeconfig::IN_CLUSTER,
    doctor::{
        ArgoCd,
        app::{self, Commands, RuleOptions},
    },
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
        let (argocd, status, wrapper) = connect(&arguments).await?;
        tell(&format!("reading Argo CD in context {} ({})", status.context, status.server));
        if arguments.show_messages {
            tell("warning: Argo CD's messages may hold secrets, so mind where this output goes");
        }
        let options = RuleOptions {
            stuck_after: arguments.stuck_after.0.try_into().unwrap_or_default(),
            shows_messages: arguments.show_messages,
            commands: Commands { wrapper, cluster_flags: cluster_flags(&argocd, &status) },
        };
        app::diagnose(&argocd, arguments.name.as_deref(), &options, &tell).await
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

fn cluster_flags(argocd: &ArgoCd, status: &Snapshot) -> Vec<String> {
    let kubeconfig = argocd.kubeconfig.as_ref().map(|path| ["--kubeconfig".to_owned(), path.display().to_string()]);
    let context = (status.context != IN_CLUSTER).then(|| ["--context".to_owned(), status.context.clone()]);
    kubeconfig.into_iter().chain(context).flatten().collect()
}

/// The flags that make `exec` reach what this command has reached.
fn repeated_flags(target: &TargetOptions, general: &General) -> Vec<String> {
    let config = general.config.as_ref().map(|path| path.to_string_lossy());
    let given =
        [json!({ "config": config, "target": general.target_name }), serde_json::to_value(target).unwrap_or_default()];
    let words = given.iter().filter_map(Value::as_object).flatten().flat_map(|(name, value)| match value {
        Value::String(text) => vec![format!("--{name}"), text.clone()],
        Value::Bool(true) => vec![format!("--{name}")],
        Value::Bool(false) => vec![format!("--{name}=false")],
        _ => Vec::new(),
    });
    words.collect()
}

fn wrapper(subcommand: &str, flags: Vec<String>) -> Vec<String> {
    [vec!["argotether".to_owned(), subcommand.to_owned()], flags, vec!["--".to_owned()]].concat()
}

/// Also returns the words that lead another command the same way.
async fn connect(
    DoctorAppArguments { listen, target, general, .. }: &DoctorAppArguments,
) -> Result<(ArgoCd, Snapshot, Vec<String>), Fault> {
    let which = Which { target: general.target_name.clone(), listen: listen.clone() };
    if !target.says_anything() && general.config.is_none() {
        match which.only_one().await {
            // A call would start its local argocd-server, perhaps for the first time.
            Ok(running) if running.status.lends && running.status.namespace.is_none() => {
                let cause = format!("the running target {} has not connected", running.status.name);
                return Err(Fault::config(cause, running.status.reason()));
            }
            Ok(running) => {
                let argocd = ArgoCd::through(running.handout().await.map_err(|it| it.0)?);
                let mut flags = vec!["--target".to_owned(), running.status.name.clone()];
                flags.extend(listen.iter().flat_map(|address| ["--listen".to_owned(), address.to_string()]));
                return Ok((argocd, running.status, wrapper("env", flags)));
            }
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
    Ok((argocd, status, wrapper("exec", repeated_flags(target, general))))
}
