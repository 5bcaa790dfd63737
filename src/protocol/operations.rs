//! What an application asks of the transport: sends and one-sided operations. These only queue;
//! nothing leaves before the next `transmit`.

use smallvec::SmallVec;

use super::assembler::footprint;
use super::endpoint::{BATCH_BYTES, Endpoint, Life};
use super::host::{Failure, Host, Memory, Outlet, Peer};
use super::pending::Request;
use super::regions::Access;
use super::time::Nanos;
use super::transport::Transport;
use crate::wire::{Atomic, Frame};

/// A fragment this short is copied into the queue, even where it could be lent.
const LARGEST_COPY: u64 = 16 << 10;
/// But not behind this much that has yet to leave, or a slow receiver would pile copies up.
const LONGEST_QUEUE_TO_COPY: u64 = 1 << 20;
/// One this long, with nothing before it, is copied only after its chance to leave.
const LEAST_LATE_COPY: u64 = 2 << 10;
/// A lent fragment this short that left at once is copied afterwards. The copy overlaps the
/// flight, and frees the sender from waiting for an ACK.
const LARGEST_LATE_COPY: u64 = 128 << 10;

/// The most that is copied out of a deregistered region, beside what is in flight.
const MOST_RECALLED: u64 = 8 << 20;

/// What peers' queues still borrow of a region that has been deregistered.
#[must_use]
pub struct Loans {
    key: u64,
    readers: SmallVec<[Peer; 2]>,
}

/// A queued fragment. If it is lent, only `transmit_to` may come between it and [`Transport::complete`].
pub struct Ticket {
    index: usize,
    start: u64,
    end: u64,
    on_loan: bool,
    /// The loan ends in `complete`, whether or not the fragment has left.
    is_brief: bool,
}

/// Where a one-sided operation acts.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub peer: Peer,
    pub key: u64,
    pub offset: u64,
}

/// A peer's queue, as a sender needs to see it to decide whether to wait for company.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub unposted: u64,
    pub unacknowledged: u64,
    /// As last set by [`Transport::note_lone_send`].
    pub lone_send_at: Nanos,
}

#[inline(always)]
fn len_of(parts: &[impl Memory]) -> u64 {
    parts.iter().map(|part| part.bytes().len() as u64).sum()
}

impl<H: Host> Transport<H> {
    #[inline(always)]
    pub(super) fn find_open(&self, peer: Peer) -> Result<usize, Failure> {
        let index = self.find(peer)?;
        match self.endpoints[index].life {
            _ if self.is_closing() => Err(Failure::Cancelled),
            Life::Ended(failure) => Err(failure),
            _ => Ok(index),
        }
    }

    #[inline]
    pub fn backlog(&self, peer: Peer) -> Result<Backlog, Failure> {
        let endpoint = &self.endpoints[self.find_open(peer)?];
        Ok(Backlog {
            unposted: endpoint.outbound.unposted(),
            unacknowledged: endpoint.outbound.end() - endpoint.outbound.acked(),
            lone_send_at: endpoint.lone_send_at,
        })
    }

    pub fn note_lone_send(&mut self, peer: Peer, at: Nanos) {
        if let Some(index) = self.index_of(peer) {
            self.endpoints[index].lone_send_at = at;
        }
    }

    /// A fragment of `len` bytes would leave at once, and whole.
    pub fn could_post(&self, peer: Peer, len: u64, now: Nanos) -> bool {
        self.find_open(peer).is_ok_and(|index| self.endpoints[index].could_post(len, now))
    }

    /// Queues the concatenation of `parts` as one fragment. With `lend` they may be read until the
    /// send is complete; without, they are copied now.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: u8, parts: &[H::Memory], lend: bool) -> Result<Ticket, Failure> {
        let index = self.find_open(peer)?;
        let (outbound, pool) = (&mut self.endpoints[index].outbound, &mut self.shared.pool);
        let len = len_of(parts);
        let (start, mut on_loan) = (outbound.end(), false);
        let is_brief = (LEAST_LATE_COPY..=LARGEST_COPY).contains(&len) && outbound.unposted() == 0;
        let lends = lend && (is_brief || len > LARGEST_COPY || outbound.unposted() > LONGEST_QUEUE_TO_COPY);
        outbound.push_frame(Frame::Fragment { tag, len }, pool);
        for part in parts {
            if lends {
                on_loan |= outbound.lend(part.view(0..part.bytes().len()), pool);
            } else {
                outbound.copy(part.bytes(), pool);
            }
        }
        let end = outbound.end();
        self.touch(index);
        Ok(Ticket { index, start, end, on_loan, is_brief })
    }

    /// The short way for a short fragment behind others that wait for a batch to fill: copies it, and
    /// takes the token if there is one. Returns false, and does nothing, in any other case.
    #[inline(always)]
    pub fn join_burst(
        &mut self,
        peer: Peer,
        tag: u8,
        parts: &[H::Memory],
        token: &mut Option<H::Token>,
    ) -> bool {
        let Ok(index) = self.find_open(peer) else { return false };
        let endpoint = &mut self.endpoints[index];
        let (waiting, len) = (endpoint.outbound.unposted(), len_of(parts));
        let has_joined = waiting > 0
            && len <= LARGEST_COPY
            && waiting + len < BATCH_BYTES as u64
            && endpoint.is_touched
            && endpoint.outbound.append_to_page(tag, len as u16, parts);
        if has_joined && let Some(token) = token.take() {
            endpoint.pending.copied.push_back((endpoint.outbound.end(), token));
        }
        has_joined
    }

    /// Sends one batch to `peer` alone. Returns whether any data left. The bookkeeping is left to the
    /// next `transmit`, so that it does not delay the packet.
    #[inline]
    pub fn transmit_to(&mut self, peer: Peer, now: Nanos, outlet: &mut impl Outlet) -> bool {
        let Ok(index) = self.find_open(peer) else { return false };
        self.touch(index);
        if self.shared.deferred_ack.is_some() && !self.endpoints[index].could_post_all(now) {
            self.apply_deferred_ack();
        }
        let has_sent = self.endpoints[index].send_data(now, &mut self.shared, outlet) > 0;
        // There may be no path yet.
        has_sent || self.serve(index, false, now, outlet) > 0
    }

    /// Returns true if the send is complete already. Otherwise an event will bring `token` back.
    #[inline]
    pub fn complete(&mut self, ticket: Ticket, token: H::Token) -> bool {
        let endpoint = &mut self.endpoints[ticket.index];
        let has_left = endpoint.outbound.posted() >= ticket.end;
        let is_copied_now = ticket.is_brief || (has_left && ticket.end - ticket.start <= LARGEST_LATE_COPY);
        if ticket.on_loan && is_copied_now {
            endpoint.outbound.end_loans(ticket.start, None, &mut self.shared.pool);
        }
        let on_loan = ticket.on_loan && !is_copied_now;
        if has_left && !on_loan {
            return true;
        }
        let sends = if on_loan { &mut endpoint.pending.lent } else { &mut endpoint.pending.copied };
        sends.push_back((ticket.end, token));
        false
    }

    /// Takes back the data of an `Event::Fragment`, or a bundle's buffer: `reopen`, then `recycle`.
    pub fn release(&mut self, peer: Peer, data: Vec<u8>) {
        self.reopen(peer, footprint(&data));
        self.recycle(data);
    }

    /// Takes fragments with this summed [`footprint`] off their peer's window.
    #[inline]
    pub fn reopen(&mut self, peer: Peer, footprint: u64) {
        if let Some(index) = self.index_of(peer)
            && self.endpoints[index].release(footprint, &mut self.shared)
        {
            self.touch(index);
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
        self.touch(index);
        Ok(())
    }

    /// Returns false, and does nothing, if `key` is taken. The host makes keys unguessable.
    pub fn register(&mut self, key: u64, memory: H::Memory, access: Access) -> bool {
        let is_free = !self.shared.regions.contains(key);
        if is_free {
            self.shared.regions.insert(key, memory, access);
        }
        is_free
    }

    /// Refuses new operations on the region. `None` if there is none. Gets that are being answered
    /// go on reading it until [`recall`](Self::recall).
    pub fn deregister(&mut self, key: u64) -> Option<Loans> {
        self.shared.regions.remove(key).map(|region| Loans { key, readers: region.readers })
    }

    /// How much of those answers `recall` would have to refuse now.
    pub fn excess(&self, loans: &Loans) -> u64 {
        let readers = loans.readers.iter().filter_map(|&reader| self.index_of(reader));
        let unposted: u64 = readers.map(|index| self.endpoints[index].outbound.unposted_of(loans.key)).sum();
        unposted.saturating_sub(MOST_RECALLED)
    }

    /// After this the memory is never touched again.
    pub fn recall(&mut self, loans: Loans) {
        let mut allowance = if self.excess(&loans) == 0 { u64::MAX } else { MOST_RECALLED };
        for reader in loans.readers {
            if let Some(index) = self.index_of(reader) {
                let Endpoint { outbound, pending, .. } = &mut self.endpoints[index];
                outbound.break_off(loans.key, &mut allowance, |end, len| pending.move_up(end, len));
                outbound.end_loans(0, Some(loans.key), &mut self.shared.pool);
            }
        }
    }

    /// Complete once the target has written all of `source`.
    pub fn put(&mut self, target: Target, source: H::Memory, token: H::Token) -> Result<(), Failure> {
        let frame = Frame::Put { key: target.key, offset: target.offset, len: source.bytes().len() as u64 };
        self.request(target.peer, frame, Some(source), None, token)
    }

    pub fn get(&mut self, target: Target, destination: H::Memory, token: H::Token) -> Result<(), Failure> {
        let frame =
            Frame::Get { key: target.key, offset: target.offset, len: destination.bytes().len() as u64 };
        self.request(target.peer, frame, None, Some(destination), token)
    }

    pub fn atomic(&mut self, target: Target, operation: Atomic, token: H::Token) -> Result<(), Failure> {
        let frame = Frame::Atomic { key: target.key, offset: target.offset, operation };
        self.request(target.peer, frame, None, None, token)
    }

    fn request(
        &mut self,
        peer: Peer,
        frame: Frame,
        source: Option<H::Memory>,
        destination: Option<H::Memory>,
        token: H::Token,
    ) -> Result<(), Failure> {
        let index = self.find_open(peer)?;
        let (endpoint, pool) = (&mut self.endpoints[index], &mut self.shared.pool);
        endpoint.outbound.push_frame(frame, pool);
        if let Some(source) = source {
            endpoint.outbound.lend(source, pool);
        }
        endpoint.pending.requests.push_back(Request {
            end: endpoint.outbound.end(),
            destination,
            filled: 0,
            token,
        });
        self.touch(index);
        Ok(())
    }
}
