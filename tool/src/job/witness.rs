//! Tells a signal to our process group from one to us alone, which the kernel does not.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SigSet, Signal};

/// An idle process of our group, in which every signal stays pending. It ends with its input, and so with us.
pub struct Witness(Child);

impl Witness {
    pub fn new() -> Option<Witness> {
        let mut command = Command::new("/bin/cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: this is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(SigSet::all().thread_block()?)) };
        command.spawn().ok().map(Witness)
    }

    pub fn has_seen(&self, signal: Signal) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap_or_default();
        let pending = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
        pending.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
