//! Receives: posting, peeking, claiming and cancelling them, and placing the messages that they match.

use std::ffi::{c_int, c_void};
use std::rc::Rc;

use libc::iovec;
use libfabric_sys::*;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::buffer::Buffer;
use super::matching::{Envelope, Pattern, Posted, Unexpected};
use super::message::{Body, Head, Region};
use super::{Endpoint, IDLE_FLAGS, INJECT_SIZE, Name, Token};
use crate::protocol::{Peer, Target};
use crate::provider::object::{Errno, Result, require};

const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// A receive as the application posts it. `flags` are final: the endpoint's own have been added.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub parts: &'a [iovec],
    pub from: fi_addr_t,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub context: *mut c_void,
    pub flags: u64,
}

struct Message<'a> {
    source: Peer,
    head: Head,
    body: Body<'a>,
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
        self.describe_head(message.head, message.body.len())
    }

    #[inline(always)]
    fn describe_head(&self, Head { tag, data, .. }: Head, len: usize) -> fi_cq_tagged_entry {
        let entry = self.entry();
        let flags = entry.flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        fi_cq_tagged_entry { flags, len, tag: tag.unwrap_or(0), data: data.unwrap_or(0), ..entry }
    }
}

struct Receive {
    buffer: Buffer,
    report: Report,
}

/// A receive that has met its message.
struct Outcome {
    entry: fi_cq_tagged_entry,
    report: Report,
    overflow: usize,
    error: Option<Errno>,
}

/// A large message on its way into its buffer.
struct Fetch {
    outcome: Outcome,
    source: Peer,
    receipt: Option<u64>,
    gets_left: usize,
}

#[derive(Default)]
struct Queues {
    posted: Posted<Receive>,
    unexpected: Unexpected<Message<'static>>,
}

pub struct Receives {
    /// For `FI_MSG`, then for `FI_TAGGED`.
    queues: [Queues; 2],
    /// By the context that claimed them.
    claimed: FxHashMap<*mut c_void, Message<'static>>,
    fetches: Slab<Fetch>,
    dead: FxHashMap<Peer, Errno>,
    pub min_multi_recv: usize,
}

impl Default for Receives {
    fn default() -> Self {
        let (queues, claimed, fetches, dead) = Default::default();
        Receives { queues, claimed, fetches, dead, min_multi_recv: INJECT_SIZE }
    }
}

impl Receives {
    #[inline]
    pub fn is_fetching(&self) -> bool {
        !self.fetches.is_empty()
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

impl Endpoint {
    /// # Safety
    /// The memory of the request's parts stays writable as fi_msg(3) asks.
    #[inline]
    pub(super) unsafe fn post_receive(&self, request: &Request<'_>) -> Result {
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
        let pattern = || {
            let is_directed = self.is_directed && request.from != FI_ADDR_UNSPEC;
            let source = is_directed.then(|| av.with_reliable(request.from, Name::peer)).transpose()?;
            Ok::<_, Errno>(Pattern { source, tag: request.tag.unwrap_or(0), ignore: request.ignore })
        };
        match flags & PROBE_FLAGS {
            0 => self.post(receives, pattern()?, Receive { buffer: buffer()?, report }),
            FI_DISCARD | PROBE_FLAGS => return Err(Errno::BAD_FLAGS),
            probe if probe & FI_PEEK != 0 => self.peek(receives, pattern()?, report, probe)?,
            probe => {
                let buffer = (probe == FI_CLAIM).then(buffer).transpose()?;
                let message = receives.claimed.remove(&report.context).ok_or(Errno::INVALID)?;
                match buffer {
                    Some(buffer) => {
                        self.place(&mut receives.fetches, message, &mut Receive { buffer, report })
                    }
                    None => {
                        self.receive.succeed(report.describe(&message), report.is_reported);
                        self.send_receipt(message.source, message.head.receipt);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn post(&self, receives: &mut Receives, pattern: Pattern, mut receive: Receive) {
        let Queues { posted, unexpected } =
            &mut receives.queues[usize::from(receive.report.kind == FI_TAGGED)];
        while let Some((slot, message)) = unexpected.find(pattern) {
            let len = message.body.len();
            if receive.is_too_full_for(len) {
                return self.retire(receive.report);
            }
            let message = unexpected.remove(slot);
            let mut part = receive.split(len, receives.min_multi_recv);
            self.place(&mut receives.fetches, message, part.as_mut().unwrap_or(&mut receive));
            if part.is_none() {
                return;
            }
        }
        match pattern.source.and_then(|source| receives.dead.get(&source)) {
            Some(&errno) => self.abandon(receive.report, errno),
            None => posted.push(pattern, receive),
        }
    }

    fn peek(&self, receives: &mut Receives, pattern: Pattern, report: Report, probe: u64) -> Result {
        require(probe & FI_CLAIM == 0 || !receives.claimed.contains_key(&report.context), Errno::INVALID)?;
        let unexpected = &mut receives.queues[1].unexpected;
        let Some((slot, message)) = unexpected.find(pattern) else {
            let death = pattern.source.and_then(|source| receives.dead.get(&source));
            self.abandon(report, death.copied().unwrap_or(Errno(FI_ENOMSG)));
            return Ok(());
        };
        // The entry is the only answer, so it is never suppressed.
        self.receive.succeed(report.describe(message), true);
        if probe & FI_CLAIM != 0 {
            receives.claimed.insert(report.context, unexpected.remove(slot));
        } else if probe & FI_DISCARD != 0 {
            let message = unexpected.remove(slot);
            self.send_receipt(message.source, message.head.receipt);
        }
        Ok(())
    }

    /// The short way through `on_message`, for a message that fits the oldest receive in one piece, as most do.
    #[inline(always)]
    pub(super) fn on_bytes(&self, source: Peer, head: Head, bytes: &[u8]) {
        let envelope = Envelope { source, tag: head.tag.unwrap_or(0) };
        let is_plain =
            |receive: &Receive| receive.report.share.is_none() && bytes.len() <= receive.buffer.first_len();
        let oldest = self.receives.borrow_mut().queues[usize::from(head.tag.is_some())]
            .posted
            .take_oldest(envelope, is_plain);
        let Some(Receive { buffer, report }) = oldest else {
            return self.on_message(source, head, Body::Bytes(bytes.into()));
        };
        let entry =
            fi_cq_tagged_entry { buf: buffer.fill_first(bytes), ..report.describe_head(head, bytes.len()) };
        self.send_receipt(source, head.receipt);
        self.receive.succeed(entry, report.is_reported);
    }

    #[inline(never)]
    pub(super) fn on_message(&self, source: Peer, mut head: Head, body: Body<'_>) {
        let receives = &mut *self.receives.borrow_mut();
        let Queues { posted, unexpected } = &mut receives.queues[usize::from(head.tag.is_some())];
        let (envelope, len) = (Envelope { source, tag: head.tag.unwrap_or(0) }, body.len());
        while let Some((spot, receive)) = posted.find(envelope) {
            if receive.is_too_full_for(len) {
                self.retire(posted.remove(spot).report);
                continue;
            }
            let mut part = receive.split(len, receives.min_multi_recv);
            self.place(
                &mut receives.fetches,
                Message { source, head, body },
                part.as_mut().unwrap_or(receive),
            );
            if part.is_none() {
                posted.remove(spot);
            }
            return;
        }
        // A message that we hold whole counts as delivered.
        if matches!(body, Body::Bytes(_)) {
            self.send_receipt(source, head.receipt.take());
        }
        unexpected.push(envelope, Message { source, head, body: body.into_owned() });
    }

    /// Uses `receive` up.
    #[inline]
    fn place(&self, fetches: &mut Slab<Fetch>, message: Message<'_>, receive: &mut Receive) {
        let (buffer, report) =
            (&mut receive.buffer, Report { share: receive.report.share.take(), ..receive.report });
        let whole = report.describe(&message);
        let entry = fi_cq_tagged_entry { len: whole.len.min(buffer.len()), buf: buffer.start(), ..whole };
        let outcome = Outcome { entry, report, overflow: whole.len - entry.len, error: None };
        let (source, receipt) = (message.source, message.head.receipt);
        match message.body {
            Body::Bytes(bytes) => {
                buffer.fill(&bytes);
                self.send_receipt(source, receipt);
                self.complete(outcome);
            }
            Body::Offer(regions) => {
                self.fetch(fetches, Fetch { outcome, source, receipt, gets_left: 0 }, &regions, buffer)
            }
        }
    }

    /// Gets what fits of `regions`, with one get for each stretch that lies together on both sides.
    #[inline(never)]
    fn fetch(&self, fetches: &mut Slab<Fetch>, mut fetch: Fetch, regions: &[Region], buffer: &mut Buffer) {
        let token = Token::Fetch(fetches.vacant_key());
        for region in regions {
            let mut offset = 0;
            while offset < region.len && buffer.len() > 0 {
                let (span, len) = buffer.span(region.len - offset);
                let target = Target { peer: fetch.source, key: region.key, offset: offset as u64 };
                match self.engine.get(target, span, token) {
                    Ok(()) => fetch.gets_left += 1,
                    Err(error) => fetch.outcome.error = Some(error.into()),
                }
                offset += len;
            }
        }
        if fetch.gets_left == 0 {
            self.end_fetch(fetch);
        } else {
            fetches.insert(fetch);
        }
    }

    pub(super) fn on_fetched(&self, slot: usize, error: Option<Errno>) {
        let fetches = &mut self.receives.borrow_mut().fetches;
        let fetch = &mut fetches[slot];
        (fetch.gets_left, fetch.outcome.error) = (fetch.gets_left - 1, fetch.outcome.error.or(error));
        if fetch.gets_left == 0 {
            self.end_fetch(fetches.remove(slot));
        }
    }

    fn end_fetch(&self, fetch: Fetch) {
        self.send_receipt(fetch.source, fetch.receipt);
        self.complete(fetch.outcome);
    }

    #[inline(always)]
    fn complete(&self, Outcome { mut entry, report, overflow, error }: Outcome) {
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
        self.complete(Outcome { entry: report.entry(), report, overflow: 0, error: Some(errno) });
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
            if let Some(&spot) = posted.select(|_, receive| receive.report.context == context).first() {
                return self.abandon(posted.remove(spot).report, Errno(FI_ECANCELED));
            }
        }
    }

    /// Fails the receives that only `peer` could match, now and later. Counts those that end for its sake.
    pub(super) fn fail_receives(&self, peer: Peer, errno: Errno) -> usize {
        let receives = &mut *self.receives.borrow_mut();
        receives.dead.insert(peer, errno);
        let mut count = receives.fetches.iter().filter(|(_, fetch)| fetch.source == peer).count();
        for Queues { posted, .. } in &mut receives.queues {
            for spot in posted.select(|pattern, _| pattern.source == Some(peer)) {
                self.abandon(posted.remove(spot).report, errno);
                count += 1;
            }
        }
        count
    }
}
