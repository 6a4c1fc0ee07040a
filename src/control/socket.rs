//! The control sockets: HTTP over a Unix socket that only the user can open, one for each listening address.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{ControlRequest, MESSAGE_LIMIT};
use crate::{
    base::{BoxError, Fault, body, files, limits, platform, text},
    config::Address,
};

/// Set for the command under `exec`, so that `argotether status` there means that daemon.
pub const VARIABLE: &str = "ARGOTETHER_CONTROL";
pub const SHARED: &str = "sock";
/// Daemons that belong to one command are left out when `status` looks for what is running.
pub const PRIVATE: &str = "exec";

pub fn path_for(address: &Address, is_private: bool) -> Result<PathBuf, Fault> {
    let name = match address {
        Address::Unix(path) => format!("unix-{}", text::digest(&path.to_string_lossy())),
        address => address.to_string().replace(':', "-").replace(['[', ']'], ""),
    };
    Ok(files::runtime_folder()?.join(format!("{name}.{}", if is_private { PRIVATE } else { SHARED })))
}

/// A name of the process's own, since the address's name may belong to whoever has taken the port.
pub fn standby_path() -> Result<PathBuf, Fault> {
    Ok(files::runtime_folder()?.join(format!("standby-{}.{SHARED}", std::process::id())))
}

/// This user's sockets with one of these extensions, some perhaps stale.
pub fn paths(extensions: &[&str]) -> Result<Vec<PathBuf>, Fault> {
    let entries = files::runtime_folder()?.read_dir().into_iter().flatten().flatten();
    let fits = |path: &PathBuf| path.extension().is_some_and(|end| extensions.iter().any(|it| end == *it));
    Ok(entries.map(|entry| entry.path()).filter(fits).collect())
}

/// `None` if no daemon is there.
pub async fn ask<T: DeserializeOwned>(path: &Path, request: &ControlRequest) -> Result<Option<T>, Fault> {
    let io = match platform::connect_local(path).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => return Ok(None),
        other => other,
    };
    let exchange = async { body::fetch(io?, request.to_http()?, MESSAGE_LIMIT).await };
    let late = |_| Err(format!("no answer within {}", text::duration(limits::ANSWER)).into());
    let silent = |error: BoxError| {
        Fault::config(format!("the daemon at {} does not answer: {error}", path.display()), "restart it")
    };
    let reply = timeout(limits::ANSWER, exchange).await.unwrap_or_else(late).map_err(silent)?;
    request.read_reply(&reply).map(Some)
}
