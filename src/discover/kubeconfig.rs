//! Chooses the one cluster and user, by kubectl's rules but with none of its fallbacks.

use std::path::{Path, PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Uri;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use tracing::warn;

use crate::base::{Fault, files, text};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// What the user asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub in_cluster: bool,
}

/// What that came to. Only the user's secrets are ever read again.
#[derive(Clone)]
pub struct Pinned {
    pub context: String,
    pub server: Uri,
    pub user_name: String,
    pub namespace: Option<String>,
    pub cluster: Entry<Cluster>,
    pub user: Entry<AuthInfo>,
    choice: Choice,
}

/// A named part of a kubeconfig, with the file that it came from.
#[derive(Clone)]
pub struct Entry<T> {
    pub value: T,
    pub file: PathBuf,
    /// Such as `users[ci].user`.
    field: String,
}

impl<T> Entry<T> {
    pub fn fault(&self, field: &str, problem: impl std::fmt::Display) -> Fault {
        Fault::config(
            format!("{}: {}.{field} {problem}", self.file.display(), self.field),
            "correct the file, or choose another with --kubeconfig or --context",
        )
    }

    /// Paths in a kubeconfig start at its own folder.
    pub fn path(&self, path: &str) -> PathBuf {
        files::resolve(Path::new(path), self.file.parent().unwrap_or(Path::new("")))
    }

    /// PEM text that is given inline as `FIELD-data`, or else in the file named by `FIELD`.
    pub fn pem(&self, field: &str, data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, Fault> {
        if let Some(data) = given(data) {
            let decoded = STANDARD.decode(data.split_whitespace().collect::<String>());
            return decoded.map(Some).map_err(|_| self.fault(&format!("{field}-data"), "is not base64"));
        }
        let Some(path) = given(path).map(|path| self.path(path)) else { return Ok(None) };
        let unreadable = |error| self.fault(field, format!("names {}, which cannot be read: {error}", path.display()));
        Ok(Some(files::read_text(&path).map_err(unreadable)?.into_bytes()))
    }
}

/// kubectl treats an empty string as absent.
pub fn given(value: Option<&str>) -> Option<&str> {
    value.map(str::trim).filter(|value| !value.is_empty())
}

impl Pinned {
    pub fn load(choice: &Choice) -> Result<Self, Fault> {
        if choice.in_cluster {
            return Self::in_cluster(choice);
        }
        let (merged, missing) = Merged::read(choice.kubeconfig.as_deref())?;
        for path in missing {
            warn!("{}, named by KUBECONFIG, does not exist and is left out, as kubectl does", path.display());
        }
        merged.pin(choice)
    }

    /// The user's entry as the files have it now, so that a new login needs no restart. It is taken only while the
    /// pinned context still joins the same server and user: another cluster's secrets must never go to this one.
    pub fn current_user(&self) -> Entry<AuthInfo> {
        let reread = || Merged::read(self.choice.kubeconfig.as_deref()).ok()?.0.pin(&self.choice).ok();
        let same = |now: &Self| now.server == self.server && now.user_name == self.user_name;
        let now = if self.choice.in_cluster { None } else { reread().filter(same) };
        now.map_or_else(|| self.user.clone(), |now| now.user)
    }

    pub fn is_in_cluster(&self) -> bool {
        self.choice.in_cluster
    }

    /// The server's URL, without any user or password in it.
    pub fn server_text(&self) -> String {
        let authority = self.server.authority().and_then(|all| all.as_str().rsplit('@').next()).unwrap_or_default();
        let scheme = self.server.scheme_str().unwrap_or_default();
        format!("{scheme}://{authority}{}", self.server.path().trim_end_matches('/'))
    }

    fn in_cluster(choice: &Choice) -> Result<Self, Fault> {
        let outside = |what: String| {
            let remedy = "run in a pod that mounts its service account, or use a kubeconfig without --in-cluster";
            Fault::config(format!("--in-cluster was given, but {what}"), remedy)
        };
        let variable = |name| {
            let value = std::env::var(name).ok().filter(|value| !value.is_empty());
            value.ok_or_else(|| outside(format!("{name} is not set")))
        };
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let address =
            if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
        let server = address.parse().map_err(|_| outside(format!("{address} is not a URL")))?;
        let file = Path::new(SERVICE_ACCOUNT).join("token");
        files::read_token(&file).map_err(|error| outside(format!("{} cannot be read: {error}", file.display())))?;
        let cluster =
            Cluster { server: Some(address), certificate_authority: Some("ca.crt".into()), ..Cluster::default() };
        let user = AuthInfo { token_file: Some("token".into()), ..AuthInfo::default() };
        Ok(Self {
            context: "in-cluster".into(),
            server,
            user_name: "service account".into(),
            namespace: files::read_token(&file.with_file_name("namespace")).ok(),
            cluster: Entry { value: cluster, file: file.clone(), field: "cluster".into() },
            user: Entry { value: user, file, field: "user".into() },
            choice: choice.clone(),
        })
    }
}

/// Every context, with its file where that holds all that the context needs. Namesakes in other files are kept.
pub fn contexts(explicit: Option<&Path>) -> Result<Vec<(Option<PathBuf>, String)>, Fault> {
    let mut found = Vec::new();
    for (file, config) in Merged::read(explicit)?.0.0 {
        let alone = Merged(vec![(file.clone(), config.clone())]);
        for name in config.contexts.into_iter().map(|context| context.name) {
            let is_whole = alone.pin(&Choice { context: Some(name.clone()), ..Choice::default() }).is_ok();
            found.push((is_whole.then(|| file.clone()), name));
        }
    }
    Ok(found)
}

/// The files in order. The first to define a name wins.
struct Merged(Vec<(PathBuf, Kubeconfig)>);

impl Merged {
    /// Also returns the listed files that do not exist.
    fn read(explicit: Option<&Path>) -> Result<(Self, Vec<PathBuf>), Fault> {
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let listed: Vec<_> = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
        let (paths, origin) = match explicit {
            Some(path) => (vec![path.to_owned()], "named by --kubeconfig"),
            None if listed.is_empty() => {
                (vec![PathBuf::from("~/.kube/config")], "the default, as KUBECONFIG is not set")
            }
            None => (listed, "named by KUBECONFIG"),
        };
        let paths = paths.iter().map(|path| files::absolute(path));
        let (mut present, mut missing): (Vec<_>, Vec<_>) = paths.partition(|path| path.try_exists().unwrap_or(true));
        if present.is_empty() {
            present.append(&mut missing);
        }
        let parsed = present.into_iter().map(|path| parse(&path, origin).map(|config| (path, config)));
        Ok((Self(parsed.collect::<Result<_, _>>()?), missing))
    }

    fn file_names(&self) -> String {
        self.0.iter().map(|(path, _)| path.display().to_string()).collect::<Vec<_>>().join(", ")
    }

    fn find<T>(&self, field: String, pick: impl Fn(&Kubeconfig) -> Option<T>) -> Option<Entry<T>> {
        let (file, value) = self.0.iter().find_map(|(file, config)| Some((file.clone(), pick(config)?)))?;
        Some(Entry { value, file, field })
    }

    fn choose_among_contexts(&self, wanted: &str) -> String {
        let names = self.0.iter().flat_map(|(_, config)| &config.contexts).map(|context| context.name.as_str());
        match text::nearest(wanted, names, 5).as_slice() {
            [] => "there is no entry under `contexts`, so name another file with --kubeconfig".to_owned(),
            near => format!("choose one with --context, such as: {}", near.join(", ")),
        }
    }

    fn pin(&self, choice: &Choice) -> Result<Pinned, Fault> {
        let current = || self.0.iter().find_map(|(_, config)| given(config.current_context.as_deref()));
        let name = choice.context.as_deref().or_else(current).ok_or_else(|| {
            Fault::config(format!("{}: current-context is not set", self.file_names()), self.choose_among_contexts(""))
        })?;
        let context = self.find(format!("contexts[{name}].context"), |config| {
            config
                .contexts
                .iter()
                .find(|entry| entry.name == name)
                .map(|entry| entry.context.clone().unwrap_or_default())
        });
        let context = context.ok_or_else(|| {
            let asked = if choice.context.is_some() { "--context" } else { "current-context" };
            let cause = format!("{}: there is no context {name:?}, which {asked} names", self.file_names());
            Fault::config(cause, self.choose_among_contexts(name))
        })?;

        let cluster_name = given(Some(&context.value.cluster)).ok_or_else(|| context.fault("cluster", "is empty"))?;
        let cluster = self.find(format!("clusters[{cluster_name}].cluster"), |config| {
            let entry = config.clusters.iter().find(|entry| entry.name == cluster_name)?;
            Some(entry.cluster.clone().unwrap_or_default())
        });
        let cluster = cluster
            .ok_or_else(|| context.fault("cluster", format!("is {cluster_name:?}, which is not under `clusters`")))?;
        let server = server_url(&cluster)?;

        // Only a plain-HTTP server, such as `kubectl proxy`, does without a user; like kubectl, we send it no secrets.
        let is_plain = server.scheme_str() == Some("http");
        let user_name = given(context.value.user.as_deref()).unwrap_or_default();
        let user = self.find(format!("users[{user_name}].user"), |config| {
            let entry = config.auth_infos.iter().find(|entry| entry.name == user_name)?;
            Some(entry.auth_info.clone().unwrap_or_default())
        });
        let user = match user {
            _ if is_plain => Entry { value: AuthInfo::default(), file: context.file.clone(), field: String::new() },
            Some(user) => require_credentials(user)?,
            None if user_name.is_empty() => return Err(context.fault("user", "is empty")),
            None => return Err(context.fault("user", format!("is {user_name:?}, which is not under `users`"))),
        };
        Ok(Pinned {
            context: name.to_owned(),
            server,
            user_name: user_name.to_owned(),
            namespace: given(context.value.namespace.as_deref()).map(str::to_owned),
            cluster,
            user,
            choice: Choice { context: Some(name.to_owned()), ..choice.clone() },
        })
    }
}

fn parse(path: &Path, origin: &str) -> Result<Kubeconfig, Fault> {
    let fault = |problem: String| {
        Fault::config(
            format!("the kubeconfig {} ({origin}) {problem}", path.display()),
            "correct it, name another with --kubeconfig, or pass --in-cluster to use a pod's service account",
        )
    };
    let text = files::read_text(path).map_err(|error| fault(format!("cannot be read: {error}")))?;
    // The parser's excerpt would quote neighbouring lines, which hold secrets.
    let documents = serde_saphyr::from_multiple::<Kubeconfig>(&text);
    let documents = documents.map_err(|error| fault(format!("is not valid: {}", error.without_snippet())))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

fn server_url(cluster: &Entry<Cluster>) -> Result<Uri, Fault> {
    let text = given(cluster.value.server.as_deref()).ok_or_else(|| cluster.fault("server", "is missing or empty"))?;
    let url = if text.contains("://") { text.parse::<Uri>() } else { format!("https://{text}").parse() };
    let usable = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && given(url.host()).is_some();
    url.ok().filter(usable).ok_or_else(|| cluster.fault("server", "is not an http or https URL"))
}

fn require_credentials(user: Entry<AuthInfo>) -> Result<Entry<AuthInfo>, Fault> {
    use secrecy::ExposeSecret;
    let info = &user.value;
    let texts = [&info.token_file, &info.client_certificate, &info.client_certificate_data, &info.username];
    let has_any = info.exec.is_some()
        || info.auth_provider.is_some()
        || given(info.token.as_ref().map(ExposeSecret::expose_secret)).is_some()
        || texts.iter().any(|text| given(text.as_deref()).is_some());
    if has_any {
        Ok(user)
    } else {
        Err(user.fault("token", "is missing or empty, and so are tokenFile, client-certificate and exec"))
    }
}
