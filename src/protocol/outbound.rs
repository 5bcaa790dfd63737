//! What an endpoint owes its peer: the ordered stream, and beside it the bulk data that answers gets.
//!
//! Each has its own lane of offsets. So a fragment never waits behind bulk data, nor bulk data for the window.

use std::ops::Range;

use super::application::Memory;
use super::lane::Lane;
use super::pool::Pool;
use super::reorder::WINDOW;
use crate::wire::{Frame, Offset, Receipt};

pub struct Outbound<M> {
    pub stream: Lane<M>,
    /// Most peers never get anything.
    pub bulk: Option<Box<Lane<M>>>,
    /// The latest run of frames that only advise the peer, so that nothing is lost with them.
    advice: Range<Offset>,
    /// The key of the latest offer, until it is pushed or its chance has passed.
    pub new_offer: Option<u64>,
}

impl<M> Default for Outbound<M> {
    fn default() -> Self {
        Outbound {
            stream: Lane::new(Offset(0)..Offset(WINDOW)),
            bulk: None,
            advice: Range::default(),
            new_offer: None,
        }
    }
}

impl<M: Memory> Outbound<M> {
    pub fn bulk_mut(&mut self) -> &mut Lane<M> {
        self.bulk.get_or_insert_with(|| Box::new(Lane::new(Offset::BULK_START..Offset::MAX)))
    }

    #[inline(always)]
    pub fn lane(&mut self, is_bulk: bool) -> &mut Lane<M> {
        match &mut self.bulk {
            Some(bulk) if is_bulk => bulk,
            _ => &mut self.stream,
        }
    }

    #[inline(always)]
    pub fn has_bulk_work(&self) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| bulk.has_work())
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.stream.has_work() || self.has_bulk_work()
    }

    #[inline(always)]
    pub fn has_lost(&self) -> bool {
        self.stream.has_lost() || self.bulk.as_ref().is_some_and(|bulk| bulk.has_lost())
    }

    /// New bytes of both lanes that may be sent.
    pub fn sendable(&self) -> u64 {
        self.stream.sendable() + self.bulk.as_ref().map_or(0, |bulk| bulk.sendable())
    }

    /// What is left of the next message; the lesser, if both lanes have one.
    pub fn rest_of_message(&self) -> u64 {
        let lanes = [Some(&self.stream), self.bulk.as_deref()].into_iter().flatten();
        lanes.filter(|lane| lane.has_work()).map(Lane::rest_of_message).min().unwrap_or(0)
    }

    /// Bytes of both lanes that have never been sent.
    #[inline(always)]
    pub fn unposted(&self) -> u64 {
        self.stream.unposted() + self.bulk.as_ref().map_or(0, |bulk| bulk.unposted())
    }

    #[inline(always)]
    pub fn is_bulk_acked(&self) -> bool {
        self.bulk.as_ref().is_none_or(|bulk| bulk.is_acked())
    }

    /// Each lane's first offset that is not acknowledged.
    #[inline]
    pub fn acked(&self) -> [Offset; 2] {
        [self.stream.acked(), self.bulk.as_ref().map_or(Offset::BULK_START, |bulk| bulk.acked())]
    }

    #[inline]
    pub fn total_acked(&self) -> u64 {
        let [stream, bulk] = self.acked();
        stream.0 + (bulk - Offset::BULK_START)
    }

    /// Bytes of both lanes that are yet to be acknowledged, sent or not. Those past the window do not count.
    #[inline]
    pub fn unacked(&self) -> u64 {
        let of = |lane: &Lane<M>| lane.posted() + lane.sendable() - lane.acked();
        of(&self.stream) + self.bulk.as_deref().map_or(0, of)
    }

    pub fn is_posted_acked(&self) -> bool {
        self.stream.acked() == self.stream.posted() && self.is_bulk_acked()
    }

    #[inline]
    pub fn could_have_sent(&self, receipt: &Receipt) -> bool {
        let bulk_posted = self.bulk.as_ref().map_or(Offset::BULK_START, |bulk| bulk.posted());
        receipt.received <= self.stream.posted() && receipt.bulk_received <= Some(bulk_posted)
    }

    /// How much the stream holds past `offset`, or 0 if that is all advice.
    #[inline(always)]
    pub fn matter_past(&self, offset: Offset) -> u64 {
        let end = self.stream.end();
        if end == self.advice.end && offset >= self.advice.start { 0 } else { end - offset }
    }

    pub fn advise(&mut self, frame: Frame, pool: &mut Pool) {
        let start = if self.advice.end == self.stream.end() { self.advice.start } else { self.stream.end() };
        self.stream.push_frame(frame, pool);
        self.advice = start..self.stream.end();
    }

    /// Adds the payload of the frame that has just been advised, from a region. Returns its offsets.
    pub fn lend_as_advice(&mut self, memory: M, region: u64, pool: &mut Pool) -> Range<Offset> {
        self.stream.lend(memory, Some(region), pool);
        std::mem::replace(&mut self.advice.end, self.stream.end())..self.stream.end()
    }

    pub fn mark_lost(&mut self, chunk: Range<Offset>) {
        self.lane(chunk.start.is_bulk()).mark_lost(chunk);
    }

    pub fn shrink(&mut self) {
        self.stream.shrink();
        self.bulk.iter_mut().for_each(|bulk| bulk.shrink());
    }
}
