//! How a command finds a running daemon and talks to it. `admin` has the daemon's side.

mod client_config;
mod request;
mod running;
mod selector;
pub mod shell_target;
mod socket;

pub use self::{
    client_config::ClientConfig,
    request::{ControlReply, ControlRequest, MESSAGE_LIMIT, Report},
    running::{DaemonError, Running, all_running, announce_login, running_at},
    selector::DaemonSelector,
    socket::{VARIABLE, path_for, standby_path},
};
