//! The variables that send the `argocd` CLI and the Terraform provider to a tether, and nowhere else.

use std::path::Path;

use crate::{
    admin::Handout,
    base::{Fault, files, platform},
    config::Address,
    login::{LOCAL_TOKEN_PREFIX, saved},
};

/// Options in `ARGOCD_OPTS` that would take the CLI elsewhere, or that we set ourselves.
const OVERRULED: [&str; 9] = [
    "core",
    "port-forward",
    "port-forward-namespace",
    "server",
    "server-crt",
    "config",
    "argocd-context",
    "plaintext",
    "insecure",
];

/// `None` means that the variable must be unset.
pub type Variables = Vec<(&'static str, Option<String>)>;

/// Where a client on this machine finds it.
pub fn server(handout: &Handout) -> Result<String, Fault> {
    match &handout.address {
        Address::Unix(_) => Err(Fault::config(
            format!("{} is a socket, which this client cannot use", handout.address),
            "listen on a port",
        )),
        Address::Ip(address) if address.ip().is_unspecified() => Ok(format!("localhost:{}", address.port())),
        address => Ok(address.to_string()),
    }
}

/// `scratch` serves as the CLI's config folder where there is no login to keep.
pub fn for_clients(handout: &Handout, scratch: &Path) -> Result<Variables, Fault> {
    let server = server(handout)?;
    let folder = handout.logins.as_deref().unwrap_or(scratch);
    let prepared = if handout.logins.is_some() { saved::prepare(folder, &server) } else { empty_folder(folder) };
    prepared.map_err(|error| {
        Fault::config(
            format!("cannot write to {}: {error}", folder.display()),
            "set XDG_STATE_HOME to a writable folder",
        )
    })?;
    let inherited = |name| std::env::var(name).unwrap_or_default();
    // The provider has no variable for plaintext, so TLS is the rule; on loopback there is nothing to verify.
    let security = if handout.is_plaintext_only { "--plaintext" } else { "--insecure" };
    let options =
        [kept_options(&inherited("ARGOCD_OPTS"), handout.local_token.is_some())?, security.to_owned()].join(" ");
    let mut variables = vec![
        ("ARGOCD_SERVER", Some(server)),
        ("ARGOCD_INSECURE", Some("true".into())),
        ("ARGOCD_OPTS", Some(options.trim().to_owned())),
        ("ARGOCD_CONFIG_DIR", Some(folder.display().to_string())),
    ];
    if handout.local_token.is_some() {
        variables.push(("ARGOCD_AUTH_TOKEN", handout.local_token.clone()));
        variables.extend(
            ["ARGOCD_AUTH_USERNAME", "ARGOCD_AUTH_PASSWORD"]
                .into_iter()
                .filter(|name| !inherited(name).is_empty())
                .map(|name| (name, None)),
        );
    } else if inherited("ARGOCD_AUTH_TOKEN").starts_with(LOCAL_TOKEN_PREFIX) {
        variables.push(("ARGOCD_AUTH_TOKEN", None));
    }
    Ok(variables)
}

/// For `exec --all`: every target in one Terraform variable, and nothing that would choose one of them by itself.
pub fn for_terraform(handouts: &[(String, Handout)], scratch: &Path) -> Result<Variables, Fault> {
    let mut targets = serde_json::Map::new();
    for (name, handout) in handouts {
        let server = server(handout)?;
        let saved = handout
            .logins
            .as_deref()
            .filter(|folder| saved::prepare(folder, &server).is_ok())
            .and_then(saved::token_in);
        targets.insert(
            name.clone(),
            serde_json::json!({ "server_addr": server, "auth_token": handout.local_token.clone().or(saved) }),
        );
    }
    let mut variables = vec![
        ("TF_VAR_argotether", Some(serde_json::Value::Object(targets).to_string())),
        ("ARGOCD_INSECURE", Some("true".into())),
        ("ARGOCD_CONFIG_DIR", Some(scratch.display().to_string())),
    ];
    variables.extend(
        ["ARGOCD_SERVER", "ARGOCD_AUTH_TOKEN", "ARGOCD_AUTH_USERNAME", "ARGOCD_AUTH_PASSWORD"].map(|name| (name, None)),
    );
    Ok(variables)
}

/// A folder that outlasts the command that asks for it.
pub fn lasting_scratch() -> Result<std::path::PathBuf, Fault> {
    Ok(files::runtime_folder()?.join("no-logins"))
}

fn empty_folder(folder: &Path) -> std::io::Result<()> {
    platform::create_private_folder(folder)?;
    let config = folder.join("config");
    if config.exists() { std::fs::remove_file(config) } else { Ok(()) }
}

/// The CLI reads any word after an option as its value.
fn kept_options(options: &str, is_lending: bool) -> Result<String, Fault> {
    let unreadable = || Fault::config("ARGOCD_OPTS has an unclosed quote", "correct or unset it");
    let (mut kept, mut is_dropped) = (Vec::new(), false);
    for word in shlex::split(options).ok_or_else(unreadable)? {
        if let Some(name) = word.strip_prefix("--").and_then(|option| option.split('=').next()) {
            is_dropped = OVERRULED.contains(&name) || (is_lending && name == "auth-token");
        }
        if !is_dropped {
            kept.push(word);
        }
    }
    shlex::try_join(kept.iter().map(String::as_str)).map_err(|_| unreadable())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_lead_elsewhere_go_and_the_rest_stay() {
        let given = "--core --grpc-web --port-forward-namespace argocd --header 'A: b c' --server=other --auth-token t";
        assert_eq!(kept_options(given, false).unwrap(), "--grpc-web --header 'A: b c' --auth-token t");
        assert_eq!(kept_options(given, true).unwrap(), "--grpc-web --header 'A: b c'");
    }
}
