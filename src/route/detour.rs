//! Sends a browser on to another target's Dex, for as long as a login takes.
//!
//! Dex knows one address for itself. Several clusters often name the same loopback address, which only one target has.

use std::{sync::Mutex, time::Duration};

use http::{Response, StatusCode, request::Parts};
use tokio::time::Instant;

use super::pages;
use crate::{
    argo::caller,
    base::{Body, lock},
    login::DEX_PATH,
};

/// How long a person has to log in.
pub const LOGIN_DEADLINE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Detour(Mutex<Option<(String, Instant)>>);

impl Detour {
    /// `address` is the other target's. `None` ends the detour.
    pub fn set(&self, address: Option<String>) {
        *lock(&self.0) = address.map(|address| (address, Instant::now() + LOGIN_DEADLINE));
    }

    /// Only pages go that way, so no client's token does.
    pub fn redirect(&self, head: &Parts) -> Option<Response<Body>> {
        if !head.uri.path().contains(DEX_PATH) || !caller::wants_page(&head.headers) {
            return None;
        }
        let (address, _) = lock(&self.0).clone().filter(|(_, until)| Instant::now() < *until)?;
        let location = format!("http://{address}{}", head.uri.path_and_query()?);
        Some(pages::redirect(StatusCode::TEMPORARY_REDIRECT, &location))
    }
}
