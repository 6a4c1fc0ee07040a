//! The headers that get a request through an authenticating proxy: fixed ones, and those that a command prints.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use jiff::Timestamp;

use crate::{
    auth::{
        jwt::Claims,
        renewal::{Held, Issued, Pacing, Reception, Renewable, Renewer},
    },
    base::{Fault, Kind, clock, limits, shell},
    config::{GatewaySettings, parse_headers},
};

/// A JWT is replaced this long before it expires, or halfway through its life if that is later.
const RENEW_BEFORE: Duration = limits::SLOW_ANSWER;

pub enum HeaderSource {
    Fixed(Arc<HeaderMap>),
    Command(Renewer<HeaderCommand>),
}

pub struct HeaderCommand {
    line: String,
    fixed: HeaderMap,
}

#[derive(Clone)]
pub enum LentHeaders {
    Fixed(Arc<HeaderMap>),
    Printed(Arc<Held<HeaderMap>>),
}

impl LentHeaders {
    pub fn map(&self) -> &HeaderMap {
        match self {
            Self::Fixed(map) => map,
            Self::Printed(held) => &held.value,
        }
    }

    pub fn note_accepted(&self) {
        if let Self::Printed(held) = self {
            held.note_accepted();
        }
    }

    /// Returns whether they have merely expired, so that new ones are worth a try.
    pub fn note_refused(&self, fault: &Fault) -> bool {
        matches!(self, Self::Printed(held) if held.note_refused(fault))
    }
}

impl HeaderSource {
    pub fn new(settings: &GatewaySettings) -> Result<Self, Fault> {
        let given = Some(&settings.headers.0).filter(|text| !text.is_empty());
        let parsed = given.map(|text| parse_headers(text)).transpose();
        let fixed = parsed.map_err(|problem| Fault::config(problem, "check --header"))?.unwrap_or_default();
        Ok(match settings.header_command.clone() {
            Some(line) => Self::Command(Renewer::new(HeaderCommand { line: line.0, fixed }, Pacing::COSTLY)),
            None => Self::Fixed(Arc::new(fixed)),
        })
    }

    /// Cancel safe: a command that has begun goes on, for the next caller.
    pub async fn get(&self) -> Result<LentHeaders, Fault> {
        match self {
            Self::Fixed(map) => Ok(LentHeaders::Fixed(map.clone())),
            Self::Command(renewer) => renewer.get(()).await.map(LentHeaders::Printed),
        }
    }
}

impl Renewable for HeaderCommand {
    type Credential = HeaderMap;
    type Input = ();

    async fn obtain(&mut self, (): (), _: Option<Arc<Held<HeaderMap>>>) -> Result<Issued<HeaderMap>, Fault> {
        let failed = |problem: String| {
            let remedy =
                "run it by hand to see why: it has to print 'Name: value' and exit with 0; no restart is needed";
            Fault::new(Kind::Credentials, format!("--header-command {problem}"), remedy)
        };
        let printed = shell::secret_from(&self.line, clock::scaled(limits::HOLD)).await;
        let printed = printed.map_err(|error| failed(error.to_string()))?;
        let printed = parse_headers(&printed).map_err(|problem| failed(format!("printed text that {problem}")))?;
        let now = clock::now();
        let expiries = printed.values().filter_map(|value| Claims::of(value.to_str().ok()?).expires_at());
        let expires_at = expiries.filter(|at| *at > now).min().unwrap_or(Timestamp::MAX);
        let left = now.duration_until(expires_at).unsigned_abs();
        let renew_at = clock::after(left.saturating_sub(RENEW_BEFORE).max(left / 2));
        let mut value = self.fixed.clone();
        value.extend(printed);
        Ok(Issued { value, renew_at, expires_at, reception: Reception::Untried })
    }
}
