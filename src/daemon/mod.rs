//! Wiring: what is started for each target, and the order in which it stops.

mod fleet;
mod supervise;
mod tether;
mod upstream;

pub use self::{
    fleet::{Fleet, Purpose},
    tether::Tether,
};
