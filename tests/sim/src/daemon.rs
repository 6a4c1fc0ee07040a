//! The real program, run as a user would, in a home of its own.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    sync::{Arc, Mutex},
};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::eventually;

#[derive(Clone)]
pub struct User {
    program: PathBuf,
    home: Arc<tempfile::TempDir>,
    variables: Vec<(String, OsString)>,
}

impl User {
    pub fn new(program: impl Into<PathBuf>) -> Self {
        // Not under TMPDIR, whose path can be too long for a socket.
        Self { program: program.into(), home: Arc::new(tempfile::tempdir_in("/tmp").unwrap()), variables: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, draft) = (self.path(name), self.path("draft"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&draft, content).unwrap();
        std::fs::rename(draft, &path).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Any program, with this user's environment. `$ARGOTETHER` is the program under test.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("ARGOTETHER", &self.program);
        command.env("HOME", self.home.path()).env("XDG_RUNTIME_DIR", self.home.path()).current_dir(self.home.path());
        command.envs(self.variables.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.program);
        command.args(arguments);
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> Finished {
        Finished::of(&mut self.command(arguments)).await
    }

    pub async fn shell(&self, script: &str) -> Finished {
        Finished::of(self.program("bash").args(["-euo", "pipefail", "-c", script])).await
    }

    /// `argotether run` on a free port, unless the arguments say where. It is listening, but may not be ready.
    pub async fn launch(&self, arguments: &[&str]) -> Daemon {
        let mut command = self.command(&["run"]);
        if !arguments.iter().any(|word| ["--listen", "--config"].contains(word)) {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        let mut process = command.args(arguments).stderr(Stdio::piped()).spawn().unwrap();
        let (mut lines, log) =
            (BufReader::new(process.stderr.take().unwrap()).lines(), Arc::new(Mutex::new(String::new())));
        let sink = log.clone();
        let reading = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                sink.lock().unwrap().extend([&line, "\n"]);
            }
        });
        let mut daemon = Daemon { address: String::new(), process, log, user: self.clone() };
        eventually("it listens", async || daemon.log().contains("listening on ") || reading.is_finished()).await;
        let log = daemon.log();
        let after = log.split("listening on ").nth(1).unwrap_or_else(|| panic!("it did not start: {log}"));
        after.split(['\n', '"']).next().unwrap().clone_into(&mut daemon.address);
        daemon
    }

    /// Like [`User::launch`], and waits until it is ready.
    pub async fn start(&self, arguments: &[&str]) -> Daemon {
        let daemon = self.launch(arguments).await;
        daemon.until("it is ready", |status| status["ready"] == true).await;
        daemon
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into();
        Self { code: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }
}

impl Finished {
    pub async fn of(command: &mut Command) -> Self {
        let output = tokio::time::timeout(std::time::Duration::from_secs(900), command.output()).await;
        output.expect("the command did not end").unwrap().into()
    }

    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn failed(&self, code: i32, mentions: &[&str]) {
        assert_eq!(self.code, Some(code), "{self:?}");
        for text in mentions {
            assert!(self.stderr.contains(text), "{text:?} is not in: {}", self.stderr);
        }
    }
}

pub struct Daemon {
    pub address: String,
    pub process: Child,
    log: Arc<Mutex<String>>,
    user: User,
}

impl Daemon {
    /// The log so far. A line can come later than the reply that it is about, so wait for it with `until_logged`.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub async fn until_logged(&self, parts: &[&str]) {
        for part in parts {
            self.until_logged_times(part, 1).await;
        }
    }

    /// Returns how often it has been logged, which is at least `times`.
    pub async fn until_logged_times(&self, part: &str, times: usize) -> usize {
        let count = || self.log().matches(part).count();
        eventually(&format!("{part:?} is logged {times} times"), async || count() >= times).await;
        count()
    }

    /// The first target of `status --json`.
    pub async fn status(&self) -> Value {
        let printed = self.user.run(&["status", "--json", "--listen", &self.address]).await.stdout;
        serde_json::from_str::<Value>(&printed).unwrap_or_default()["targets"][0].clone()
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        eventually(what, async || {
            status = self.status().await;
            holds(&status)
        })
        .await;
        status
    }

    pub async fn signal(&self, name: &str) {
        self.user.shell(&format!("kill -s {name} {}", self.id())).await.ok();
    }

    pub fn id(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

/// A line of `/proc/PID/status` in its own unit, such as `VmRSS` in KiB.
pub fn resource(process: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("argotether's log:\n{}", self.log());
        }
    }
}
