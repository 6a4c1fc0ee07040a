//! Runs a kubeconfig's `exec` credential plugin, after client-go's `plugin/pkg/client/auth/exec/exec.go`.

use std::{io::IsTerminal, path::PathBuf, process::Stdio, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    time::timeout,
};
use tracing::warn;

use crate::{
    base::{Fault, Kind, clock, text, yaml},
    kube::api::PluginPrompt,
    kube::kubeconfig::{Entry, ExecPlugin, KubeUser, OrEmpty, Pinned},
    telemetry::logs::PROMPTS,
};

/// Long enough for a login in a browser.
const DEADLINE: Duration = Duration::from_secs(120);
const OUTPUT_LIMIT: u64 = 1 << 20;
const HINT_LIMIT: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExecCredential {
    status: Option<Issued>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Issued {
    pub token: OrEmpty<String>,
    pub client_certificate_data: OrEmpty<String>,
    pub client_key_data: OrEmpty<String>,
    expiration_timestamp: OrEmpty<String>,
    #[serde(skip)]
    pub expiry: Option<Timestamp>,
}

#[derive(Default)]
pub struct Plugin {
    has_run: bool,
}

impl Plugin {
    pub async fn run(
        &mut self,
        exec: &ExecPlugin,
        user: &Entry<KubeUser>,
        pinned: &Pinned,
        prompt: &PluginPrompt,
    ) -> Result<Issued, Fault> {
        // Later runs leave the terminal alone: by then it may belong to the command under `exec`.
        let interactive = !std::mem::replace(&mut self.has_run, true)
            && *exec.interactive_mode != "Never"
            && std::io::stdin().is_terminal();
        let outcome = run_once(exec, user, pinned, interactive, prompt).await;
        prompt.set(None);
        outcome
    }
}

async fn run_once(
    exec: &ExecPlugin,
    user: &Entry<KubeUser>,
    pinned: &Pinned,
    interactive: bool,
    prompt: &PluginPrompt,
) -> Result<Issued, Fault> {
    let name = exec.command.as_str();
    // The program is looked for on our own PATH first, even where the plugin's `env` sets another.
    let on_path = || which::which(name).unwrap_or_else(|_| PathBuf::from(name));
    let mut child = Command::new(if name.contains(std::path::is_separator) { user.path(name) } else { on_path() })
        .envs(exec.env.iter().filter_map(|variable| Some((variable.name.given()?, variable.value.as_str()))))
        .args(exec.args.iter().map(|word| word.as_str()))
        .env("KUBERNETES_EXEC_INFO", exec_info(exec, pinned, interactive)?.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            let cause = user.fault("exec.command", format!("is {name}, which cannot be started: {error}")).cause;
            Fault::config(cause, exec.install_hint.given().unwrap_or("install it, or add its folder to PATH"))
        })?;

    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (mut output, mut hint) = (Vec::new(), Vec::new());
    let finished = async {
        let read = async { stdout?.take(OUTPUT_LIMIT).read_to_end(&mut output).await.ok() };
        let ended = async { tokio::join!(read, child.wait()).1 };
        let relay = relay_hint(stderr, &mut hint, interactive, prompt);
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
            Ok(issued) => return Ok(issued),
            Err(problem) => format!("printed {problem}"),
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

/// kubectl reads JSON or YAML. No error quotes the output, which holds the secret.
fn parse(output: &[u8]) -> Result<Issued, &'static str> {
    let text = encoding_rs::UTF_8.decode(output).0;
    let credential = serde_json::from_str(&text).or_else(|_| yaml::first_document::<ExecCredential>(&text));
    let credential = credential.map_err(|_| "something that is not an ExecCredential in JSON or YAML")?;
    let mut issued = credential.status.ok_or("no ExecCredential with a status")?;
    if issued.client_certificate_data.given().is_some() != issued.client_key_data.given().is_some() {
        return Err("a certificate without its key, or a key without its certificate");
    }
    issued.token.given().or(issued.client_key_data.given()).ok_or("no ExecCredential with a token or a certificate")?;
    // Go prints a time that was never set as the year 1, and reads that as no expiry.
    let expiry = issued.expiration_timestamp.given().filter(|time| !time.starts_with("0001-"));
    // jiff's range ends a day before the last that RFC 3339 can spell.
    let expiry = expiry.filter(|time| !time.starts_with("9999-")).map(str::parse).transpose();
    issued.expiry = expiry.map_err(|_| "an expirationTimestamp that is not an RFC 3339 time")?;
    Ok(issued)
}

async fn relay_hint(
    stderr: Option<impl AsyncRead + Unpin>,
    hint: &mut Vec<u8>,
    interactive: bool,
    prompt: &PluginPrompt,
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
                warn!(target: PROMPTS, "the credential plugin says: {}", String::from_utf8_lossy(said));
            }
            hint.extend_from_slice(said);
            prompt.set(Some(text::one_line(&String::from_utf8_lossy(hint))));
        }
    }
}

fn exec_info(exec: &ExecPlugin, pinned: &Pinned, interactive: bool) -> Result<Value, Fault> {
    let mut spec = json!({ "interactive": interactive });
    if *exec.provide_cluster_info {
        let cluster = &pinned.cluster.value;
        let fields = [
            ("server", json!(cluster.server.given())),
            ("tls-server-name", json!(cluster.tls_server_name.given())),
            ("insecure-skip-tls-verify", json!(*cluster.insecure_skip_tls_verify)),
            ("certificate-authority-data", json!(pinned.authority()?.map(|pem| STANDARD.encode(pem)))),
            ("proxy-url", json!(cluster.proxy_url.given())),
            ("disable-compression", json!(*cluster.disable_compression)),
        ];
        let given = fields.into_iter().filter(|(_, value)| !value.is_null() && *value != false);
        spec["cluster"] = given.chain([("config", json!(pinned.plugin_settings()))]).collect();
    }
    let version = exec.api_version.given().unwrap_or("client.authentication.k8s.io/v1");
    Ok(json!({ "kind": "ExecCredential", "apiVersion": version, "spec": spec }))
}
