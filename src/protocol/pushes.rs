//! Pushes: an offer's bytes, sent unasked right behind the fragment that announces it.
//!
//! Its get then needs no round trip. A push only advises: the receiver drops one that it has no use or no room for.

use std::ops::Range;

use super::application::{Application, Memory};
use super::assembler::Effects;
use super::gets::{Gets, write};
use super::outbound::Outbound;
use super::pending::{Pending, Request};
use super::pool::{self, Pool};
use super::regions::Regions;
use crate::link::Place;
use crate::wire::Frame;

/// Beside a longer message a round trip is little, and the copy of one that comes before its receive is much.
const LONGEST_PUSH: usize = pool::LARGEST;

/// Queues the push of the offer `key`, if that still stands and is at most `most` bytes. Returns its length.
pub fn push<M: Memory>(
    key: u64,
    most: usize,
    outbound: &mut Outbound<M>,
    regions: &mut Regions<M>,
    pool: &mut Pool,
) -> Option<usize> {
    let region = regions.standing_offer(key)?;
    let len = Some(region.memory.len()).filter(|&len| len <= most.min(LONGEST_PUSH))?;
    outbound.advise(Frame::Push { key, len: len as u64 }, pool);
    let lent = outbound.lend_as_advice(region.memory.view(0..len), key, pool);
    region.pushed = region.offered_to.map(|peer| (peer, lent));
    Some(len)
}

/// The push that is arriving.
pub struct Push {
    key: u64,
    /// The part of the offer that is yet to come.
    rest: Range<usize>,
    /// The request that has taken the offer over. Until then the bytes go to the offer, if that still stands.
    heir: Option<u64>,
}

impl Gets {
    /// A push is going to our own memory, although a get may be about to give it a better place.
    #[inline]
    pub fn has_unclaimed_push(&self) -> bool {
        self.push.as_ref().is_some_and(|push| push.heir.is_none())
    }

    /// Where the next `len` bytes of the push belong.
    #[inline]
    pub fn place_for_push<'a, A: Application>(
        &'a mut self,
        len: usize,
        pending: &'a mut Pending<A>,
    ) -> Option<Place<'a, A::Memory>> {
        let Push { key, rest, heir } = self.push.as_ref()?;
        let Some(serial) = *heir else {
            return Some(Place::Append(self.offers.get_mut(key)?.pushed.as_mut()?, len));
        };
        let (destination, part) =
            (pending.request(serial).destination.as_mut()?, rest.start..rest.start + len);
        // A get may be shorter than the offer.
        (part.end <= destination.len()).then_some(Place::Memory(destination, part))
    }
}

impl<A: Application> Effects<'_, A> {
    pub fn begin_push(&mut self, key: u64, len: u64) {
        let Some(Gets { offers, push, .. }) = self.gets.as_deref_mut() else { return };
        let is_wanted = (1..=self.read_ahead.room.min(LONGEST_PUSH) as u64).contains(&len);
        if let Some(offer) =
            offers.get_mut(&key).filter(|it| is_wanted && it.asked == 0 && it.len as u64 == len)
        {
            (offer.asked, offer.pushed) = (offer.len, Some(self.pool.take(offer.len)));
            self.read_ahead.room -= offer.len;
            *push = Some(Push { key, rest: 0..offer.len, heir: None });
        }
    }

    pub fn on_pushed(&mut self, bytes: &[u8]) {
        let Some(Gets { offers, push: Some(push), .. }) = self.gets.as_deref_mut() else { return };
        if let Some(serial) = push.heir {
            let destination = self.pending.request(serial).destination.as_mut();
            destination.into_iter().for_each(|destination| write(destination, push.rest.start, bytes));
        } else if let Some(pushed) = offers.get_mut(&push.key).and_then(|offer| offer.pushed.as_mut()) {
            pushed.extend_from_slice(bytes);
        }
        self.advance_push(bytes.len());
    }

    /// `len` more bytes are in their place.
    pub fn advance_push(&mut self, len: usize) {
        let Some(Gets { push: current, .. }) = self.gets.as_deref_mut() else { return };
        current.iter_mut().for_each(|push| push.rest.start += len);
        if let Some(Push { key, heir: Some(serial), .. }) = current.take_if(|push| push.rest.is_empty()) {
            self.answer_from_push(key, serial);
        }
    }

    /// Whether a push holds the first `len` bytes of the region `key`, or will.
    #[inline]
    pub fn is_pushed(&self, key: u64, len: usize) -> bool {
        let offer = self.gets.as_ref().and_then(|gets| gets.offers.get(&key));
        offer.is_some_and(|offer| offer.pushed.is_some() && len <= offer.len)
    }

    /// A get of such bytes, which asks the peer for nothing.
    pub fn get_pushed(&mut self, key: u64, mut destination: A::Memory, token: A::Token) {
        let Some(Gets { offers, push, .. }) = self.gets.as_deref_mut() else { return };
        let serial = self.pending.next_serial();
        offers.get(&key).and_then(|it| it.pushed.as_ref()).inspect(|bytes| write(&mut destination, 0, bytes));
        let arriving = push.as_mut().filter(|push| push.key == key && push.heir.is_none());
        let has_come = arriving.map(|push| push.heir = Some(serial)).is_none();
        self.end_offer(key, None);
        self.pending.requests.push_back(Request::new(self.outbound.stream.end(), Some(destination), token));
        if has_come {
            self.answer_from_push(key, serial);
        }
    }

    fn answer_from_push(&mut self, key: u64, serial: u64) {
        self.outbound.advise(Frame::Taken { key }, self.pool);
        self.pending.request(serial).is_answered = true;
        self.pending.complete_requests(self.events);
    }
}
