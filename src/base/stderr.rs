//! Writes to stderr from a thread of its own, so that a pipe that nobody reads cannot stop the daemon.
//!
//! `tracing-appender` does much the same, but reports a flush that timed out by printing, which blocks on that pipe.

use std::{
    io::Write,
    sync::{Condvar, LazyLock, Mutex, PoisonError},
    time::Duration,
};

use super::lock;

/// Past this many waiting bytes, lines are dropped and counted.
const BACKLOG_LIMIT: usize = 1 << 20;
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

struct Backlog {
    bytes: Vec<u8>,
    dropped_lines: u64,
    is_writing: bool,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog { bytes: Vec::new(), dropped_lines: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();
static HAS_THREAD: LazyLock<bool> = LazyLock::new(|| std::thread::Builder::new().spawn(write_backlog).is_ok());

pub fn write(line: &[u8]) {
    if !*HAS_THREAD {
        // A process that may start no more threads still has to say why it fails.
        return drop(std::io::stderr().write_all(line));
    }
    let mut backlog = lock(&BACKLOG);
    if backlog.bytes.len() + line.len() > BACKLOG_LIMIT {
        backlog.dropped_lines += 1;
    } else {
        backlog.bytes.extend_from_slice(line);
    }
    CHANGED.notify_all();
}

/// Gives what is still waiting a second to be written. For the end of the process.
pub fn flush() {
    let is_busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.bytes.is_empty();
    drop(CHANGED.wait_timeout_while(lock(&BACKLOG), FLUSH_DEADLINE, is_busy));
}

fn write_backlog() {
    loop {
        let waited = CHANGED.wait_while(lock(&BACKLOG), |backlog| backlog.bytes.is_empty());
        let mut backlog = waited.unwrap_or_else(PoisonError::into_inner);
        let (bytes, dropped) = (std::mem::take(&mut backlog.bytes), std::mem::take(&mut backlog.dropped_lines));
        backlog.is_writing = true;
        drop(backlog);
        // A pipe keeps a short write whole, so no line is split by another program's output.
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let _ = std::io::stderr().write_all(line);
        }
        if dropped > 0 {
            tracing::warn!("{dropped} log lines were dropped, because stderr was not being read");
        }
        lock(&BACKLOG).is_writing = false;
        CHANGED.notify_all();
    }
}
