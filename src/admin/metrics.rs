//! Prometheus metrics, read off the same snapshots as everything else.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text::encode},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::telemetry::{Snapshot, StatusStore, Traffic};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A name, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&Snapshot) -> T);

const LEVELS: [Metric<usize>; 5] = [
    ("ready", "Whether a call would succeed now", |target| target.ready.into()),
    ("clients", "Open client connections", |target| target.clients),
    ("calls_in_progress", "Calls that are held, streaming or being answered", |target| target.calls),
    ("held_calls", "Calls that are waiting for a healthy server", |target| target.held_calls),
    ("queued_syncs", "Syncs and rollbacks that are waiting for their turn", Snapshot::queued),
];

const TOTALS: [Metric<u64>; 6] = [
    ("tunnels_opened", "Port-forward upgrades", |target| target.tunnels_opened),
    ("outages", "Times that the serving link was lost or left", |target| target.outages),
    ("calls_undelivered", "Calls that failed because no healthy server came in time", |target| {
        target.calls_undelivered
    }),
    ("streams_resumed", "Times that a stream was continued after a fault", |target| target.streams_resumed),
    ("writes_read_back", "Writes whose lost reply was made up for by reading back", |target| target.writes_read_back),
    ("writes_unknown", "Writes that were reported as of unknown outcome", |target| target.writes_unknown),
];

pub fn render(status_stores: &[Arc<StatusStore>]) -> String {
    let targets = status_stores.iter().map(|store| (store.snapshot(), store.traffic())).collect();
    let mut registry = Registry::with_prefix("argotether");
    registry.register_collector(Box::new(Metrics(targets)));
    let mut text = String::new();
    let _ = encode(&mut text, &registry);
    text
}

#[derive(Debug)]
struct Metrics(Vec<(Snapshot, Traffic)>);

/// A value, with its labels besides `target`.
type Series<M> = (Vec<(&'static str, &'static str)>, M);

impl Metrics {
    fn family<M: EncodeMetric>(
        &self,
        out: &mut DescriptorEncoder,
        (name, help, kind): (&str, &str, MetricType),
        series: impl Fn(&Snapshot, &Traffic) -> Vec<Series<M>>,
    ) -> fmt::Result {
        let mut family = out.encode_descriptor(name, help, None, kind)?;
        for (target, traffic) in &self.0 {
            for (labels, value) in series(target, traffic) {
                value.encode(family.encode_family(&[vec![("target", target.name.as_str())], labels].concat())?)?;
            }
        }
        Ok(())
    }
}

impl Collector for Metrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        use MetricType::{Counter, Gauge, Histogram};
        let out = &mut out;
        for (name, help, read) in LEVELS {
            self.family(out, (name, help, Gauge), |target, _| vec![(vec![], ConstGauge::new(read(target) as u64))])?;
        }
        for (name, help, read) in TOTALS {
            self.family(out, (name, help, Counter), |target, _| vec![(vec![], ConstCounter::new(read(target)))])?;
        }
        let help = "The smoothed round trip to the pod's node, or through a gateway";
        self.family(out, ("round_trip_seconds", help, Gauge), |target, _| {
            target.round_trip_ms.iter().map(|milliseconds| (vec![], ConstGauge::new(milliseconds / 1000.0))).collect()
        })?;
        self.family(out, ("calls", "Calls that have been answered or abandoned", Counter), |_, traffic| {
            let labels = |(kind, result)| vec![("kind", kind), ("result", result)];
            traffic.calls.iter().map(|(key, count)| (labels(*key), ConstCounter::new(*count))).collect()
        })?;
        let help = "From a call's arrival to its answer, with any time held and queued";
        self.family(out, ("call_duration_seconds", help, Histogram), |_, traffic| {
            traffic.latencies.iter().map(|(kind, times)| (vec![("kind", *kind)], times.clone())).collect()
        })?;
        let help = "How long syncs and rollbacks waited for their turn";
        self.family(out, ("queue_wait_seconds", help, Histogram), |_, traffic| {
            vec![(vec![], traffic.queue_waits.clone())]
        })?;
        self.family(out, ("sync_results", "Operations that the queue started and saw end", Counter), |_, traffic| {
            let results = traffic.sync_results.iter();
            results.map(|(result, count)| (vec![("result", *result)], ConstCounter::new(*count))).collect()
        })
    }
}
