//! Reads a peer's ordered stream: reassembles fragments, and applies and answers one-sided operations.
//! Each byte comes here once, so each operation is applied once.

use std::collections::VecDeque;

use super::application::{Application, Event, Failure, Memory, Peer};
use super::gets::{Gets, ReadAhead};
use super::outbound::Outbound;
use super::pending::Pending;
use super::pool::Pool;
use super::regions::{Access, Regions};
use super::reorder::{Reorder, Verdict, WINDOW};
use crate::link::Place;
use crate::wire::{Frame, MAX_FRAME_HEADER, Offset, Refusal, Update};

/// The window counts bytes of the stream, and a tiny fragment takes many times its bytes once unpacked.
/// Past this much memory the stream is therefore kept as it came.
const MOST_UNPACKED: u64 = 2 * WINDOW;
const UNPACKING_STEP: usize = 16 << 10;

/// What a frame may act on.
pub struct Effects<'a, A: Application> {
    pub peer: Peer,
    pub pool: &'a mut Pool,
    pub regions: &'a mut Regions<A::Memory>,
    pub events: &'a mut VecDeque<Event<A::Token>>,
    /// The sum of every peer's `undelivered`.
    pub unread: &'a mut u64,
    pub outbound: &'a mut Outbound<A::Memory>,
    pub pending: &'a mut Pending<A>,
    pub gets: &'a mut Option<Box<Gets>>,
    pub read_ahead: &'a mut ReadAhead,
}

impl<A: Application> AsMut<Pool> for Effects<'_, A> {
    fn as_mut(&mut self) -> &mut Pool {
        self.pool
    }
}

enum ParseState {
    /// The start of a frame header that a chunk's edge cut.
    Header {
        bytes: [u8; MAX_FRAME_HEADER],
        len: u8,
    },
    Fragment {
        tag: u8,
        data: Vec<u8>,
    },
    Put {
        key: u64,
        offset: u64,
    },
    Push,
    /// The rest of a put that was refused.
    Refused(Refusal),
}

impl Default for ParseState {
    fn default() -> Self {
        ParseState::Header { bytes: [0; MAX_FRAME_HEADER], len: 0 }
    }
}

#[derive(Default)]
pub struct Assembler {
    reading: ParseState,
    /// Bytes of the current frame's payload that are still to come.
    remaining: u64,
    /// The memory of whole fragments that await their handlers.
    undelivered: u64,
    /// The rest of the stream, while those hold too much.
    packed: VecDeque<u8>,
}

/// What a fragment counts against the window. Even an empty one holds a buffer and an event.
#[inline]
pub fn footprint(data: &Vec<u8>) -> u64 {
    data.capacity() as u64 + 64
}

impl Assembler {
    pub fn undelivered(&self) -> u64 {
        self.undelivered + self.packed.len() as u64
    }

    /// Returns how much of `footprint` was still counted.
    pub fn release(&mut self, footprint: u64) -> u64 {
        let released = footprint.min(self.undelivered);
        self.undelivered -= released;
        released
    }

    pub fn holds_packed(&self) -> bool {
        !self.packed.is_empty()
    }

    #[inline]
    pub fn consume<A: Application>(
        &mut self,
        input: &[u8],
        effects: &mut Effects<'_, A>,
    ) -> Result<(), Failure> {
        if self.holds_packed() || self.undelivered >= MOST_UNPACKED {
            self.packed.extend(input);
            return Ok(());
        }
        self.unpack(input, effects)
    }

    /// Where the stream's next bytes belong, up to `most` of them, if they are a payload.
    #[inline]
    pub fn place_for<'a, M: Memory>(
        &'a mut self,
        most: usize,
        regions: &'a mut Regions<M>,
        of_push: impl FnOnce(usize) -> Option<Place<'a, M>>,
    ) -> Option<Place<'a, M>> {
        let len = self.remaining.min(most as u64) as usize;
        match &mut self.reading {
            _ if !self.packed.is_empty() => None,
            ParseState::Fragment { data, .. } => {
                data.try_reserve(len).ok().map(|()| Place::Append(data, len))
            }
            ParseState::Put { key, offset } => {
                let (region, range) = regions.check(*key, Access::PUT, *offset, len as u64).ok()?;
                Some(Place::Memory(&mut region.memory, range))
            }
            ParseState::Push => of_push(len),
            ParseState::Header { .. } | ParseState::Refused(_) => None,
        }
    }

    /// `len` bytes have been read into what `place_for` gave.
    #[inline]
    pub fn note_placed<A: Application>(
        &mut self,
        len: u64,
        effects: &mut Effects<'_, A>,
    ) -> Result<(), Failure> {
        self.remaining -= len;
        match &mut self.reading {
            ParseState::Put { offset, .. } => *offset += len,
            ParseState::Push => effects.advance_push(len as usize),
            _ => {}
        }
        if self.remaining == 0 { self.finish(effects) } else { Ok(()) }
    }

    /// Unpacks what was kept back: as much as there is room for, or `all`.
    pub fn resume<A: Application>(&mut self, all: bool, effects: &mut Effects<'_, A>) -> Result<(), Failure> {
        let mut packed = std::mem::take(&mut self.packed);
        while !packed.is_empty() && (all || self.undelivered < MOST_UNPACKED) {
            let step = packed.as_slices().0.len().min(UNPACKING_STEP);
            self.unpack(&packed.as_slices().0[..step], effects)?;
            packed.drain(..step);
        }
        if !packed.is_empty() {
            self.packed = packed;
        }
        Ok(())
    }

    #[inline]
    fn unpack<A: Application>(
        &mut self,
        mut input: &[u8],
        effects: &mut Effects<'_, A>,
    ) -> Result<(), Failure> {
        while !input.is_empty() {
            if matches!(self.reading, ParseState::Header { .. }) {
                // The common case, without the steps that a frame in pieces needs.
                if matches!(self.reading, ParseState::Header { len: 0, .. }) {
                    self.take_whole_fragments(&mut input, effects);
                    if input.is_empty() {
                        break;
                    }
                }
                let Some(frame) = self.read_header(&mut input)? else { break };
                if !self.begin(frame, effects)? {
                    continue;
                }
            }
            let (payload, rest) = input.split_at(self.remaining.min(input.len() as u64) as usize);
            input = rest;
            self.place(payload, effects)?;
            if self.remaining == 0 {
                self.finish(effects)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn take_whole_fragments<A: Application>(&mut self, input: &mut &[u8], effects: &mut Effects<'_, A>) {
        while let Some((tag, payload)) = Frame::take_short_fragment(input) {
            let mut data = effects.pool.take(payload.len());
            data.extend_from_slice(payload);
            self.deliver(tag, data, effects);
        }
    }

    #[inline]
    fn read_header(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Failure> {
        let ParseState::Header { bytes, len } = &mut self.reading else { return Ok(None) };
        let held = usize::from(*len);
        let joined = (held + input.len()).min(MAX_FRAME_HEADER);
        bytes[held..joined].copy_from_slice(&input[..joined - held]);
        let parsed = Frame::parse(&bytes[..joined]).map_err(|_| Failure::Corrupt)?;
        *len = if parsed.is_some() { 0 } else { joined as u8 };
        *input = &input[parsed.map_or(joined, |(_, used)| used) - held..];
        Ok(parsed.map(|(frame, _)| frame))
    }

    /// Returns whether the frame has a payload.
    #[inline]
    fn begin<A: Application>(&mut self, frame: Frame, effects: &mut Effects<'_, A>) -> Result<bool, Failure> {
        (self.reading, self.remaining) = match frame {
            Frame::Fragment { tag, len } => {
                (ParseState::Fragment { tag, data: effects.pool.take(len as usize) }, len)
            }
            Frame::Put { key, offset, len } => match effects.regions.check(key, Access::PUT, offset, len) {
                Ok(_) => (ParseState::Put { key, offset }, len),
                Err(refusal) => (ParseState::Refused(refusal), len),
            },
            Frame::Push { key, len } => {
                effects.begin_push(key, len);
                (ParseState::Push, len)
            }
            other => return effects.apply(other).map(|()| false),
        };
        Ok(true)
    }

    #[inline]
    fn place<A: Application>(&mut self, payload: &[u8], effects: &mut Effects<'_, A>) -> Result<(), Failure> {
        self.remaining -= payload.len() as u64;
        match &mut self.reading {
            ParseState::Fragment { data, .. } => {
                // Grown as bytes arrive, so that a length alone allocates little.
                data.try_reserve(payload.len()).map_err(|_| Failure::NoMemory)?;
                data.extend_from_slice(payload);
            }
            // Checked for every chunk, because the region may be deregistered between two.
            ParseState::Put { key, offset } => {
                match effects.regions.check(*key, Access::PUT, *offset, payload.len() as u64) {
                    Ok((region, range)) => {
                        region.memory.write(range.start, payload);
                        *offset += range.len() as u64;
                    }
                    Err(refusal) => self.reading = ParseState::Refused(refusal),
                }
            }
            ParseState::Push => effects.on_pushed(payload),
            ParseState::Header { .. } | ParseState::Refused(_) => {}
        }
        Ok(())
    }

    #[inline]
    fn deliver<A: Application>(&mut self, tag: u8, data: Vec<u8>, effects: &mut Effects<'_, A>) {
        self.undelivered += footprint(&data);
        *effects.unread += footprint(&data);
        effects.events.push_back(Event::Fragment { peer: effects.peer, tag, data });
    }

    #[inline]
    fn finish<A: Application>(&mut self, effects: &mut Effects<'_, A>) -> Result<(), Failure> {
        match std::mem::take(&mut self.reading) {
            ParseState::Fragment { tag, data } => self.deliver(tag, data, effects),
            ParseState::Put { .. } => effects.answer(Frame::Done { value: 0 }),
            ParseState::Refused(refusal) => effects.answer(Frame::Refused(refusal)),
            ParseState::Header { .. } | ParseState::Push => {}
        }
        Ok(())
    }
}

impl<A: Application> Effects<'_, A> {
    /// Takes a chunk of either lane, from either link. `finish_fetches` must follow.
    #[inline(always)]
    pub fn on_chunk(
        &mut self,
        offset: Offset,
        chunk: &[u8],
        reorder: &mut Reorder,
        assembler: &mut Assembler,
    ) -> Result<Verdict, Failure> {
        if offset.is_bulk() {
            return Ok(self.on_bulk_chunk(offset, chunk));
        }
        let mut result = Ok(());
        let verdict = reorder.accept(offset, chunk, self, |bytes, effects| {
            result = result.and_then(|()| assembler.consume(bytes, effects));
        });
        result.map(|()| verdict)
    }

    /// Acts on a frame that has no payload.
    #[inline(never)]
    fn apply(&mut self, frame: Frame) -> Result<(), Failure> {
        match frame {
            Frame::Get { key, offset, len, is_ahead } => self.serve_get(key, offset, len, is_ahead)?,
            Frame::Update { key, offset, update } => self.serve_update(key, offset, update),
            Frame::Done { value } => self.on_answer(Ok(value))?,
            Frame::Refused(refusal) => self.on_answer(Err(refusal.into()))?,
            Frame::Withheld { start, end, refusal } => self.on_withheld(start..end, refusal)?,
            Frame::Offer { key, len } => self.on_offer(key, len)?,
            Frame::Retract { key } => _ = self.end_offer(key, None),
            Frame::Taken { key } => {
                self.regions
                    .standing_offer(key)
                    .map(|region| region.offered_to.take_if(|peer| *peer == self.peer));
            }
            Frame::Fragment { .. } | Frame::Put { .. } | Frame::Push { .. } => {
                unreachable!("these have payloads")
            }
        }
        Ok(())
    }

    fn answer(&mut self, frame: Frame) {
        self.outbound.stream.push_frame(frame, self.pool);
    }

    fn serve_update(&mut self, key: u64, offset: u64, update: Update) {
        let number = self.regions.check_update(key, offset, &update);
        let old = number.map(|(region, range)| region.memory.modify(range, |old| update.apply(old)));
        let done = |old| Frame::Done { value: if update.fetches { old } else { 0 } };
        self.answer(old.map_or_else(Frame::Refused, done));
    }

    fn serve_get(&mut self, key: u64, offset: u64, len: u64, is_ahead: bool) -> Result<(), Failure> {
        let mut found = self.regions.check(key, Access::GET, offset, len);
        if let Ok((region, _)) = &mut found {
            region.offered_to.take_if(|peer| *peer == self.peer && !is_ahead);
        }
        if !Frame::is_answered_in_bulk(len) {
            let refusal = found.err().or((len > 0).then_some(Refusal::OutOfBounds));
            self.answer(refusal.map_or(Frame::Done { value: 0 }, Frame::Refused));
            return Ok(());
        }
        let bulk = self.outbound.bulk_mut();
        let end = Some(bulk.end() + len).filter(|&end| end < Offset::MAX).ok_or(Failure::Corrupt)?;
        match found {
            Ok((region, range)) => {
                if bulk.lend(region.memory.view(range), Some(key), self.pool) {
                    match region.readers.iter_mut().find(|(peer, _)| *peer == self.peer) {
                        Some((_, lent)) => lent.end = end,
                        None => region.readers.push((self.peer, end - len..end)),
                    }
                }
            }
            Err(refusal) => {
                let start = bulk.skip(len as usize).start;
                self.answer(Frame::Withheld { start, end, refusal });
            }
        }
        Ok(())
    }

    fn on_answer(&mut self, result: Result<u64, Failure>) -> Result<(), Failure> {
        let stream = &mut self.outbound.stream;
        let request = self.pending.oldest_awaiting_frame().filter(|request| request.end <= stream.posted());
        let request = request.ok_or(Failure::Corrupt)?;
        (request.is_answered, request.result) = (true, result);
        // An answer proves that the request arrived, and the caller is about to reuse a put's memory.
        stream.acknowledge(request.end, self.pool);
        self.pending.complete_sends(stream.posted(), stream.acked(), self.events);
        self.pending.complete_requests(self.events);
        Ok(())
    }
}
