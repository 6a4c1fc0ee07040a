//! Sends a browser on to another target's Dex, for as long as a login takes.
//!
//! Dex knows one address for itself. Several clusters often name the same loopback address, which only one target has.

use std::{sync::Mutex, time::Duration};

use http::{Response, StatusCode, request::Parts};
use tokio::time::Instant;

use super::pages;
use crate::{
    argo::caller,
    auth::sso::DEX_PATH,
    base::{Body, lock},
};

/// The login has to ask again within this time, so that one which was interrupted leaves no detour behind.
pub const DETOUR_LASTS: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Detour(Mutex<Option<(String, Instant)>>);

impl Detour {
    /// `address` is the other target's. `None` ends the detour.
    pub fn set(&self, address: Option<String>) {
        *lock(&self.0) = address.map(|address| (address, Instant::now() + DETOUR_LASTS));
    }

    pub fn redirect(&self, head: &Parts) -> Option<Response<Body>> {
        let (address, _) = lock(&self.0).clone().filter(|(_, until)| Instant::now() < *until)?;
        to_dex_at(&address, head)
    }
}

/// Only Dex's pages go that way, so no client's token does.
pub fn to_dex_at(address: &str, head: &Parts) -> Option<Response<Body>> {
    let location = format!("http://{address}{}", head.uri.path_and_query()?);
    let is_dex_page = head.uri.path().contains(DEX_PATH) && caller::wants_page(&head.headers);
    is_dex_page.then(|| pages::redirect(StatusCode::TEMPORARY_REDIRECT, &location))
}
