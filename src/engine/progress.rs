//! Progress: one round of reading and sending, and the upcalls between the two.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::state::Application;
use super::{Engine, Error};
use crate::protocol::{Bundle, Event, Failure, LARGEST_BUNDLED, Peer, Transport, footprint};

/// What [`Engine::progress`] tells its caller.
pub enum Upcall<'a, T> {
    /// `data` is aligned to 8 bytes.
    Fragment { peer: Peer, tag: u8, data: &'a [u8] },
    /// The value is an atomic's old word, otherwise 0.
    Completed { token: T, result: Result<u64, Failure> },
    /// Comes before the failures of the peer's pending operations.
    PeerEnded { peer: Peer, failure: Failure, report: &'a str },
}

/// Events on their way up. Holding this makes a thread the only one that delivers, which keeps
/// them in order, while the engine's lock stays free for what the handlers do.
pub(super) struct Deliveries<T> {
    /// What is left of the last bundle, which comes before `events`.
    bundle: Option<(Peer, Bundle)>,
    events: VecDeque<Event<T>>,
    /// The footprints of fragments whose handlers have begun. They come off the window at once, as
    /// a handler may go on to wait for the same peer.
    begun: Vec<(Peer, u64)>,
    spent: Vec<Vec<u8>>,
}

impl<T> Default for Deliveries<T> {
    fn default() -> Self {
        Deliveries { bundle: None, events: VecDeque::new(), begun: Vec::new(), spent: Vec::new() }
    }
}

impl<T> Deliveries<T> {
    /// Returns whether there is anything to deliver.
    #[inline]
    fn take(&mut self, transport: &mut Transport<Application<T>>) -> bool {
        if self.events.is_empty() {
            std::mem::swap(transport.events(), &mut self.events);
        } else {
            self.events.append(transport.events());
        }
        !self.events.is_empty() || self.bundle.is_some()
    }

    /// Drops the fragments, and any that dropping them unpacks.
    pub(super) fn take_all_but_fragments(&mut self, transport: &mut Transport<Application<T>>) {
        while let Some(event) = transport.events().pop_front() {
            match event {
                Event::Fragment { peer, data, .. } => transport.release(peer, data),
                Event::Bundle { peer, bundle } => transport.release(peer, bundle.into_buffer()),
                other => self.events.push_back(other),
            }
        }
    }

    #[inline]
    fn give_back(&mut self, transport: &mut Transport<Application<T>>) {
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

    /// Each handler gets a copy, which is aligned, and outlives the bundle if the handler calls `progress`.
    #[inline]
    fn deliver_bundle(this: &RefCell<Self>, upcall: &mut impl FnMut(Upcall<'_, T>)) -> usize {
        #[repr(align(8))]
        struct Aligned([u8; LARGEST_BUNDLED]);

        let (mut copy, mut count) = (Aligned([0; LARGEST_BUNDLED]), 0);
        loop {
            let mut deliveries = this.borrow_mut();
            let Some((peer, bundle)) = &mut deliveries.bundle else { return count };
            let Some((tag, payload)) = bundle.next_fragment() else { break };
            let (peer, data) = (*peer, &mut copy.0[..payload.len()]);
            data.copy_from_slice(payload);
            drop(deliveries);
            upcall(Upcall::Fragment { peer, tag, data });
            count += 1;
        }
        let Deliveries { bundle, spent, .. } = &mut *this.borrow_mut();
        spent.extend(bundle.take().map(|(_, bundle)| bundle.into_buffer()));
        count
    }

    /// Holds no borrow across an upcall, because a handler may call `progress` in turn.
    #[inline]
    pub(super) fn deliver(this: &RefCell<Self>, upcall: &mut impl FnMut(Upcall<'_, T>)) -> usize {
        let mut count = 0;
        loop {
            if this.borrow().bundle.is_some() {
                count += Self::deliver_bundle(this, upcall);
            }
            let mut deliveries = this.borrow_mut();
            match deliveries.events.pop_front() {
                None => return count,
                Some(Event::Fragment { peer, tag, data }) => {
                    deliveries.begin(peer, &data);
                    drop(deliveries);
                    upcall(Upcall::Fragment { peer, tag, data: &data });
                    this.borrow_mut().spent.push(data);
                }
                Some(Event::Bundle { peer, bundle }) => {
                    deliveries.begin(peer, bundle.buffer());
                    deliveries.bundle = Some((peer, bundle));
                    continue;
                }
                Some(Event::Completed { token, result }) => {
                    drop(deliveries);
                    upcall(Upcall::Completed { token, result });
                }
                Some(Event::PeerEnded { peer, failure, report }) => {
                    drop(deliveries);
                    upcall(Upcall::PeerEnded { peer, failure, report: &report });
                }
            }
            count += 1;
        }
    }
}

impl<T> Engine<T> {
    /// The calling thread is inside an upcall.
    #[inline]
    pub fn is_delivering(&self) -> bool {
        self.deliveries.is_owned_by_current_thread()
    }

    /// Does a bounded amount of work without waiting, and returns the number of upcalls made. If
    /// another thread is at it already, it returns 0 at once.
    #[inline]
    pub fn progress(&self, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        let Some(deliveries) = self.deliveries.try_lock() else { return Ok(0) };
        let mut state = self.lock()?;
        let active_before = state.active_at;
        if !deliveries.borrow().begun.is_empty() {
            deliveries.borrow_mut().give_back(&mut state.transport);
        }
        // Sends that waited for company have now waited enough.
        state.transmit();
        state.poll(false);
        self.signals.note_poll(state.polled_at);
        let mut count = 0;
        if deliveries.borrow_mut().take(&mut state.transport) {
            drop(state);
            count = Deliveries::deliver(&deliveries, &mut upcall);
            state = self.lock()?;
            deliveries.borrow_mut().give_back(&mut state.transport);
        }
        // After the handlers, so that an ACK can travel with their replies.
        if !state.transport.can_rest(state.polled_at) {
            state.transmit();
        }
        if state.active_at != active_before {
            self.signals.note_activity();
        }
        Ok(count)
    }
}
