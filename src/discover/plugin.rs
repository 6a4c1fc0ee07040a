//! Runs a kubeconfig's `exec` credential plugin: under a deadline, and never as a stream of login prompts.

use std::{io::IsTerminal, path::PathBuf, process::Stdio, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    time::{Instant, timeout},
};
use tracing::warn;

use super::kubeconfig::{Entry, Pinned};
use crate::{
    base::{Fault, Kind, clock, text},
    telemetry::StatusStore,
};

/// Long enough for a login in a browser.
const DEADLINE: Duration = Duration::from_secs(120);
/// A plugin that fails after this long was probably waiting for a person.
const WAITED_FOR_A_PERSON: Duration = Duration::from_secs(20);
/// How often a failing plugin is run again before only a waiting call may start it.
const UNASKED_RUNS: u32 = 5;
const OUTPUT_LIMIT: u64 = 1 << 20;
const HINT_LIMIT: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<jiff::Timestamp>,
}

#[derive(Default)]
pub struct Plugin {
    has_run: bool,
    failure: Option<PluginFailure>,
}

struct PluginFailure {
    fault: Fault,
    at: Instant,
    unasked_runs_left: u32,
}

impl Plugin {
    pub async fn run(
        &mut self,
        exec: &ExecConfig,
        user: &Entry<AuthInfo>,
        pinned: &Pinned,
        status_store: &StatusStore,
    ) -> Result<Issued, Fault> {
        if let Some(failure) = &self.failure {
            let pause = Duration::from_secs(1 << (UNASKED_RUNS - failure.unasked_runs_left));
            let is_due = failure.unasked_runs_left > 0 && failure.at.elapsed() >= clock::scaled(pause);
            if !is_due && status_store.held_calls.get() == 0 {
                return Err(failure.fault.clone());
            }
        }
        // Later runs leave the terminal alone: by then it may belong to the command under `exec`.
        let interactive = !std::mem::replace(&mut self.has_run, true)
            && exec.interactive_mode != Some(ExecInteractiveMode::Never)
            && std::io::stdin().is_terminal();
        let started = Instant::now();
        let outcome = run_once(exec, user, pinned, interactive, status_store).await;
        status_store.update(|status| status.hint = None);
        let runs_left = self.failure.as_ref().map_or(UNASKED_RUNS, |last| last.unasked_runs_left.saturating_sub(1));
        self.failure = outcome.as_ref().err().map(|fault| PluginFailure {
            fault: fault.clone(),
            at: Instant::now(),
            unasked_runs_left: if started.elapsed() < clock::scaled(WAITED_FOR_A_PERSON) { runs_left } else { 0 },
        });
        outcome
    }
}

async fn run_once(
    exec: &ExecConfig,
    user: &Entry<AuthInfo>,
    pinned: &Pinned,
    interactive: bool,
    status_store: &StatusStore,
) -> Result<Issued, Fault> {
    let name = exec.command.as_deref().unwrap_or_default();
    let program = if name.contains(std::path::is_separator) { user.path(name) } else { PathBuf::from(name) };
    let mut command = Command::new(program);
    for variable in exec.env.iter().flatten() {
        command.envs(variable.get("name").zip(variable.get("value")));
    }
    let mut child = command
        .args(exec.args.iter().flatten())
        .env("KUBERNETES_EXEC_INFO", exec_info(exec, pinned, interactive)?.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            let cause = user.fault("exec.command", format!("is {name}, which cannot be started: {error}")).cause;
            Fault::config(cause, exec.install_hint.as_deref().unwrap_or("install it, or add its folder to PATH"))
        })?;

    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (mut output, mut hint) = (Vec::new(), Vec::new());
    let finished = async {
        let read = async { stdout?.take(OUTPUT_LIMIT).read_to_end(&mut output).await.ok() };
        let ended = async { tokio::join!(read, child.wait()).1 };
        let relay = relay_hint(stderr, &mut hint, interactive, status_store);
        tokio::pin!(ended, relay);
        // A browser that the plugin opened can keep its stderr for hours, so that end is not waited for.
        tokio::select! {
            biased;
            () = &mut relay => ended.await,
            status = &mut ended => status,
        }
    };
    let problem = match timeout(clock::scaled(DEADLINE), finished).await {
        Ok(Ok(status)) if status.success() => match parse(&output) {
            Some(issued) => return Ok(issued),
            None => "printed no ExecCredential with a token or a certificate".to_owned(),
        },
        Ok(Ok(status)) => format!("failed ({status})"),
        Ok(Err(error)) => format!("failed: {error}"),
        Err(_) => format!("did not finish within {}", text::duration(clock::scaled(DEADLINE))),
    };
    let said = if hint.is_empty() { String::new() } else { format!(", saying: {}", String::from_utf8_lossy(&hint)) };
    Err(Fault::new(
        Kind::Credentials,
        format!("the credential plugin {name} {problem}{}", said.trim_end()),
        format!("log in, for example by running `kubectl --context {} version`; no restart is needed", pinned.context),
    ))
}

fn parse(output: &[u8]) -> Option<Issued> {
    let mut document: Value = serde_json::from_slice(output).ok()?;
    let mut issued: Issued = serde_json::from_value(document.get_mut("status")?.take()).ok()?;
    for text in [&mut issued.token, &mut issued.client_certificate_data, &mut issued.client_key_data] {
        text.take_if(|text| text.trim().is_empty());
    }
    let has_certificate = issued.client_certificate_data.is_some() && issued.client_key_data.is_some();
    (issued.token.is_some() || has_certificate).then_some(issued)
}

async fn relay_hint(
    stderr: Option<impl AsyncRead + Unpin>,
    hint: &mut Vec<u8>,
    interactive: bool,
    status_store: &StatusStore,
) {
    let Some(mut stderr) = stderr else { return };
    let mut chunk = [0; 1024];
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        let said = &chunk[..length];
        if interactive {
            crate::base::stderr::write(said);
        }
        if hint.len() < HINT_LIMIT {
            if !interactive {
                warn!("the credential plugin says: {}", String::from_utf8_lossy(said));
            }
            hint.extend_from_slice(said);
            status_store.update(|status| status.hint = Some(text::one_line(&String::from_utf8_lossy(hint))));
        }
    }
}

fn exec_info(exec: &ExecConfig, pinned: &Pinned, interactive: bool) -> Result<Value, Fault> {
    let mut spec = json!({ "interactive": interactive });
    if exec.provide_cluster_info {
        let cluster = &pinned.cluster.value;
        let mut extensions = cluster.extensions.iter().flatten();
        let settings = extensions.find(|entry| entry.name == "client.authentication.k8s.io/exec");
        spec["cluster"] = json!({
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": super::connect::authority(pinned)?.map(|pem| STANDARD.encode(pem)),
            "proxy-url": cluster.proxy_url,
            "config": settings.map(|entry| &entry.extension),
        });
    }
    let version = exec.api_version.as_deref().unwrap_or("client.authentication.k8s.io/v1");
    Ok(json!({ "apiVersion": version, "kind": "ExecCredential", "spec": spec }))
}
