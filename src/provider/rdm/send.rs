//! Sends: injected, eager or by rendezvous, and how each completes.

use std::ffi::c_void;

use libc::iovec;
use libfabric_sys::*;
use slab::Slab;
use smallvec::SmallVec;

use super::buffer::total_len;
use super::burst::Bursts;
use super::message::{Encoded, Head, RECEIPT, Region};
use super::{EAGER_SIZE, Endpoint, IDLE_FLAGS, INJECT_SIZE, IOV_LIMIT, Name, SEND_FLAGS, Token};
use crate::engine::{Error, Sent, Span, Urgency, clock};
use crate::protocol::{Access, Peer};
use crate::provider::object::{Errno, Result, require};

/// The levels of completion that only the peer can confirm.
const CONFIRMED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// A send as the application posts it. `flags` are final: the endpoint's own have been added.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub parts: &'a [iovec],
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    pub data: Option<u64>,
    pub context: *mut c_void,
    pub flags: u64,
}

impl Request<'_> {
    #[inline]
    fn entry(&self) -> fi_cq_tagged_entry {
        let flags = FI_SEND | if self.tag.is_some() { FI_TAGGED } else { FI_MSG };
        fi_cq_tagged_entry { op_context: self.context, flags, ..Default::default() }
    }
}

/// A send that is not complete.
struct Outgoing {
    peer: Peer,
    entry: fi_cq_tagged_entry,
    is_reported: bool,
    awaits_engine: bool,
    awaits_receipt: bool,
    regions: Vec<Region>,
    error: Option<Errno>,
}

#[derive(Default)]
pub struct Sends {
    /// A send's slot is also the number on its receipt.
    outgoing: Slab<Outgoing>,
    bursts: Bursts,
}

impl Sends {
    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.outgoing.is_empty()
    }

    #[inline]
    pub fn note_poll(&mut self) {
        self.bursts.end(clock);
    }
}

/// # Safety
/// `parts` stay readable for as long as the engine call that takes the spans says. `head` need only
/// outlive that call, since the engine copies so short a part at once.
#[inline]
unsafe fn spans(head: &[u8], parts: &[iovec]) -> SmallVec<[Span; IOV_LIMIT + 1]> {
    let mut spans = SmallVec::new();
    // SAFETY: the caller's promise.
    unsafe {
        spans.push(Span::new(head.as_ptr(), head.len()));
        parts.iter().for_each(|part| spans.push(Span::new(part.iov_base.cast(), part.iov_len)));
    }
    spans
}

#[inline]
fn urgency(waits: bool) -> Urgency {
    if waits { Urgency::More } else { Urgency::Normal }
}

impl Endpoint {
    /// # Safety
    /// The memory of the request's parts stays readable as fi_msg(3) asks.
    #[inline]
    pub(super) unsafe fn send(&self, request: &Request<'_>) -> Result {
        let (av, len, flags) = (self.admit(&self.transmit)?, total_len(request.parts)?, request.flags);
        require(flags & !(SEND_FLAGS | IDLE_FLAGS) == 0, Errno::BAD_FLAGS)?;
        if flags & FI_INJECT != 0 {
            require(flags & FI_MATCH_COMPLETE == 0, Errno::BAD_FLAGS)?;
            require(len <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
        }
        let peer = av.with_reliable(request.to, Name::peer)?;
        // SAFETY: the caller's promise.
        match self.with_peer(av, request.to, || unsafe { self.start(peer, request, len) }) {
            Err(errno) if errno != Errno::AGAIN && flags & (FI_INJECT | FI_COMPLETION) != FI_INJECT => {
                self.transmit.fail(request.entry(), errno, 0);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// `send`, less all that the inject calls cannot ask for.
    ///
    /// # Safety
    /// `len` bytes at `buffer` are readable.
    #[inline(always)]
    pub(super) unsafe fn inject(&self, buffer: *const u8, len: usize, to: fi_addr_t, head: Head) -> Result {
        let av = self.admit(&self.transmit)?;
        require(len <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
        let peer = av.with_reliable(to, Name::peer)?;
        let bursts = &mut self.sends.borrow_mut().bursts;
        let encoded = Encoded::new(head, None);
        // SAFETY: both are copied before the engine's call returns.
        let spans =
            unsafe { [Span::new(encoded.bytes().as_ptr(), encoded.bytes().len()), Span::new(buffer, len)] };
        if bursts.may_join(peer) && self.engine.join_burst(peer, encoded.kind, &spans) {
            bursts.note_join();
        } else {
            let part = iovec { iov_base: buffer.cast_mut().cast(), iov_len: len };
            // SAFETY: the caller's promise.
            self.with_peer(av, to, move || unsafe { self.copy(bursts, peer, head, &[part], false) })?;
        }
        self.transmit.succeed(fi_cq_tagged_entry { flags: FI_SEND, ..Default::default() }, false);
        Ok(())
    }

    /// Sends a copy that nobody waits for. With `has_more` it is held whatever `bursts` says.
    ///
    /// # Safety
    /// The memory of `parts` is readable.
    #[inline(never)]
    unsafe fn copy(
        &self,
        bursts: &mut Bursts,
        peer: Peer,
        head: Head,
        parts: &[iovec],
        has_more: bool,
    ) -> std::result::Result<(), Error> {
        let head = Encoded::new(head, None);
        // SAFETY: all is copied before the engine's call returns.
        let spans = unsafe { spans(head.bytes(), parts) };
        bursts.inject(peer, clock, |holds| {
            self.engine.send_copy(peer, head.kind, &spans, urgency(holds || has_more))
        })
    }

    /// Leaves no trace if it fails.
    ///
    /// # Safety
    /// As for `send`.
    #[inline]
    unsafe fn start(&self, peer: Peer, request: &Request<'_>, len: usize) -> std::result::Result<(), Error> {
        let Sends { outgoing, bursts } = &mut *self.sends.borrow_mut();
        let (flags, slot) = (request.flags, outgoing.vacant_key());
        let is_reported = flags & FI_COMPLETION != 0;
        let is_offered = len > EAGER_SIZE || flags & FI_MATCH_COMPLETE != 0;
        let awaits_receipt = is_offered || flags & CONFIRMED != 0;
        let head =
            Head { tag: request.tag, data: request.data, receipt: awaits_receipt.then_some(slot as u64) };
        let has_more = flags & FI_MORE != 0;

        let mut regions = Vec::new();
        let awaits_engine = if is_offered {
            // SAFETY: the caller's promise.
            regions = unsafe { self.offer(peer, head, request.parts, urgency(has_more)) }?;
            false
        } else if flags & FI_INJECT != 0 || (!is_reported && len <= INJECT_SIZE) {
            // Nobody waits for a send that is not reported, so nobody would flush it either.
            // SAFETY: the caller's promise.
            unsafe { self.copy(bursts, peer, head, request.parts, has_more) }?;
            false
        } else {
            let head = Encoded::new(head, None);
            // SAFETY: the caller's promise.
            let spans = unsafe { spans(head.bytes(), request.parts) };
            self.engine.send(peer, head.kind, &spans, urgency(has_more), Token::Send(slot))? == Sent::Pending
        };

        let entry = request.entry();

        if awaits_engine || awaits_receipt {
            outgoing.insert(Outgoing {
                peer,
                entry,
                is_reported,
                awaits_engine,
                awaits_receipt,
                regions,
                error: None,
            });
        } else {
            self.transmit.succeed(entry, is_reported);
        }
        Ok(())
    }

    /// # Safety
    /// `parts` stay readable until the regions are withdrawn.
    unsafe fn offer(
        &self,
        peer: Peer,
        head: Head,
        parts: &[iovec],
        urgency: Urgency,
    ) -> std::result::Result<Vec<Region>, Error> {
        let register = |part: &iovec| {
            // SAFETY: the caller's promise.
            let span = unsafe { Span::new(part.iov_base.cast(), part.iov_len) };
            Ok(Region { key: self.engine.register(span, Access::GET)?, len: part.iov_len })
        };
        let regions = parts.iter().map(register).collect::<std::result::Result<Vec<_>, Error>>()?;
        let head = Encoded::new(head, Some(&regions));
        self.send_words(peer, head.kind, head.bytes(), urgency).inspect_err(|_| self.withdraw(&regions))?;
        Ok(regions)
    }

    fn withdraw(&self, regions: &[Region]) {
        // An engine that refuses has stopped, and reads nothing any more.
        regions.iter().for_each(|region| drop(self.engine.deregister(region.key)));
    }

    /// Unlike a copy, this is never refused for want of room.
    pub(super) fn send_words(
        &self,
        peer: Peer,
        kind: u8,
        words: &[u8],
        urgency: Urgency,
    ) -> std::result::Result<(), Error> {
        // SAFETY: there are no parts but the head.
        self.engine.send(peer, kind, &unsafe { spans(words, &[]) }, urgency, Token::Nothing).map(drop)
    }

    #[inline]
    pub(super) fn send_receipt(&self, peer: Peer, number: Option<u64>) {
        if let Some(number) = number {
            // A peer that has ended needs none.
            let _ = self.send_words(peer, RECEIPT, &number.to_le_bytes(), Urgency::Normal);
        }
    }

    pub(super) fn on_receipt(&self, peer: Peer, number: u64) {
        let awaits = |send: &Outgoing| send.peer == peer && send.awaits_receipt;
        if self.sends.borrow().outgoing.get(number as usize).is_some_and(awaits) {
            self.advance(number as usize, None, |send| send.awaits_receipt = false);
        }
    }

    #[inline]
    pub(super) fn on_sent(&self, slot: usize, error: Option<Errno>) {
        self.advance(slot, error, |send| send.awaits_engine = false);
    }

    /// Gives up on the peer's receipts, and counts its sends. The engine fails those that it holds.
    pub(super) fn fail_sends(&self, peer: Peer, errno: Errno) -> usize {
        let slots: Vec<_> = self
            .sends
            .borrow()
            .outgoing
            .iter()
            .filter(|(_, send)| send.peer == peer)
            .map(|(slot, _)| slot)
            .collect();
        slots.iter().for_each(|&slot| self.advance(slot, Some(errno), |send| send.awaits_receipt = false));
        slots.len()
    }

    /// Applies `change`, and completes the send if it awaits nothing more.
    #[inline]
    fn advance(&self, slot: usize, error: Option<Errno>, change: impl FnOnce(&mut Outgoing)) {
        let outgoing = &mut self.sends.borrow_mut().outgoing;
        let send = &mut outgoing[slot];
        change(send);
        send.error = send.error.or(error);
        if !send.awaits_engine && !send.awaits_receipt {
            let Outgoing { entry, is_reported, regions, error, .. } = outgoing.remove(slot);
            self.withdraw(&regions);
            match error {
                None => self.transmit.succeed(entry, is_reported),
                Some(errno) => self.transmit.fail(entry, errno, 0),
            }
        }
    }
}
