//! `argotether reload`

use clap::Args;

use super::Failure;
use crate::control::DaemonSelector;

#[derive(Args)]
#[command(after_help = "Targets whose settings are unchanged keep their connections. SIGHUP does the same.")]
pub struct ReloadArguments {
    #[command(flatten)]
    which: DaemonSelector,
}

pub async fn main(ReloadArguments { which }: ReloadArguments) -> Result<u8, Failure> {
    let summary = which.one_process().await?[0].reload().await?;
    super::print(&format!("{summary}\n"));
    Ok(0)
}
