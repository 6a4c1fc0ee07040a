//! Runs a user's shell command that prints a secret.

use std::{process::Stdio, time::Duration};

use tokio::{io::AsyncReadExt, time::timeout};

use super::{platform, text};

const OUTPUT_LIMIT: u64 = 64 << 10;

/// Ends whatever the shell has started, unless the command has finished.
struct RunningGroup(Option<u32>);

impl Drop for RunningGroup {
    fn drop(&mut self) {
        self.0.inspect(|leader| platform::kill_group(*leader));
    }
}

/// What the command printed, or the rest of a sentence that says what went wrong. No error quotes the command or its
/// output, since either may hold a secret. So may its stderr, where a shell repeats what it could not run.
pub async fn output(line: &str, deadline: Duration) -> Result<String, String> {
    let mut command = platform::shell(line);
    platform::in_own_group(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()));
    let mut child = command.spawn().map_err(|error| format!("cannot be started: {error}"))?;
    let (mut group, stdout) = (RunningGroup(child.id()), child.stdout.take());
    let mut output = Vec::new();
    let read = async { stdout?.take(OUTPUT_LIMIT).read_to_end(&mut output).await.ok() };
    let ended = timeout(deadline, async { tokio::join!(read, child.wait()).1 }).await;
    let status = ended.map_err(|_| format!("did not finish within {}", text::duration(deadline)))?;
    group.0 = None;
    let status = status.map_err(|error| format!("failed: {error}"))?;
    if output.len() as u64 >= OUTPUT_LIMIT {
        return Err("printed 64 KiB or more".into());
    }
    if !status.success() {
        return Err(format!("failed ({status})"));
    }
    Ok(encoding_rs::UTF_8.decode(&output).0.into_owned())
}
