//! `argotether init`

use std::{fmt::Write, path::PathBuf};

use clap::Args;

use super::Failure;
use crate::{
    base::{Fault, files},
    config,
    discover::kubeconfig,
};

const FIRST_PORT: u16 = 8080;
const PREAMBLE: &str = r#"# argotether's settings. Every flag of `argotether run` is a key here, such as hold = "90s".
# Keys above the first target apply to all. Delete the targets that have no Argo CD,
# and apply later changes with `argotether reload`.

# The status page, probes and metrics.
admin = "localhost:8079"
"#;
const HINTS: &str = r#"# namespace = "argocd"            # where Argo CD is, if it is not found by itself
# core = true                     # run a local argocd-server, and need no Argo CD login
# token-file = "~/.argocd-token"  # log in for clients, instead of each bringing its own token
"#;

#[derive(Args)]
#[command(after_help = "It reads only your kubeconfig, and contacts no cluster.")]
pub struct InitArguments {
    /// The kubeconfig to take the contexts from
    #[arg(long, env = "ARGOTETHER_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The file to write [default: ~/.config/argotether/config.toml]
    #[arg(long, env = "ARGOTETHER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the file instead
    #[arg(long)]
    print: bool,
}

pub fn main(arguments: &InitArguments) -> Result<u8, Failure> {
    let contexts = kubeconfig::contexts(arguments.kubeconfig.as_deref())?;
    if contexts.is_empty() {
        return Err(Fault::config("the kubeconfig has no contexts", "name another with --kubeconfig").into());
    }
    let (mut text, mut names) = (PREAMBLE.to_owned(), Vec::new());
    for ((file, context), port) in contexts.iter().zip(FIRST_PORT..u16::MAX) {
        let name = target_name(context, &names);
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let file =
            file.as_ref().map(|file| format!("kubeconfig = {}\n", quoted(&file.to_string_lossy()))).unwrap_or_default();
        let hints = if names.is_empty() { HINTS } else { "" };
        let _ = write!(
            text,
            "\n[targets.{name}]\n{file}context = {}\nlisten = \"localhost:{port}\"\n{hints}",
            quoted(context)
        );
        names.push(name);
    }
    if arguments.print {
        super::print(&text);
        return Ok(0);
    }
    let path = arguments.config.as_deref().map(files::absolute).or_else(config::default_file);
    let path = path.ok_or_else(|| Fault::config("there is no home folder", "name the file with --config"))?;
    let written = path
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| files::create_private(&path, text.as_bytes()));
    written.map_err(|error| {
        Fault::config(
            format!("cannot create {}: {error}", path.display()),
            "it is never overwritten; see the new text with --print",
        )
    })?;
    super::print(&format!(
        "Wrote {} with the targets {}.\nLook it over, then run `argotether run` or `argotether service install`.\n",
        path.display(),
        names.join(", ")
    ));
    Ok(0)
}

/// The telling end of a context's name, such as `prod` from an EKS ARN, made unique.
fn target_name(context: &str, taken: &[String]) -> String {
    let last = context.rsplit('/').find(|part| !part.is_empty()).unwrap_or("target");
    let plain: String =
        last.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).take(50).collect();
    let mut candidates =
        std::iter::once(plain.clone()).chain((2..=taken.len() + 1).map(|number| format!("{plain}-{number}")));
    candidates.find(|name| !taken.contains(name)).unwrap_or(plain.clone())
}
