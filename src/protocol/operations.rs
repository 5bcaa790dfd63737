//! What an application asks of the transport: sends and one-sided operations.

use std::ops::Range;

use super::application::{Application, Failure, Links, Memory, Peer};
use super::endpoint::{Endpoint, Phase};
use super::lane::Lane;
use super::outbound::Outbound;
use super::path::BATCH_BYTES;
use super::pending::Request;
use super::regions::{Access, Readers};
use super::transport::Transport;
use crate::time::Instant;
use crate::wire::{Frame, Offset, Refusal, Update};

/// A fragment this short is copied into the queue, even where it could be lent.
const LARGEST_COPY: u64 = 16 << 10;
/// But not behind this much that has yet to leave, or a slow receiver would pile copies up.
const LONGEST_QUEUE_TO_COPY: u64 = 1 << 20;
/// A lent fragment this short that left at once is copied afterwards. That frees the sender from
/// waiting for the ACK of a peer that computes.
pub const LARGEST_LATE_COPY: u64 = 128 << 10;

/// The most that is copied out of a deregistered region, beside what is in flight.
const MOST_RECALLED: u64 = 8 << 20;

/// What peers' queues still borrow of a region that has been deregistered.
#[must_use]
pub struct Loans {
    key: u64,
    readers: Readers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// The token was dropped.
    Complete,
    /// An event will bring the token back.
    Pending,
}

pub enum Operation<M> {
    /// Complete once the target has written all of it.
    Put(M),
    Get(M),
    Update(Update),
}

/// The queue of a peer to which something has just been added. What is not sent from here leaves with a
/// later [`Transport::transmit`].
pub struct SendQueue<'a, A: Application> {
    transport: &'a mut Transport<A>,
    index: usize,
}

impl<A: Application> SendQueue<'_, A> {
    #[inline]
    pub fn unposted(&self) -> u64 {
        self.transport.endpoints[self.index].outbound.stream.unposted()
    }

    /// Sends one batch. Returns whether any data left. Setting timers is left to the next
    /// [`Transport::transmit`], so that it does not delay the packet.
    #[inline]
    pub fn transmit(&mut self, now: Instant, links: &mut impl Links) -> bool {
        let (transport, index) = (&mut *self.transport, self.index);
        let has_sent = transport.endpoints[index].send_data(now, &mut transport.shared, links) > 0;
        // There may be no path yet.
        has_sent || transport.serve(index, false, now, links) > 0
    }
}

/// Where a one-sided operation acts.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub peer: Peer,
    pub key: u64,
    pub offset: u64,
}

#[inline(always)]
fn len_of(parts: &[impl Memory]) -> u64 {
    parts.iter().map(|part| part.len() as u64).sum()
}

impl<A: Application> Transport<A> {
    #[inline(always)]
    pub(super) fn find_open(&self, peer: Peer) -> Result<usize, Failure> {
        let index = self.find(peer)?;
        match self.endpoints[index].phase {
            _ if self.is_closing() => Err(Failure::Cancelled),
            Phase::Ended(failure) => Err(failure),
            _ => Ok(index),
        }
    }

    /// How many bytes of the peer's stream have yet to be acknowledged.
    #[inline]
    pub fn unacknowledged(&self, peer: Peer) -> Result<u64, Failure> {
        let stream = &self.endpoints[self.find_open(peer)?].outbound.stream;
        Ok(stream.end() - stream.acked())
    }

    /// A fragment of `len` bytes would leave at once, and whole.
    pub fn could_post(&self, peer: Peer, len: u64, now: Instant) -> bool {
        self.find_open(peer).is_ok_and(|index| self.endpoints[index].could_post(len, &self.shared, now))
    }

    /// Queues the concatenation of `parts` as one fragment, and lets `depart` send from the queue. With a
    /// token the parts may be read until the send is complete. Without, they are copied now.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: Peer,
        tag: u8,
        parts: &[A::Memory],
        token: Option<A::Token>,
        depart: impl FnOnce(SendQueue<'_, A>),
    ) -> Result<Sent, Failure> {
        let index = self.find_open(peer)?;
        let (stream, pool) = (&mut self.endpoints[index].outbound.stream, &mut self.shared.pool);
        let len = len_of(parts);
        let (start, mut on_loan) = (stream.end(), false);
        let lends = token.is_some() && (len > LARGEST_COPY || stream.unposted() > LONGEST_QUEUE_TO_COPY);
        stream.push_frame(Frame::Fragment { tag, len }, pool);
        for part in parts {
            if lends {
                on_loan |= stream.lend(part.view(0..part.len()), None, pool);
            } else {
                stream.copy(part.read(0..part.len()), pool);
            }
        }
        let end = stream.end();
        self.mark_dirty(index);
        depart(SendQueue { transport: self, index });
        // A write that fails can bring the peer's Close to light. All that was pending has then been failed.
        if let Phase::Ended(failure) = self.endpoints[index].phase {
            return Err(failure);
        }

        let Endpoint { outbound: Outbound { stream, .. }, pending, .. } = &mut self.endpoints[index];
        let has_left = stream.posted() >= end;
        if on_loan && has_left && end - start <= LARGEST_LATE_COPY {
            stream.end_loans(&(start..end), None, &mut self.shared.pool);
            on_loan = false;
        }
        let Some(token) = token.filter(|_| on_loan || !has_left) else { return Ok(Sent::Complete) };
        if on_loan { &mut pending.lent } else { &mut pending.copied }.push_back((end, token));
        Ok(Sent::Pending)
    }

    /// The short way for a short fragment behind others that wait for a batch to fill: copies it, and
    /// takes the token if there is one. Returns false, and does nothing, in any other case.
    #[inline(always)]
    pub fn append_to_batch(
        &mut self,
        peer: Peer,
        tag: u8,
        parts: &[A::Memory],
        token: &mut Option<A::Token>,
    ) -> bool {
        let Ok(index) = self.find_open(peer) else { return false };
        let endpoint = &mut self.endpoints[index];
        let (waiting, len) =
            (endpoint.outbound.matter_past(endpoint.outbound.stream.posted()), len_of(parts));
        let has_joined = waiting > 0
            && len <= LARGEST_COPY
            && waiting + len < BATCH_BYTES as u64
            && endpoint.is_dirty
            && endpoint.outbound.stream.append_to_page(tag, len as u16, parts);
        if has_joined && let Some(token) = token.take() {
            endpoint.pending.copied.push_back((endpoint.outbound.stream.end(), token));
        }
        has_joined
    }

    /// Takes fragments with this summed [`footprint`](super::footprint) off their peer's window.
    #[inline]
    pub fn reopen(&mut self, peer: Peer, footprint: u64) {
        if let Some(index) = self.index_of(peer)
            && self.endpoints[index].release(footprint, &mut self.shared)
        {
            self.mark_dirty(index);
        }
    }

    #[inline]
    pub fn recycle(&mut self, buffer: Vec<u8>) {
        self.shared.pool.give(buffer);
    }

    pub fn has_answered(&self, peer: Peer) -> Result<bool, Failure> {
        Ok(self.endpoints[self.find_open(peer)?].has_answered())
    }

    /// Makes the peer answer once, or be reported, although nothing is sent to it.
    pub fn check_on(&mut self, peer: Peer) -> Result<(), Failure> {
        let index = self.find_open(peer)?;
        self.endpoints[index].is_checking = true;
        self.mark_dirty(index);
        Ok(())
    }

    pub fn has_region(&self, key: u64) -> bool {
        self.shared.regions.contains(key)
    }

    /// `key` must be free, and unguessable.
    pub fn register(&mut self, key: u64, memory: A::Memory, access: Access) {
        self.register_at(key, 0, memory, access);
    }

    /// As `register`, but peers name the first byte `base`.
    pub fn register_at(&mut self, key: u64, base: u64, memory: A::Memory, access: Access) {
        self.shared.regions.insert(key, base, memory, access, None);
    }

    /// Registers `memory` for gets, and tells `peer` that it may read it ahead. That leaves with the next send.
    pub fn offer(&mut self, peer: Peer, key: u64, memory: A::Memory) -> Result<(), Failure> {
        let index = self.find_open(peer)?;
        self.endpoints[index]
            .outbound
            .advise(Frame::Offer { key, len: memory.len() as u64 }, &mut self.shared.pool);
        self.endpoints[index].outbound.new_offer = Some(key);
        self.shared.regions.insert(key, 0, memory, Access::GET, Some(peer));
        self.mark_dirty(index);
        Ok(())
    }

    /// The peer has asked to be spared the bytes of the offer that has just been made.
    pub fn withhold_push(&mut self, peer: Peer) {
        self.index_of(peer).into_iter().for_each(|index| self.endpoints[index].outbound.new_offer = None);
    }

    pub fn has_own_offers(&self) -> bool {
        self.shared.regions.has_offers()
    }

    pub fn has_offers_to_read(&self) -> bool {
        !self.shared.read_ahead.peers.is_empty()
    }

    /// Asks for more of what peers have offered. Call it again as that arrives, while the application computes.
    pub fn read_ahead(&mut self) {
        let mut peers = std::mem::take(&mut self.shared.read_ahead.peers);
        peers.retain(|&peer| {
            let Ok(index) = self.find_open(peer) else { return false };
            let asked = self.endpoints[index].effects(&mut self.shared).0.read_offers();
            if let Some(len @ 1..) = asked {
                self.shared.rails[0].counters.bytes_read_ahead += len as u64;
                self.mark_dirty(index);
            }
            asked.is_some()
        });
        self.shared.read_ahead.peers = peers;
    }

    /// Refuses new operations on the region. `None` if there is none. Gets that are being answered
    /// go on reading it until [`recall`](Self::recall).
    pub fn deregister(&mut self, key: u64) -> Option<Loans> {
        let mut region = self.shared.regions.remove(key)?;
        let index = region.offered_to.and_then(|peer| self.index_of(peer));
        if let Some(index) = index.filter(|&index| !self.endpoints[index].has_ended()) {
            self.endpoints[index].outbound.advise(Frame::Retract { key }, &mut self.shared.pool);
            self.mark_dirty(index);
        }
        if let Some((peer, lent)) = region.pushed.take()
            && let Some(index) = self.index_of(peer)
        {
            self.endpoints[index].outbound.stream.end_loans(&lent, Some(key), &mut self.shared.pool);
        }
        region.readers.retain(|(peer, lent)| self.is_unacked(*peer, lent));
        Some(Loans { key, readers: region.readers })
    }

    fn bulk_for(&self, peer: Peer) -> Option<&Lane<A::Memory>> {
        self.endpoints[self.index_of(peer)?].outbound.bulk.as_deref()
    }

    /// Some of those answers have yet to be acknowledged.
    pub fn is_lent(&self, loans: &Loans) -> bool {
        loans.readers.iter().any(|(peer, lent)| self.is_unacked(*peer, lent))
    }

    fn is_unacked(&self, peer: Peer, offsets: &Range<Offset>) -> bool {
        self.bulk_for(peer).is_some_and(|bulk| bulk.acked() < offsets.end)
    }

    /// How much of those answers is past what `recall` should copy. A connection can have tens of megabytes in flight.
    pub fn excess(&self, loans: &Loans) -> u64 {
        let unacked = |(peer, lent): &(Peer, _)| Some(self.bulk_for(*peer)?.unacked_of(loans.key, lent));
        loans.readers.iter().filter_map(unacked).sum::<u64>().saturating_sub(MOST_RECALLED)
    }

    /// After this the memory is never touched again.
    pub fn recall(&mut self, loans: Loans) {
        let mut allowance = MOST_RECALLED;
        for (reader, lent) in loans.readers {
            let Some(index) = self.index_of(reader) else { continue };
            let (Outbound { stream, bulk, .. }, pool) =
                (&mut self.endpoints[index].outbound, &mut self.shared.pool);
            let Some(bulk) = bulk else { continue };
            bulk.break_off(loans.key, &lent, &mut allowance, |Range { start, end }| {
                stream.push_frame(Frame::Withheld { start, end, refusal: Refusal::UnknownRegion }, pool)
            });
            bulk.end_loans(&lent, Some(loans.key), pool);
            self.mark_dirty(index);
        }
    }

    pub fn request(
        &mut self,
        Target { peer, key, offset }: Target,
        operation: Operation<A::Memory>,
        token: A::Token,
    ) -> Result<SendQueue<'_, A>, Failure> {
        let index = self.find_open(peer)?;
        let (mut effects, ..) = self.endpoints[index].effects(&mut self.shared);
        let stream = &mut effects.outbound.stream;
        match operation {
            Operation::Put(source) => {
                stream.push_frame(Frame::Put { key, offset, len: source.len() as u64 }, effects.pool);
                stream.lend(source, None, effects.pool);
                effects.pending.requests.push_back(Request::new(stream.end(), None, token));
            }
            Operation::Get(destination) => effects.get(key, offset, destination, token)?,
            Operation::Update(update) => {
                stream.push_frame(Frame::Update { key, offset, update }, effects.pool);
                effects.pending.requests.push_back(Request::new(stream.end(), None, token));
            }
        }
        self.mark_dirty(index);
        Ok(SendQueue { transport: self, index })
    }
}
