//! Regions, and the operations on them.

use super::{Engine, Error, Platform, Threads};
use crate::protocol::{Access, Loans, Operation, Peer, Target, Transport};
use crate::time::{Duration, millis, seconds};
use crate::wire::Update;

/// How long the gets that a deregistration waits for may stand still.
const LONGEST_STALL: Duration = millis(250);
/// How often it looks at them, since another thread may take the packet that it waits for.
const LOOK_INTERVAL: Duration = millis(5);
/// How long it waits for their ACKs before it says so.
const WARN_AFTER: Duration = seconds(2);

/// A region that takes no new operations, but may still be read for gets that had begun.
#[must_use]
pub struct Deregistration(Loans);

impl<P: Threads> Engine<P> {
    /// Gets that have begun are answered from a copy. While that would be large, this waits for them
    /// instead, and if they stall it refuses them.
    pub fn deregister(&self, key: u64) -> Result<(), Error> {
        let deregistration = self.begin_deregistration(key)?;
        let (mut least_excess, mut stalls_at) = (u64::MAX, None);
        while let excess @ 1.. = self.inspect(|transport| transport.excess(&deregistration.0))? {
            let now = self.platform.now();
            if excess < least_excess {
                (least_excess, stalls_at) = (excess, Some(now + LONGEST_STALL));
            } else if Some(now) > stalls_at {
                break;
            }
            self.serve_gets(LOOK_INTERVAL)?;
        }
        self.end_deregistration(deregistration)
    }

    /// As `deregister`, for memory that may be unmapped already. It waits for the gets' ACKs, and so copies nothing.
    /// A peer that is given up needs nothing.
    pub fn deregister_freed(&self, key: u64) -> Result<(), Error> {
        let deregistration = self.begin_deregistration(key)?;
        let (began, mut has_warned) = (self.platform.now(), false);
        while self.inspect(|transport| transport.is_lent(&deregistration.0))? {
            let waited = self.platform.now() - began;
            if waited > WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                self.platform.warn(
                    "closing a memory region waits for a peer that has read it and acknowledges nothing. The wait \
                     ends when that peer answers, or is given up (peer_timeout).",
                );
            }
            // The ACK is usually a round trip away, so the naps start short.
            self.serve_gets(LOOK_INTERVAL.min(waited / 4))?;
        }
        self.end_deregistration(deregistration)
    }

    /// Sleeps for at most `time`, and then does a poll's work without its upcalls.
    fn serve_gets(&self, time: Duration) -> Result<(), Error> {
        let work_at = self.lock()?.next_deadline();
        self.platform.nap(work_at.min(self.platform.now() + time));
        let mut state = self.lock()?;
        state.poll(true, &self.platform);
        state.transmit(&self.platform);
        self.note_work();
        Ok(())
    }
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
        self.lock()?.transport.deregister(key).map(Deregistration).ok_or(Error::UnknownRegion)
    }

    /// Copies what the gets still need, up to a limit, and refuses the others. The memory is then free.
    pub fn end_deregistration(&self, deregistration: Deregistration) -> Result<(), Error> {
        let transport = &mut self.lock()?.transport;
        transport.recall(deregistration.0);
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
