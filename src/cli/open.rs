//! `argotether open`

use std::process::Stdio;

use clap::Args;

use super::{Failure, running::Which, variables};
use crate::base::platform;

#[derive(Args)]
#[command(
    after_help = "Where the daemon lends its access, the link signs the browser in. It works once, within two minutes."
)]
pub struct OpenArguments {
    /// Only print the link
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    which: Which,
}

pub async fn main(OpenArguments { print, which }: OpenArguments) -> Result<u8, Failure> {
    let daemon = which.only_one().await?;
    let (handout, path) = (daemon.handout().await?, daemon.invite().await?);
    let scheme = if handout.is_plaintext_only { "http" } else { "https" };
    let link = format!("{scheme}://{}{path}", variables::server(&handout)?);
    super::print(&format!("{link}\n"));
    let browser = std::env::var_os("BROWSER").filter(|name| !name.is_empty()).unwrap_or(platform::OPENER.into());
    if !print
        && std::process::Command::new(&browser)
            .arg(&link)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .is_err()
    {
        eprintln!("argotether: {} could not be started; open the link yourself", browser.display());
    }
    Ok(0)
}
