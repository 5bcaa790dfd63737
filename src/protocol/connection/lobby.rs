//! Connections that have been accepted, and have yet to say whose they are. They are sent nothing.

use std::collections::VecDeque;

use crate::link::{Connector, NoDescriptor, Socket};
use crate::seal::{RecordOpener, RecordSealer};
use crate::time::{Duration, Instant, NEVER, millis, seconds};
use crate::wire;

/// A peer's Hello nearly always comes with its connection, so few need to wait. The oldest makes way.
const MOST_WAITING: usize = 16;
const PATIENCE: Duration = seconds(2);
const LONGEST_HELLO: usize = 2048;
/// So that a poll's work is bounded.
const ACCEPTS_IN_A_CALL: usize = 32;
/// How soon to accept again after descriptors have run out.
const SHORTAGE_PAUSE: Duration = millis(20);

/// How long the first record is, as far as its start shows.
type Needed = fn(&[u8]) -> Result<usize, wire::Error>;

pub struct Caller<S> {
    pub socket: S,
    pub rail: usize,
    pub hello: Vec<u8>,
    /// Once a sealed Hello has been opened.
    pub keys: Option<(RecordSealer, RecordOpener)>,
    came_at: Instant,
}

impl<S> Caller<S> {
    /// Reads no further than the first record. Returns whether that is whole, or `None` if it is none.
    fn read<M>(&mut self, needed: Needed) -> Option<bool>
    where
        S: Socket<M>,
    {
        loop {
            let (held, needed) = (self.hello.len(), needed(&self.hello).ok()?);
            if held == needed {
                return Some(true);
            }
            let mut bytes = [0; LONGEST_HELLO];
            match self.socket.read(None, bytes.get_mut(held..needed)?).ok()? {
                0 => return Some(false),
                len => self.hello.extend_from_slice(&bytes[held..held + len]),
            }
        }
    }
}

pub struct Lobby<S> {
    waiting: VecDeque<Caller<S>>,
    resumes_at: Instant,
}

impl<S> Default for Lobby<S> {
    fn default() -> Self {
        Lobby { waiting: VecDeque::new(), resumes_at: NEVER }
    }
}

impl<S> Lobby<S> {
    /// When `serve` has work although nothing has come.
    #[inline]
    pub fn due_at(&self) -> Instant {
        self.resumes_at.min(self.waiting.front().map_or(NEVER, |caller| caller.came_at + PATIENCE))
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn lacks_descriptors(&self) -> bool {
        self.resumes_at != NEVER
    }

    /// Returns those whose first record has come. `turned_away` is given the rail of each that is closed.
    pub fn serve<M>(
        &mut self,
        connector: &mut impl Connector<M, Socket = S>,
        needed: Needed,
        now: Instant,
        mut turned_away: impl FnMut(usize),
    ) -> Vec<Caller<S>>
    where
        S: Socket<M>,
    {
        let (mut greeted, mut earlier, mut accepts) = (Vec::new(), std::mem::take(self).waiting, 0);
        loop {
            let mut caller = match earlier.pop_front() {
                Some(caller) => caller,
                None if accepts == ACCEPTS_IN_A_CALL => break,
                None => match connector.accept() {
                    Ok(Some((socket, rail))) => {
                        accepts += 1;
                        Caller { socket, rail, hello: Vec::new(), keys: None, came_at: now }
                    }
                    Ok(None) => break,
                    Err(NoDescriptor) => {
                        self.resumes_at = now + SHORTAGE_PAUSE;
                        break;
                    }
                },
            };
            match caller.read(needed) {
                Some(true) => greeted.push(caller),
                Some(false) if now < caller.came_at + PATIENCE => self.waiting.push_back(caller),
                _ => turned_away(caller.rail),
            }
            let excess = self.waiting.len().saturating_sub(MOST_WAITING);
            self.waiting.drain(..excess).for_each(|oldest| turned_away(oldest.rail));
        }
        greeted
    }
}
