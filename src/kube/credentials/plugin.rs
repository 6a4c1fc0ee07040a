//! Runs a kubeconfig's `exec` credential plugin, after client-go's `plugin/pkg/client/auth/exec/exec.go`.

use std::{io::IsTerminal, path::PathBuf, process::Stdio, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::warn;

use super::{KubeLogin, REREAD_AFTER};
use crate::{
    base::{
        Fault, Kind, clock, limits,
        shell::{self, RunError},
        stderr, text, yaml,
    },
    kube::api::PluginPrompt,
    kube::kubeconfig::{Entry, ExecPlugin, KubeUser, OrEmpty, Pinned},
    net::tls,
    telemetry::logs::PROMPTS,
};

const OUTPUT_LIMIT: u64 = 1 << 20;
const HINT_LIMIT: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExecCredential {
    status: Option<ExecStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExecStatus {
    token: OrEmpty<String>,
    client_certificate_data: OrEmpty<String>,
    client_key_data: OrEmpty<String>,
    expiration_timestamp: OrEmpty<String>,
}

pub struct Plugin {
    pinned: Pinned,
    prompt: Arc<PluginPrompt>,
    has_run: bool,
}

impl Plugin {
    pub fn new(pinned: Pinned, prompt: Arc<PluginPrompt>) -> Self {
        Self { pinned, prompt, has_run: false }
    }

    /// The login that the user's plugin prints, and until when to use it.
    pub(super) async fn run(&mut self, user: &Entry<KubeUser>) -> Result<(KubeLogin, Timestamp), Fault> {
        let exec = user.value.exec.as_ref().ok_or_else(|| user.fault("exec", "is missing"))?;
        // Later runs leave the terminal alone: by then it may belong to the command under `exec`.
        let is_first = !std::mem::replace(&mut self.has_run, true);
        let interactive = is_first && *exec.interactive_mode != "Never" && std::io::stdin().is_terminal();
        let name = exec.command.as_str();
        // The program is looked for on our own PATH first, even where the plugin's `env` sets another.
        let on_path = || which::which(name).unwrap_or_else(|_| PathBuf::from(name));
        let mut command =
            shell::program(if name.contains(std::path::is_separator) { user.path(name) } else { on_path() });
        command
            .envs(exec.env.iter().filter_map(|variable| Some((variable.name.given()?, variable.value.as_str()))))
            .args(exec.args.iter().map(|word| word.as_str()))
            .env("KUBERNETES_EXEC_INFO", exec_info(exec, &self.pinned, interactive)?.to_string())
            .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
            .stderr(Stdio::piped());
        let mut hint = Vec::new();
        let relay = |said: &[u8]| self.relay_hint(said, &mut hint, interactive);
        let printed = shell::output_and_stderr(&mut command, clock::scaled(limits::PERSON), OUTPUT_LIMIT, relay).await;
        self.prompt.set(None);
        let problem = match printed.as_deref().map(parse) {
            Ok(Ok((status, expiry))) => {
                return Ok((status.login(user)?, expiry.map_or(Timestamp::MAX, shortly_before)));
            }
            Ok(Err(problem)) => format!("printed {problem}"),
            Err(RunError::NotStarted(error)) => {
                let cause = user.fault("exec.command", format!("is {name}, which cannot be started: {error}")).cause;
                let remedy = exec.install_hint.given().unwrap_or("install it, or add its folder to PATH");
                return Err(Fault::config(cause, remedy));
            }
            Err(error) => error.to_string(),
        };
        let said =
            if hint.is_empty() { String::new() } else { format!(", saying: {}", String::from_utf8_lossy(&hint)) };
        let context = &self.pinned.context;
        Err(Fault::new(
            Kind::Credentials,
            format!("the credential plugin {name} {problem}{}", said.trim_end()),
            format!("log in, for example by running `kubectl --context {context} version`; no restart is needed"),
        ))
    }

    fn relay_hint(&self, said: &[u8], hint: &mut Vec<u8>, interactive: bool) {
        if interactive {
            stderr::write(said);
        }
        if hint.len() < HINT_LIMIT {
            if !interactive {
                warn!(target: PROMPTS, "the credential plugin says: {}", String::from_utf8_lossy(said));
            }
            hint.extend_from_slice(said);
            self.prompt.set(Some(text::one_line(&String::from_utf8_lossy(hint))));
        }
    }
}

impl ExecStatus {
    fn login(&self, user: &Entry<KubeUser>) -> Result<KubeLogin, Fault> {
        let pair = self.client_certificate_data.given().zip(self.client_key_data.given());
        let pair = pair.map(|(certificate, key)| tls::certified_key(certificate.as_bytes(), key.as_bytes()));
        let unusable = |problem| user.fault("exec", format!("gave an unusable certificate: {problem}"));
        let certificate = pair.transpose().map_err(unusable)?.map(Arc::new);
        Ok(KubeLogin { token: self.token.given().map(str::to_owned), certificate })
    }
}

/// A tenth of the lifetime early, and at most half a minute: plugins hand out the same secret until near its end.
/// One that has expired by our clock may still be good by the server's, so it is used until it is refused.
fn shortly_before(expiry: Timestamp) -> Timestamp {
    let lifetime = clock::now().duration_until(expiry);
    let margin = (lifetime / 10).min(SignedDuration::from_secs(30));
    if lifetime.is_positive() { expiry.checked_sub(margin).unwrap_or(expiry) } else { clock::after(REREAD_AFTER) }
}

/// kubectl reads JSON or YAML. No error quotes the output, which holds the secret.
fn parse(text: &str) -> Result<(ExecStatus, Option<Timestamp>), &'static str> {
    let credential = serde_json::from_str(text).or_else(|_| yaml::first_document::<ExecCredential>(text));
    let credential = credential.map_err(|_| "something that is not an ExecCredential in JSON or YAML")?;
    let issued = credential.status.ok_or("no ExecCredential with a status")?;
    if issued.client_certificate_data.given().is_some() != issued.client_key_data.given().is_some() {
        return Err("a certificate without its key, or a key without its certificate");
    }
    issued.token.given().or(issued.client_key_data.given()).ok_or("no ExecCredential with a token or a certificate")?;
    // Go prints a time that was never set as the year 1, and reads that as no expiry.
    let expiry = issued.expiration_timestamp.given().filter(|time| !time.starts_with("0001-"));
    // jiff's range ends a day before the last that RFC 3339 can spell.
    let expiry = expiry.filter(|time| !time.starts_with("9999-")).map(str::parse).transpose();
    Ok((issued, expiry.map_err(|_| "an expirationTimestamp that is not an RFC 3339 time")?))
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
