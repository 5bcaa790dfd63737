//! The library's own threads.

use std::io;
use std::thread::JoinHandle;

use nix::sys::signal::{SigSet, SigmaskHow};

/// Every signal is blocked in the new thread, so that the application's handlers never run on it.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let handle = std::thread::Builder::new().name(name.into()).spawn(body);
    mask.thread_set_mask()?;
    handle
}
