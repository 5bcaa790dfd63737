//! The origin's side of gets, and reading ahead.
//!
//! A peer that expects a get may offer the region first. While our application computes, we read offers into
//! our own memory. The get then finds most of its bytes here, so they have travelled during the computation.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::application::{Application, Failure, Memory, Peer};
use super::assembler::Effects;
use super::fetches::{Fetches, Sink};
use super::pending::{Pending, Request};
use super::pool::Pool;
use super::pushes::Push;
use super::reorder::Verdict;
use crate::link::Place;
use crate::wire::{Frame, Offset, Refusal};

/// Offers are read in parts, and few at a time, since a get that the application makes waits behind them.
const PART: usize = 256 << 10;
const MOST_OUTSTANDING: u64 = 1 << 20;
const MOST_FETCHES: usize = 256;

/// What all peers' offers share.
#[derive(Default)]
pub struct ReadAhead {
    /// How much more memory they may take.
    pub room: usize,
    /// Those that may have an offer with more to read.
    pub peers: FxHashSet<Peer>,
}

impl ReadAhead {
    fn release(&mut self, bytes: Vec<u8>, pool: &mut Pool) {
        self.room += bytes.len();
        pool.give(bytes);
    }
}

pub struct Offer {
    pub len: usize,
    /// How much we have asked for, and the parts of that which have come.
    pub asked: usize,
    parts: Vec<Vec<u8>>,
    /// What has come of its push, which counts as asking for all of it.
    pub pushed: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Gets {
    pub fetches: Fetches,
    pub offers: FxHashMap<u64, Offer>,
    pub push: Option<Push>,
    /// The keys of those that have more to read, oldest first, among some that are gone.
    unread: VecDeque<u64>,
}

impl Gets {
    pub fn shrink(&mut self) {
        self.fetches.shrink();
        self.unread.retain(|key| self.offers.contains_key(key));
        self.unread.shrink_to_fit();
        self.offers.shrink_to_fit();
    }

    /// Where the bulk data from `offset` on belongs, up to `most` bytes of it.
    #[inline]
    pub fn place_for<'a, A: Application>(
        &'a mut self,
        offset: Offset,
        most: usize,
        pending: &'a mut Pending<A>,
    ) -> Option<Place<'a, A::Memory>> {
        let (sink, rest) = self.fetches.sink_at(offset)?;
        let part = rest.start..rest.end.min(rest.start + most);
        match sink {
            Sink::Request { serial, at, .. } => {
                let (destination, part) =
                    (pending.request(*serial).destination.as_mut()?, *at + part.start..*at + part.end);
                // A get may be shorter than the offer that it has taken over.
                (part.end <= destination.len()).then_some(Place::Memory(destination, part))
            }
            Sink::ReadAhead { bytes, .. } => Some(Place::Bytes(&mut bytes[part])),
            Sink::Nowhere => None,
        }
    }

    /// The memory that reading ahead has taken.
    pub fn read_ahead_len(&self) -> usize {
        self.offers.values().map(|offer| offer.asked).sum()
    }
}

/// Writes what fits, as a get may be shorter than the offer.
#[inline(always)]
pub fn write(destination: &mut impl Memory, at: usize, bytes: &[u8]) {
    if let room @ 1.. = destination.len().saturating_sub(at) {
        destination.write(at, &bytes[..bytes.len().min(room)]);
    }
}

impl<A: Application> Effects<'_, A> {
    pub fn get(
        &mut self,
        key: u64,
        offset: u64,
        mut destination: A::Memory,
        token: A::Token,
    ) -> Result<(), Failure> {
        let (serial, len) = (self.pending.next_serial(), destination.len());
        if offset == 0 && self.is_pushed(key, len) {
            self.get_pushed(key, destination, token);
            return Ok(());
        }
        let (mut held, is_bulk) = (0, Frame::is_answered_in_bulk(len as u64));
        if is_bulk && !self.gets.get_or_insert_default().fetches.has_room_for(len as u64) {
            return Err(Failure::NoMemory);
        }
        let heir = (is_bulk && offset == 0).then_some((serial, &mut destination));
        let asked = self.end_offer(key, heir);
        if is_bulk {
            // The last byte is always asked for. That ends the offer at the peer, and shows that it still stood.
            held = if offset == 0 { asked.min(len - 1) } else { 0 };
            let sink = Sink::Request { serial, at: held, is_last: true };
            self.gets.get_or_insert_default().fetches.push((len - held) as u64, sink);
        }
        let frame =
            Frame::Get { key, offset: offset + held as u64, len: (len - held) as u64, is_ahead: false };
        self.outbound.stream.push_frame(frame, self.pool);
        let destination = is_bulk.then_some(destination);
        self.pending.requests.push_back(Request::new(self.outbound.stream.end(), destination, token));
        Ok(())
    }

    pub fn on_offer(&mut self, key: u64, len: u64) -> Result<(), Failure> {
        let Gets { offers, unread, .. } = &mut **self.gets.get_or_insert_default();
        if offers.contains_key(&key) {
            return Err(Failure::Corrupt);
        }
        if unread.len() > 2 * offers.len() + 16 {
            unread.retain(|key| offers.contains_key(key));
        }
        offers.insert(key, Offer { len: len as usize, asked: 0, parts: Vec::new(), pushed: None });
        unread.push_back(key);
        self.read_ahead.peers.insert(self.peer);
        Ok(())
    }

    /// Forgets an offer. What has been read of it, or is on its way, goes to the request `heir` if there is one.
    /// Returns how much that is.
    pub fn end_offer(&mut self, key: u64, mut heir: Option<(u64, &mut A::Memory)>) -> usize {
        let Some(gets) = self.gets else { return 0 };
        let offer = gets.offers.remove(&key);
        if gets.offers.is_empty() {
            self.read_ahead.peers.remove(&self.peer);
        }
        let Some(Offer { asked: asked @ 1.., parts, pushed, .. }) = offer else { return 0 };
        if let Some(bytes) = pushed {
            self.read_ahead.room += asked;
            self.pool.give(bytes);
            return 0;
        }
        let serial = heir.as_ref().map(|&(serial, _)| serial);
        let mut pass_on = |at, bytes: Vec<u8>| {
            heir.iter_mut().for_each(|(_, destination)| write(*destination, at, &bytes));
            self.read_ahead.release(bytes, self.pool);
        };
        let on_their_way = asked.div_ceil(PART) - parts.len();
        parts.into_iter().enumerate().for_each(|(index, bytes)| pass_on(index * PART, bytes));
        let is_its = |sink: &&mut Sink| matches!(sink, Sink::ReadAhead { key: of, .. } if *of == key);
        for sink in gets.fetches.sinks().filter(is_its).take(on_their_way) {
            if let Sink::ReadAhead { at, bytes, .. } = sink {
                pass_on(*at, std::mem::take(bytes));
                *sink =
                    serial.map_or(Sink::Nowhere, |serial| Sink::Request { serial, at: *at, is_last: false });
            }
        }
        asked
    }

    /// Asks for more of the oldest offers. Returns how much, or `None` if there is no more to read.
    pub fn read_offers(&mut self) -> Option<usize> {
        let (Gets { fetches, offers, unread, .. }, mut total) = (&mut **self.gets.as_mut()?, 0);
        while let Some(&key) = unread.front() {
            let Some(offer) = offers.get_mut(&key).filter(|offer| offer.asked < offer.len) else {
                unread.pop_front();
                continue;
            };
            let (at, len) = (offer.asked, PART.min(offer.len - offer.asked));
            if len > self.read_ahead.room
                || fetches.count() >= MOST_FETCHES
                || fetches.outstanding() >= MOST_OUTSTANDING
                || !fetches.has_room_for(len as u64)
            {
                return Some(total);
            }
            let mut bytes = self.pool.take(len);
            bytes.resize(len, 0);
            fetches.push(len as u64, Sink::ReadAhead { key, at, bytes });
            self.outbound
                .advise(Frame::Get { key, offset: at as u64, len: len as u64, is_ahead: true }, self.pool);
            (offer.asked, self.read_ahead.room, total) = (at + len, self.read_ahead.room - len, total + len);
        }
        (total > 0).then_some(total)
    }

    #[inline(always)]
    pub fn on_bulk_chunk(&mut self, offset: Offset, chunk: &[u8]) -> Verdict {
        let Some(gets) = self.gets else { return Verdict::NoRoom };
        gets.fetches.accept(offset, chunk, |sink, within, part| match sink {
            Sink::Request { serial, at, .. } => {
                if let Some(destination) = &mut self.pending.request(*serial).destination {
                    write(destination, *at + within, part);
                }
            }
            Sink::ReadAhead { bytes, .. } => bytes[within..][..part.len()].copy_from_slice(part),
            Sink::Nowhere => {}
        })
    }

    /// These offsets have been read into what `place_for` gave.
    #[inline]
    pub fn on_bulk_placed(&mut self, offsets: std::ops::Range<Offset>) {
        self.gets.iter_mut().for_each(|gets| _ = gets.fetches.note_arrival(offsets.clone()));
        self.finish_fetches();
    }

    pub fn on_withheld(&mut self, offsets: std::ops::Range<Offset>, refusal: Refusal) -> Result<(), Failure> {
        self.gets.as_mut().ok_or(Failure::Corrupt)?.fetches.refuse(offsets, refusal)?;
        self.finish_fetches();
        Ok(())
    }

    #[inline]
    pub fn finish_fetches(&mut self) {
        while let Some(gets) = self.gets
            && let Some(fetch) = gets.fetches.pop_finished()
        {
            match (fetch.sink, fetch.refusal) {
                (Sink::Request { serial, is_last, .. }, refusal) => {
                    let request = self.pending.request(serial);
                    request.result = request.result.and(refusal.map_or(Ok(0), |refusal| Err(refusal.into())));
                    request.is_answered = is_last;
                    self.pending.complete_requests(self.events);
                }
                (Sink::ReadAhead { key, bytes, .. }, refusal) => match gets.offers.get_mut(&key) {
                    Some(offer) if refusal.is_none() => offer.parts.push(bytes),
                    _ => {
                        self.read_ahead.release(bytes, self.pool);
                        self.end_offer(key, None);
                    }
                },
                (Sink::Nowhere, _) => {}
            }
        }
    }
}
