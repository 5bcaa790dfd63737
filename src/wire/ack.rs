//! The ACK: which segments arrived on this path, and how much more the sender may send.

use bytes::{Buf, BufMut};

use super::Error;

pub const MAX_ACK_RANGES: usize = 64;
const FIXED_LEN: usize = 28;
const RANGE_LEN: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack<'a> {
    /// The highest segment number received.
    pub largest: u32,
    /// Nanoseconds between that segment's arrival at the host and this ACK's departure.
    pub delay: u32,
    /// Every byte of the stream below this offset has arrived.
    pub received: u64,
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

impl<'a> Ack<'a> {
    pub(super) const MAX_LEN: usize = FIXED_LEN + MAX_ACK_RANGES * RANGE_LEN;

    pub(super) fn parse(input: &mut &'a [u8]) -> Result<Self, Error> {
        let mut fields = input.split_off(..FIXED_LEN).ok_or(Error::Malformed)?;
        let flags = fields[FIXED_LEN - 2];
        Ok(Ack {
            largest: fields.get_u32_le(),
            delay: fields.get_u32_le(),
            received: fields.get_u64_le(),
            window: fields.get_u32_le(),
            credit: fields.get_u32_le(),
            marks: fields.get_u16_le(),
            reordered: flags & 1 != 0,
            crowd: fields.get_u8() >> 1,
            encoded_ranges: input
                .split_off(..usize::from(fields.get_u8()) * RANGE_LEN)
                .ok_or(Error::Malformed)?,
        })
    }

    /// Returns the bytes written. Ranges too old to encode are left out.
    pub(super) fn write(&self, ranges: impl Iterator<Item = (u64, u64)>, out: &mut [u8]) -> usize {
        let (mut fields, mut pairs) = out.split_at_mut(FIXED_LEN);
        let (mut count, mut above) = (0, None);
        for (first, last) in ranges.take(MAX_ACK_RANGES) {
            let Ok(gap) = u16::try_from(above.map_or(0, |above: u64| above - last - 1)) else { break };
            let len = u16::try_from(last - first + 1).unwrap_or(u16::MAX);
            pairs.put_u16_le(gap);
            pairs.put_u16_le(len);
            above = Some(last + 1 - u64::from(len));
            count += 1;
        }
        fields.put_u32_le(self.largest);
        fields.put_u32_le(self.delay);
        fields.put_u64_le(self.received);
        fields.put_u32_le(self.window);
        fields.put_u32_le(self.credit);
        fields.put_u16_le(self.marks);
        fields.put_u8(self.crowd << 1 | u8::from(self.reordered));
        fields.put_u8(count);
        FIXED_LEN + usize::from(count) * RANGE_LEN
    }

    /// The runs of numbers received, newest first, given `largest` expanded to 64 bits.
    pub fn ranges(&self, largest: u64) -> impl Iterator<Item = std::ops::Range<u64>> + use<'a> {
        self.encoded_ranges.chunks_exact(RANGE_LEN).scan(largest.saturating_add(1), |above, mut pair| {
            let end = above.saturating_sub(pair.get_u16_le().into());
            *above = end.saturating_sub(pair.get_u16_le().into());
            Some(*above..end)
        })
    }
}
