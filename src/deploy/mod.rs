//! Makes a revision live in a family of applications, and says truly whether it is. See `docs/releases.md`.

mod application;
mod display;
mod family;
mod git;
mod judgement;
mod member;
mod named;
mod refresh;
mod report;
mod revisions;
mod rollout;
mod run;
mod set;
#[cfg(test)]
mod tests;
mod tracker;

use std::time::Duration;

pub use self::{
    display::ProgressDisplay,
    report::{DeployReport, Outcome},
    run::run,
};
use crate::config::AppName;

/// The pause between two rounds of reads. It is most of the time from the truth to the verdict.
const PAUSE: Duration = Duration::from_millis(400);

/// Which of the applications that auto-sync leaves alone a deploy may sync.
#[derive(Clone, Copy)]
pub enum SyncScope {
    Nothing,
    Named,
    Family,
}

pub struct DeployOptions {
    pub names: Vec<AppName>,
    pub selector: Option<String>,
    pub revision: Option<String>,
    pub locks: Vec<AppName>,
    pub syncs: SyncScope,
    pub prunes: bool,
    pub allows_older: bool,
    pub degraded_grace: Duration,
    pub shows_messages: bool,
}
