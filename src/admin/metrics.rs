//! Prometheus metrics, read off the same snapshots as everything else.

use std::sync::{Arc, atomic::AtomicU64};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text::encode},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::Gauge,
    },
    registry::Registry,
};

use crate::telemetry::{Snapshot, StatusStore, Traffic};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = [(&'static str, String); 1];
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
    let targets: Vec<(Labels, _)> = status_stores
        .iter()
        .map(|status_store| status_store.snapshot())
        .map(|target| ([("target", target.name.clone())], target))
        .collect();
    let mut registry = Registry::with_prefix("argotether");
    for (name, help, read) in LEVELS {
        let family = Family::<Labels, Gauge>::default();
        for (labels, target) in &targets {
            family.get_or_create(labels).set(read(target).try_into().unwrap_or(i64::MAX));
        }
        registry.register(name, help, family);
    }
    for (name, help, read) in TOTALS {
        let family = Family::<Labels, Counter>::default();
        for (labels, target) in &targets {
            family.get_or_create(labels).inc_by(read(target));
        }
        registry.register(name, help, family);
    }
    let round_trips = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, milliseconds) in targets.iter().filter_map(|(labels, target)| Some((labels, target.round_trip_ms?))) {
        round_trips.get_or_create(labels).set(milliseconds / 1000.0);
    }
    registry.register(
        "round_trip_seconds",
        "The smoothed round trip to the pod's node, or through a gateway",
        round_trips,
    );
    let traffic = targets.iter().zip(status_stores).map(|((_, target), store)| (target.name.clone(), store.traffic()));
    registry.register_collector(Box::new(TrafficMetrics(traffic.collect())));
    let mut text = String::new();
    let _ = encode(&mut text, &registry);
    text
}

/// By the target's name.
#[derive(Debug)]
struct TrafficMetrics(Vec<(String, Traffic)>);

impl Collector for TrafficMetrics {
    fn encode(&self, mut out: DescriptorEncoder) -> std::fmt::Result {
        let mut calls =
            out.encode_descriptor("calls", "Calls that have been answered or abandoned", None, MetricType::Counter)?;
        for (target, traffic) in &self.0 {
            for ((kind, result), count) in &traffic.calls {
                let labels = [("target", target.as_str()), ("kind", kind), ("result", result)];
                ConstCounter::new(*count).encode(calls.encode_family(&labels)?)?;
            }
        }
        let help = "From a call's arrival to its answer, with any time held and queued";
        let mut latencies = out.encode_descriptor("call_duration_seconds", help, None, MetricType::Histogram)?;
        for (target, traffic) in &self.0 {
            for (kind, histogram) in &traffic.latencies {
                histogram.encode(latencies.encode_family(&[("target", target.as_str()), ("kind", kind)])?)?;
            }
        }
        let help = "How long syncs and rollbacks waited for their turn";
        let mut waits = out.encode_descriptor("queue_wait_seconds", help, None, MetricType::Histogram)?;
        for (target, traffic) in &self.0 {
            traffic.queue_waits.encode(waits.encode_family(&[("target", target.as_str())])?)?;
        }
        let help = "Operations that the queue started and saw end";
        let mut results = out.encode_descriptor("sync_results", help, None, MetricType::Counter)?;
        for (target, traffic) in &self.0 {
            for (result, count) in &traffic.sync_results {
                let labels = [("target", target.as_str()), ("result", result)];
                ConstCounter::new(*count).encode(results.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
