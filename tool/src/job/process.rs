//! Runs a job, passes signals on to it, and hands over what it writes to a pipe.

use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGCHLD];
const TICK_MS: u8 = 100;
/// A process that the job has left behind may write for ever.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

pub struct Ending {
    pub status: ExitStatus,
    /// Somebody asked for it.
    pub was_interrupted: bool,
}

impl Ending {
    /// As a shell gives it.
    pub fn code(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
}

/// `hear` gets each piece that comes through `pipe`, and an empty one after each quiet tenth of a second.
/// The caller has no other thread, which would take the signals.
pub fn supervise(mut command: Command, pipe: PipeReader, mut hear: impl FnMut(&[u8])) -> Result<Ending> {
    let watched: SigSet = ENDING.into_iter().chain(OTHERS).collect();
    let before = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // Launchers take a second signal to mean "quit without cleaning up", so each must arrive once. A job that
    // may read the terminal has to share our group. Any other gets its own, and its signals only through us.
    let has_own_group = File::open("/dev/tty").is_err();
    if has_own_group {
        command.process_group(0);
    }
    // SAFETY: both calls are bare system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(set_pdeathsig(Signal::SIGTERM).and(before.thread_set_mask())?)) };
    let mut child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    // It holds the pipe's other end.
    drop(command);

    let (pid, mut pipe, mut was_interrupted) = (Pid::from_raw(child.id() as i32), Some(pipe), false);
    let status = loop {
        if !read_some(&mut pipe, Some(&signals), TICK_MS, &mut hear)? {
            hear(&[]);
        }
        while let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            was_interrupted |= ENDING.contains(&signal);
            let is_from_keyboard = info.ssi_code == libc::SI_KERNEL && signal != Signal::SIGHUP;
            // The job may have ended meanwhile.
            let _ = match signal {
                Signal::SIGCHLD => Ok(()),
                _ if has_own_group && ENDING.contains(&signal) => killpg(pid, signal),
                _ if is_from_keyboard => Ok(()),
                _ => kill(pid, signal),
            };
        }
        if let Some(status) = child.try_wait()? {
            break status;
        }
    };
    drain(&mut pipe, &mut hear)?;
    before.thread_set_mask()?;
    Ok(Ending { status, was_interrupted })
}

/// Takes what is left, without waiting for the pipe's end: a daemon may hold it open.
fn drain(pipe: &mut Option<PipeReader>, hear: &mut impl FnMut(&[u8])) -> Result<()> {
    let mut deadline = None;
    while read_some(pipe, None, 0, hear)? {
        // The first read empties the pipe of what the job itself wrote, however long `hear` takes over it.
        if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + LONGEST_DRAIN) {
            break;
        }
    }
    Ok(())
}

/// Waits for the pipe or a signal. Returns whether it read anything.
fn read_some(
    pipe: &mut Option<PipeReader>,
    signals: Option<&SignalFd>,
    milliseconds: u8,
    hear: &mut impl FnMut(&[u8]),
) -> Result<bool> {
    let watched = pipe.iter().map(AsFd::as_fd).chain(signals.map(AsFd::as_fd));
    let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut watched, milliseconds)?;
    let is_ready = watched.first().and_then(PollFd::any) == Some(true);
    let Some(reader) = pipe.as_mut().filter(|_| is_ready) else { return Ok(false) };
    let mut buffer = [0; 64 << 10];
    match reader.read(&mut buffer)? {
        0 => *pipe = None,
        len => hear(&buffer[..len]),
    }
    Ok(pipe.is_some())
}
