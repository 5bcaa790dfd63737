//! Reads offered messages that nobody receives into the endpoint's own memory, which ends their sends.
//!
//! libfabric's tcp provider stores up to 64 unexpected messages of each peer, whatever their size. So
//! programs run on it in which two ranks both send before they receive, and they must not hang here.

use std::borrow::Cow;

use libc::iovec;
use rustc_hash::FxHashMap;

use super::Receives;
use crate::protocol::Peer;
use crate::protocol::time::{MILLISECOND, NEVER, Nanos, SECOND};
use crate::rdm::budget::{BUDGET, GIVE_RATE};
use crate::rdm::buffer::Buffer;
use crate::rdm::message::MessageBody;
use crate::rdm::{RdmEndpoint, Token};

const MOST_OF_A_PEER: usize = 64;
/// The application polls, and has received nothing for this long.
const STUCK_AFTER: Nanos = SECOND;
/// A program that was stuck once will probably be so again.
const STUCK_AGAIN_AFTER: Nanos = MILLISECOND;

/// Where an unexpected message is. The serial tells it from a later one in its slot.
#[derive(Clone, Copy)]
struct UnexpectedSlot {
    queue: usize,
    slot: usize,
    serial: u64,
}

struct OfferRead {
    place: UnexpectedSlot,
    bytes: Vec<u8>,
    len: usize,
    gets_left: usize,
    has_failed: bool,
}

#[derive(Default)]
pub struct Buffering {
    /// How many unexpected offers may be read.
    offers: usize,
    /// The size of those that have been, and still wait for their receives.
    held: usize,
    was_needed: bool,
    waiting_since: Option<Nanos>,
    look_at: Nanos,
    reading: Option<OfferRead>,
}

impl Buffering {
    pub fn add_offer(&mut self) {
        self.offers += 1;
    }

    pub fn remove_offer(&mut self) {
        (self.offers, self.waiting_since) = (self.offers - 1, None);
    }

    #[inline]
    pub fn note_progress(&mut self) {
        self.waiting_since = None;
    }

    pub fn release(&mut self, len: usize) {
        self.held -= len;
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.offers > 0
    }

    pub fn next_look(&self) -> Nanos {
        if self.has_work() { self.waiting_since.map_or(0, |_| self.look_at) } else { NEVER }
    }

    pub fn is_reading(&self) -> bool {
        self.reading.is_some()
    }
}

/// The oldest offer that may be read, and its length.
fn choose(receives: &Receives) -> Option<(UnexpectedSlot, usize)> {
    let mut counts = FxHashMap::<Peer, usize>::default();
    receives.queues.iter().enumerate().find_map(|(queue, queues)| {
        queues.unexpected.in_order().find_map(|(slot, serial, message)| {
            let count = counts.entry(message.source).or_default();
            *count += 1;
            let is_chosen = message.may_be_buffered() && *count <= MOST_OF_A_PEER;
            is_chosen.then(|| (UnexpectedSlot { queue, slot, serial }, message.body.len()))
        })
    })
}

impl RdmEndpoint {
    /// Starts to read an offer if that is due. Beyond the budget, each byte has its time to wait.
    #[inline(never)]
    pub fn buffer_offer(&self, receives: &mut Receives, now: Nanos) {
        let buffering = &mut receives.buffering;
        let patience = if buffering.was_needed { STUCK_AGAIN_AFTER } else { STUCK_AFTER };
        let stuck_at = *buffering.waiting_since.get_or_insert_with(|| {
            buffering.look_at = now + patience;
            now
        }) + patience;
        if now < buffering.look_at {
            return;
        }
        buffering.look_at = now + STUCK_AFTER;
        let Some((place, len)) = choose(receives) else { return };
        let excess = (receives.buffering.held.saturating_add(len)).saturating_sub(BUDGET).min(len) as u64;
        let due = stuck_at.saturating_add(excess.saturating_mul(SECOND / GIVE_RATE));
        let mut bytes = Vec::<u8>::new();
        if now < due || bytes.try_reserve_exact(len).is_err() {
            receives.buffering.look_at = receives.buffering.look_at.min(due.max(now + STUCK_AGAIN_AFTER));
            return;
        }
        bytes.resize(len, 0);
        let message = receives.queues[place.queue].unexpected.get_mut(place.slot, place.serial);
        let Some(message) = message else { return };
        let MessageBody::Offer(regions) = &message.body else { return };
        // SAFETY: the reading keeps the bytes, and leaves them alone, until its last get has ended.
        let buffer = unsafe { Buffer::new(&[iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: len }]) };
        let Ok(mut buffer) = buffer else { return };
        let (gets, error) = self.get_regions(message.source, regions, &mut buffer, Token::Buffering);
        // The call below counts as a get, so that a reading with no others ends too.
        let reading = OfferRead { place, bytes, len, gets_left: gets + 1, has_failed: false };
        (receives.buffering.reading, receives.buffering.was_needed) = (Some(reading), true);
        self.end_buffering_get(receives, error.is_some());
    }

    /// A receive that took the message meanwhile reads it for itself, and sends the receipt.
    pub fn end_buffering_get(&self, receives: &mut Receives, has_failed: bool) {
        let Receives { queues, buffering, .. } = receives;
        let is_over = |reading: &mut OfferRead| {
            (reading.gets_left, reading.has_failed) =
                (reading.gets_left - 1, reading.has_failed || has_failed);
            reading.gets_left == 0
        };
        let Some(OfferRead { place, bytes, len, has_failed, .. }) = buffering.reading.take_if(is_over) else {
            return;
        };
        let Some(message) = queues[place.queue].unexpected.get_mut(place.slot, place.serial) else { return };
        buffering.remove_offer();
        if has_failed {
            // Its receive will meet the same failure, and can report it.
            message.head.needs_match = true;
        } else {
            (message.body, message.is_buffered) = (MessageBody::Bytes(Cow::Owned(bytes)), true);
            buffering.held += len;
            self.send_receipt(message.source, message.head.receipt.take());
        }
    }
}
