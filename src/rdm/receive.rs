//! Receives: posting, peeking, claiming and cancelling them, and placing the messages that they match.

mod fetching;
mod storing;

use std::ffi::{c_int, c_void};
use std::rc::Rc;

use libc::iovec;
use libfabric_sys::*;
use rustc_hash::FxHashMap;

use self::fetching::{Fetches, Taker};
use self::storing::Storing;
use super::buffer::Buffer;
use super::credit::Ledger;
use super::matching::{Envelope, Named, Posted, Selector, Unexpected};
use super::message::{MessageBody, MessageHeader};
use super::{EAGER_SIZE, Host, IDLE_FLAGS, INJECT_SIZE, RdmEndpoint};
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::Peer;

const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// A receive as the application posts it. `flags` are final: the endpoint's own have been added.
#[derive(Clone, Copy)]
pub struct ReceiveRequest<'a> {
    pub parts: &'a [iovec],
    pub from: fi_addr_t,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub context: *mut c_void,
    pub flags: u64,
}

pub struct Message<'a> {
    pub source: Peer,
    pub head: MessageHeader,
    pub body: MessageBody<'a>,
}

/// How a receive is to be reported.
struct Report {
    context: *mut c_void,
    /// `FI_MSG` or `FI_TAGGED`.
    kind: u64,
    is_reported: bool,
    /// A multi-receive buffer and each message in it hold a share. The last to end releases the buffer.
    share: Option<Rc<()>>,
}

impl Report {
    #[inline]
    fn entry(&self) -> fi_cq_tagged_entry {
        fi_cq_tagged_entry { op_context: self.context, flags: FI_RECV | self.kind, ..Default::default() }
    }

    /// The entry that tells of the whole of `message`.
    #[inline]
    fn describe(&self, message: &Message<'_>) -> fi_cq_tagged_entry {
        let (MessageHeader { tag, data, .. }, len) = (message.head, message.body.len());
        let entry = self.entry();
        let flags = entry.flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        fi_cq_tagged_entry { flags, len, tag: tag.unwrap_or(0), data: data.unwrap_or(0), ..entry }
    }
}

struct Receive {
    buffer: Buffer,
    report: Report,
}

impl Named for Receive {
    fn name(&self) -> usize {
        self.report.context.addr()
    }
}

/// A receive that has met its message.
struct MatchedReceive {
    entry: fi_cq_tagged_entry,
    report: Report,
    overflow: usize,
    error: Option<Errno>,
}

#[derive(Default)]
pub struct Queues {
    posted: Posted<Receive>,
    pub unexpected: Unexpected<Message<'static>>,
}

pub struct Receives {
    /// For `FI_MSG`, then for `FI_TAGGED`.
    pub queues: [Queues; 2],
    /// By the context that claimed them.
    claimed: FxHashMap<*mut c_void, Message<'static>>,
    pub fetches: Fetches,
    pub ledger: Ledger,
    storing: Storing,
    pub dead: FxHashMap<Peer, Errno>,
    pub min_multi_recv: usize,
}

impl Default for Receives {
    fn default() -> Self {
        let (queues, claimed, fetches, ledger, storing, dead) = Default::default();
        Receives { queues, claimed, fetches, ledger, storing, dead, min_multi_recv: INJECT_SIZE }
    }
}

impl Receives {
    pub fn has_messages(&self) -> bool {
        self.fetches.is_running()
            || !self.claimed.is_empty()
            || self.queues.iter().any(|queues| !queues.unexpected.is_empty())
    }

    /// Those from which we read, or may have to.
    pub fn offering_peers(&self) -> impl Iterator<Item = Peer> {
        let waiting =
            self.queues.iter().flat_map(|queues| queues.unexpected.iter()).chain(self.claimed.values());
        let offers = waiting.filter(|message| matches!(message.body, MessageBody::Offer(_)));
        offers.map(|message| message.source).chain(self.fetches.sources())
    }
}

impl Receive {
    /// A multi-receive buffer is given up, rather than cut a message that a fresh one may hold.
    #[inline]
    fn is_too_full_for(&self, len: usize) -> bool {
        self.report.share.is_some() && self.buffer.is_used() && len > self.buffer.len()
    }

    /// Room for one message in a multi-receive buffer, if that leaves it at least `least` bytes.
    #[inline]
    fn split(&mut self, len: usize, least: usize) -> Option<Receive> {
        let share =
            self.report.share.as_ref().filter(|_| self.buffer.len().saturating_sub(len) >= least.max(1))?;
        Some(Receive {
            buffer: self.buffer.split(len),
            report: Report { share: Some(share.clone()), ..self.report },
        })
    }
}

impl<H: Host> RdmEndpoint<H> {
    /// # Safety
    /// The memory of the request's parts stays writable as fi_msg(3) asks.
    #[inline]
    pub unsafe fn post_receive(&self, request: &ReceiveRequest<'_>) -> Result {
        let (av, flags) = (self.admit(&self.receive)?, request.flags);
        let (kind, allowed) =
            if request.tag.is_some() { (FI_TAGGED, PROBE_FLAGS) } else { (FI_MSG, FI_MULTI_RECV) };
        require(flags & !(FI_COMPLETION | IDLE_FLAGS | allowed) == 0, Errno::BAD_FLAGS)?;
        require(flags & FI_MULTI_RECV == 0 || request.parts.len() == 1, Errno::INVALID)?;
        let share = (flags & FI_MULTI_RECV != 0).then(Rc::default);
        let report =
            Report { context: request.context, kind, is_reported: flags & FI_COMPLETION != 0, share };
        let receives = &mut *self.receives.borrow_mut();
        // SAFETY: the caller's promise.
        let buffer = || unsafe { Buffer::new(request.parts) };
        let selector = || {
            let is_directed = self.is_directed && request.from != FI_ADDR_UNSPEC;
            let source = is_directed.then(|| av.peer(request.from).map(Peer)).transpose()?;
            Ok::<_, Errno>(Selector { source, tag: request.tag.unwrap_or(0), ignore: request.ignore })
        };
        match flags & PROBE_FLAGS {
            0 => self.post(receives, selector()?, Receive { buffer: buffer()?, report }),
            FI_DISCARD | PROBE_FLAGS => return Err(Errno::BAD_FLAGS),
            probe if probe & FI_PEEK != 0 => self.peek(receives, selector()?, report, probe)?,
            probe => {
                let buffer = (probe == FI_CLAIM).then(buffer).transpose()?;
                let message = receives.claimed.remove(&report.context).ok_or(Errno::INVALID)?;
                match buffer {
                    Some(buffer) => {
                        self.place(&mut receives.fetches, message, &mut Receive { buffer, report })
                    }
                    None => {
                        self.receive.succeed(report.describe(&message), report.is_reported);
                        self.discard(receives, message);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn post(&self, receives: &mut Receives, selector: Selector, mut receive: Receive) {
        let queue = usize::from(receive.report.kind == FI_TAGGED);
        while let Some((slot, message)) = receives.queues[queue].unexpected.find(selector) {
            let len = message.body.len();
            if receive.is_too_full_for(len) {
                return self.retire(receive.report);
            }
            let message = self.take_unexpected(receives, queue, slot);
            let mut part = receive.split(len, receives.min_multi_recv);
            self.place(&mut receives.fetches, message, part.as_mut().unwrap_or(&mut receive));
            if part.is_none() {
                return;
            }
        }
        match selector.source.and_then(|source| receives.dead.get(&source)) {
            Some(&errno) => self.abandon(receive.report, errno),
            None => receives.queues[queue].posted.push(selector, receive),
        }
    }

    #[inline]
    fn take_unexpected(&self, receives: &mut Receives, queue: usize, slot: usize) -> Message<'static> {
        let (serial, message) = receives.queues[queue].unexpected.remove(slot);
        if matches!(message.body, MessageBody::Offer(_)) {
            let account = receives.ledger.account(message.source);
            account.offers.remove(&(queue, serial));
            if account.offers.is_empty() && !account.has_asked {
                receives.ledger.waiting.remove(&message.source);
                receives.storing.look_at.take_if(|_| receives.ledger.waiting.is_empty());
            }
        } else if receives.ledger.release(message.source, message.body.len()) {
            self.grant(message.source);
        }
        receives.storing.look_soon();
        message
    }

    fn discard(&self, receives: &mut Receives, message: Message<'_>) {
        self.send_receipt(message.source, message.head.receipt);
        self.take_stored(&mut receives.fetches, &message.body, Taker::Nobody);
    }

    /// Ends the wait of every peer for a receive or for credit. Nothing can be received after this.
    pub(super) fn release_senders(&self) {
        let receives = self.receives.borrow();
        for message in receives
            .queues
            .iter()
            .flat_map(|queues| queues.unexpected.iter())
            .chain(receives.claimed.values())
        {
            self.send_receipt(message.source, message.head.receipt);
        }
        receives.ledger.askers().for_each(|peer| self.grant(peer));
    }

    fn peek(&self, receives: &mut Receives, selector: Selector, report: Report, probe: u64) -> Result {
        require(probe & FI_CLAIM == 0 || !receives.claimed.contains_key(&report.context), Errno::INVALID)?;
        let Some((slot, message)) = receives.queues[1].unexpected.find(selector) else {
            let death = selector.source.and_then(|source| receives.dead.get(&source));
            self.abandon(report, death.copied().unwrap_or(Errno(FI_ENOMSG)));
            return Ok(());
        };
        // The entry is the only answer, so it is never suppressed.
        self.receive.succeed(report.describe(message), true);
        if probe & FI_CLAIM != 0 {
            let message = self.take_unexpected(receives, 1, slot);
            receives.claimed.insert(report.context, message);
        } else if probe & FI_DISCARD != 0 {
            let message = self.take_unexpected(receives, 1, slot);
            self.discard(receives, message);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_message(&self, source: Peer, mut head: MessageHeader, body: MessageBody<'_>) {
        let receives = &mut *self.receives.borrow_mut();
        let queue = usize::from(head.tag.is_some());
        let Queues { posted, unexpected } = &mut receives.queues[queue];
        let (envelope, len) = (Envelope { source, tag: head.tag.unwrap_or(0) }, body.len());
        while let Some((position, receive)) = posted.find(envelope) {
            if receive.is_too_full_for(len) {
                self.retire(posted.remove(position).report);
                continue;
            }
            let mut part = receive.split(len, receives.min_multi_recv);
            self.place(
                &mut receives.fetches,
                Message { source, head, body },
                part.as_mut().unwrap_or(receive),
            );
            if part.is_none() {
                posted.remove(position);
            }
            return;
        }
        let is_whole = matches!(body, MessageBody::Bytes(_));
        // A message that we hold whole counts as delivered.
        if is_whole {
            self.send_receipt(source, head.receipt.take());
            receives.ledger.hold(source, len);
        }
        let (slot, serial) = unexpected.push(envelope, Message { source, head, body: body.into_owned() });
        if is_whole || head.needs_match {
            return;
        }
        // A short one is an offer only because its credit came late.
        if !(len <= EAGER_SIZE
            && receives.ledger.has_room(len)
            && self.store_unexpected(receives, queue, slot))
        {
            receives.ledger.account(source).offers.insert((queue, serial), slot);
            if receives.ledger.waiting.insert(source) {
                receives.storing.look_soon();
            }
        }
    }

    /// Uses `receive` up.
    #[inline(always)]
    fn place(&self, fetches: &mut Fetches, message: Message<'_>, receive: &mut Receive) {
        let (buffer, report) =
            (&mut receive.buffer, Report { share: receive.report.share.take(), ..receive.report });
        let whole = report.describe(&message);
        let entry = fi_cq_tagged_entry { len: whole.len.min(buffer.len()), buf: buffer.start(), ..whole };
        let outcome = MatchedReceive { entry, report, overflow: whole.len - entry.len, error: None };
        let MessageBody::Bytes(bytes) = &message.body else {
            return self.fetch(fetches, message, buffer.clone(), outcome);
        };
        buffer.fill(bytes);
        self.send_receipt(message.source, message.head.receipt);
        self.complete(outcome);
    }

    #[inline(always)]
    fn complete(&self, MatchedReceive { mut entry, report, overflow, error }: MatchedReceive) {
        let releases = report.share.and_then(Rc::into_inner).is_some();
        if releases {
            entry.flags |= FI_MULTI_RECV;
        }
        match error {
            Some(errno) => self.receive.fail(fi_cq_tagged_entry { len: 0, ..entry }, errno, 0),
            None if overflow > 0 => self.receive.fail(entry, Errno(FI_ETRUNC as c_int), overflow),
            None => self.receive.succeed(entry, report.is_reported || releases),
        }
    }

    /// Ends a receive that has no message.
    fn abandon(&self, report: Report, errno: Errno) {
        self.complete(MatchedReceive { entry: report.entry(), report, overflow: 0, error: Some(errno) });
    }

    /// Ends a multi-receive buffer that could take more.
    fn retire(&self, report: Report) {
        let entry = fi_cq_tagged_entry { flags: FI_MULTI_RECV, ..report.entry() };
        if report.share.and_then(Rc::into_inner).is_some() {
            self.receive.report(entry);
        }
    }

    /// Only a receive that has not been matched can be cancelled. Anything else completes as it would.
    pub(super) fn cancel_receive(&self, context: *mut c_void) {
        for Queues { posted, .. } in &mut self.receives.borrow_mut().queues {
            if let Some(position) = posted.find_named(context.addr()) {
                return self.abandon(posted.remove(position).report, Errno(FI_ECANCELED));
            }
        }
    }

    /// Fails the receives that only `peer` could match, now and later. Counts those that end for its sake.
    pub(super) fn fail_receives(&self, peer: Peer, errno: Errno) -> usize {
        let receives = &mut *self.receives.borrow_mut();
        receives.dead.insert(peer, errno);
        let mut count = receives.fetches.count_receives(peer);
        for Queues { posted, .. } in &mut receives.queues {
            for position in posted.naming(peer) {
                self.abandon(posted.remove(position).report, errno);
                count += 1;
            }
        }
        count
    }
}
