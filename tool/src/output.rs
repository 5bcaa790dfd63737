//! Reports go to standard output, as text or as one JSON object. All else goes to standard error.

use std::cell::{Cell, OnceCell};
use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

pub struct Output {
    is_json: bool,
    has_printed_json: Cell<bool>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Output { is_json, has_printed_json: Cell::new(false) }
    }

    pub fn is_json(&self) -> bool {
        self.is_json
    }

    pub fn text(&self, text: impl Display) -> Result<()> {
        if self.is_json { Ok(()) } else { print(text) }
    }

    pub fn json(&self, report: &impl Serialize) -> Result<()> {
        if !self.is_json || self.has_printed_json.replace(true) {
            return Ok(());
        }
        print(serde_json::to_string_pretty(report)? + "\n")
    }

    pub fn report(&self, report: &(impl Display + Serialize)) -> Result<()> {
        self.text(report)?;
        self.json(report)
    }

    pub fn fail(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        note(&message);
        // Standard output may be the very thing that failed.
        let _ = self.json(&serde_json::json!({ "error": message }));
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

pub fn note(text: impl Display) {
    let _ = write_stderr(format!("seqlane: {}\n", printable(&text.to_string())).as_bytes());
}

/// Waits for room, as a process that shares the stream may have made it non-blocking. Its reader may go.
fn write_stderr(mut bytes: &[u8]) -> io::Result<()> {
    let mut stderr = io::stderr().lock();
    while !bytes.is_empty() {
        match stderr.write(bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?;
            }
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Text from a peer or a file must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "?")
}

/// `word` as it must be typed in a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Such as "1 host" or "2 hosts".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Indented rows, with their cells in columns.
pub struct Table<const COLUMNS: usize>(Vec<[String; COLUMNS]>);

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(titles: [&str; COLUMNS]) -> Self {
        Table(vec![titles.map(String::from)])
    }

    pub fn push(&mut self, row: [String; COLUMNS]) {
        self.0.push(row.map(|cell| printable(&cell)));
    }
}

impl<const COLUMNS: usize> Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
            self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        self.0.iter().try_for_each(|row| {
            let line: String =
                row.iter().zip(widths).map(|(cell, width)| format!("  {cell:<width$}")).collect();
            writeln!(f, "{}", line.trim_end())
        })
    }
}

/// A bar that appears on a terminal once a run turns out to be long, and vanishes when dropped.
pub struct Progress {
    title: String,
    appears_at: Instant,
    bar: OnceCell<ProgressBar>,
}

impl Progress {
    const STEPS: u64 = 1000;

    pub fn new(title: impl Display) -> Self {
        let appears_at = Instant::now() + Duration::from_millis(500);
        Progress { title: title.to_string(), appears_at, bar: OnceCell::new() }
    }

    /// Waits for `threads`. `fraction` turns the share of them that has finished into the bar's.
    pub fn follow<T>(&self, threads: &[ScopedJoinHandle<'_, T>], fraction: impl Fn(f64) -> f64) {
        let finished = || threads.iter().filter(|thread| thread.is_finished()).count();
        while finished() < threads.len() {
            self.show(fraction(finished() as f64 / threads.len() as f64));
            thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn show(&self, fraction: f64) {
        let new_bar = || {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}");
            ProgressBar::new(Self::STEPS)
                .with_style(style.expect("the template is valid"))
                .with_message(self.title.clone())
                .with_finish(ProgressFinish::AndClear)
        };
        if Instant::now() >= self.appears_at {
            self.bar.get_or_init(new_bar).set_position((fraction * Self::STEPS as f64) as u64);
        }
    }
}
