//! Tells one build of argotether from another, since a daemon goes on running after its file has been replaced.

use std::sync::LazyLock;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub version: String,
    /// Of its file. Builds between two releases have the same version.
    pub size: Option<u64>,
    pub modified: Option<Timestamp>,
}

impl Program {
    /// As the file was when this was first asked, which a daemon does as it starts.
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Program> = LazyLock::new(|| {
            let file = std::env::current_exe().and_then(|path| path.metadata()).ok();
            Program {
                version: env!("CARGO_PKG_VERSION").into(),
                size: file.as_ref().map(std::fs::Metadata::len),
                modified: file.and_then(|file| file.modified().ok()?.try_into().ok()),
            }
        });
        &OWN
    }

    pub fn is_older_than(&self, other: &Self) -> bool {
        let numbers =
            |it: &Self| it.version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u64>>();
        let is_earlier_file = self.size != other.size && self.modified.zip(other.modified).is_some_and(|(a, b)| a < b);
        numbers(self) < numbers(other) || (numbers(self) == numbers(other) && is_earlier_file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_decides_before_the_file_and_a_copy_is_no_newer() {
        let program = |version: &str, size, second| Program {
            version: version.into(),
            size: Some(size),
            modified: Timestamp::from_second(second).ok(),
        };
        let daemon = program("0.9.0", 1, 5);
        assert!(daemon.is_older_than(&program("0.10.0", 2, 1)));
        assert!(daemon.is_older_than(&program("0.9.0", 2, 9)));
        assert!(!daemon.is_older_than(&program("0.9.0", 1, 9)));
        assert!(!daemon.is_older_than(&program("0.8.0", 2, 9)));
    }
}
