//! The real binary, driven as a user would.
//!
//! | Module | `cargo test` | `tests/lab/test` |
//! |---|---|---|
//! | `simulated` | On the simulated cluster | |
//! | `both` | On the simulated cluster | In the lab |
//! | `real` | Skipped | In the lab |
//! | `long` | Skipped | When named |
#![cfg(unix)]

mod both;
mod long;
mod real;
mod simulated;
mod support;
