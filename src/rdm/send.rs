//! Sends: injected, eager or by rendezvous, and how each completes.

use std::ffi::c_void;
use std::ptr::null_mut;

use libc::iovec;
use libfabric_sys::*;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use smallvec::SmallVec;

use super::buffer::total_len;
use super::credit::Credit;
use super::message::{ASK, Encoded, MessageHeader, RECEIPT, RmaIov};
use super::mpi::MPICH_INJECT_SIZE;
use super::{Caller, EAGER_SIZE, Host, IDLE_FLAGS, INJECT_SIZE, IOV_LIMIT, RdmEndpoint, SEND_FLAGS, Token};
use crate::engine::{Error, Urgency};
use crate::ofi::av::Av;
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::{Peer, Sent};
use crate::system::Span;

/// The levels of completion that only the peer can confirm.
const CONFIRMED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// A send as the application posts it. `flags` are final: the endpoint's own have been added.
#[derive(Clone, Copy)]
pub struct SendRequest<'a> {
    pub parts: &'a [iovec],
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    pub data: Option<u64>,
    pub context: *mut c_void,
    pub flags: u64,
}

impl SendRequest<'_> {
    #[inline]
    fn entry(&self) -> fi_cq_tagged_entry {
        let flags = FI_SEND | if self.tag.is_some() { FI_TAGGED } else { FI_MSG };
        fi_cq_tagged_entry { op_context: self.context, flags, ..Default::default() }
    }

    /// Nobody waits for a send that is not reported, so nobody would flush it.
    #[inline]
    fn is_copied(&self, len: usize) -> bool {
        self.flags & FI_INJECT != 0 || (self.flags & FI_COMPLETION == 0 && len <= INJECT_SIZE)
    }
}

/// A send that is not complete.
struct Outgoing {
    peer: Peer,
    entry: fi_cq_tagged_entry,
    is_reported: bool,
    awaits_engine: bool,
    awaits_receipt: bool,
    regions: Vec<RmaIov>,
    error: Option<Errno>,
}

#[derive(Default)]
pub struct Sends {
    /// A send's slot is also the number on its receipt.
    outgoing: Slab<Outgoing>,
    pub credits: FxHashMap<Peer, Credit>,
    /// The peers for whose credit an inject has waited since the last housekeeping.
    pub starved: FxHashSet<Peer>,
    /// A short inject has been refused since this was last cleared.
    pub has_refused: bool,
    /// A send has ended in an error since this was last cleared.
    pub has_failed: bool,
}

impl Sends {
    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.outgoing.is_empty()
    }

    #[inline(always)]
    fn credit(&mut self, av: &Av, peer: Peer) -> &mut Credit {
        self.credits.entry(peer).or_insert_with(|| Credit::new(av.peer_count()))
    }

    pub fn awaits_peers(&self) -> bool {
        self.has_unfinished() || !self.starved.is_empty()
    }

    /// The peer of each unfinished send.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.outgoing.iter().take(self.outgoing.len()).map(|(_, send)| send.peer)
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

impl<H: Host> RdmEndpoint<H> {
    /// # Safety
    /// The memory of the request's parts stays readable as fi_msg(3) asks.
    #[inline]
    pub unsafe fn send(&self, request: &SendRequest<'_>) -> Result {
        let (av, len, flags) = (self.admit(&self.transmit)?, total_len(request.parts)?, request.flags);
        require(flags & !(SEND_FLAGS | IDLE_FLAGS) == 0, Errno::BAD_FLAGS)?;
        if flags & FI_INJECT != 0 {
            require(flags & FI_MATCH_COMPLETE == 0, Errno::BAD_FLAGS)?;
            require(len <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
        }
        let peer = Peer(av.peer(request.to)?);
        let is_eager = len <= EAGER_SIZE && flags & FI_MATCH_COMPLETE == 0 && self.has_credit(av, peer);
        if !is_eager && request.is_copied(len) && flags & FI_MATCH_COMPLETE == 0 {
            let sends = &mut *self.sends.borrow_mut();
            sends.has_refused |= len <= MPICH_INJECT_SIZE;
            sends.starved.insert(peer);
            return Err(Errno::AGAIN);
        }
        // SAFETY: the caller's promise.
        let started = self.with_peer(av, request.to, || unsafe { self.start(peer, request, len, is_eager) });
        self.schedule_chores();
        match started {
            Err(errno) if self.excuses(errno) => {
                self.transmit.succeed(request.entry(), flags & FI_COMPLETION != 0)
            }
            Err(errno) if errno != Errno::AGAIN && flags & (FI_INJECT | FI_COMPLETION) != FI_INJECT => {
                self.transmit.fail(request.entry(), errno, 0)
            }
            outcome => return outcome,
        }
        Ok(())
    }

    /// MPICH's default flags ask for delivery for the sake of its windows, and it would have injected a short
    /// message but for `MPICH_INJECT_SIZE`. So while there is credit, that is what becomes of it.
    ///
    /// # Safety
    /// As for `send`.
    #[inline]
    pub unsafe fn send_for_mpich(&self, request: SendRequest<'_>) -> Result {
        let av = self.av()?;
        if let &[part] = request.parts
            && part.iov_len <= INJECT_SIZE
            && self.has_credit(av, Peer(av.peer(request.to)?))
        {
            let injected = SendRequest { parts: &[part], context: null_mut(), flags: FI_INJECT, ..request };
            let was_called = self.was_called.get();
            // SAFETY: the caller's promise.
            if unsafe { self.send(&injected) }.is_ok() {
                // Reading this entry must not poll, or the messages of a burst would leave one by one.
                self.was_called.set(was_called);
                if request.flags & FI_COMPLETION != 0 {
                    self.transmit.report(request.entry());
                }
                return Ok(());
            }
        }
        // SAFETY: as above.
        unsafe { self.send(&request) }
    }

    /// Whether a rank finalizes before or after a message that it never receives is chance, and must not decide a job.
    #[cold]
    fn excuses(&self, errno: Errno) -> bool {
        let is_excused = self.caller != Caller::Plain && errno == Errno(FI_ECONNRESET);
        if is_excused {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| log::warn!("a peer has closed without receiving all that was sent to it"));
        }
        is_excused
    }

    #[inline]
    fn has_credit(&self, av: &Av, peer: Peer) -> bool {
        let has_room = || {
            let sends = &mut self.sends.borrow_mut();
            let credit = sends.credit(av, peer);
            // Before a message and never after the last, or the peer could close with the ask on its way.
            if credit.should_ask() {
                credit.note_ask();
                self.send_control(peer, ASK, 0);
            }
            credit.has_room()
        };
        // A run of sends need not have polled, and the grant may be here.
        has_room() || {
            self.poll();
            has_room()
        }
    }

    pub(super) fn on_grant(&self, peer: Peer, amount: u64) {
        match self.sends.borrow_mut().credits.get_mut(&peer) {
            Some(credit) => credit.on_grant(amount),
            // This late answer has made the engine take a removed peer back.
            None => self.housekeeping.borrow_mut().add_leaving(peer),
        }
    }

    /// # Safety
    /// `len` bytes at `buffer` are readable.
    #[inline]
    pub unsafe fn inject(&self, buffer: *const u8, len: usize, to: fi_addr_t, head: MessageHeader) -> Result {
        let (parts, MessageHeader { tag, data, .. }) =
            (&[iovec { iov_base: buffer.cast_mut().cast(), iov_len: len }], head);
        // SAFETY: the caller's promise.
        unsafe { self.send(&SendRequest { parts, to, tag, data, context: null_mut(), flags: FI_INJECT }) }
    }

    /// Leaves no trace if it fails.
    ///
    /// # Safety
    /// As for `send`.
    #[inline]
    unsafe fn start(
        &self,
        peer: Peer,
        request: &SendRequest<'_>,
        len: usize,
        is_eager: bool,
    ) -> std::result::Result<(), Error> {
        let Sends { outgoing, credits, .. } = &mut *self.sends.borrow_mut();
        let (flags, slot) = (request.flags, outgoing.vacant_key());
        let is_reported = flags & FI_COMPLETION != 0;
        let awaits_receipt = !is_eager || flags & CONFIRMED != 0;
        let head = MessageHeader {
            tag: request.tag,
            data: request.data,
            receipt: awaits_receipt.then_some(slot as u64),
            needs_match: flags & FI_MATCH_COMPLETE != 0,
        };
        let urgency = if flags & FI_MORE != 0 { Urgency::More } else { Urgency::Normal };

        let (mut regions, mut awaits_engine) = (Vec::new(), false);
        if is_eager {
            let head = Encoded::new(head, None);
            // SAFETY: the caller's promise.
            let spans = unsafe { spans(head.bytes(), request.parts) };
            if request.is_copied(len) {
                self.engine.send_copy(peer, head.kind, &spans, urgency)?;
            } else {
                awaits_engine =
                    self.engine.send(peer, head.kind, &spans, urgency, Token::Send(slot))? == Sent::Pending;
            }
            credits.entry(peer).and_modify(|credit| credit.spend(len));
        } else {
            let may_push = credits.get(&peer).is_none_or(Credit::has_room);
            // SAFETY: as above.
            regions = unsafe { self.offer(peer, head, request.parts, urgency, may_push) }?;
        }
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
        head: MessageHeader,
        parts: &[iovec],
        urgency: Urgency,
        may_push: bool,
    ) -> std::result::Result<Vec<RmaIov>, Error> {
        let register = |part: &iovec| {
            // SAFETY: the caller's promise.
            let span = unsafe { Span::new(part.iov_base.cast(), part.iov_len) };
            Ok(RmaIov { key: self.engine.offer_as(peer, span, may_push)?, len: part.iov_len })
        };
        let mut regions = Vec::with_capacity(parts.len());
        for part in parts {
            let region: std::result::Result<_, Error> = register(part);
            regions.push(region.inspect_err(|_| self.withdraw(&regions))?);
        }
        let head = Encoded::new(head, Some(&regions));
        self.send_words(peer, head.kind, head.bytes(), urgency).inspect_err(|_| self.withdraw(&regions))?;
        Ok(regions)
    }

    fn withdraw(&self, regions: &[RmaIov]) {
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

    pub(super) fn send_control(&self, peer: Peer, kind: u8, word: u64) {
        // A peer that has ended needs none.
        let _ = self.send_words(peer, kind, &word.to_le_bytes(), Urgency::Normal);
    }

    #[inline]
    pub(super) fn send_receipt(&self, peer: Peer, number: Option<u64>) {
        if let Some(number) = number {
            self.send_control(peer, RECEIPT, number);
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

    /// Gives up on the peer's receipts, and counts the sends that report it. The engine fails those that it holds.
    pub(super) fn fail_sends(&self, peer: Peer, errno: Errno) -> usize {
        let slots: Vec<_> = {
            let Sends { outgoing, credits, .. } = &mut *self.sends.borrow_mut();
            // No grant will come, and an inject must get as far as its error.
            credits.entry(peer).and_modify(|credit| credit.on_grant(u64::MAX));
            outgoing
                .iter()
                .take(outgoing.len())
                .filter(|(_, send)| send.peer == peer)
                .map(|(slot, _)| slot)
                .collect()
        };
        slots.iter().for_each(|&slot| self.advance(slot, Some(errno), |send| send.awaits_receipt = false));
        slots.len()
    }

    /// Applies `change`, and completes the send if it awaits nothing more.
    #[inline]
    fn advance(&self, slot: usize, error: Option<Errno>, change: impl FnOnce(&mut Outgoing)) {
        let Sends { outgoing, has_failed, .. } = &mut *self.sends.borrow_mut();
        let send = &mut outgoing[slot];
        change(send);
        send.error = send.error.or(error);
        if !send.awaits_engine && !send.awaits_receipt {
            let Outgoing { entry, is_reported, regions, error, .. } = outgoing.remove(slot);
            self.withdraw(&regions);
            match error.filter(|&errno| !self.excuses(errno)) {
                None => self.transmit.succeed(entry, is_reported),
                Some(errno) => {
                    *has_failed = true;
                    self.transmit.fail(entry, errno, 0)
                }
            }
        }
    }
}
