//! The thread that acknowledges and resends while the application computes. It makes no upcalls.
//!
//! It learns of the application from a timestamp and a flag, not by being woken. So while messages flow it
//! costs a send no system call, and while the application polls it does not run at all.

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::signals::{Signals, Sleeper};
use super::state::{State, clock};
use crate::protocol::time::{MILLISECOND, NEVER, Nanos};

/// How often the thread looks for sends that a computing application has left waiting.
const TICK: Nanos = MILLISECOND;
/// After this long without traffic the thread dozes, and the next message has to wake it.
const DOZE_AFTER: Nanos = 20 * MILLISECOND;

/// Starts the thread with every signal blocked, so that the application's handlers never run on it.
pub fn spawn<T: Send + 'static>(
    state: Arc<Mutex<State<T>>>,
    signals: Arc<Signals>,
    rails: Vec<Option<RawFd>>,
) -> io::Result<JoinHandle<()>> {
    let body = move || run(&state, &signals, Sleeper::new(&signals, &rails));
    // SAFETY: a signal set is plain data, and each call gets valid ones.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name("seqlane".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

fn run<T>(state: &Mutex<State<T>>, signals: &Signals, mut sleeper: Sleeper<'_>) {
    let mut active_at = 0;
    while !signals.must_stop() {
        let now = clock();
        let Some(mut state) = (now > signals.away_at()).then(|| state.try_lock().ok()).flatten() else {
            signals.set_dozing(false);
            sleeper.sleep_while_polled(signals.away_at().max(now + TICK));
            continue;
        };
        let has_read = state.poll(true) > 0;
        state.transmit();
        // Only the application's own activity keeps the tick going: packets wake the thread themselves.
        if signals.take_activity() {
            active_at = now;
        }
        let dozes = now > active_at + DOZE_AFTER;
        signals.set_dozing(dozes);
        let deadline =
            if has_read { 0 } else { state.next_deadline().min(if dozes { NEVER } else { now + TICK }) };
        drop(state);
        sleeper.sleep_on_rails(deadline);
    }
}
