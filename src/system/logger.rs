//! Prints the library's log to standard error, unless the program has a logger of its own.
//!
//! Warnings arise under the engine's lock, and a write to standard error can block for ever. So a thread that lives
//! only while there are lines does the writing, and the ACKs go on.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::{Condvar, Mutex};

use super::thread::spawn_without_signals;

/// A caller waits this long for its line, in case the process is about to abort. It is counted from when the
/// writer began, so one that is stuck delays nobody again.
const PATIENCE: Duration = Duration::from_millis(100);
const PATIENCE_AT_CLOSE: Duration = Duration::from_secs(2);
/// Later lines are dropped while so many wait.
const MOST_LINES: usize = 1000;

struct Backlog {
    lines: VecDeque<String>,
    writing_since: Option<Instant>,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog { lines: VecDeque::new(), writing_since: None });
static WRITTEN: Condvar = Condvar::new();

fn write_backlog() {
    let mut backlog = BACKLOG.lock();
    while let Some(line) = backlog.lines.pop_front() {
        parking_lot::MutexGuard::unlocked(&mut backlog, || print_line(line));
    }
    backlog.writing_since = None;
    WRITTEN.notify_all();
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let mut backlog = BACKLOG.lock();
        if backlog.lines.len() < MOST_LINES {
            backlog.lines.push_back(record.args().to_string());
        }
        if backlog.writing_since.is_none() && spawn_without_signals("seqlane-log", write_backlog).is_ok() {
            backlog.writing_since = Some(Instant::now());
        }
        let Some(deadline) = backlog.writing_since.map(|since| since + PATIENCE) else {
            // A process that may start no thread should still be told.
            drop(backlog);
            return write_backlog();
        };
        WRITTEN.wait_until(&mut backlog, deadline);
    }

    fn flush(&self) {
        WRITTEN.wait_while_for(&mut BACKLOG.lock(), |it| it.writing_since.is_some(), PATIENCE_AT_CLOSE);
    }
}

/// One write, so that the lines of ranks that share a terminal do not mix. It may block.
pub fn print_line(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("seqlane: {line}\n").as_bytes());
}

pub fn install(level: LevelFilter) {
    static IS_OURS: OnceLock<bool> = OnceLock::new();
    if *IS_OURS.get_or_init(|| log::set_logger(&Stderr).is_ok()) {
        log::set_max_level(level);
    }
}
