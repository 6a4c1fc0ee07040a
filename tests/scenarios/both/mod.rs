//! Scenarios that run on the simulator and in the lab alike.

pub mod faults;
mod listener;
mod queue;
pub mod streams;
pub mod writes;
