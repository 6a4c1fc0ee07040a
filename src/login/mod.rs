//! Argo CD credentials: those that we lend to clients, the local ones that guard them, and the CLI's saved logins.

mod lender;
mod local;
pub mod mint;
pub mod saved;

pub use self::{
    lender::{Lender, conceal},
    local::{LOCAL_TOKEN_PREFIX, LocalAccess},
};
