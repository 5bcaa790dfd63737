//! Gives every run the same standard input.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::job::without_signals;

/// A pipe that has room takes this much without blocking.
const PIECE: usize = libc::PIPE_BUF;
/// A shorter wait for input does not show in a run's time.
const NOTICEABLE: Duration = Duration::from_millis(20);

pub enum Input {
    /// Nobody would see the job's prompts, and typing would count as its time.
    Terminal,
    File(File),
    Stream(Stream),
}

/// A pipe may never end, so it is read only as a run asks for more, and is kept for the runs that follow.
pub struct Stream {
    source: File,
    has_ended: bool,
    kept: Option<File>,
    kept_len: u64,
    /// For input that then came.
    waited: Duration,
}

impl Input {
    pub fn open() -> io::Result<Input> {
        let source = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(match source.metadata()? {
            _ if source.is_terminal() => Input::Terminal,
            metadata if metadata.is_file() => Input::File(source),
            _ => Input::Stream(Stream {
                source,
                has_ended: false,
                kept: None,
                kept_len: 0,
                waited: Duration::ZERO,
            }),
        })
    }

    /// Calls `run` with the input from its start.
    pub fn replay<T>(&mut self, run: impl FnOnce(Stdio) -> Result<T>) -> Result<T> {
        match self {
            Input::Terminal => run(Stdio::null()),
            Input::File(file) => run(file.rewind().and_then(|()| file.try_clone())?.into()),
            Input::Stream(stream) => thread::scope(|scope| {
                let ((reader, writer), (stopped, stop)) = (io::pipe()?, io::pipe()?);
                let feeder = without_signals(|| scope.spawn(move || stream.feed(writer, &stopped)))?;
                let outcome = run(reader.into());
                drop(stop);
                let fed = feeder.join().expect("the feeder does not panic");
                fed.context("cannot keep standard input for the next run").and(outcome)
            }),
        }
    }

    /// Whether the last run may have had to wait for its input.
    pub fn was_late(&self) -> bool {
        matches!(self, Input::Stream(stream) if stream.waited > NOTICEABLE)
    }
}

impl Stream {
    fn feed(&mut self, mut job: PipeWriter, stopped: &PipeReader) -> io::Result<()> {
        let (mut fed, mut piece) = (0, [0; PIECE]);
        self.waited = Duration::ZERO;
        while await_unless(job.as_fd(), PollFlags::POLLOUT, stopped)? {
            let len = match &self.kept {
                Some(kept) if fed < self.kept_len => kept.read_at(&mut piece, fed)?,
                _ => self.read_more(&mut piece, stopped)?,
            };
            // The job need not read it all.
            if len == 0 || job.write_all(&piece[..len]).is_err() {
                break;
            }
            fed += len as u64;
        }
        Ok(())
    }

    fn read_more(&mut self, piece: &mut [u8], stopped: &PipeReader) -> io::Result<usize> {
        let start = Instant::now();
        if self.has_ended || !await_unless(self.source.as_fd(), PollFlags::POLLIN, stopped)? {
            return Ok(0);
        }
        self.waited += start.elapsed();
        let len = match self.source.read(piece) {
            // nohup leaves an input that cannot be read.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) => 0,
            read => read?,
        };
        self.has_ended = len == 0;
        if len > 0 {
            let kept = self.kept.take().map_or_else(tempfile::tempfile, Ok)?;
            self.kept.insert(kept).write_all(&piece[..len])?;
            self.kept_len += len as u64;
        }
        Ok(len)
    }
}

/// Returns false once the run is over.
fn await_unless(fd: BorrowedFd<'_>, event: PollFlags, stopped: &PipeReader) -> io::Result<bool> {
    let mut fds = [PollFd::new(stopped.as_fd(), PollFlags::POLLIN), PollFd::new(fd, event)];
    poll(&mut fds, PollTimeout::NONE)?;
    Ok(fds[0].any() != Some(true))
}
