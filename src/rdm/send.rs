//! Sends: injected, eager or by rendezvous, and how each completes.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use libc::iovec;
use libfabric_sys::*;
use slab::Slab;
use smallvec::SmallVec;

use super::buffer::{Buffer, total_len};
use super::message::{ASK, BLOCKED, Encoded, MessageHeader, Payload, RECEIPT, RmaIov};
use super::windows::{EagerWindow, EagerWindows, SendProtocol};
use super::{EAGER_SIZE, IDLE_FLAGS, INJECT_SIZE, IOV_LIMIT, RdmEndpoint, SEND_FLAGS, Token};
use crate::engine::{Error, Upcall, Urgency};
use crate::ofi::av::Av;
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::time::Nanos;
use crate::protocol::{Peer, Sent};
use crate::system::{Span, clock};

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

    /// Nobody waits for a send that is not reported, so it is treated as an inject.
    #[inline]
    fn is_copied(&self, len: usize) -> bool {
        self.flags & FI_INJECT != 0
            || (self.flags & (FI_COMPLETION | FI_MATCH_COMPLETE) == 0 && len <= INJECT_SIZE)
    }
}

/// A send that is not complete.
struct Outgoing {
    peer: Peer,
    /// Absent if the application has had its completion, and only our copy is left.
    entry: Option<fi_cq_tagged_entry>,
    is_reported: bool,
    awaits_engine: bool,
    awaits_receipt: bool,
    regions: Vec<RmaIov>,
    /// What the regions lie in, if that is not the application's buffer.
    copy: Option<Vec<u8>>,
    error: Option<Errno>,
}

#[derive(Default)]
pub struct Sends {
    /// A send's slot is also the number on its receipt.
    outgoing: Slab<Outgoing>,
    pub windows: EagerWindows,
}

impl Sends {
    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The peer of each unfinished send.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.outgoing.iter().map(|(_, send)| send.peer)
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

impl RdmEndpoint {
    /// # Safety
    /// The memory of the request's parts stays readable as fi_msg(3) asks.
    #[inline]
    pub(super) unsafe fn send(&self, request: &SendRequest<'_>) -> Result {
        let (av, len, flags) = (self.admit(&self.transmit)?, total_len(request.parts)?, request.flags);
        require(flags & !(SEND_FLAGS | IDLE_FLAGS) == 0, Errno::BAD_FLAGS)?;
        if flags & FI_INJECT != 0 {
            require(flags & FI_MATCH_COMPLETE == 0, Errno::BAD_FLAGS)?;
            require(len <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
        }
        let peer = Peer(av.peer(request.to)?);
        let protocol = if len > EAGER_SIZE || flags & FI_MATCH_COMPLETE != 0 {
            SendProtocol::Rendezvous
        } else {
            self.choose_protocol(av, peer, len, request.is_copied(len))
        };
        require(protocol != SendProtocol::Refused, Errno::AGAIN)?;
        // SAFETY: the caller's promise.
        let started =
            self.with_peer(av, request.to, || unsafe { self.start(av, peer, request, len, protocol) });
        self.schedule_chores();
        match started {
            Err(errno) if errno != Errno::AGAIN && flags & (FI_INJECT | FI_COMPLETION) != FI_INJECT => {
                self.transmit.fail(request.entry(), errno, 0);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// For a message that is short enough to be eager.
    #[inline]
    fn choose_protocol(&self, av: &Av, peer: Peer, len: usize, is_copied: bool) -> SendProtocol {
        let has_room = || {
            let windows = &mut self.sends.borrow_mut().windows;
            let window = windows.of(peer, || av.peer_count());
            // Before a message and never after the last, or the peer could close with the ask on its way.
            if window.should_ask() {
                self.send_control(peer, ASK, window.ask(av.peer_count()) as u64);
            }
            window.has_room()
        };
        if has_room() {
            return SendProtocol::Eager;
        }
        // A run of sends need not have polled, and the window update may be here.
        self.poll();
        if has_room() {
            SendProtocol::Eager
        } else if is_copied {
            let is_mutual = self.receives.borrow().budget.holds_back(peer);
            let (windows, now) = (&mut self.sends.borrow_mut().windows, clock());
            let window = windows.of(peer, || av.peer_count());
            let protocol = window.protocol_when_full(len, is_mutual, now);
            if protocol == SendProtocol::Refused && window.report_blocked(now) {
                self.send_control(peer, BLOCKED, 0);
            }
            protocol
        } else {
            SendProtocol::Rendezvous
        }
    }

    pub(super) fn on_window_answer(&self, peer: Peer, apply: impl FnOnce(&mut EagerWindow)) {
        match self.sends.borrow_mut().windows.existing(peer) {
            Some(window) => apply(window),
            // This late answer has made the engine take a removed peer back.
            None => self.housekeeping.borrow_mut().add_leaving(peer),
        }
    }

    /// `send`, less all that the inject calls cannot ask for.
    ///
    /// # Safety
    /// `len` bytes at `buffer` are readable.
    #[inline(always)]
    pub(super) unsafe fn inject(
        &self,
        buffer: *const u8,
        len: usize,
        to: fi_addr_t,
        head: MessageHeader,
    ) -> Result {
        let av = self.admit(&self.transmit)?;
        require(len <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
        let peer = Peer(av.peer(to)?);
        let part = iovec { iov_base: buffer.cast_mut().cast(), iov_len: len };
        let mut sends = self.sends.borrow_mut();
        let window = sends.windows.of(peer, || av.peer_count());
        if !window.has_room() || window.should_ask() {
            drop(sends);
            let MessageHeader { tag, data, .. } = head;
            let request =
                SendRequest { parts: &[part], to, tag, data, context: null_mut(), flags: FI_INJECT };
            // SAFETY: the caller's promise.
            return unsafe { self.send_out_of_line(&request) };
        }
        let encoded = Encoded::new(head, None);
        // SAFETY: both are copied before the engine's call returns.
        let spans =
            unsafe { [Span::new(encoded.bytes().as_ptr(), encoded.bytes().len()), Span::new(buffer, len)] };
        self.with_peer(av, to, || self.engine.send_copy(peer, encoded.kind, &spans, Urgency::Normal))?;
        window.charge(len);
        self.transmit.succeed(fi_cq_tagged_entry { flags: FI_SEND, ..Default::default() }, false);
        Ok(())
    }

    /// # Safety
    /// As for `send`.
    #[cold]
    unsafe fn send_out_of_line(&self, request: &SendRequest<'_>) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.send(request) }
    }

    /// Leaves no trace if it fails.
    ///
    /// # Safety
    /// As for `send`.
    #[inline]
    unsafe fn start(
        &self,
        av: &Av,
        peer: Peer,
        request: &SendRequest<'_>,
        len: usize,
        protocol: SendProtocol,
    ) -> std::result::Result<(), Error> {
        let Sends { outgoing, windows } = &mut *self.sends.borrow_mut();
        let (flags, slot) = (request.flags, outgoing.vacant_key());
        let (is_reported, is_copied) = (flags & FI_COMPLETION != 0, request.is_copied(len));
        let awaits_receipt = protocol == SendProtocol::Rendezvous || flags & CONFIRMED != 0;
        let head = MessageHeader {
            tag: request.tag,
            data: request.data,
            receipt: awaits_receipt.then_some(slot as u64),
            needs_match: flags & FI_MATCH_COMPLETE != 0,
        };
        let has_more = flags & FI_MORE != 0;

        let (mut regions, mut copy, mut awaits_engine) = (Vec::new(), None, false);
        // SAFETY: the caller's promise. A copy stays with its send until the regions are withdrawn.
        unsafe {
            match (protocol, is_copied) {
                (SendProtocol::Rendezvous, true) => {
                    let bytes = copy.insert(Buffer::new(request.parts).map_or(Vec::new(), Buffer::into_vec));
                    let part = iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
                    regions = self.offer(peer, head, &[part], urgency(has_more))?;
                    windows.of(peer, || av.peer_count()).add_copy(len);
                }
                (SendProtocol::Rendezvous, false) => {
                    regions = self.offer(peer, head, request.parts, urgency(has_more))?
                }
                (_, true) => {
                    let head = Encoded::new(head, None);
                    self.engine.send_copy(
                        peer,
                        head.kind,
                        &spans(head.bytes(), request.parts),
                        urgency(has_more),
                    )?
                }
                (_, false) => {
                    let head = Encoded::new(head, None);
                    let spans = spans(head.bytes(), request.parts);
                    let sent =
                        self.engine.send(peer, head.kind, &spans, urgency(has_more), Token::Send(slot))?;
                    awaits_engine = sent == Sent::Pending;
                }
            }
        }
        if protocol == SendProtocol::Eager {
            windows.of(peer, || av.peer_count()).charge(len);
        }

        let is_complete =
            if copy.is_some() { flags & CONFIRMED == 0 } else { !awaits_engine && !awaits_receipt };
        if is_complete {
            self.transmit.succeed(request.entry(), is_reported);
        }
        if awaits_engine || awaits_receipt {
            let entry = (!is_complete).then(|| request.entry());
            outgoing.insert(Outgoing {
                peer,
                entry,
                is_reported,
                awaits_engine,
                awaits_receipt,
                regions,
                copy,
                error: None,
            });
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
    ) -> std::result::Result<Vec<RmaIov>, Error> {
        let register = |part: &iovec| {
            // SAFETY: the caller's promise.
            let span = unsafe { Span::new(part.iov_base.cast(), part.iov_len) };
            Ok(RmaIov { key: self.engine.offer(peer, span)?, len: part.iov_len })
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

    /// Waits until peers have read the copies on offer, which the application takes for sent.
    /// Returns whether they all have.
    pub(super) fn await_copies(&self, timeout: Nanos) -> bool {
        if self.sends.borrow().outgoing.iter().all(|(_, send)| send.entry.is_some()) {
            return true;
        }
        let deadline = clock() + timeout;
        // Unfinished operations get no completion.
        self.sends.borrow_mut().outgoing.retain(|_, send| {
            if send.entry.is_some() {
                self.withdraw(&send.regions);
            }
            send.entry.is_none()
        });
        while self.sends.borrow().has_unfinished() && clock() < deadline {
            let heard = self.engine.progress(|upcall| match upcall {
                Upcall::Fragment { peer, tag, data } => {
                    if let Some(Payload::Receipt(number)) = Payload::parse(tag, data) {
                        self.on_receipt(peer, number);
                    }
                }
                Upcall::PeerEnded { peer, failure, .. } => _ = self.fail_sends(peer, failure.into()),
                Upcall::Completed { .. } | Upcall::Silent { .. } => {}
            });
            match heard {
                Ok(0) => std::thread::sleep(Duration::from_micros(100)),
                Ok(_) => {}
                Err(_) => break,
            }
        }
        !self.sends.borrow().has_unfinished()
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
        let slots: Vec<_> = self
            .sends
            .borrow()
            .outgoing
            .iter()
            .filter(|(_, send)| send.peer == peer)
            .map(|(slot, send)| (slot, send.entry.is_some()))
            .collect();
        slots
            .iter()
            .for_each(|&(slot, _)| self.advance(slot, Some(errno), |send| send.awaits_receipt = false));
        slots.iter().filter(|(_, is_open)| *is_open).count()
    }

    /// Applies `change`, and completes the send if it awaits nothing more.
    #[inline]
    fn advance(&self, slot: usize, error: Option<Errno>, change: impl FnOnce(&mut Outgoing)) {
        let Sends { outgoing, windows, .. } = &mut *self.sends.borrow_mut();
        let send = &mut outgoing[slot];
        change(send);
        send.error = send.error.or(error);
        if !send.awaits_engine && !send.awaits_receipt {
            let Outgoing { peer, entry, is_reported, regions, copy, error, .. } = outgoing.remove(slot);
            self.withdraw(&regions);
            if let Some(copy) = copy
                && let Some(window) = windows.existing(peer)
            {
                window.remove_copy(copy.len());
            }
            match (entry, error) {
                (None, _) => {}
                (Some(entry), None) => self.transmit.succeed(entry, is_reported),
                (Some(entry), Some(errno)) => self.transmit.fail(entry, errno, 0),
            }
        }
    }
}
