//! Progress: one round of reading and sending, and the upcalls between the two.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::{Engine, Error, Platform};
use crate::protocol::{Application, Event, Failure, Peer, Transport, footprint};
use crate::time::Duration;

/// Handlers may nest this deep on any stack.
const SAFE_DEPTH: usize = 16;
/// Deeper, they get fragments while this many eighths of the stack are free, and completions while one is.
const FREE_EIGHTHS: usize = 2;
/// A handler that has asked so often is waiting for something.
const REFUSALS_BEFORE_WARNING: u64 = 100_000;

/// What [`Engine::progress`] tells its caller.
pub enum Upcall<'a, T> {
    /// `data` is aligned to 8 bytes.
    Fragment { peer: Peer, tag: u8, data: &'a [u8] },
    /// The value is an atomic's old word, otherwise 0.
    Completed { token: T, result: Result<u64, Failure> },
    /// Comes before the failures of the peer's pending operations.
    PeerEnded { peer: Peer, failure: Failure, report: &'a str },
    /// Comes a few times a second while a long silence lasts, after [`Engine::watch_silences`].
    Silent { peer: Peer, length: Duration },
}

/// Events on their way up. Holding this makes a thread the only one that delivers, which keeps
/// them in order, while the engine's lock stays free for what the handlers do.
pub(super) struct Deliveries<T> {
    events: VecDeque<Event<T>>,
    /// The footprints of fragments whose handlers have begun. They come off the window at once, as
    /// a handler may go on to wait for the same peer.
    begun: Vec<(Peer, u64)>,
    spent: Vec<Vec<u8>>,
    /// How many calls of `progress` are in their upcalls.
    depth: usize,
    /// How often the innermost handler has called `progress` in vain, because the stack was too full.
    refusals: u64,
}

impl<T> Default for Deliveries<T> {
    fn default() -> Self {
        let (events, begun, spent) = Default::default();
        Deliveries { events, begun, spent, depth: 0, refusals: 0 }
    }
}

impl<T> Deliveries<T> {
    /// Returns whether there is anything to deliver.
    #[inline]
    pub(super) fn take(&mut self, transport: &mut Transport<impl Application<Token = T>>) -> bool {
        if self.events.is_empty() {
            std::mem::swap(transport.events(), &mut self.events);
        } else {
            self.events.append(transport.events());
        }
        self.has_any()
    }

    #[inline]
    pub(super) fn has_any(&self) -> bool {
        !self.events.is_empty()
    }

    #[inline]
    fn give_back(&mut self, transport: &mut Transport<impl Application<Token = T>>) {
        self.begun.drain(..).for_each(|(peer, footprint)| transport.reopen(peer, footprint));
        self.spent.drain(..).for_each(|data| transport.recycle(data));
    }

    #[inline]
    fn begin(&mut self, peer: Peer, buffer: &Vec<u8>) {
        match self.begun.last_mut() {
            Some((last, sum)) if *last == peer => *sum += footprint(buffer),
            _ => self.begun.push((peer, footprint(buffer))),
        }
    }

    /// A handler that calls `progress` is given the next fragment, and so on down a burst. That stops
    /// before the stack overflows: the rest waits for a call further out.
    #[inline]
    fn deliver_nested(
        this: &RefCell<Self>,
        platform: &impl Platform,
        upcall: &mut impl FnMut(Upcall<'_, T>),
    ) -> usize {
        let depth = this.borrow().depth;
        this.borrow_mut().depth = depth + 1;
        let count = if depth < SAFE_DEPTH || platform.free_stack_eighths() >= FREE_EIGHTHS {
            Self::deliver(this, upcall)
        } else {
            Self::deliver_completion(this, platform, upcall)
        };
        this.borrow_mut().depth = depth;
        count
    }

    /// The handler may be waiting for its own send, whose completion need not keep its place in the order.
    #[cold]
    fn deliver_completion(
        this: &RefCell<Self>,
        platform: &impl Platform,
        upcall: &mut impl FnMut(Upcall<'_, T>),
    ) -> usize {
        let mut deliveries = this.borrow_mut();
        let has_room = deliveries.depth <= 2 * SAFE_DEPTH || platform.free_stack_eighths() > 0;
        let is_success =
            |event: &Event<T>| has_room && matches!(event, Event::Completed { result: Ok(_), .. });
        let index = deliveries.events.iter().position(is_success);
        if let Some(Event::Completed { token, result }) =
            index.and_then(|index| deliveries.events.remove(index))
        {
            drop(deliveries);
            upcall(Upcall::Completed { token, result });
            return 1;
        }
        deliveries.refusals += 1;
        if deliveries.refusals == REFUSALS_BEFORE_WARNING {
            platform.warn(&format!(
                "handlers that call for progress are nested {} deep, and the stack has no room for another. \
                 No more fragments are delivered until the innermost returns.",
                deliveries.depth - 1
            ));
        }
        0
    }

    /// Holds no borrow across an upcall, because a handler may call `progress` in turn.
    #[inline]
    pub(super) fn deliver(this: &RefCell<Self>, upcall: &mut impl FnMut(Upcall<'_, T>)) -> usize {
        let mut count = 0;
        loop {
            let mut deliveries = this.borrow_mut();
            match deliveries.events.pop_front() {
                None => return count,
                Some(Event::Fragment { peer, tag, data }) => {
                    deliveries.begin(peer, &data);
                    deliveries.refusals = 0;
                    drop(deliveries);
                    upcall(Upcall::Fragment { peer, tag, data: &data });
                    this.borrow_mut().spent.push(data);
                }
                Some(Event::Completed { token, result }) => {
                    drop(deliveries);
                    upcall(Upcall::Completed { token, result });
                }
                Some(Event::PeerEnded { peer, failure, report }) => {
                    drop(deliveries);
                    upcall(Upcall::PeerEnded { peer, failure, report: &report });
                }
                Some(Event::Silent { peer, length }) => {
                    drop(deliveries);
                    upcall(Upcall::Silent { peer, length });
                }
            }
            count += 1;
        }
    }
}

impl<P: Platform> Engine<P> {
    /// The calling thread is inside an upcall.
    #[inline]
    pub fn is_delivering(&self) -> bool {
        self.deliveries.is_owned_by_current_thread()
    }

    /// Does a bounded amount of work without waiting, and returns the number of upcalls made. If
    /// another thread is at it already, it returns 0 at once.
    #[inline(always)]
    pub fn progress(&self, upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<usize, Error> {
        if self.idle.poll(self) { Ok(0) } else { self.poll_fully::<false>(upcall) }
    }

    /// Makes the upcalls that are due, without counting as a poll. Their sends wait for the next step or poll.
    /// Returns false if another thread is at it already.
    pub fn deliver(&self, mut upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<bool, Error> {
        let Some(deliveries) = self.deliveries.try_lock() else { return Ok(false) };
        let mut state = self.lock()?;
        deliveries.borrow_mut().take(&mut state.transport);
        state.waiters.begin_upcalls();
        drop(state);
        Deliveries::deliver(&deliveries, &mut upcall);
        state = self.lock()?;
        state.waiters.end_upcalls();
        deliveries.borrow_mut().give_back(&mut state.transport);
        Ok(true)
    }

    /// `WAITS`: the caller sleeps between its polls, so it has no use for idle ones.
    #[inline(never)]
    pub(super) fn poll_fully<const WAITS: bool>(
        &self,
        mut upcall: impl FnMut(Upcall<'_, P::Token>),
    ) -> Result<usize, Error> {
        let Some(deliveries) = self.deliveries.try_lock() else { return Ok(0) };
        let was_woken = WAITS || self.idle.heeds_doorbell();
        let (platform, mut state) = (&self.platform, self.lock()?);
        let active_before = state.rails.active_at;
        if !deliveries.borrow().begun.is_empty() {
            deliveries.borrow_mut().give_back(&mut state.transport);
        }
        state.burst.end(&self.activity, || platform.now());
        // Sends what was held, and sets the timers that sends and the last poll left unset.
        state.transmit(platform);
        if !state.transport.take_push_to_claim() {
            state.poll(was_woken, platform);
        }
        let now = state.rails.polled_at;
        self.activity.note_traffic(state.rails.active_at);
        self.note_poll(now);
        state.transport.set_scheduling_delay(self.activity.scheduling_delay());
        state.transport.report_silences();
        let (has_events, mut count) = (deliveries.borrow_mut().take(&mut state.transport), 0);
        if has_events {
            state.waiters.begin_upcalls();
            drop(state);
            count = Deliveries::deliver_nested(&deliveries, platform, &mut upcall);
            state = self.lock()?;
            state.waiters.end_upcalls();
            deliveries.borrow_mut().give_back(&mut state.transport);
        }
        // After the handlers, so that an ACK can travel with their replies.
        if !state.transport.can_rest(state.rails.polled_at) {
            state.transmit(platform);
        }
        if state.rails.active_at != active_before {
            self.idle.note_busy(platform);
            self.leave(&mut state.transport, false, now);
        } else if !WAITS && !has_events && !self.activity.expects_answer(now) {
            self.idle.begin(now, now - active_before, state.next_deadline(), platform);
        }
        Ok(count)
    }
}
