//! `argotether init`

mod names;
mod survey;

use std::{
    fmt::Write,
    io,
    path::{Path, PathBuf},
};

use clap::Args;
use futures_util::{StreamExt, stream};

use self::survey::Survey;
use super::Failure;
use crate::{
    auth::sso::CALLBACK_PORT,
    base::{Fault, files, text},
    config::Choice,
    config::{
        self, Address, OWN_KEYS,
        file::{self, DEFAULT_TARGET_KEY, File, Layer},
    },
    kube::{
        kubeconfig::{self, Pinned},
        service::Installed,
    },
};

const FIRST_PORT: u16 = 8080;
const CONCURRENCY: usize = 16;
const PREAMBLE: &str = r#"# argotether's settings. A target takes the flags of `argotether run` as keys, such as hold = "90s".
# Keys above the first target apply to all. Apply changes with `argotether reload`.

# The status page, probes and metrics.
admin = "localhost:8079"

# `default-target` names the target for commands that name none.
"#;

#[derive(Args)]
#[command(after_help = "\
It asks each context's cluster whether it has Argo CD. A context with a credential plugin is not asked, as that could
start a login; its target waits for its first call. Targets that the file already has stay as they are.")]
pub struct InitArguments {
    /// The kubeconfig to take the contexts from
    #[arg(long, env = "ARGOTETHER_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The file to write or add to [default: ~/.config/argotether/config.toml]
    #[arg(long, env = "ARGOTETHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The target for commands that name none [default: in a new file, the current context's]
    #[arg(long = "default", value_name = "NAME")]
    default_target: Option<String>,
    /// Run credential plugins too, one at a time
    #[arg(long, conflicts_with = "no_check")]
    run_plugins: bool,
    /// Contact no cluster, and add every context
    #[arg(long)]
    no_check: bool,
    /// Print the file instead
    #[arg(long)]
    print: bool,
}

/// A context, with its file where that holds all that the context needs.
#[derive(PartialEq)]
struct Candidate {
    file: Option<PathBuf>,
    context: String,
}

impl Candidate {
    fn choice(&self) -> Choice {
        Choice { kubeconfig: self.file.clone(), context: Some(self.context.clone()), in_cluster: false }
    }

    /// Whether this target, in a file with these shared keys, leads to it.
    fn is_target(&self, own: &Layer, shared: &Layer) -> bool {
        let key = |name| own.get(name).or(shared.get(name)).and_then(|value| value.as_str());
        let files = key("kubeconfig").map(Path::new).zip(self.file.as_deref());
        key("context") == Some(&self.context)
            && files.is_none_or(|(a, b)| a.canonicalize().ok() == b.canonicalize().ok())
    }
}

pub async fn main(arguments: &InitArguments) -> Result<u8, Failure> {
    let contexts = kubeconfig::contexts(arguments.kubeconfig.as_deref())?;
    let all: Vec<_> = contexts.into_iter().map(|(file, context)| Candidate { file, context }).collect();
    if all.is_empty() {
        return Err(Fault::config("the kubeconfig has no contexts", "name another with --kubeconfig").into());
    }
    let path = arguments.config.as_deref().map(files::absolute).or_else(config::default_file);
    let path = path.ok_or_else(|| Fault::config("there is no home folder", "name the file with --config"))?;
    let old = match files::read_text(&path) {
        Ok(text) => Some(text),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(file::unreadable(&path, &error).into()),
    };
    let mut text = old.clone().unwrap_or(PREAMBLE.into());
    let before = file::parse(&path, &without_default(&text))?;
    let is_new = |it: &&Candidate| !before.targets.iter().any(|(_, own)| it.is_target(own, &before.shared));
    let new: Vec<_> = all.iter().filter(is_new).collect();
    if !new.is_empty() {
        require_room(&before, &path)?;
    }
    let look = async |candidate: &&Candidate| {
        if arguments.no_check { Survey::NotLooked } else { survey::look_at(candidate, arguments.run_plugins).await }
    };
    let at_once = if arguments.run_plugins { 1 } else { CONCURRENCY };
    let surveys: Vec<_> = stream::iter(&new).map(look).buffered(at_once).collect().await;
    let added = add_targets(&mut text, &before, new.into_iter().zip(surveys), &all);
    if before.targets.is_empty() && added.is_empty() {
        let remedy = "name another kubeconfig with --kubeconfig, or add every context with --no-check";
        return Err(Fault::config("no context has Argo CD, so nothing was written", remedy).into());
    }

    let current = Pinned::load(&Choice { kubeconfig: arguments.kubeconfig.clone(), ..Choice::default() }).ok();
    // Of namesakes in several files, kubectl takes the first.
    let current = current.and_then(|now| all.iter().find(|it| it.context == now.context));
    let implied = added.iter().find(|(_, it)| old.is_none() && Some(*it) == current).map(|(name, _)| name);
    let default = arguments.default_target.as_ref().or(implied);
    if let Some(name) = default {
        // A key has to stand above every table, and in a file of ours it may follow the opening comment.
        text = without_default(&text);
        let place = if text.starts_with(PREAMBLE) { PREAMBLE.len() } else { 0 };
        text.insert_str(place, &format!("{DEFAULT_TARGET_KEY} = {}\n", quoted(name)));
    }
    file::parse(&path, &text).map_err(|it| Fault::config(format!("nothing was written: {}", it.cause), it.remedy))?;
    if arguments.print {
        super::print(&text);
    } else if old.as_ref() == Some(&text) {
        super::print(&format!("There is nothing to add to {}.\n", path.display()));
    } else {
        save(&path, &text, old.is_some())?;
        let default = default.map(|name| format!(" The default target is {name}.")).unwrap_or_default();
        let next =
            if old.is_some() { "`argotether reload`" } else { "`argotether run` or `argotether service install`" };
        super::print(&format!("Wrote {}.{default}\nLook it over, then run {next}.\n", path.display()));
    }
    Ok(0)
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn without_default(text: &str) -> String {
    let is_default =
        |line: &str| line.split('=').next().is_some_and(|it| file::spelled(it.trim()) == DEFAULT_TARGET_KEY);
    text.split_inclusive('\n').filter(|line| !is_default(line)).collect()
}

/// A new target takes the file's shared keys, and a file without targets describes one by those keys alone.
fn require_room(file: &File, path: &Path) -> Result<(), Fault> {
    let is_own = |key: &&String| {
        file.targets.is_empty() || OWN_KEYS.contains(&key.as_str()) || ["server", "in-cluster"].contains(&key.as_str())
    };
    file.shared.keys().find(is_own).map_or(Ok(()), |key| {
        let cause = format!("`{key}` stands above the targets of {}, so new ones would take it too", path.display());
        Err(Fault::config(cause, "move it under a [targets.NAME], or name another file with --config"))
    })
}

/// Says what was found of each context, and returns the new targets' names.
fn add_targets<'a>(
    text: &mut String,
    file: &File,
    found: impl Iterator<Item = (&'a Candidate, Survey)>,
    all: &[Candidate],
) -> Vec<(String, &'a Candidate)> {
    let listen = |own: &Layer| own.get("listen").or(file.shared.get("listen"))?.as_str()?.parse::<Address>().ok();
    let addresses = file.targets.iter().map(|(_, own)| listen(own).unwrap_or(Address::Localhost(FIRST_PORT)));
    let used: Vec<_> = addresses.chain(file.admin.clone()).filter_map(|address| address.localhost_port()).collect();
    let mut ports = (FIRST_PORT..u16::MAX).filter(|port| *port != CALLBACK_PORT && !used.contains(port));
    let mut names: Vec<_> = file.targets.iter().map(|(name, _)| name.clone()).collect();
    let mut added = Vec::new();
    for (candidate, survey) in found {
        let (note, keys) = match survey {
            Survey::Seen(Installed::Absent) => {
                eprintln!("Left out {}: it has no Argo CD.", text::one_line(&candidate.context));
                continue;
            }
            Survey::Seen(Installed::Server(namespace)) => (format!("Argo CD is in namespace {namespace}"), ""),
            Survey::Seen(Installed::Core(namespace)) => {
                (format!("a core install is in namespace {namespace}"), "core = true\nlazy = true\n")
            }
            Survey::NeedsPlugin => {
                ("not checked, as its credential plugin could start a login".into(), "lazy = true\n")
            }
            Survey::Unknown(reason) => (format!("not known to have Argo CD: {reason}"), ""),
            Survey::NotLooked => ("not checked".into(), ""),
        };
        let name = names::name_for(candidate, all, &names);
        let port = ports.next().unwrap_or_default();
        let file = candidate.file.as_ref().map(|file| format!("kubeconfig = {}\n", quoted(&file.to_string_lossy())));
        let file = file.unwrap_or_default();
        let context = quoted(&candidate.context);
        let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        let _ =
            write!(text, "{gap}\n[targets.{name}]\n{file}context = {context}\nlisten = \"localhost:{port}\"\n{keys}");
        eprintln!("Added {name} on localhost:{port}: {}.", text::one_line(&note));
        names.push(name.clone());
        added.push((name, candidate));
    }
    added
}

/// The file may be a link into somebody's dotfiles, which has to stay one.
fn save(path: &Path, text: &str, exists: bool) -> Result<(), Fault> {
    let written = if exists {
        path.canonicalize().and_then(|real| {
            let permissions = real.metadata()?.permissions();
            files::write_private(&real, text.as_bytes()).and_then(|()| std::fs::set_permissions(&real, permissions))
        })
    } else {
        let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
        folder.and_then(|()| files::create_private(path, text.as_bytes()))
    };
    written.map_err(|it| Fault::config(format!("cannot write {}: {it}", path.display()), "see the text with --print"))
}
