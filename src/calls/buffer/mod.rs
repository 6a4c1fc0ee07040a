//! Where bytes wait, and how many of them may.

mod sender;
mod spool;
mod upload;

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

pub use self::{
    sender::{BodySender, body_channel},
    spool::Spool,
    upload::Upload,
};
use crate::base::clock;

/// How long a client may send or read nothing in the middle of a body.
fn stall_limit() -> Duration {
    clock::scaled(Duration::from_secs(300))
}

/// A number of bytes that the whole process shares.
struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// A part of a [`Budget`], returned when dropped.
struct Share {
    budget: &'static Budget,
    bytes: usize,
}

impl Budget {
    const fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    fn share(&'static self) -> Share {
        Share { budget: self, bytes: 0 }
    }
}

impl Share {
    /// Grows by `bytes` if the budget allows, or if the share stays within `guaranteed`.
    fn grow(&mut self, bytes: usize, guaranteed: usize) -> bool {
        let fits = self.bytes + bytes <= guaranteed || self.budget.used.load(Relaxed) + bytes <= self.budget.limit;
        if fits {
            self.budget.used.fetch_add(bytes, Relaxed);
            self.bytes += bytes;
        }
        fits
    }

    fn shrink(&mut self, bytes: usize) {
        self.budget.used.fetch_sub(bytes, Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
