//! What the scenarios share.

pub mod chaos;
mod faults;
mod front;
pub mod traffic;
mod world;

pub use argotether_sim::{
    client::{Client, Protocol},
    daemon::{Daemon, User},
    eventually,
    messages::{Failure, Query},
};

pub use self::{
    faults::Fault,
    front::Front,
    world::{Setup, World},
};

/// `ARGOTETHER_UNDER_TEST` names another build, such as a release.
pub fn user() -> User {
    User::new(std::env::var_os("ARGOTETHER_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_argotether").into()))
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
