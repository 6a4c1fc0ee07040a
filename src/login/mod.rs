//! Argo CD credentials: those that we lend to clients, the local ones that guard them, and the CLI's saved logins.

mod cli_config;
mod cli_token;
mod lender;
mod local;
pub mod mint;
pub mod saved;
mod source;

pub use self::{
    cli_config::is_config_ours,
    cli_token::{CliToken, cli_token, given_token},
    lender::{Lender, authorize, conceal},
    local::{LOCAL_TOKEN_PREFIX, Loan, LocalAccess, Unwrapped, join_tokens, own_part},
    source::check_files,
};
