//! What a command says on stderr while it works.

use crate::base::{stderr, text};

/// The prefix also keeps a name from being taken for a command to the CI runner.
pub fn tell(words: &str) {
    stderr::write(format!("argotether: {}\n", text::one_line(words)).as_bytes());
}
