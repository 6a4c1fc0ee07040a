//! Resumes pod logs from each pod's last line, and drops the lines that come a second time.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::ResumeState;
use crate::{
    argo::{Doc, Key, Protocol},
    base::clock,
    calls::Call,
};

const SINCE_SECONDS: Key = Key(5, "sinceSeconds");
const SINCE_TIME: Key = Key(6, "sinceTime");
const TAIL_LINES: Key = Key(7, "tailLines");
const IS_LAST: Key = Key(3, "last");
const TIME: Key = Key(4, "timeStampStr");
const POD: Key = Key(5, "podName");
/// REST can only say "so many seconds ago", by the node's clock, which may differ from ours by this much.
const CLOCK_SKEW: u64 = 300;
/// A stream that stayed empty this long had no backlog to send.
const BACKLOG_WITHIN: Duration = Duration::from_secs(2);

struct Cursor {
    time: Timestamp,
    /// Lines can share a time: how many of those have been delivered, and how many the present stream has shown.
    delivered: u64,
    shown: u64,
    received: Instant,
}

pub struct Logs {
    cursors: HashMap<String, Cursor>,
    /// Where the present stream was asked to start.
    resumed_from: Option<Timestamp>,
    started: Instant,
    since_seconds: u64,
    has_tail: bool,
    is_finished: bool,
}

impl Logs {
    pub fn new(argument: &Doc) -> Self {
        Self {
            cursors: HashMap::new(),
            resumed_from: None,
            started: Instant::now(),
            since_seconds: argument.number(SINCE_SECONDS),
            has_tail: argument.number(TAIL_LINES) > 0,
            is_finished: false,
        }
    }
}

impl ResumeState for Logs {
    fn needed_fields(&self) -> Vec<String> {
        [IS_LAST, TIME, POD].map(|key| format!("result.{}", key.1)).into()
    }

    fn reopen(&mut self, request: &mut Call) {
        self.cursors.values_mut().for_each(|cursor| cursor.shown = 0);
        let Some(oldest) = self.cursors.values().min_by_key(|cursor| cursor.time) else {
            let elapsed = self.started.elapsed();
            let drops_tail = self.has_tail && elapsed > BACKLOG_WITHIN;
            if drops_tail {
                request.set_argument(TAIL_LINES, None);
            }
            if self.since_seconds > 0 || drops_tail {
                request.set_argument(SINCE_TIME, None);
                request.set_argument(SINCE_SECONDS, Some(self.since_seconds.saturating_add(elapsed.as_secs() + 1)));
            }
            return;
        };
        self.resumed_from = Some(oldest.time);
        for key in [SINCE_SECONDS, SINCE_TIME, TAIL_LINES] {
            request.set_argument(key, None);
        }
        if request.protocol == Protocol::Rest {
            let by_our_clock = u64::try_from(oldest.time.duration_until(clock::now()).as_secs()).unwrap_or(0);
            request
                .set_argument(SINCE_SECONDS, Some(by_our_clock.max(oldest.received.elapsed().as_secs()) + CLOCK_SKEW));
        } else if let Some(message) = request.body() {
            request.set_body(&message.with_time(SINCE_TIME, oldest.time.as_second()));
        }
    }

    fn filter(&mut self, entry: &Doc) -> Option<Vec<Doc>> {
        self.is_finished |= entry.flag(IS_LAST);
        // The closing entry and the server's own error lines belong to no pod.
        let pod = Some(entry.text(POD)).filter(|pod| !pod.is_empty() && !self.is_finished)?;
        let time: Timestamp = entry.text(TIME).parse().ok()?;
        if self.resumed_from.is_some_and(|from| time < from) {
            return Some(Vec::new());
        }
        let fresh = || Cursor { time, delivered: 0, shown: 0, received: Instant::now() };
        let cursor = self.cursors.entry(pod).or_insert_with(fresh);
        if time > cursor.time {
            *cursor = fresh();
        }
        let is_replaying = cursor.shown < cursor.delivered;
        if time == cursor.time {
            cursor.shown += 1;
            cursor.delivered = cursor.delivered.max(cursor.shown);
        }
        is_replaying.then(Vec::new)
    }

    /// Once there have been lines, the server closes with a `last` entry, unless it is itself going away (`PodLogs` in
    /// server/application/application.go).
    fn may_end(&self) -> bool {
        self.is_finished || self.cursors.is_empty()
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{argo::Encoding, base::body, calls::client_connection::CallOrigin};

    fn passes(logs: &mut Logs, pod: &str, second: u32) -> bool {
        let entry = serde_json::json!({ "podName": pod, "timeStampStr": format!("2026-01-01T00:00:{second:02}Z") });
        logs.filter(&Doc::new(Encoding::Json, entry.to_string())).is_none()
    }

    #[tokio::test]
    async fn each_line_passes_once_even_where_lines_share_a_time() {
        let (head, ()) =
            http::Request::get("/api/v1/applications/a/logs?follow=true&tailLines=5").body(()).unwrap().into_parts();
        let mut request = Call::receive(head, body::empty(), CallOrigin::default()).await.unwrap();
        let mut logs = Logs::new(&request.argument().unwrap());
        for (pod, second) in [("a", 2), ("b", 3), ("b", 4), ("b", 4)] {
            assert!(passes(&mut logs, pod, second));
        }
        logs.reopen(&mut request);
        assert!(request.parameter("tailLines").is_none() && request.parameter("sinceSeconds").is_some());
        let again = [("c", 1), ("a", 2), ("b", 3), ("b", 4), ("b", 4), ("b", 4), ("a", 5), ("c", 6)];
        assert_eq!(
            again.map(|(pod, second)| passes(&mut logs, pod, second)),
            [false, false, false, false, false, true, true, true]
        );
    }
}
