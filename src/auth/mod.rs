//! Argo CD credentials: those that we lend to clients, the local ones that guard them, and the CLI's saved logins.

mod cli_config;
mod cli_token;
mod lender;
mod local;
pub mod mint;
mod provider;
mod renewal;
pub mod saved;
mod source;
mod stored;

pub use self::{
    cli_config::is_config_ours,
    cli_token::{CliToken, cli_token, given_token, has_own_credentials},
    lender::{Lender, authorize, conceal},
    local::{Loan, LocalAccess, Unwrapped, is_local_token, join_tokens, own_part},
    provider::{CALLBACK_PORT, DEX_PATH, DexRoute, OidcSettings, Provider, Sso, SsoSettings},
    renewal::finish_renewals,
    source::check_files,
    stored::{LoginLock, LoginPlace, StoredLogin},
};
