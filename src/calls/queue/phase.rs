//! The phases of one turn. The transitions do no I/O and read no clock.

/// The three phases before an operation exists also leave to `Done`, when every caller has left or been refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnPhase {
    /// Waits for daemons on other machines. Leaves to `AwaitingIdle` with the Lease, or at once if none is used.
    AwaitingLease,
    /// Waits out an operation from outside. Leaves to `Sending`.
    AwaitingIdle,
    /// The request is on its way. Leaves to `Running` if it is accepted, and back to `AwaitingIdle` on "busy".
    Sending,
    /// Our operation runs. Leaves to `Reading` when it ends, is replaced or is removed; to `Unobserved` when the
    /// application cannot be read; and, in a drain, to `Done` once no caller waits for it.
    Running,
    /// Leaves back to `Running` when the application can be read again, and to `Done` when no caller waits for it.
    Unobserved,
    /// The callers read their result. Leaves to `Done` when they have, or at a limit.
    Reading,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnEvent {
    LeaseHeld,
    Idle,
    Busy,
    Accepted,
    Ended,
    LostSight,
    RegainedSight,
    /// The callers have left, been refused, or read their result.
    CallersDone,
}

impl TurnPhase {
    /// An event that cannot happen in a phase ends the turn, so that no mistake can hold a queue for ever.
    pub fn after(self, event: TurnEvent) -> Self {
        match (self, event) {
            (Self::AwaitingLease, TurnEvent::LeaseHeld) | (Self::Sending, TurnEvent::Busy) => Self::AwaitingIdle,
            (Self::AwaitingIdle, TurnEvent::Idle) => Self::Sending,
            (Self::Sending, TurnEvent::Accepted) | (Self::Unobserved, TurnEvent::RegainedSight) => Self::Running,
            (Self::Running, TurnEvent::LostSight) => Self::Unobserved,
            (Self::Running | Self::Unobserved, TurnEvent::Ended) => Self::Reading,
            _ => Self::Done,
        }
    }
}
