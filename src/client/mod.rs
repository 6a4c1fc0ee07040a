//! What our own commands need to be a client of Argo CD.

pub mod session;
