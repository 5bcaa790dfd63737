//! A lane: a queue of bytes for a peer, each with its offset, kept until they are acknowledged.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;

use super::application::Memory;
use super::pool::Pool;
use super::reorder::WINDOW;
use crate::wire::{Frame, MAX_FRAME_HEADER, Offset};

const FIRST_PAGE: usize = 256;
const FULL_PAGE: usize = 64 << 10;
/// Shorter parts cost less to copy than to track.
const LEAST_LOAN: usize = 1024;

/// The slices that make up one chunk.
pub type Gather<'a> = SmallVec<[&'a [u8]; 4]>;

enum Bytes<M> {
    Copied(Vec<u8>),
    /// `region` is the key of the registered region that the memory lies in, if it does.
    Lent {
        memory: M,
        region: Option<u64>,
    },
    /// So many offsets that are never sent, because their get was refused.
    Gap(usize),
}

struct Extent<M> {
    start: Offset,
    bytes: Bytes<M>,
}

impl<M: Memory> Extent<M> {
    /// The bytes at these offsets.
    #[inline(always)]
    fn read(&self, offsets: Range<Offset>) -> &[u8] {
        let range = (offsets.start - self.start) as usize..(offsets.end - self.start) as usize;
        match &self.bytes {
            Bytes::Copied(page) => &page[range],
            Bytes::Lent { memory, .. } => memory.read(range),
            Bytes::Gap(_) => unreachable!("no chunk is cut from a gap"),
        }
    }

    fn is_lent_from(&self, of_region: Option<u64>) -> bool {
        matches!(self.bytes, Bytes::Lent { region, .. } if region == of_region)
    }

    fn end(&self) -> Offset {
        let len = match &self.bytes {
            Bytes::Copied(page) => page.len(),
            Bytes::Lent { memory, .. } => memory.len(),
            Bytes::Gap(len) => *len,
        };
        self.start + len as u64
    }
}

/// Out of line: behind its caller's many checks the compiler takes it for cold, and inlines none of the copies.
#[inline(never)]
fn append(page: &mut Vec<u8>, header: [u8; 4], parts: &[impl Memory]) {
    page.extend_from_slice(&header);
    parts.iter().for_each(|part| page.extend_from_slice(part.read(0..part.len())));
}

/// Offsets keep the order `acked <= posted <= end`.
pub struct Lane<M> {
    extents: VecDeque<Extent<M>>,
    /// Chunks to send again, ahead of new ones.
    lost: VecDeque<Range<Offset>>,
    /// The extent that the last chunk ended in, where the next is likely to start.
    cursor: usize,
    acked: Offset,
    posted: Offset,
    end: Offset,
    /// The end of the peer's window.
    limit: Offset,
    /// How many gaps lie beyond `posted`, which never rests in one.
    gaps: usize,
}

impl<M> Lane<M> {
    /// `window` starts at the lane's first offset.
    pub fn new(Range { start, end: limit }: Range<Offset>) -> Self {
        let (extents, lost) = Default::default();
        Lane { extents, lost, cursor: 0, acked: start, posted: start, end: start, limit, gaps: 0 }
    }
}

impl<M: Memory> Lane<M> {
    pub fn is_acked(&self) -> bool {
        self.acked == self.end
    }

    pub fn acked(&self) -> Offset {
        self.acked
    }

    pub fn posted(&self) -> Offset {
        self.posted
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    /// Bytes that have never been sent.
    pub fn unposted(&self) -> u64 {
        self.end - self.posted
    }

    /// New bytes that the peer's window admits.
    pub fn sendable(&self) -> u64 {
        self.end.min(self.limit) - self.posted
    }

    /// What is left to send of a large message that has begun to leave, or is next. Small ones share pages, and count as 0.
    pub fn rest_of_message(&self) -> u64 {
        let next = self.extents.partition_point(|extent| extent.end() <= self.posted);
        let lent = self.extents.get(next).filter(|extent| matches!(extent.bytes, Bytes::Lent { .. }));
        lent.filter(|_| !self.has_lost()).map_or(0, |extent| self.sendable().min(extent.end() - self.posted))
    }

    /// How much may leave now, for the first time or again.
    #[inline]
    pub fn due(&self) -> u64 {
        self.sendable() + self.lost.front().map_or(0, |lost| lost.end - lost.start)
    }

    /// How many bytes at its end are one loan.
    pub fn last_loan(&self) -> u64 {
        self.extents.back().filter(|extent| extent.is_lent_from(None)).map_or(0, |loan| self.end - loan.start)
    }

    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.sendable() > 0 || self.has_lost()
    }

    pub fn has_window_for(&self, len: u64) -> bool {
        self.end + len <= self.limit
    }

    #[inline(always)]
    pub fn push_frame(&mut self, frame: Frame, pool: &mut Pool) {
        self.copy(frame.write(&mut [0; MAX_FRAME_HEADER]), pool);
    }

    /// Copies a fragment of `len` bytes, if the last page has room for all of it.
    #[inline(always)]
    pub fn append_to_page(&mut self, tag: u8, len: u16, parts: &[M]) -> bool {
        let header = Frame::short_fragment(tag, len);
        let whole = header.len() + usize::from(len);
        match self.extents.back_mut() {
            Some(Extent { bytes: Bytes::Copied(page), .. }) if whole <= page.capacity() - page.len() => {
                append(page, header, parts);
                self.end += whole as u64;
                true
            }
            _ => false,
        }
    }

    #[inline(always)]
    pub fn copy(&mut self, data: &[u8], pool: &mut Pool) {
        match self.extents.back_mut() {
            Some(Extent { bytes: Bytes::Copied(page), .. }) if data.len() <= page.capacity() - page.len() => {
                page.extend_from_slice(data);
                self.end += data.len() as u64;
            }
            _ => self.copy_across_pages(data, pool),
        }
    }

    fn copy_across_pages(&mut self, mut data: &[u8], pool: &mut Pool) {
        while !data.is_empty() {
            let page_size = match self.extents.back_mut() {
                Some(Extent { bytes: Bytes::Copied(page), .. }) if page.len() < page.capacity() => {
                    let (fits, rest) = data.split_at(data.len().min(page.capacity() - page.len()));
                    page.extend_from_slice(fits);
                    self.end += fits.len() as u64;
                    data = rest;
                    continue;
                }
                // Pages grow with the burst, so a peer with one small message in flight holds little.
                Some(Extent { bytes: Bytes::Copied(full), .. }) => 4 * full.capacity(),
                _ => FIRST_PAGE,
            };
            let page = pool.take(page_size.max(data.len()).min(FULL_PAGE));
            self.extents.push_back(Extent { start: self.end, bytes: Bytes::Copied(page) });
        }
    }

    fn push(&mut self, bytes: Bytes<M>) {
        let extent = Extent { start: self.end, bytes };
        self.end = extent.end();
        self.extents.push_back(extent);
    }

    /// Queues `memory` in place, unless it is short. Returns whether it is now on loan.
    pub fn lend(&mut self, memory: M, region: Option<u64>, pool: &mut Pool) -> bool {
        if memory.len() < LEAST_LOAN {
            self.copy(memory.read(0..memory.len()), pool);
            return false;
        }
        self.push(Bytes::Lent { memory, region });
        true
    }

    /// Leaves out the next `len` offsets, and returns them.
    pub fn skip(&mut self, len: usize) -> Range<Offset> {
        let start = self.end;
        self.push(Bytes::Gap(len));
        self.gaps += 1;
        self.pass_gaps();
        start..self.end
    }

    #[cold]
    fn pass_gaps(&mut self) {
        let first = self.extents.partition_point(|extent| extent.start < self.posted);
        for gap in self.extents.range(first..) {
            if gap.start > self.posted || !matches!(gap.bytes, Bytes::Gap(_)) {
                break;
            }
            (self.posted, self.gaps) = (gap.end(), self.gaps - 1);
        }
    }

    /// Ends the new stretch that begins at `start` before any gap.
    #[cold]
    fn stop_at_gap(&mut self, start: Offset) -> Range<Offset> {
        let first = self.extents.partition_point(|extent| extent.start < start);
        let mut reached = self.extents.range(first..).take_while(|extent| extent.start < self.posted);
        let end =
            reached.find(|extent| matches!(extent.bytes, Bytes::Gap(_))).map_or(self.posted, |gap| gap.start);
        self.posted = end;
        self.pass_gaps();
        start..end
    }

    /// The indices of the extents that have some of `offsets`.
    fn extents_in(&self, offsets: &Range<Offset>) -> Range<usize> {
        let first = self.extents.partition_point(|extent| extent.end() <= offsets.start);
        first..first.max(self.extents.partition_point(|extent| extent.start < offsets.end))
    }

    /// How many bytes of `region` have yet to be acknowledged. Its loans lie within `offsets`.
    pub fn unacked_of(&self, region: u64, offsets: &Range<Offset>) -> u64 {
        let lent =
            self.extents.range(self.extents_in(offsets)).filter(|extent| extent.is_lent_from(Some(region)));
        lent.map(|extent| extent.end() - extent.start.max(self.acked)).sum()
    }

    /// Keeps the answers from `region` while what is yet to leave of them fits `allowance`. That part of each
    /// later one becomes a gap, which `on_gap` is told of.
    pub fn break_off(
        &mut self,
        region: u64,
        offsets: &Range<Offset>,
        allowance: &mut u64,
        mut on_gap: impl FnMut(Range<Offset>),
    ) {
        let mut begun = None;
        for index in self.extents_in(&(offsets.start.max(self.posted)..offsets.end)) {
            let extent = &mut self.extents[index];
            let unposted = extent.start.max(self.posted)..extent.end();
            let len = unposted.end - unposted.start;
            if !extent.is_lent_from(Some(region))
                || len <= std::mem::replace(allowance, allowance.saturating_sub(len))
            {
                continue;
            }
            let gap = Extent { start: unposted.start, bytes: Bytes::Gap(len as usize) };
            let Extent { start, bytes } = std::mem::replace(extent, gap);
            if let (Bytes::Lent { memory, region }, sent @ 1..) = (bytes, unposted.start - start) {
                let bytes = Bytes::Lent { memory: memory.view(0..sent as usize), region };
                begun = Some((index, Extent { start, bytes }));
            }
            self.gaps += 1;
            on_gap(unposted);
        }
        if let Some((index, sent)) = begun {
            self.extents.insert(index, sent);
        }
        self.pass_gaps();
    }

    /// Ends the loans within `offsets` that lie in `of_region`, by copying what is unacknowledged.
    pub fn end_loans(&mut self, offsets: &Range<Offset>, of_region: Option<u64>, pool: &mut Pool) {
        for extent in self.extents.range_mut(self.extents_in(offsets)) {
            if extent.is_lent_from(of_region) {
                let start = extent.start.max(self.acked);
                let needed = extent.read(start..extent.end());
                let mut page = pool.take(needed.len());
                page.extend_from_slice(needed);
                *extent = Extent { start, bytes: Bytes::Copied(page) };
            }
        }
    }

    /// Cuts the next stretch to send, of at most `most` bytes, and says whether it is a resend.
    #[inline]
    pub fn cut(&mut self, most: usize) -> (Range<Offset>, bool) {
        if let Some(lost) = self.lost.front_mut() {
            let chunk = lost.start..lost.end.min(lost.start + most as u64);
            lost.start = chunk.end;
            if lost.is_empty() {
                self.lost.pop_front();
            }
            return (chunk, true);
        }
        let start = self.posted;
        self.posted += self.sendable().min(most as u64);
        (if self.gaps == 0 { start..self.posted } else { self.stop_at_gap(start) }, false)
    }

    /// The bytes of `chunk`, which must not be acknowledged yet.
    #[inline(always)]
    pub fn gather(&mut self, chunk: Range<Offset>) -> Gather<'_> {
        let holds_start = |extent: &Extent<M>| (extent.start..extent.end()).contains(&chunk.start);
        if !self.extents.get(self.cursor).is_some_and(holds_start) {
            self.cursor = self.extents.partition_point(|extent| extent.end() <= chunk.start);
        }
        let (mut slices, mut at) = (Gather::new(), chunk.start);
        while at < chunk.end {
            let extent = &self.extents[self.cursor];
            let end = extent.end().min(chunk.end);
            slices.push(extent.read(at..end));
            self.cursor += usize::from(end < chunk.end);
            at = end;
        }
        slices
    }

    /// As `gather`, for a chunk that may have any number of parts.
    pub fn slices(&self, chunk: Range<Offset>) -> impl Iterator<Item = &[u8]> {
        let extents = self.extents.range(if chunk.is_empty() { 0..0 } else { self.extents_in(&chunk) });
        extents.map(move |extent| extent.read(extent.start.max(chunk.start)..extent.end().min(chunk.end)))
    }

    pub fn mark_lost(&mut self, chunk: Range<Offset>) {
        let chunk = chunk.start.max(self.acked)..chunk.end;
        match self.lost.back_mut() {
            _ if chunk.is_empty() => {}
            Some(last) if last.end == chunk.start => last.end = chunk.end,
            _ => self.lost.push_back(chunk),
        }
    }

    /// Lets go of everything below `received`, which must not exceed `posted`.
    pub fn acknowledge(&mut self, received: Offset, pool: &mut Pool) {
        if received <= self.acked {
            return;
        }
        self.acked = received;
        while self.extents.front().is_some_and(|extent| extent.end() <= received) {
            if let Some(Extent { bytes: Bytes::Copied(page), .. }) = self.extents.pop_front() {
                pool.give(page);
            }
            self.cursor = self.cursor.saturating_sub(1);
        }
        self.lost.retain_mut(|lost| {
            lost.start = lost.start.max(received);
            !lost.is_empty()
        });
    }

    /// Takes the window of an ACK that `acknowledge` has seen. It may move back, but not for an old ACK.
    pub fn set_window(&mut self, received: Offset, window: u64) {
        if received == self.acked {
            self.limit = received + window.min(WINDOW);
        }
    }

    pub fn shrink(&mut self) {
        self.extents.shrink_to_fit();
        self.lost.shrink_to_fit();
    }
}
