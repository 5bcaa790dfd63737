//! Closing: the engine drains, and then fails what is left.

use super::progress::Deliveries;
use super::{Engine, Error, Platform, Threads, Upcall};
use crate::time::Instant;

/// A close that has begun.
#[must_use]
pub struct Closing {
    deadline: Instant,
}

impl<P: Threads> Engine<P> {
    /// Waits until each peer has acknowledged everything, has closed or is given up. Every pending operation is
    /// completed or failed. Fragments that no handler has seen are dropped. No other thread may use the engine.
    pub fn close(&self, mut upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<(), Error> {
        let mut all_but_fragments = |event: Upcall<'_, P::Token>| {
            if !matches!(event, Upcall::Fragment { .. }) {
                upcall(event);
            }
        };
        let closing = self.begin_close()?;
        while let Some(again_at) = self.drain(&closing, &mut all_but_fragments)? {
            self.platform.nap(again_at.min(self.next_blind_poll()));
        }
        self.end_close(closing, all_but_fragments)
    }
}

impl<P: Platform> Engine<P> {
    /// Refuses new work. What is queued is still sent, and then each peer is told.
    pub fn begin_close(&self) -> Result<Closing, Error> {
        self.lock()?.transport.begin_close();
        Ok(Closing { deadline: (self.platform.now() + self.close_timeout) })
    }

    /// Makes progress. Returns when to call again if no packet comes first, or `None` once every peer
    /// has acknowledged everything, closed or been given up, or `close_timeout` has passed.
    pub fn drain(
        &self,
        closing: &Closing,
        upcall: impl FnMut(Upcall<'_, P::Token>),
    ) -> Result<Option<Instant>, Error> {
        self.poll_as_waiter(upcall)?;
        let mut state = self.lock()?;
        state.transmit(&self.platform);
        let is_over = state.transport.is_closed() || state.rails.polled_at >= closing.deadline;
        Ok((!is_over).then(|| state.next_deadline().min(closing.deadline)))
    }

    /// Fails every operation that is still pending.
    pub fn end_close(&self, _: Closing, mut upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<(), Error> {
        let (deliveries, mut state) = (self.deliveries.lock(), self.lock()?);
        let is_drained = state.transport.finish_close();
        deliveries.borrow_mut().take(&mut state.transport);
        drop(state);
        Deliveries::deliver(&deliveries, &mut upcall);
        if is_drained { Ok(()) } else { Err(Error::Undrained) }
    }
}
