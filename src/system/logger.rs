//! Prints the library's log to standard error, unless the program has a logger of its own.

use std::io::Write;
use std::sync::OnceLock;

use log::{LevelFilter, Log, Metadata, Record};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        print_line(record.args());
    }

    fn flush(&self) {}
}

/// One write, so that the lines of ranks that share a terminal do not mix.
pub fn print_line(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("seqlane: {line}\n").as_bytes());
}

pub fn install(level: LevelFilter) {
    static IS_OURS: OnceLock<bool> = OnceLock::new();
    if *IS_OURS.get_or_init(|| log::set_logger(&Stderr).is_ok()) {
        log::set_max_level(level);
    }
}
