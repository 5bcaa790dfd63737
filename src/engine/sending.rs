//! Queues messages and requests, and sends those that their [`Burst`](super::coalescing::Burst) does not hold.

use super::rails::Rails;
use super::state::State;
use super::{Engine, Error, Platform};
use crate::protocol::{BATCH_BYTES, Memory, Operation, Peer, SendQueue, Sent, Target};
use crate::time::Instant;

/// Sends without a completion are refused while this much is unacknowledged, which bounds their copies.
const MOST_UNACKNOWLEDGED: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Leave at once, unless in a burst or an upcall.
    Normal,
    /// More is coming: be held for it.
    More,
    /// Be complete on return, or fail with [`Error::Again`] and send nothing.
    AtOnce,
}

/// What has been decided for an operation that is about to be queued.
struct Departure {
    peer: Peer,
    now: Instant,
    /// It leaves with a full batch, the next poll, or the background thread's next tick.
    is_held: bool,
    /// What a handler sends leaves at the end of its poll, and is no part of any burst.
    is_reply: bool,
}

impl<P: Platform> Engine<P> {
    /// Sends the concatenation of `parts`, which must stay unchanged until the send is complete.
    /// Parts under 1 KiB are copied before it returns.
    /// A send is not complete before it has left, so a caller that waits for it also flushes it.
    #[inline(always)]
    pub fn send(
        &self,
        peer: Peer,
        tag: u8,
        parts: &[P::Memory],
        urgency: Urgency,
        token: P::Token,
    ) -> Result<Sent, Error> {
        self.send_fragment(peer, tag, parts, urgency, Some(token))
    }

    /// Sends a copy of `parts`, with no completion.
    #[inline(always)]
    pub fn send_copy(&self, peer: Peer, tag: u8, parts: &[P::Memory], urgency: Urgency) -> Result<(), Error> {
        self.send_fragment(peer, tag, parts, urgency, None).map(drop)
    }

    #[inline(always)]
    fn send_fragment(
        &self,
        peer: Peer,
        tag: u8,
        parts: &[P::Memory],
        urgency: Urgency,
        mut token: Option<P::Token>,
    ) -> Result<Sent, Error> {
        let state = &mut *self.lock()?;
        // One that was asked to wait is as sure to be flushed as one that is waited for.
        let is_awaited = token.is_some() || urgency == Urgency::More;
        if is_awaited
            && urgency != Urgency::AtOnce
            && state.transport.append_to_batch(peer, tag, parts, &mut token)
        {
            if state.burst.has_sent_to(peer) {
                self.activity.note_follower();
            }
            self.note_work();
            return Ok(Sent::Pending);
        }
        self.decide_and_send(state, peer, tag, parts, urgency, token)
    }

    /// Out of line, to keep the way of a burst's sends short.
    #[inline(never)]
    fn decide_and_send(
        &self,
        state: &mut State<P>,
        peer: Peer,
        tag: u8,
        parts: &[P::Memory],
        urgency: Urgency,
        token: Option<P::Token>,
    ) -> Result<Sent, Error> {
        if state.transport.unacknowledged(peer)? >= MOST_UNACKNOWLEDGED && token.is_none() {
            state.note_refusal();
            return Err(Error::Again);
        }
        let departure = self.decide(state, peer, urgency, token.is_some());
        if urgency == Urgency::AtOnce {
            let len: usize = parts.iter().map(Memory::len).sum();
            if departure.is_held
                || len > BATCH_BYTES
                || !state.transport.could_post(peer, len as u64, departure.now)
            {
                return Err(Error::Again);
            }
        }
        let token = token.filter(|_| urgency != Urgency::AtOnce);
        let sent = state
            .transport
            .send(peer, tag, parts, token, |queue| self.depart(queue, &mut state.rails, &departure))?;
        self.finish_send(state, departure);
        Ok(sent)
    }

    pub(super) fn request(
        &self,
        target: Target,
        operation: Operation<P::Memory>,
        token: P::Token,
    ) -> Result<(), Error> {
        let state = &mut *self.lock()?;
        let departure = self.decide(state, target.peer, Urgency::Normal, true);
        self.depart(state.transport.request(target, operation, token)?, &mut state.rails, &departure);
        self.finish_send(state, departure);
        Ok(())
    }

    #[inline(always)]
    fn decide(&self, state: &mut State<P>, peer: Peer, urgency: Urgency, is_awaited: bool) -> Departure {
        let (now, is_reply) = (self.platform.now(), self.is_delivering());
        let is_held =
            is_reply || state.burst.holds(peer, is_awaited, now, &self.activity) || urgency == Urgency::More;
        Departure { peer, now, is_held, is_reply }
    }

    /// Sends what is queued or, if that is held, only full batches of it.
    #[inline(always)]
    fn depart(&self, mut queue: SendQueue<'_, P>, rails: &mut Rails<P::Link>, departure: &Departure) {
        let least = if departure.is_held { BATCH_BYTES as u64 } else { 1 };
        if queue.unposted() >= least {
            rails.send_batches(departure.now, &self.platform, |now, rails| {
                queue.transmit(now, rails) && queue.unposted() >= least
            });
        }
    }

    #[inline(always)]
    fn finish_send(&self, state: &mut State<P>, Departure { peer, now, is_held, is_reply }: Departure) {
        state.rails.report_sends(now, state.transport.rails_mut());
        let has_posted = state.rails.active_at >= now;
        self.leave(&mut state.transport, !is_reply && (is_held || !has_posted), now);
        // A long run of sends reads its ACKs as it goes, or losses would wait for its end.
        if state.rails.is_read_overdue() {
            state.catch_up(&self.platform);
            self.note_poll(state.rails.polled_at);
        }
        // This only sets timers, which is not worth waking a waiter for.
        if !state.waiters.is_empty() && state.transport.can_rest(now) {
            state.transmit(&self.platform);
        }
        if !is_reply {
            state.burst.add(peer, &self.activity);
            // The time of a system call must not pass for a pause.
            self.activity.note_send(if has_posted { self.platform.now() } else { now });
        }
    }
}
