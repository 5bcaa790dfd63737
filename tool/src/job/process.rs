//! Runs a job, passes signals on to it, and hands over what it writes to a pipe.

use std::io::{self, IsTerminal, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGCHLD];
const TICK_MS: u16 = 100;
/// A process that the job has left behind may write for ever.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
/// How long output that nobody reads may hold up an ending that was asked for.
const LONGEST_STALL_MS: u16 = 2000;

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
    let watched: SigSet = ENDING.into_iter().chain(OTHERS).filter(|&it| !is_ignored(it)).collect();
    let before = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // Launchers take a second signal to mean "quit without cleaning up", so each must arrive once. A job that
    // reads the terminal has to share our group. Any other gets its own, and its signals only through us.
    let has_own_group = !io::stdin().is_terminal();
    if has_own_group {
        command.process_group(0);
    }
    // SAFETY: both calls are bare system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(set_pdeathsig(Signal::SIGTERM).and(before.thread_set_mask())?)) };
    let ((job_ended, job_runs), (relay_ended, relay_runs)) = (io::pipe()?, io::pipe()?);
    let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    // It holds the pipe's other end.
    drop(command);

    // `hear` may block, so the signals have a thread of their own.
    let watcher = thread::spawn(move || {
        let mut ending = wait(child, &signals, has_own_group)?;
        drop(job_runs);
        while ready([relay_ended.as_fd()], LONGEST_STALL_MS)? == [false] {
            while let Some(info) = signals.read_signal()? {
                ending.was_interrupted |= ENDING.contains(&Signal::try_from(info.ssi_signo as i32)?);
            }
            if ending.was_interrupted {
                process::exit(ending.code().max(1).into());
            }
        }
        Ok(ending)
    });
    relay(pipe, &job_ended, &mut hear)?;
    drop(relay_runs);
    let ending = watcher.join().expect("the watcher does not panic");
    before.thread_set_mask()?;
    ending
}

/// As under nohup. Once blocked, such a signal would be queued all the same.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal as i32, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Passes signals on until the job ends.
fn wait(mut child: Child, signals: &SignalFd, has_own_group: bool) -> Result<Ending> {
    let (pid, mut was_interrupted) = (Pid::from_raw(child.id() as i32), false);
    loop {
        ready([signals.as_fd()], TICK_MS)?;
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
            return Ok(Ending { status, was_interrupted });
        }
    }
}

/// Once the job has ended it takes what is left, without waiting for the pipe's end: a daemon may hold it open.
fn relay(mut pipe: PipeReader, job_ended: &PipeReader, hear: &mut impl FnMut(&[u8])) -> Result<()> {
    let (mut buffer, mut deadline) = ([0; 64 << 10], None);
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        // In this order, what the job wrote last is seen with its end.
        let [has_ended, has_output] = ready([job_ended.as_fd(), pipe.as_fd()], TICK_MS)?;
        let len = if has_output { pipe.read(&mut buffer)? } else { 0 };
        if len == 0 && (has_ended || has_output) {
            break;
        }
        hear(&buffer[..len]);
        if has_ended {
            // The first read empties the pipe of what the job itself wrote, however long `hear` takes over it.
            deadline.get_or_insert_with(|| Instant::now() + LONGEST_DRAIN);
        }
    }
    // The job may close the pipe early.
    while ready([job_ended.as_fd()], TICK_MS)? == [false] {
        hear(&[]);
    }
    Ok(())
}

/// Waits until one of `fds` can be read, or has been closed.
fn ready<const N: usize>(fds: [BorrowedFd<'_>; N], milliseconds: u16) -> Result<[bool; N]> {
    let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    poll(&mut fds, milliseconds)?;
    Ok(fds.map(|fd| fd.any() == Some(true)))
}
