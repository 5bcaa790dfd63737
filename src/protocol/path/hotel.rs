//! The hotel: a path's numbered packets, in send order, until each is acknowledged or judged lost.

use std::collections::VecDeque;
use std::ops::Range;

use super::mtu::SMALLEST_PACKET;
use crate::link::BufferCost;
use crate::time::Instant;
use crate::wire::{Kind, Offset, PacketNumber};

/// Keeps every packet within reach of the header's 16-bit `behind`.
const CAPACITY: usize = 8192;

/// What was in flight when a packet had left, in a unit that keeps the record small.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load(u16);

impl Load {
    const UNIT: u32 = 256;

    #[inline]
    pub fn new(cost: u32) -> Load {
        Load((cost / Self::UNIT).min(u16::MAX.into()) as u16)
    }

    #[inline]
    pub fn cost(self) -> u32 {
        u32::from(self.0) * Self::UNIT
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SentPacket {
    pub kind: Kind,
    pub sent_at: Instant,
    pub offset: Offset,
    pub chunk_len: u16,
    /// The whole datagram's size.
    pub size: u16,
    pub is_ect: bool,
    /// Counted from 1 among the packets that the kernel took in one piece.
    pub place_in_run: u8,
    /// Which of the link's source ports it left from.
    pub port: u8,
    /// All that the path had in flight, and the part of it that was other flows'.
    pub load: Load,
    pub beside: Load,
}

impl SentPacket {
    /// One that carries nothing, and uses no feature.
    #[inline]
    pub fn bare(port: u8, sent_at: Instant) -> Self {
        let (offset, chunk_len, size, is_ect, load, beside) = Default::default();
        let (kind, place_in_run) = (Kind::Segment, 1);
        SentPacket { kind, sent_at, offset, chunk_len, size, is_ect, place_in_run, port, load, beside }
    }

    pub fn chunk(&self) -> Range<Offset> {
        self.offset..self.offset + u64::from(self.chunk_len)
    }

    /// It only asks for an answer.
    pub fn is_bare_probe(&self) -> bool {
        matches!(self.kind, Kind::Segment | Kind::Hello) && self.chunk_len == 0
    }

    /// It tries a size beyond the one that every path is taken to carry.
    pub fn is_size_probe(&self) -> bool {
        self.kind == Kind::Padding && self.size > SMALLEST_PACKET
    }
}

pub struct Hotel {
    /// One room for each number from `oldest` on. The first is never vacant.
    slots: VecDeque<Option<SentPacket>>,
    oldest: PacketNumber,
    /// The summed cost of the packets.
    in_flight: u32,
    cost: BufferCost,
}

impl Hotel {
    pub fn new(cost: BufferCost) -> Self {
        Hotel { slots: VecDeque::new(), oldest: PacketNumber::FIRST, in_flight: 0, cost }
    }

    pub fn next_number(&self) -> PacketNumber {
        self.oldest + self.slots.len() as u64
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.slots.len() >= CAPACITY
    }

    /// How far the next number is from the oldest packet's.
    pub fn span(&self) -> u16 {
        self.slots.len().try_into().unwrap_or(u16::MAX)
    }

    pub fn get(&self, number: PacketNumber) -> Option<&SentPacket> {
        self.slots.get((number - self.oldest) as usize).filter(|_| number >= self.oldest)?.as_ref()
    }

    pub fn oldest(&self) -> Option<(PacketNumber, &SentPacket)> {
        Some((self.oldest, self.get(self.oldest)?))
    }

    #[inline(always)]
    pub fn check_in(&mut self, packet: SentPacket) {
        self.in_flight += self.cost.of(packet.size);
        self.slots.push_back(Some(SentPacket { load: Load::new(self.in_flight), ..packet }));
    }

    /// Spends a number on a packet that nobody waits for.
    pub fn skip(&mut self) {
        if self.slots.is_empty() { self.oldest += 1 } else { self.slots.push_back(None) }
    }

    /// The oldest of these that is still here.
    #[inline]
    pub fn first_in(&self, numbers: Range<PacketNumber>) -> Option<(PacketNumber, &SentPacket)> {
        (numbers.start.max(self.oldest).0..numbers.end.0)
            .map(PacketNumber)
            .find_map(|number| Some((number, self.get(number)?)))
    }

    /// Removes whichever of `numbers` are still here, and shows each to `leaving`.
    #[inline(always)]
    pub fn check_out(
        &mut self,
        numbers: Range<PacketNumber>,
        mut leaving: impl FnMut(PacketNumber, SentPacket),
    ) {
        let [start, end] =
            [numbers.start, numbers.end].map(|number| number.clamp(self.oldest, self.next_number()));
        let slots = self.slots.range_mut((start - self.oldest) as usize..(end - self.oldest) as usize);
        for (number, packet) in
            (start.0..).map(PacketNumber).zip(slots).filter_map(|(number, slot)| Some((number, slot.take()?)))
        {
            self.in_flight -= self.cost.of(packet.size);
            leaving(number, packet);
        }
        while matches!(self.slots.front(), Some(None)) {
            self.slots.pop_front();
            self.oldest += 1;
        }
    }

    pub fn shrink(&mut self) {
        self.slots.shrink_to_fit();
    }
}
