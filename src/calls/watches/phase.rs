//! The phases of a resumed stream. The transitions do no I/O and read no clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::{clock, limits};

/// A snapshot has no end marker, so a stream that has been quiet this long is taken to have sent its own.
const QUIET: Duration = Duration::from_millis(250);
/// A busy server is given this much longer to begin one, before it is given a List to answer as well.
const SLOW_SNAPSHOT: Duration = limits::POLL;
const CATCH_UP_AT_LATEST: Duration = limits::PING;
/// Failures in a row on a healthy connection, after which the failure is the answer.
const FAILURE_LIMIT: u32 = 6;
/// The same for a gateway's failures, which one dead replica among several causes at random.
const GATEWAY_FAILURE_LIMIT: u32 = 30;
/// Reads for one upstream stream. A replica that still lags after these is not catching up.
const READ_LIMIT: u32 = 18;

/// Every phase with an upstream stream also leaves when that breaks: to `Connecting` if its connection went too,
/// otherwise to `BackingOff`, or to `GivenUp` at the sixth time in a row or if its reads were given up. It leaves to
/// `Connecting` when a part is done or its time is up. A real end of the stream needs no phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StreamPhase {
    /// Waits for a connection, and for the pacer. Leaves to `Silent` by opening an upstream stream.
    #[default]
    Connecting,
    /// No message has come yet. Leaves to `Snapshot` on the first, and to `CatchingUp` by starting a read.
    Silent { read_at: Option<Instant> },
    /// Messages are coming. Once they pause, leaves to `CatchingUp`, or to `Live` if no read is needed.
    Snapshot { read_at: Instant, latest: Instant },
    /// A read of what the stream cannot tell is under way. Its answer leads back to the phase that the stream is in
    /// by then, or to `GivenUp` if a resumed stream's reads keep failing.
    CatchingUp(FirstMessage),
    /// Passes messages on. Leaves to `CatchingUp` while a read is still needed.
    Live { read_at: Option<Instant> },
    /// Leaves to `Connecting` after the pause, or as soon as the connection is retired.
    BackingOff(Duration),
    /// The client gets an error.
    GivenUp,
}

/// When the upstream stream's first message came, as seen from a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstMessage {
    NotYet,
    DuringRead(Instant),
    Before,
}

#[derive(Clone, Copy, Debug)]
pub enum StreamInput {
    Opened {
        round_trip: Duration,
        awaits_snapshot: bool,
        reads_at_once: bool,
    },
    Message,
    /// It is time for a read, and one is needed or not.
    ReadDue {
        is_needed: bool,
    },
    ReadAnswered {
        is_ok: bool,
    },
    /// A gateway has failed the read, which says little about the next.
    ReadInterrupted,
    /// The read failed on our own side, and would fail again.
    ReadImpossible,
    /// The upstream stream was only a part of resuming, and is complete.
    PartDone,
    Broken {
        is_connection_lost: bool,
    },
    /// A gateway has failed it, or cut it off.
    Interrupted,
    /// The upstream stream has met a time limit, and its reads are done. It was fruitless if news was due and none came.
    Expired {
        is_fruitless: bool,
    },
    /// The reads so far may have reached a replica that is behind.
    Doubted,
    PauseOver,
}

#[derive(Default)]
pub struct StreamMachine {
    pub phase: StreamPhase,
    /// An upstream stream has broken, so the client may have missed something.
    pub is_resumed: bool,
    /// Reads have been given up, so the stream could not learn what it missed in a gap.
    pub is_blind: bool,
    pub has_read_failed: bool,
    failures: u32,
    interruptions: u32,
    reads: u32,
    opened: Option<Instant>,
    quiet: Duration,
}

impl StreamMachine {
    pub fn read_at(&self) -> Option<Instant> {
        match self.phase {
            StreamPhase::Silent { read_at } | StreamPhase::Live { read_at } => read_at,
            StreamPhase::Snapshot { read_at, .. } => Some(read_at),
            _ => None,
        }
    }

    /// Whether no read is under way or due, and another could be made.
    pub fn is_caught_up(&self) -> bool {
        !self.is_blind
            && matches!(self.phase, StreamPhase::Silent { read_at: None } | StreamPhase::Live { read_at: None })
    }

    /// Whether the present upstream stream has delivered no message.
    pub fn is_silent(&self) -> bool {
        matches!(self.phase, StreamPhase::Silent { .. } | StreamPhase::CatchingUp(FirstMessage::NotYet))
    }

    pub fn on(&mut self, input: StreamInput, now: Instant) {
        use StreamInput::{Broken, Expired, Interrupted, ReadAnswered};
        use StreamPhase::{BackingOff, CatchingUp, Connecting, GivenUp, Live, Silent, Snapshot};
        let snapshot = |began: Instant, quiet| {
            let latest = began + CATCH_UP_AT_LATEST;
            Snapshot { read_at: latest.min(now + quiet), latest }
        };
        self.has_read_failed = match input {
            ReadAnswered { is_ok } => !is_ok,
            StreamInput::ReadInterrupted => true,
            _ => self.has_read_failed,
        };
        // An upstream stream that was stable clears the count of failures.
        let was_stable = self.opened.is_some_and(|opened| now - opened > limits::ANSWER);
        self.phase = match (self.phase, input) {
            (GivenUp, _) => GivenUp,
            (Connecting, StreamInput::Opened { round_trip, awaits_snapshot, reads_at_once }) => {
                self.opened = Some(now);
                self.reads = 0;
                self.quiet = QUIET + round_trip * 2;
                let wait = self.quiet + if awaits_snapshot { SLOW_SNAPSHOT } else { Duration::ZERO };
                Silent { read_at: Some(if reads_at_once { now } else { now + wait }) }
            }
            (Silent { .. }, StreamInput::Message) => snapshot(now, self.quiet),
            (Snapshot { latest, .. }, StreamInput::Message) => {
                Snapshot { read_at: latest.min(now + self.quiet), latest }
            }
            (CatchingUp(FirstMessage::NotYet), StreamInput::Message) => CatchingUp(FirstMessage::DuringRead(now)),

            // Before any fault a read is only a precaution, and no reason to end a sound stream.
            (_, StreamInput::ReadDue { is_needed: true }) if self.reads >= READ_LIMIT && self.is_resumed => GivenUp,
            (_, StreamInput::ReadDue { is_needed: true }) if self.reads < READ_LIMIT && !self.is_blind => {
                self.reads += 1;
                CatchingUp(if self.is_silent() { FirstMessage::NotYet } else { FirstMessage::Before })
            }
            (_, StreamInput::ReadImpossible) if self.is_resumed => GivenUp,
            (_, StreamInput::ReadDue { .. } | StreamInput::ReadImpossible) => {
                self.is_blind = !matches!(input, StreamInput::ReadDue { is_needed: false });
                if self.is_silent() { Silent { read_at: None } } else { Live { read_at: None } }
            }

            (_, ReadAnswered { is_ok: false }) if self.is_resumed && self.reads >= FAILURE_LIMIT => GivenUp,
            (CatchingUp(first), ReadAnswered { .. } | StreamInput::ReadInterrupted) => {
                let read_at = Some(now + clock::backoff(self.reads + 4, CATCH_UP_AT_LATEST));
                match first {
                    FirstMessage::NotYet => Silent { read_at },
                    FirstMessage::DuringRead(began) => snapshot(began, self.quiet),
                    FirstMessage::Before => Live { read_at },
                }
            }

            (Silent { read_at: None }, StreamInput::Doubted) => {
                self.reads = 0;
                Silent { read_at: Some(now) }
            }
            (Live { read_at: None }, StreamInput::Doubted) => {
                self.reads = 0;
                Live { read_at: Some(now) }
            }

            (_, Broken { .. } | Interrupted | Expired { .. }) if self.is_blind => GivenUp,
            (_, Broken { is_connection_lost }) => {
                self.interruptions = if is_connection_lost { 0 } else { self.interruptions };
                self.failures = if is_connection_lost || was_stable { 0 } else { self.failures + 1 };
                self.resume(self.failures, FAILURE_LIMIT)
            }
            (_, Interrupted) => {
                self.interruptions = if was_stable { 0 } else { self.interruptions + 1 };
                self.resume(self.interruptions, GATEWAY_FAILURE_LIMIT)
            }
            (_, Expired { is_fruitless }) => {
                self.failures = if is_fruitless { self.failures + 1 } else { 0 };
                self.interruptions = 0;
                self.resume(self.failures, FAILURE_LIMIT)
            }
            (BackingOff(_), StreamInput::PauseOver) | (_, StreamInput::PartDone) => Connecting,
            (phase, _) => phase,
        };
    }

    fn resume(&mut self, failures: u32, limit: u32) -> StreamPhase {
        self.is_resumed = true;
        match failures {
            0 => StreamPhase::Connecting,
            _ if failures >= limit => StreamPhase::GivenUp,
            _ => StreamPhase::BackingOff(clock::backoff(failures + 1, limits::GRACE)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{StreamInput::*, *};

    const OPENED: StreamInput = Opened { round_trip: Duration::ZERO, awaits_snapshot: true, reads_at_once: false };

    fn after(inputs: &[StreamInput]) -> StreamPhase {
        let (mut machine, now) = (StreamMachine::default(), Instant::now());
        for input in inputs {
            machine.on(*input, now);
        }
        machine.phase
    }

    #[test]
    fn a_first_message_during_a_read_is_followed_by_another_read() {
        let phase = after(&[OPENED, ReadDue { is_needed: true }, Message, ReadAnswered { is_ok: true }]);
        assert!(matches!(phase, StreamPhase::Snapshot { .. }), "{phase:?}");
    }

    #[test]
    fn only_failures_on_a_healthy_connection_count_toward_giving_up() {
        let rounds = |is_connection_lost| [OPENED, Broken { is_connection_lost }, PauseOver].repeat(6);
        assert_eq!(after(&rounds(true)), StreamPhase::Connecting);
        assert_eq!(after(&rounds(false)[..15]), StreamPhase::Connecting);
        assert_eq!(after(&rounds(false)), StreamPhase::GivenUp);
    }

    #[test]
    fn time_limits_are_outlived_for_ever_unless_the_stream_never_gets_anywhere() {
        let round = |is_ok: bool| [OPENED, Expired { is_fruitless: !is_ok }, PauseOver];
        assert_eq!(after(&round(true).repeat(100)), StreamPhase::Connecting);
        assert_eq!(after(&round(false).repeat(6)), StreamPhase::GivenUp);
        assert_eq!(after(&[OPENED, Interrupted, PauseOver].repeat(29)), StreamPhase::Connecting);
        assert_eq!(after(&[OPENED, Interrupted, PauseOver].repeat(30)), StreamPhase::GivenUp);
    }

    #[test]
    fn a_stream_that_never_catches_up_is_given_up_only_if_it_had_a_gap() {
        let reads = [ReadDue { is_needed: true }, ReadAnswered { is_ok: true }].repeat(19);
        let gap = [OPENED, Broken { is_connection_lost: true }];
        assert_eq!(after(&[&[OPENED, Message], &reads[..]].concat()), StreamPhase::Live { read_at: None });
        assert_eq!(after(&[&gap[..], &[OPENED, Message], &reads[..]].concat()), StreamPhase::GivenUp);
    }

    #[test]
    fn after_an_impossible_read_no_other_is_made_and_a_gap_is_an_error() {
        let failed = [OPENED, ReadDue { is_needed: true }, ReadImpossible];
        let gap = [Broken { is_connection_lost: true }];
        assert_eq!(
            after(&[&failed[..], &[Message, ReadDue { is_needed: true }]].concat()),
            StreamPhase::Live { read_at: None }
        );
        assert_eq!(after(&[&failed[..], &gap].concat()), StreamPhase::GivenUp);
        assert_eq!(after(&[&[OPENED], &gap[..], &failed].concat()), StreamPhase::GivenUp);
    }
}
