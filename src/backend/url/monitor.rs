//! Asks Argo CD for its version through the gateway, to find out whether a link still works, and keeps it warm.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    channel::{Carrier, Channel},
    header_source::LentHeaders,
    socket::gateway_fault,
};
use crate::{
    argo::Protocol,
    backend::{
        Lifecycle, PROBE_AFTER,
        pod::link::{BUSY_FACTOR, HUNG_GRACE},
        socket::Socket,
    },
    base::{Fault, Kind, clock, lock},
    net::meter::LONGEST_QUEUE,
};

/// A gateway tells nothing of its replicas, so only this shows an outage while no call is made.
const IDLE_EVERY: Duration = Duration::from_secs(5);
const TEND_EVERY: Duration = Duration::from_secs(1);
const REPLACE_AT_MOST_EVERY: Duration = Duration::from_millis(100);
/// How long a probe may hear nothing, besides a few round trips.
pub const SILENCE: Duration = Duration::from_millis(2500);
/// One dead replica among several fails some probes, and is no reason to resume every stream.
const FAILURE_LIMIT: u32 = 3;
/// While `--header-command` takes longer than this, the link does not count as ready.
const ADMISSION_WITHIN: Duration = Duration::from_secs(10);

pub struct Monitor {
    pub channel: Channel,
    pub is_native: bool,
    pub lifecycle: Lifecycle,
    pub probe_requested: Notify,
    readings: Mutex<ProbeReadings>,
    /// What the last probe got, and when.
    version: Mutex<Option<(String, Instant)>>,
}

#[derive(Clone, Copy)]
pub struct ProbeReadings {
    pub round_trip: Duration,
    pub shortest_round_trip: Duration,
    /// When a probe last failed, or was last seen to be overdue.
    pub troubled_at: Option<Instant>,
}

impl Monitor {
    pub fn new(channel: Channel, is_native: bool, version: String, round_trip: Duration) -> Self {
        Self {
            channel,
            is_native,
            lifecycle: Lifecycle::new(CancellationToken::new()),
            probe_requested: Notify::new(),
            version: Mutex::new(Some((version, Instant::now()))),
            readings: Mutex::new(ProbeReadings { round_trip, shortest_round_trip: round_trip, troubled_at: None }),
        }
    }

    pub fn readings(&self) -> ProbeReadings {
        *lock(&self.readings)
    }

    /// How long a Version call may hear nothing.
    pub fn answer_deadline(&self) -> Duration {
        SILENCE + self.readings().round_trip * 6
    }

    pub fn recent_version(&self) -> Option<String> {
        Some(lock(&self.version).clone().filter(|(_, at)| at.elapsed() < IDLE_EVERY * 2)?.0)
    }

    /// What a call is told of a failure that is not its own. Headers that have expired are replaced for its next try.
    /// Anything else that needs a person takes the link out of service, so that calls are held as in any outage.
    pub fn judge(&self, fault: Fault, lent: Option<&LentHeaders>) -> Fault {
        if fault.kind == Kind::Rejected && lent.is_some_and(LentHeaders::note_refused) {
            return gateway_fault(fault.cause);
        }
        if fault.is_lasting() {
            self.lifecycle.drain(fault.clone());
        }
        fault
    }

    /// Goes on after the link has been retired, for the sake of the writes that are still on it.
    pub async fn run(self: Arc<Self>, carrier: Carrier) {
        let keep_warm = async {
            while self.lifecycle.is_ready() {
                let large = async { self.is_native && self.channel.checkout(true, true).await.is_ok() };
                tokio::join!(self.channel.http.top_up(), large, sleep(TEND_EVERY));
            }
            std::future::pending().await
        };
        let fault = tokio::select! {
            fault = Box::pin(self.until_silent(carrier)) => fault,
            never = Box::pin(keep_warm) => never,
        };
        self.lifecycle.kill(fault.clone());
        sleep(clock::scaled(HUNG_GRACE)).await;
        self.channel.socket.close(fault);
    }

    /// The probes keep one connection. A new one would answer although all the old ones have gone silent, as they do
    /// when a laptop changes its network.
    async fn until_silent(&self, carrier: Carrier) -> Fault {
        let (mut carrier, mut failures) = (Some(carrier), 0);
        loop {
            if failures == 0 {
                let is_due = async { drop(timeout(IDLE_EVERY, self.probe_requested.notified()).await) };
                self.while_connected(&mut carrier, is_due).await;
            }
            let slow = || gateway_fault("--header-command has been running for more than 10 s");
            let admitted = timeout(ADMISSION_WITHIN, self.channel.admission()).await;
            let (admitted, asked) = (admitted.unwrap_or_else(|_| Err(slow())), Instant::now());
            let outcome = match admitted {
                Ok(lent) => tokio::select! {
                    biased;
                    outcome = self.probe(&mut carrier, &lent) => outcome.map_err(|fault| self.judge(fault, Some(&lent))),
                    () = self.silence(asked) => return self.channel.socket.route.dialer.no_answer(asked),
                },
                Err(fault) => {
                    self.lifecycle.drain(fault.clone());
                    Err(fault)
                }
            };
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            if let Err(fault) = outcome {
                (lock(&self.readings).troubled_at, *lock(&self.version)) = (Some(Instant::now()), None);
                if failures >= FAILURE_LIMIT {
                    self.lifecycle.drain(fault);
                }
            }
            let is_in_doubt = failures > 0 && self.lifecycle.is_ready();
            let pause = if is_in_doubt { clock::backoff(failures, PROBE_AFTER) } else { PROBE_AFTER };
            self.while_connected(&mut carrier, sleep_until(asked + pause)).await;
        }
    }

    /// Waits, and replaces the probes' connection the moment that the gateway closes it, so that there is no time at
    /// which the others could go silent without it. If that fails, the next probe is due.
    async fn while_connected(&self, kept: &mut Option<Carrier>, wait: impl Future<Output = ()>) {
        let replace = async {
            while let Some(carrier) = kept {
                let since = Instant::now();
                carrier.closed().cancelled().await;
                *kept = self.channel.checkout(self.is_native, false).await.ok();
                sleep_until(since + REPLACE_AT_MOST_EVERY).await;
            }
            self.probe_requested.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            () = wait => {}
            () = replace => {}
        }
    }

    async fn probe(&self, kept: &mut Option<Carrier>, lent: &LentHeaders) -> Result<(), Fault> {
        let mut carrier = match kept.take() {
            Some(carrier) => self.channel.unless_closed(carrier).await?,
            None => self.channel.checkout(self.is_native, false).await?,
        };
        let answer = self.channel.ask_version(&mut carrier, Protocol::Grpc, lent).await;
        *kept = Some(carrier);
        let (version, took) = answer?;
        *lock(&self.version) = Some((version, Instant::now()));
        let mut readings = lock(&self.readings);
        readings.shortest_round_trip = readings.shortest_round_trip.min(took);
        readings.round_trip = (readings.round_trip * 3 + took) / 4;
        Ok(())
    }

    /// Returns when a probe has waited too long. It may take longer while other things arrive, and may be stuck behind
    /// a download for as long as that lasts.
    async fn silence(&self, asked: Instant) {
        let (round_trip, deadline) = (self.readings().round_trip, self.answer_deadline());
        loop {
            sleep(Duration::from_millis(200)).await;
            let arrivals = self.channel.socket.network().readings().arrivals;
            let since = |at: Option<Instant>| at.map_or(asked, |at| at.max(asked)).elapsed();
            if asked.elapsed() > PROBE_AFTER + round_trip * 4 {
                lock(&self.readings).troubled_at = Some(Instant::now());
            }
            if since(arrivals.last_at) >= deadline
                || since(arrivals.bulk_at) >= deadline * BUSY_FACTOR
                || asked.elapsed() >= LONGEST_QUEUE
            {
                return;
            }
        }
    }
}
