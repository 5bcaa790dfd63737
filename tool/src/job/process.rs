//! Runs a job, passes signals on to it, and hands over what it writes to a pipe.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::witness::Witness;

const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGCHLD];
const TICK_MS: u16 = 100;
/// `timeout` signals us, and then our group.
const ECHO: Duration = Duration::from_millis(50);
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

/// For starting a thread, which would otherwise take the signals that are meant for the job.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> Result<T> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = spawn();
    before.thread_set_mask()?;
    Ok(thread)
}

/// `hear` gets each piece that comes through `pipe`, and an empty one after each quiet tenth of a second.
/// The caller's other threads were started [`without_signals`].
pub fn supervise(
    mut command: Command,
    pipe: Option<PipeReader>,
    mut hear: impl FnMut(&[u8]),
) -> Result<Ending> {
    let watched: SigSet = ENDING.into_iter().chain(OTHERS).filter(|&it| !is_ignored(it)).collect();
    let before = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // The job shares our group, so that a terminal or a supervisor reaches all of it. Launchers take a second signal to
    // mean "quit without cleaning up", so only those to us alone are passed on.
    let witness = Witness::new();
    // SAFETY: both calls are bare system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(set_pdeathsig(Signal::SIGTERM).and(before.thread_set_mask())?)) };
    let ((job_ended, job_runs), (relay_ended, relay_runs)) = (io::pipe()?, io::pipe()?);
    let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    // It holds the pipe's other end.
    drop(command);

    // `hear` may block, so the signals have a thread of their own.
    let watcher = thread::spawn(move || {
        let mut ending = wait(child, &signals, witness)?;
        drop(job_runs);
        while ready([relay_ended.as_fd()], LONGEST_STALL_MS)? == [false] {
            ending.was_interrupted |= take(&signals)?.iter().any(|signal| ENDING.contains(&signal));
            if ending.was_interrupted {
                process::exit(ending.code().max(1).into());
            }
        }
        Ok(ending)
    });
    pipe.map_or(Ok(()), |pipe| relay(pipe, &job_ended, &mut hear))?;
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
fn wait(mut child: Child, signals: &SignalFd, mut witness: Option<Witness>) -> Result<Ending> {
    let (pid, mut was_interrupted) = (Pid::from_raw(child.id() as i32), false);
    loop {
        ready([signals.as_fd()], TICK_MS)?;
        let mut arrived = take(signals)?;
        if witness.is_some() && arrived.iter().next().is_some() {
            thread::sleep(ECHO);
            arrived.extend(&take(signals)?);
        }
        let mut is_witness_spent = false;
        for signal in &arrived {
            was_interrupted |= ENDING.contains(&signal);
            if witness.as_ref().is_some_and(|witness| witness.has_seen(signal)) {
                is_witness_spent = true;
                continue;
            }
            // The job may have ended meanwhile.
            let _ = kill(pid, signal);
        }
        if is_witness_spent {
            witness = Witness::new();
        }
        if let Some(status) = child.try_wait()? {
            return Ok(Ending { status, was_interrupted });
        }
    }
}

/// The signals that have arrived. SIGCHLD only wakes us.
fn take(signals: &SignalFd) -> Result<SigSet> {
    let mut arrived = SigSet::empty();
    while let Some(info) = signals.read_signal()? {
        arrived.add(Signal::try_from(info.ssi_signo as i32)?);
    }
    arrived.remove(Signal::SIGCHLD);
    Ok(arrived)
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
