//! Reads the `argocd` CLI's config file.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::base::files;

pub struct Login {
    pub context: String,
    pub server: String,
    pub user: Value,
    pub is_current: bool,
}

impl Login {
    pub fn token(&self) -> &str {
        self.user["auth-token"].as_str().unwrap_or_default()
    }
}

/// Where the CLI keeps its config when left to itself.
pub fn users_config() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = std::env::home_dir()?;
    let legacy = Some(home.join(".argocd")).filter(|folder| folder.exists());
    let usual = || variable("XDG_CONFIG_HOME").unwrap_or(home.join(".config")).join("argocd");
    Some(variable("ARGOCD_CONFIG_DIR").or(legacy).unwrap_or_else(usual).join("config"))
}

/// The saved contexts that have a token.
pub fn logins_in(config: &Path) -> Vec<Login> {
    let config: Value =
        files::read_text(config).ok().and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
    let list = |name: &str| config[name].as_array().cloned().unwrap_or_default();
    let login = |context: Value| {
        let user =
            list("users").into_iter().find(|user| user["name"] == context["user"] && user["auth-token"].is_string())?;
        Some(Login {
            context: context["name"].as_str().unwrap_or_default().to_owned(),
            server: context["server"].as_str()?.to_owned(),
            user,
            is_current: context["name"] == config["current-context"],
        })
    };
    list("contexts").into_iter().filter_map(login).collect()
}
