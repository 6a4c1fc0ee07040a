//! What a command says on stderr while it works.

use crate::base::{stderr, text};

/// The prefix also keeps a name from being taken for a command to the CI runner.
pub fn tell(words: &str) {
    let line = format!("argotether: {}\n", text::one_line(words));
    // The test harness captures only what the macros print.
    if cfg!(test) { eprint!("{line}") } else { stderr::write(line.as_bytes()) }
}
