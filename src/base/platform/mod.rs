//! Everything that differs between operating systems.

mod unix;

pub use unix::*;

/// The signals that ask a process to stop, or that a wrapper has to pass on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Interrupt,
    Terminate,
    Hangup,
    Quit,
    User1,
    User2,
}

impl Signal {
    pub const ALL: [Self; 6] = [Self::Interrupt, Self::Terminate, Self::Hangup, Self::Quit, Self::User1, Self::User2];
}
