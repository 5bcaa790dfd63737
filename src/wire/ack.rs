//! The ACK: which segments arrived on this path, and how much more the sender may send.

use std::ops::Range;

use bytes::{Buf, BufMut};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Error, Offset, PacketNumber, Receipt};

pub const MAX_ACK_RANGES: usize = 64;
const FIXED_LEN: usize = size_of::<RawAck>();
const RANGE_LEN: usize = 4;
/// In the count of ranges.
const HAS_BULK: u8 = 0x80;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack<'a> {
    /// The highest segment number received.
    pub largest: u32,
    /// How far below that the segment is that arrived last. It is not 0 where flows overtake each other.
    pub latest_below: u16,
    /// Nanoseconds between that segment's arrival at the host and this ACK's departure.
    pub delay: u32,
    /// When that segment arrived: the low bits of the receiver's clock, in nanoseconds.
    pub arrived_at: u32,
    /// Every byte of the stream below this offset has arrived.
    pub received: Offset,
    /// The same for bulk data, if the sender of this ACK has dealt in any.
    pub bulk_received: Option<Offset>,
    /// How far past `received` the stream may go.
    pub window: u32,
    /// How much of the receiver's socket buffer this path may fill.
    pub credit: u32,
    /// A wrapping count of segments that arrived marked as congested.
    pub marks: u16,
    /// A segment was overtaken since the last ACK.
    pub reordered: bool,
    /// About 2 to this power paths send to the rail. Below 128.
    pub crowd: u8,
    /// Pairs of gap and length, counting down from `largest`. Read them with [`Ack::ranges`].
    pub encoded_ranges: &'a [u8],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct RawAck {
    largest: U32,
    latest_below: U16,
    delay: U32,
    arrived_at: U32,
    received: U64,
    window: U32,
    credit: U32,
    marks: U16,
    crowd_and_reordered: u8,
    ranges: u8,
}

impl<'a> Ack<'a> {
    pub(super) const MAX_LEN: usize = FIXED_LEN + size_of::<u64>() + MAX_ACK_RANGES * RANGE_LEN;

    pub(super) fn parse(input: &mut &'a [u8]) -> Result<Self, Error> {
        let raw;
        (raw, *input) = RawAck::ref_from_prefix(input).map_err(|_| Error::Malformed)?;
        Ok(Ack {
            largest: raw.largest.get(),
            latest_below: raw.latest_below.get(),
            delay: raw.delay.get(),
            arrived_at: raw.arrived_at.get(),
            received: Offset(raw.received.get()),
            bulk_received: if raw.ranges & HAS_BULK != 0 {
                Some(Offset(input.try_get_u64_le()?))
            } else {
                None
            },
            window: raw.window.get(),
            credit: raw.credit.get(),
            marks: raw.marks.get(),
            reordered: raw.crowd_and_reordered & 1 != 0,
            crowd: raw.crowd_and_reordered >> 1,
            encoded_ranges: input
                .split_off(..usize::from(raw.ranges & !HAS_BULK) * RANGE_LEN)
                .ok_or(Error::Malformed)?,
        })
    }

    /// Returns the bytes written. Ranges too old to encode are left out.
    pub(super) fn write(&self, ranges: impl Iterator<Item = Range<PacketNumber>>, out: &mut [u8]) -> usize {
        let (room, (fixed, mut pairs)) = (out.len(), out.split_at_mut(FIXED_LEN));
        self.bulk_received.inspect(|&offset| pairs.put_u64_le(offset.0));
        let (mut count, mut above) = (0, None);
        for run in ranges.take(MAX_ACK_RANGES) {
            let Ok(gap) = u16::try_from(above.unwrap_or(run.end) - run.end) else { break };
            let len = u16::try_from(run.end - run.start).unwrap_or(u16::MAX);
            pairs.put_u16_le(gap);
            pairs.put_u16_le(len);
            above = Some(run.end - u64::from(len));
            count += 1;
        }
        let raw = RawAck {
            largest: self.largest.into(),
            latest_below: self.latest_below.into(),
            delay: self.delay.into(),
            arrived_at: self.arrived_at.into(),
            received: self.received.0.into(),
            window: self.window.into(),
            credit: self.credit.into(),
            marks: self.marks.into(),
            crowd_and_reordered: self.crowd << 1 | u8::from(self.reordered),
            ranges: count | self.bulk_received.map_or(0, |_| HAS_BULK),
        };
        fixed.copy_from_slice(raw.as_bytes());
        room - pairs.len()
    }

    #[inline]
    pub fn receipt(&self) -> Receipt {
        Receipt { received: self.received, bulk_received: self.bulk_received, window: self.window }
    }

    /// The runs of numbers received, newest first, given `largest` expanded to 64 bits.
    pub fn ranges(&self, largest: PacketNumber) -> impl Iterator<Item = Range<PacketNumber>> + use<'a> {
        self.encoded_ranges.chunks_exact(RANGE_LEN).scan(largest + 1, |above, mut pair| {
            let end = *above - u64::from(pair.get_u16_le());
            *above = end - u64::from(pair.get_u16_le());
            Some(*above..end)
        })
    }
}
