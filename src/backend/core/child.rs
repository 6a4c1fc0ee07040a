//! The local argocd-server process.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::Install;
use crate::base::{Fault, files, limits, platform};

pub const KUBECONFIG: &str = "kubeconfig";
pub const REDIS_SOCKET: &str = "redis.sock";
pub const REPO_SOCKET: &str = "repo.sock";
/// A health check that connects and gets no answer for this long means a hang.
const HUNG_AFTER: Duration = Duration::from_secs(8);
/// Starting, or restarting its listener in place, closes the port for a while.
const CLOSED_LIMIT: Duration = Duration::from_secs(90);
const LINE_LIMIT: u64 = 4096;

pub fn find_program(given: Option<&Path>) -> Result<PathBuf, Fault> {
    let name = given.unwrap_or(Path::new("argocd"));
    which::which(name).map_err(|_| {
        let cause = given.map_or("--core needs the argocd binary, and there is none on PATH".into(), |path| format!("--argocd-bin {} is not a program", path.display()));
        let remedy = "install the CLI in your cluster's version (https://argo-cd.readthedocs.io/en/stable/cli_installation/, or `brew install argocd`), or name it with --argocd-bin";
        Fault::config(cause, remedy)
    })
}

/// It runs under a guard process, which kills it when our end of a pipe closes: even SIGKILL closes that.
pub struct Child {
    guard: tokio::process::Child,
    group: Option<u32>,
    pub port: u16,
}

impl Child {
    pub fn start(program: &Path, folder: &Path, install: &Install) -> Result<Self, Fault> {
        let start = || {
            let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            let mut command = Command::new(platform::own_program()?);
            command.arg("guard").arg(folder).arg("--").arg(program);
            // Without `--address` it would listen on every interface.
            command.args(["--insecure", "--address", "127.0.0.1", "--port", &port.to_string()]);
            command.args(["--metrics-port", "0", "--loglevel", "error"]);
            command.args(["--namespace", &install.repo_server.namespace, "--redis"]).arg(folder.join(REDIS_SOCKET));
            command.args(["--repo-server", &format!("unix://{}", folder.join(REPO_SOCKET).display())]);
            if install.redis_uses_tls {
                // Its certificate names the Service, and the tunnel has already vouched for the pod.
                command.args(["--redis-use-tls", "--redis-insecure-skip-tls-verify"]);
            }
            let is_inherited = |name: &OsString| {
                !["ARGOCD_", "REDIS", "KUBE"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
            };
            command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_inherited(name)));
            command.envs(&install.variables).env("KUBECONFIG", folder.join(KUBECONFIG));
            command.env("ARGOCD_BINARY_NAME", "argocd-server").env("ARGOCD_FAKE_IN_CLUSTER", "true");
            command.env("TMPDIR", folder).envs(super::k8s_auth::provide(folder, program)?);
            if let Some((certificate, key)) = &install.client_certificate {
                for (variable, name, content) in [("CERT", "client.crt", certificate), ("CERT_KEY", "client.key", key)]
                {
                    files::write_private(&folder.join(name), content)?;
                    command.env(format!("ARGOCD_SERVER_REPO_SERVER_CLIENT_{variable}_PATH"), folder.join(name));
                }
            }
            // In a group of its own, Ctrl-C passes it by, and Terraform can still clean up through it.
            platform::in_own_group(&mut command);
            let guard = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
            Ok::<_, std::io::Error>(Self { group: guard.id(), guard, port })
        };
        start().map_err(|error| {
            Fault::config(format!("cannot start {}: {error}", program.display()), "check --argocd-bin")
        })
    }

    /// Says which it was.
    pub async fn until_dead_or_hung(&mut self) -> String {
        let log = self.guard.stderr.take();
        // Waiting on a child closes its input, which for the guard is the order to kill.
        let _input = self.guard.stdin.take();
        let mut last_line = String::new();
        let read_log = async {
            let mut log = BufReader::new(log?);
            let mut line = Vec::new();
            while (&mut log).take(LINE_LIMIT).read_until(b'\n', &mut line).await.ok()? > 0 {
                let entry: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
                last_line =
                    entry["msg"].as_str().map_or_else(|| String::from_utf8_lossy(&line).into_owned(), str::to_owned);
                line.clear();
            }
            Some(())
        };
        tokio::select! {
            biased;
            _ = read_log => {}
            _ = self.guard.wait() => {}
            () = until_hung(self.port) => return "the local argocd-server hangs".into(),
        }
        match last_line.trim() {
            "" => "the local argocd-server ended".into(),
            words => format!("the local argocd-server ended, last saying: {words}"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            platform::kill_group(group);
        }
    }
}

async fn until_hung(port: u16) {
    let mut answered = Instant::now();
    let mut has_answered = false;
    let check = || async {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await?;
        stream.read_u8().await
    };
    while answered.elapsed() < CLOSED_LIMIT {
        match timeout(HUNG_AFTER, check()).await {
            Ok(Ok(_)) => {
                answered = Instant::now();
                has_answered = true;
            }
            // While it starts, the port is open before anything reads it.
            Err(_) if has_answered => return,
            _ => {}
        }
        // The first answer must be seen at once, or an early hang would pass for a slow start.
        sleep(if has_answered { limits::GRACE } else { limits::POLL / 20 }).await;
    }
}

/// The guard's own side: runs the command until it ends or our input closes.
pub async fn guard(folder: &Path, words: &[OsString]) -> std::io::Result<()> {
    let (program, arguments) = words.split_first().ok_or(std::io::ErrorKind::InvalidInput)?;
    let mut child = Command::new(program).args(arguments).stdin(Stdio::null()).spawn()?;
    let mut input = tokio::io::stdin();
    tokio::select! {
        status = child.wait() => status.map(drop),
        _ = input.read_u8() => {
            child.kill().await?;
            // argotether was killed, so its sockets and the child's kubeconfig are ours to remove.
            if folder.join(KUBECONFIG).exists() && folder.join(REDIS_SOCKET).exists() { std::fs::remove_dir_all(folder) } else { Ok(()) }
        }
    }
}
