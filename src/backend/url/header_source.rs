//! The headers that get a request through an authenticating proxy: fixed ones, and those that a command prints.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::HeaderMap;
use jiff::Timestamp;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    argo::caller,
    base::{Fault, Kind, clock, shell},
    config::{GatewaySettings, parse_headers},
};

const DEADLINE: Duration = Duration::from_secs(60);
/// A JWT is replaced this long before it expires, or halfway through its life if that is later.
const RENEW_BEFORE: Duration = Duration::from_secs(30);
/// A command that fails, or whose headers are refused, is run ever more rarely, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct HeaderSource {
    fixed: Arc<LentHeaders>,
    command: Option<String>,
    /// Held while the command runs.
    cache: Arc<Mutex<HeaderCache>>,
}

#[derive(Default)]
pub struct LentHeaders {
    pub map: HeaderMap,
    is_from_command: bool,
    renew_at: Option<Timestamp>,
    was_accepted: AtomicBool,
    was_refused: AtomicBool,
}

#[derive(Default)]
struct HeaderCache {
    current: Option<Arc<LentHeaders>>,
    failure: Option<Fault>,
    /// In a row, of which nothing came that the gateway accepted.
    vain_runs: u32,
    pause_until: Option<Instant>,
}

impl LentHeaders {
    pub fn note_accepted(&self) {
        self.was_accepted.store(true, Relaxed);
    }

    /// Returns whether they have merely expired, so that new ones are worth a try.
    pub fn note_refused(&self) -> bool {
        self.was_refused.store(true, Relaxed);
        self.is_from_command && self.was_accepted.load(Relaxed)
    }

    fn is_due(&self) -> bool {
        self.was_refused.load(Relaxed) || self.renew_at.is_some_and(|at| at <= clock::now())
    }
}

impl HeaderCache {
    /// Headers that are only due for renewal are better than none.
    fn outcome(&self) -> Result<Arc<LentHeaders>, Fault> {
        let usable = self.current.clone().filter(|it| self.failure.is_none() || !it.was_refused.load(Relaxed));
        usable.ok_or_else(|| self.failure.clone().unwrap_or_else(|| Fault::task_died("--header-command")))
    }
}

impl HeaderSource {
    pub fn new(settings: &GatewaySettings) -> Result<Self, Fault> {
        let given = Some(&settings.headers.0).filter(|text| !text.is_empty());
        let map =
            given.map(|text| parse_headers(text)).transpose().map_err(|it| Fault::config(it, "check --header"))?;
        Ok(Self {
            fixed: Arc::new(LentHeaders { map: map.unwrap_or_default(), ..LentHeaders::default() }),
            command: settings.header_command.clone().map(|command| command.0),
            cache: Arc::default(),
        })
    }

    /// Cancel safe: a command that has begun goes on, for the next caller.
    pub async fn get(&self) -> Result<Arc<LentHeaders>, Fault> {
        let Some(command) = &self.command else { return Ok(self.fixed.clone()) };
        let mut cache = self.cache.clone().lock_owned().await;
        let has_worked =
            cache.failure.is_none() && cache.current.as_ref().is_some_and(|it| it.was_accepted.load(Relaxed));
        let is_pausing = !has_worked && cache.pause_until.is_some_and(|until| Instant::now() < until);
        if is_pausing || cache.current.as_ref().is_some_and(|current| !current.is_due()) {
            return cache.outcome();
        }
        let (command, mut map) = (command.clone(), self.fixed.map.clone());
        let renew = async move {
            let printed = run(&command).await;
            cache.vain_runs = if has_worked { 0 } else { cache.vain_runs.saturating_add(1) };
            cache.pause_until =
                Some(Instant::now() + clock::backoff(cache.vain_runs + 4, clock::scaled(LONGEST_PAUSE)));
            cache.failure = printed.as_ref().err().cloned();
            if let Ok(printed) = printed {
                let renew_at = renewal_time(&printed);
                map.extend(printed);
                cache.current =
                    Some(Arc::new(LentHeaders { map, is_from_command: true, renew_at, ..Default::default() }));
            }
            cache.outcome()
        };
        tokio::spawn(renew).await.unwrap_or_else(|_| Err(Fault::task_died("--header-command")))
    }
}

fn renewal_time(headers: &HeaderMap) -> Option<Timestamp> {
    let now = clock::now();
    let expiries = headers.values().filter_map(|value| caller::expiry(value.to_str().ok()?));
    let left = now.duration_until(expiries.filter(|at| *at > now).min()?).unsigned_abs();
    now.checked_add(left.saturating_sub(RENEW_BEFORE).max(left / 2).max(Duration::from_secs(1))).ok()
}

async fn run(line: &str) -> Result<HeaderMap, Fault> {
    let failed = |problem: String| {
        let remedy = "run it by hand to see why: it has to print 'Name: value' and exit with 0; no restart is needed";
        Fault::new(Kind::Credentials, format!("--header-command {problem}"), remedy)
    };
    let printed = shell::secret_from(line, clock::scaled(DEADLINE)).await.map_err(|error| failed(error.to_string()))?;
    parse_headers(&printed).map_err(|problem| failed(format!("printed text that {problem}")))
}
