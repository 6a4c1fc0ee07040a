//! Settings, from flags, then `ARGOTETHER_*` variables, then the TOML file.

pub mod file;
mod gateway;
mod layers;
mod lending;
mod options;
mod values;

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    gateway::{Concealed, GatewaySettings, parse_headers},
    layers::{OWN_KEYS, Sources, default_file},
    lending::{Lending, Origin},
    options::{CallOptions, ListenOptions, Options, TargetOptions},
    values::{Address, AppName, Span, Transport},
};
use crate::{
    base::{Fault, files},
    kube::{kubeconfig::Choice, service::Wanted},
};

/// The name of the one target where the file names none.
pub const DEFAULT_TARGET: &str = "default";
pub const DEFAULT_ADDRESS: &str = "localhost:8080";

/// One target's settings, checked and with defaults filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a setting of its own")]
pub struct Settings {
    pub name: String,
    /// Commands that need one target take this one, unless they are told another.
    pub is_default_target: bool,
    /// The config file, if it is not found without `--config`.
    pub named_file: Option<PathBuf>,
    /// With it, `cluster` and `wanted` only say where Leases are kept.
    pub gateway: Option<GatewaySettings>,
    pub cluster: Choice,
    pub wanted: Wanted,
    pub transport: Transport,
    pub root_path: Option<String>,
    pub is_lazy: bool,
    pub core: Option<CoreSettings>,
    pub lending: Option<Lending>,
    pub local_token_file: Option<PathBuf>,
    pub hold: Duration,
    pub drain: Duration,
    pub queue: QueueSettings,
    pub listen: Address,
    /// Nobody chose the address.
    pub is_default_address: bool,
    pub allow_remote: bool,
    pub allowed_hosts: Vec<String>,
    pub is_plaintext_only: bool,
    /// The user's own certificate and key.
    pub certificate: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreSettings {
    pub program: Option<PathBuf>,
    pub account: Option<String>,
    pub allows_anonymous: bool,
    /// argocd-server sets up what its install lacks.
    pub may_write_at_start: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueSettings {
    pub is_on: bool,
    pub wait: Duration,
    pub limit: usize,
    pub uses_lease: bool,
    /// The wait was shortened to a command's `--timeout`.
    pub is_timeout: bool,
}

impl QueueSettings {
    /// The flag that allows a longer wait.
    pub fn wait_flag(&self) -> &'static str {
        if self.is_timeout { "--timeout" } else { "--queue-wait" }
    }
}

impl Settings {
    /// Without the address and the file that belong to the daemon that `run` starts from the same settings.
    pub fn into_private(self) -> Self {
        Self { listen: Address::FREE_PORT, is_default_address: false, local_token_file: None, ..self }
    }

    /// For a command that is to give up after this long, so that none of our waits may be longer.
    pub fn within(self, timeout: Duration) -> Self {
        let queue =
            QueueSettings { wait: self.queue.wait.min(timeout), is_timeout: timeout <= self.queue.wait, ..self.queue };
        Self { queue, hold: self.hold.min(timeout), ..self }
    }

    /// A warning, if the daemon had to leave the default address.
    pub fn moved_to(&self, address: &str) -> Option<String> {
        (self.is_default_address && address != DEFAULT_ADDRESS).then(|| {
            format!(
                "{DEFAULT_ADDRESS} is taken, so this job's daemon is on {address}; reach it through `argotether env`"
            )
        })
    }

    /// The name under which a browser keeps this target's cookies apart, since it sends them to every port of a host.
    /// `address` has the real port. `None` where that name would not lead here, or is not in the certificate.
    pub fn own_host(&self, address: &Address) -> Option<String> {
        let port = address.localhost_port().filter(|_| self.certificate.is_none())?;
        let name = self.name.trim_matches('-').to_lowercase();
        // Every daemon without a config file has a target of this name.
        let is_shared = name.is_empty() || (name == DEFAULT_TARGET && address.to_string() != DEFAULT_ADDRESS);
        Some(if is_shared { format!("{DEFAULT_TARGET}-{port}.localhost") } else { format!("{name}.localhost") })
    }

    /// The flags that choose this target in any shell. `daemon` is its address, if other commands can find it there,
    /// and `context` the one that it has pinned.
    pub fn flags(&self, daemon: Option<&Address>, context: &str) -> String {
        let text = |path: &PathBuf| path.display().to_string();
        let (file, name) = (("--config", self.named_file.as_ref().map(text)), ("--target", Some(self.name.clone())));
        let flags = match (daemon, &self.gateway) {
            (Some(_), _) if self.name != DEFAULT_TARGET => vec![name],
            (Some(address), _) => vec![("--listen", Some(address.to_string()))],
            (None, _) if self.name != DEFAULT_TARGET || self.named_file.is_some() => vec![file, name],
            (None, Some(gateway)) => vec![("--server", Some(gateway.url()))],
            (None, None) if self.cluster.in_cluster => return "--in-cluster".into(),
            (None, None) => vec![
                ("--kubeconfig", self.cluster.kubeconfig.as_ref().map(text)),
                ("--context", self.cluster.context.clone().or(Some(context.to_owned()).filter(|it| !it.is_empty()))),
                ("--namespace", self.wanted.namespace.clone()),
                ("--service", self.wanted.service.clone()),
            ],
        };
        let words = flags.iter().filter_map(|(flag, value)| Some([*flag, value.as_deref()?])).flatten();
        shlex::try_join(words).unwrap_or_default()
    }

    /// Whether clients need the local token, since the daemon has some access that it lends them.
    pub fn is_guarded(&self) -> bool {
        self.lending.is_some() || self.gateway.as_ref().is_some_and(GatewaySettings::lends_access)
    }

    /// For a target behind a URL: the namespace for its Leases, if that and a cluster are named.
    pub fn lease_namespace(&self) -> Result<&str, Fault> {
        self.wanted.namespace.as_deref().filter(|_| self.cluster != Choice::default()).ok_or_else(|| {
            Fault::config(
                "--lock and --queue-lease keep a Lease in Kubernetes, and --server reads no kubeconfig by itself",
                "name a cluster for it with --kubeconfig or --context, and a namespace with --namespace",
            )
        })
    }

    pub fn has_same_address(&self, other: &Self) -> bool {
        (&self.listen, self.allow_remote) == (&other.listen, other.allow_remote)
    }

    fn new(name: &str, Options { target, calls, listener }: Options) -> Result<Self, Fault> {
        let path = |path: Option<PathBuf>| path.map(|path| files::absolute(&path));
        let in_cluster = target.in_cluster.unwrap_or(false);
        if in_cluster && (target.kubeconfig.is_some() || target.context.is_some()) {
            return Err(Fault::config("--in-cluster and --kubeconfig or --context name two clusters", "give only one"));
        }
        let certificate = match (path(listener.tls_cert), path(listener.tls_key)) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(Fault::config("only one of --tls-cert and --tls-key is given", "give both or neither")),
        };
        let queue = QueueSettings {
            is_on: calls.queue.unwrap_or(true),
            wait: calls.queue_wait.map_or(Duration::from_secs(30 * 60), |span| span.0),
            limit: calls.queue_limit.map_or(500, |limit| limit.get() as usize),
            uses_lease: calls.queue_lease.unwrap_or(false),
            is_timeout: false,
        };
        if queue.uses_lease && !queue.is_on {
            return Err(Fault::config("--queue-lease needs the queue, which is turned off", "drop one of the two"));
        }
        let lending = Lending::chosen(&target.lending, target.core == Some(true))?;
        let (gateway, is_lazy) = (GatewaySettings::chosen(&target, lending.as_ref())?, target.lazy.unwrap_or(false));
        if is_lazy && target.kubeconfig.is_none() && target.context.is_none() && gateway.is_none() {
            return Err(Fault::config(
                "--lazy would use whichever context is current at the first call",
                "say which with --kubeconfig or --context",
            ));
        }
        let core = (target.core == Some(true)).then(|| CoreSettings {
            program: target
                .argocd_bin
                .map(|name| if name.components().count() > 1 { files::absolute(&name) } else { name }),
            account: target.lending.username.clone(),
            allows_anonymous: target.core_allow_anonymous.unwrap_or(false),
            may_write_at_start: true,
        });
        if core.is_some() && cfg!(windows) {
            return Err(Fault::config(
                "--core needs Unix sockets",
                "run it under WSL, or lend credentials with --token-file",
            ));
        }
        if core.is_some() && target.service.is_some() {
            return Err(Fault::config(
                "--core uses no argocd-server in the cluster, so --service has nothing to name",
                "drop one of the two",
            ));
        }
        let service =
            target.service.map(|name| name.trim_start_matches("svc/").trim_start_matches("service/").to_owned());
        let settings = Self {
            name: name.to_owned(),
            is_default_target: false,
            named_file: None,
            gateway,
            cluster: Choice { kubeconfig: path(target.kubeconfig), context: target.context, in_cluster },
            wanted: Wanted {
                namespace: kubernetes_name("--namespace", target.namespace)?,
                service: kubernetes_name("--service", service)?,
            },
            transport: target.transport.unwrap_or(Transport::Auto),
            root_path: target.root_path.map(root_path).transpose()?,
            is_lazy,
            lending,
            core,
            local_token_file: path(target.lending.local_token_file),
            hold: calls.hold.map_or(Duration::from_secs(60), |span| span.0),
            drain: calls.drain.map_or(Duration::from_secs(25), |span| span.0),
            queue,
            is_default_address: listener.listen.is_none(),
            listen: listener.listen.map_or_else(
                || DEFAULT_ADDRESS.parse().map_err(|problem| Fault::config(problem, "give --listen")),
                Ok,
            )?,
            allow_remote: listener.allow_remote.unwrap_or(false),
            allowed_hosts: listener
                .allow_host
                .unwrap_or_default()
                .iter()
                .map(|host| allowed_host(host))
                .collect::<Result<_, _>>()?,
            is_plaintext_only: listener.plaintext.unwrap_or(false),
            certificate,
        };
        settings.checked()
    }

    fn checked(self) -> Result<Self, Fault> {
        if self.local_token_file.is_some() && !self.is_guarded() {
            return Err(Fault::config(
                "there is no local token for --local-token-file, as nothing is lent",
                "add --core, --token-file or the like, or drop it",
            ));
        }
        if self.gateway.is_some() && self.queue.uses_lease {
            self.lease_namespace()?;
        }
        Ok(self)
    }
}

/// An empty value is refused too: in a pipeline it is usually a variable that was meant to be set.
fn kubernetes_name(flag: &str, name: Option<String>) -> Result<Option<String>, Fault> {
    let is_valid = |name: &str| {
        (1..=63).contains(&name.len()) && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    match name {
        Some(name) if !is_valid(&name) => Err(Fault::config(
            format!("{flag} {name:?} is not a Kubernetes name"),
            "use lower-case letters, digits and hyphens",
        )),
        name => Ok(name),
    }
}

fn root_path(path: String) -> Result<String, Fault> {
    if path.contains(['?', '#']) || format!("/{path}").parse::<http::uri::PathAndQuery>().is_err() {
        return Err(Fault::config(format!("--root-path {path:?} is not a path"), "write it like /argocd"));
    }
    Ok(path)
}

fn allowed_host(given: &str) -> Result<String, Fault> {
    let host = given.trim().rsplit("://").next().unwrap_or_default().trim_end_matches('/').to_lowercase();
    let host = if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]") } else { host };
    if host.contains(['*', '@']) || host.parse::<http::uri::Authority>().is_err() {
        let remedy = "name each host in full, like argocd.example.com or localhost:3000";
        return Err(Fault::config(format!("--allow-host {given:?} is not a host"), remedy));
    }
    Ok(host)
}
