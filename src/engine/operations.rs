//! Sends and one-sided operations, and the rule for which leave at once and which wait for company.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::state::{Application, State, clock};
use super::{Engine, Error, Span};
use crate::protocol::time::{MICROSECOND, MILLISECOND, Nanos};
use crate::protocol::{Access, BATCH_BYTES, Backlog, Failure, Memory, Peer, Target, Transport};
use crate::wire::Atomic;

/// A send this soon after another to the same peer, with no poll between, is part of a burst.
const BURST_GAP: Nanos = 10 * MICROSECOND;
/// Sends without a completion are refused while this much is unacknowledged, which bounds their copies.
const MOST_UNACKNOWLEDGED: u64 = 8 << 20;
/// How often a deregistration looks at the gets that it waits for, and how long they may stand still.
const RECALL_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_STALL: Nanos = 250 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Leave at once if alone. In a burst, or in an upcall, wait for company.
    Normal,
    /// More is coming: wait for it.
    More,
    /// Be complete on return, or fail with [`Error::Again`] and send nothing.
    AtOnce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// The token was dropped.
    Complete,
    /// An upcall will bring the token back.
    Pending,
}

/// When an operation that is about to be queued is to leave.
#[derive(Clone, Copy)]
enum Departure {
    At(Nanos),
    /// With a full batch, the next poll, or the background thread's next tick.
    Later,
}

impl<T> Engine<T> {
    /// Sends the concatenation of `parts`, which must stay unchanged until the send is complete.
    /// Parts under 1 KiB are copied before it returns.
    /// A send is not complete before it has left, so a caller that waits for it also flushes it.
    #[inline(always)]
    pub fn send(
        &self,
        peer: Peer,
        tag: u8,
        parts: &[Span],
        urgency: Urgency,
        token: T,
    ) -> Result<Sent, Error> {
        let mut state = self.lock()?;
        let mut token = Some(token);
        if urgency != Urgency::AtOnce {
            state.transport.join_burst(peer, tag, parts, &mut token);
        }
        let Some(token) = token else {
            self.signals.note_activity();
            return Ok(Sent::Pending);
        };
        self.send_in_full(&mut state, peer, tag, parts, urgency, token)
    }

    /// Out of line, to keep the way of a burst's sends short.
    #[inline(never)]
    fn send_in_full(
        &self,
        state: &mut State<T>,
        peer: Peer,
        tag: u8,
        parts: &[Span],
        urgency: Urgency,
        token: T,
    ) -> Result<Sent, Error> {
        let at_once = urgency == Urgency::AtOnce;
        let departure = self.departure(state, state.transport.backlog(peer)?, urgency);
        if at_once {
            Self::check_at_once(state, peer, parts, departure)?;
        }
        let ticket = state.transport.send(peer, tag, parts, !at_once)?;
        let has_posted = self.dispatch(state, peer, departure);
        let is_complete = at_once || state.transport.complete(ticket, token);
        self.wind_up(state, peer, has_posted);
        Ok(if is_complete { Sent::Complete } else { Sent::Pending })
    }

    /// Sends a copy of `parts`, with no completion. As nobody will wait for it, it waits for
    /// company only when asked to, or in an upcall.
    #[inline(always)]
    pub fn send_copy(&self, peer: Peer, tag: u8, parts: &[Span], urgency: Urgency) -> Result<(), Error> {
        if urgency == Urgency::More && self.join_burst(peer, tag, parts) {
            return Ok(());
        }
        self.send_copy_in_full(peer, tag, parts, urgency)
    }

    /// Queues a copy of a short fragment behind others that wait for company. Returns false, and does
    /// nothing, if none do or it would fill their batch.
    #[inline(always)]
    pub(crate) fn join_burst(&self, peer: Peer, tag: u8, parts: &[Span]) -> bool {
        let Ok(mut state) = self.lock() else { return false };
        let has_joined = state.transport.join_burst(peer, tag, parts, &mut None);
        if has_joined {
            self.signals.note_activity();
        }
        has_joined
    }

    #[inline(never)]
    fn send_copy_in_full(&self, peer: Peer, tag: u8, parts: &[Span], urgency: Urgency) -> Result<(), Error> {
        let state = &mut *self.lock()?;
        if state.transport.backlog(peer)?.unacknowledged >= MOST_UNACKNOWLEDGED {
            return Err(Error::Again);
        }
        let waits = urgency == Urgency::More || self.is_delivering();
        let departure = if waits { Departure::Later } else { Departure::At(clock()) };
        if urgency == Urgency::AtOnce {
            Self::check_at_once(state, peer, parts, departure)?;
        }
        state.transport.send(peer, tag, parts, false)?;
        let has_posted = self.dispatch(state, peer, departure);
        self.wind_up(state, peer, has_posted);
        Ok(())
    }

    /// Lets peers that know the returned key reach `memory`, until it is deregistered.
    pub fn register(&self, memory: Span, access: Access) -> Result<u64, Error> {
        let transport = &mut self.lock()?.transport;
        loop {
            let key = self.key_secret.hash_one(self.keys_made.fetch_add(1, Relaxed));
            if transport.register(key, memory.view(0..memory.bytes().len()), access) {
                return Ok(key);
            }
        }
    }

    /// Gets that have begun are answered from a copy. While that would be large, this waits for them
    /// instead, and if they stall it refuses them.
    pub fn deregister(&self, key: u64) -> Result<(), Error> {
        let mut state = self.lock()?;
        let loans = state.transport.deregister(key).ok_or(Error::UnknownRegion)?;
        let (mut least, mut moved_at) = (u64::MAX, 0);
        while let excess @ 1.. = state.transport.excess(&loans) {
            let now = clock();
            if excess < least {
                (least, moved_at) = (excess, now);
            } else if now > moved_at + LONGEST_STALL {
                break;
            }
            state.poll(true);
            state.transmit();
            self.signals.note_activity();
            drop(state);
            std::thread::sleep(RECALL_INTERVAL);
            state = self.lock()?;
        }
        state.transport.recall(loans);
        Ok(())
    }

    /// `source` must stay unchanged until the completion, by which the target has all of it.
    pub fn put(&self, target: Target, source: Span, token: T) -> Result<(), Error> {
        self.request(target.peer, |transport| transport.put(target, source, token))
    }

    /// `destination` must be left alone until the completion.
    pub fn get(&self, target: Target, destination: Span, token: T) -> Result<(), Error> {
        self.request(target.peer, |transport| transport.get(target, destination, token))
    }

    pub fn atomic(&self, target: Target, operation: Atomic, token: T) -> Result<(), Error> {
        self.request(target.peer, |transport| transport.atomic(target, operation, token))
    }

    /// Makes the peer answer once, or be reported, although nothing is sent to it.
    pub fn check_on(&self, peer: Peer) -> Result<(), Error> {
        let mut state = self.lock()?;
        state.transport.check_on(peer)?;
        self.dispatch(&mut state, peer, Departure::Later);
        Ok(())
    }

    /// Returns whether the peer has ever answered. If not, it is asked to. Makes no upcalls.
    pub fn probe(&self, peer: Peer) -> Result<bool, Error> {
        let mut state = self.lock()?;
        state.poll(true);
        let has_answered = state.transport.has_answered(peer)?;
        if !has_answered {
            state.transport.check_on(peer)?;
        }
        state.transmit();
        self.signals.note_activity();
        Ok(has_answered)
    }

    fn request(
        &self,
        peer: Peer,
        queue: impl FnOnce(&mut Transport<Application<T>>) -> Result<(), Failure>,
    ) -> Result<(), Error> {
        let mut state = self.lock()?;
        let departure = self.departure(&state, state.transport.backlog(peer)?, Urgency::Normal);
        queue(&mut state.transport)?;
        let has_posted = self.dispatch(&mut state, peer, departure);
        self.wind_up(&mut state, peer, has_posted);
        Ok(())
    }

    #[inline]
    fn departure(&self, state: &State<T>, backlog: Backlog, urgency: Urgency) -> Departure {
        if backlog.unposted > 0 || urgency == Urgency::More || self.is_delivering() {
            return Departure::Later;
        }
        let now = clock();
        let follows_another =
            backlog.lone_send_at > state.polled_at && now < backlog.lone_send_at + BURST_GAP;
        if follows_another { Departure::Later } else { Departure::At(now) }
    }

    #[inline]
    fn check_at_once(
        state: &State<T>,
        peer: Peer,
        parts: &[Span],
        departure: Departure,
    ) -> Result<(), Error> {
        let len = parts.iter().map(|part| part.bytes().len() as u64).sum();
        match departure {
            Departure::At(now) if len <= BATCH_BYTES as u64 && state.transport.could_post(peer, len, now) => {
                Ok(())
            }
            _ => Err(Error::Again),
        }
    }

    #[inline(always)]
    fn wind_up(&self, state: &mut State<T>, peer: Peer, has_posted: bool) {
        // A long run of sends reads its ACKs as it goes, or losses would wait for its end.
        if state.is_read_overdue() {
            state.catch_up();
            self.signals.note_poll(state.polled_at);
        }
        // Last, or our own read or late copy would pass for a pause of the caller's, and end its burst.
        if has_posted {
            state.transport.note_lone_send(peer, clock());
        }
    }

    /// Returns whether it was time to post.
    #[inline(always)]
    fn dispatch(&self, state: &mut State<T>, peer: Peer, departure: Departure) -> bool {
        const BATCH: u64 = BATCH_BYTES as u64;
        let due = match departure {
            Departure::At(now) => Some((1, now)),
            Departure::Later => state
                .transport
                .backlog(peer)
                .is_ok_and(|backlog| backlog.unposted >= BATCH)
                .then(|| (BATCH, clock())),
        };
        if let Some((least, now)) = due {
            state.transmit_to(peer, least, now);
        }
        self.signals.note_activity();
        due.is_some()
    }
}
