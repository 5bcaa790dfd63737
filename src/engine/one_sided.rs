//! Regions, and the operations on them.

use super::{Engine, Error, Platform};
use crate::protocol::{Access, Loans, Operation, Peer, Target, Transport};
use crate::time::{Duration, Instant, LONG_AGO, millis};
use crate::wire::Update;

/// How long the gets that a deregistration waits for may stand still.
const LONGEST_STALL: Duration = millis(250);

/// A region that takes no new operations, but may still be read for gets that had begun.
#[must_use]
pub struct Deregistration {
    loans: Loans,
    least_excess: u64,
    moved_at: Instant,
}

impl<P: Platform> Engine<P> {
    /// Lets peers that know the returned key reach `memory`, until it is deregistered.
    pub fn register(&self, memory: P::Memory, access: Access) -> Result<u64, Error> {
        let transport = &mut self.lock()?.transport;
        let key = self.free_key(transport);
        transport.register(key, memory, access);
        Ok(key)
    }

    /// As `register`, under an unguessable key of the caller's, and peers name the first byte `base`.
    /// Returns false, and does nothing, if the key is taken.
    pub fn register_as(&self, key: u64, base: u64, memory: P::Memory, access: Access) -> Result<bool, Error> {
        let transport = &mut self.lock()?.transport;
        let is_free = !transport.has_region(key);
        if is_free {
            transport.register_at(key, base, memory, access);
        }
        Ok(is_free)
    }

    /// Registers `memory` for a get by `peer`, which may read it ahead. It must not change until it is deregistered.
    pub fn offer(&self, peer: Peer, memory: P::Memory) -> Result<u64, Error> {
        self.offer_as(peer, memory, true)
    }

    /// As `offer`. Unless it `may_push`, no byte leaves before the peer has asked for it.
    pub fn offer_as(&self, peer: Peer, memory: P::Memory, may_push: bool) -> Result<u64, Error> {
        let transport = &mut self.lock()?.transport;
        let key = self.free_key(transport);
        transport.offer(peer, key, memory)?;
        if !may_push {
            transport.withhold_push(peer);
        }
        self.leave(transport, false, self.platform.now());
        Ok(key)
    }

    fn free_key(&self, transport: &Transport<P>) -> u64 {
        loop {
            let key = self.platform.new_region_key();
            if !transport.has_region(key) {
                return key;
            }
        }
    }

    pub fn begin_deregistration(&self, key: u64) -> Result<Deregistration, Error> {
        let loans = self.lock()?.transport.deregister(key).ok_or(Error::UnknownRegion)?;
        Ok(Deregistration { loans, least_excess: u64::MAX, moved_at: LONG_AGO })
    }

    /// Returns whether it is worth calling again: the rest of the gets is too much to copy, and is moving.
    pub fn serve_gets(&self, deregistration: &mut Deregistration) -> Result<bool, Error> {
        let mut state = self.lock()?;
        let excess @ 1.. = state.transport.excess(&deregistration.loans) else { return Ok(false) };
        let now = self.platform.now();
        if excess < deregistration.least_excess {
            (deregistration.least_excess, deregistration.moved_at) = (excess, now);
        }
        state.poll(true, &self.platform);
        state.transmit(&self.platform);
        self.note_work();
        Ok(now <= deregistration.moved_at + LONGEST_STALL)
    }

    /// Returns whether the gets still need the memory. A peer that is given up needs nothing.
    pub fn await_gets(&self, deregistration: &Deregistration) -> Result<bool, Error> {
        let mut state = self.lock()?;
        if !state.transport.is_lent(&deregistration.loans) {
            return Ok(false);
        }
        state.poll(true, &self.platform);
        state.transmit(&self.platform);
        self.note_work();
        Ok(true)
    }

    /// Copies what the gets still need, up to a limit, and refuses the others. The memory is then free.
    pub fn end_deregistration(&self, deregistration: Deregistration) -> Result<(), Error> {
        let transport = &mut self.lock()?.transport;
        transport.recall(deregistration.loans);
        if transport.wants_to_transmit() {
            self.note_work();
        }
        Ok(())
    }

    /// `source` must stay unchanged until the completion, by which the target has all of it.
    pub fn put(&self, target: Target, source: P::Memory, token: P::Token) -> Result<(), Error> {
        self.request(target, Operation::Put(source), token)
    }

    /// `destination` must be left alone until the completion.
    pub fn get(&self, target: Target, destination: P::Memory, token: P::Token) -> Result<(), Error> {
        self.request(target, Operation::Get(destination), token)
    }

    pub fn update(&self, target: Target, update: Update, token: P::Token) -> Result<(), Error> {
        self.request(target, Operation::Update(update), token)
    }
}
