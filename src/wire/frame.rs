//! Frames: the headers that divide a peer's stream into fragments and one-sided operations.

use bytes::{Buf, BufMut};

use super::{Error, Offset, Update};

pub const MAX_FRAME_HEADER: usize = 35;

/// Why a target refused a one-sided operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the target has no region with that key")]
    UnknownRegion = 1,
    #[error("the region does not grant that access")]
    Forbidden = 2,
    #[error("the range is outside the region")]
    OutOfBounds = 3,
    #[error("the word is not aligned to 8 bytes")]
    Misaligned = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Followed by `len` bytes for the handler of `tag`.
    Fragment {
        tag: u8,
        len: u64,
    },
    /// Followed by `len` bytes to write. Answered by `Done` or `Refused`.
    Put {
        key: u64,
        offset: u64,
        len: u64,
    },
    /// Answered by the next `len` bytes of bulk data, or by `Withheld`. But see [`Frame::is_answered_in_bulk`].
    Get {
        key: u64,
        offset: u64,
        len: u64,
        /// It reads an offer that the application has yet to ask for.
        is_ahead: bool,
    },
    /// Answered by `Done`, with the old value if it fetches, or `Refused`.
    Update {
        key: u64,
        offset: u64,
        update: Update,
    },
    Done {
        value: u64,
    },
    /// These offsets of bulk data, the rest of one get's answer, will not be sent.
    Withheld {
        start: Offset,
        end: Offset,
        refusal: Refusal,
    },
    Refused(Refusal),
    /// The receiver is likely to get this region, whose bytes will not change.
    Offer {
        key: u64,
        len: u64,
    },
    /// The offered region has gone before its get came.
    Retract {
        key: u64,
    },
    /// Followed by the `len` bytes of an offered region.
    Push {
        key: u64,
        len: u64,
    },
    /// The offer has had its get, which its push has answered.
    Taken {
        key: u64,
    },
}

impl Refusal {
    fn parse(code: u8) -> Result<Refusal, Error> {
        let all = [Refusal::UnknownRegion, Refusal::Forbidden, Refusal::OutOfBounds, Refusal::Misaligned];
        all.into_iter().find(|&refusal| refusal as u8 == code).ok_or(Error::Malformed)
    }
}

impl Frame {
    /// An empty get is answered like a put. So is one longer than any memory, which would use the offsets up.
    pub fn is_answered_in_bulk(len: u64) -> bool {
        (1..=1 << 47).contains(&len)
    }

    /// The header of a fragment under 64 KiB.
    #[inline(always)]
    pub fn short_fragment(tag: u8, len: u16) -> [u8; 4] {
        let [low, high] = len.to_le_bytes();
        [0, tag, low, high]
    }

    /// Takes such a fragment's tag and payload from the start of `input`, if all of it is there.
    #[inline(always)]
    pub fn take_short_fragment<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
        let [0, tag, low, high, rest @ ..] = *input else { return None };
        let payload;
        (payload, *input) = rest.split_at_checked(u16::from_le_bytes([*low, *high]).into())?;
        Some((*tag, payload))
    }

    #[inline(always)]
    pub fn write<'a>(&self, buffer: &'a mut [u8; MAX_FRAME_HEADER]) -> &'a [u8] {
        let mut out = &mut buffer[..];
        let mut put = |bytes: &[u8], words: &[u64]| {
            out.put_slice(bytes);
            words.iter().for_each(|word| out.put_u64_le(*word));
        };
        match *self {
            Frame::Fragment { tag, len: len @ ..=0xffff } => {
                put(&Frame::short_fragment(tag, len as u16), &[])
            }
            Frame::Fragment { tag, len } => put(&[1, tag], &[len]),
            Frame::Put { key, offset, len } => put(&[2], &[key, offset, len]),
            Frame::Get { key, offset, len, is_ahead } => {
                put(&[if is_ahead { 9 } else { 3 }], &[key, offset, len])
            }
            Frame::Update { key, offset, update } => {
                let [datatype, operator] = update.codes();
                put(&[4, datatype, operator], &[key, offset, update.operand, update.compare])
            }
            Frame::Push { key, len } => put(&[5], &[key, len]),
            Frame::Done { value } => put(&[6], &[value]),
            Frame::Withheld { start, end, refusal } => put(&[7, refusal as u8], &[start.0, end.0]),
            Frame::Refused(refusal) => put(&[8, refusal as u8], &[]),
            Frame::Offer { key, len } => put(&[10], &[key, len]),
            Frame::Retract { key } => put(&[11], &[key]),
            Frame::Taken { key } => put(&[12], &[key]),
        }
        let len = MAX_FRAME_HEADER - out.len();
        &buffer[..len]
    }

    /// The frame at the start of `input` and the length of its header, or `None` if more must come.
    #[inline(always)]
    pub fn parse(input: &[u8]) -> Result<Option<(Frame, usize)>, Error> {
        const HEADER_LENS: [usize; 13] = [4, 10, 25, 25, 35, 17, 9, 18, 2, 25, 17, 9, 9];
        let Some(&kind) = input.first() else { return Ok(None) };
        let header_len = *HEADER_LENS.get(usize::from(kind)).ok_or(Error::Malformed)?;
        let Some(mut fields) = input.get(1..header_len) else { return Ok(None) };
        let frame = match kind {
            0 => Frame::Fragment { tag: fields.get_u8(), len: fields.get_u16_le().into() },
            1 => Frame::Fragment { tag: fields.get_u8(), len: fields.get_u64_le() },
            2 | 3 | 9 => {
                let (key, offset, len) = (fields.get_u64_le(), fields.get_u64_le(), fields.get_u64_le());
                match kind {
                    2 => Frame::Put { key, offset, len },
                    _ => Frame::Get { key, offset, len, is_ahead: kind == 9 },
                }
            }
            4 => {
                let codes = [fields.get_u8(), fields.get_u8()];
                let [key, offset, operand, compare] = [(); 4].map(|()| fields.get_u64_le());
                Frame::Update { key, offset, update: Update::parse(codes, operand, compare)? }
            }
            5 => Frame::Push { key: fields.get_u64_le(), len: fields.get_u64_le() },
            6 => Frame::Done { value: fields.get_u64_le() },
            7 => {
                let refusal = Refusal::parse(fields.get_u8())?;
                Frame::Withheld {
                    start: Offset(fields.get_u64_le()),
                    end: Offset(fields.get_u64_le()),
                    refusal,
                }
            }
            8 => Frame::Refused(Refusal::parse(fields.get_u8())?),
            10 => Frame::Offer { key: fields.get_u64_le(), len: fields.get_u64_le() },
            11 => Frame::Retract { key: fields.get_u64_le() },
            _ => Frame::Taken { key: fields.get_u64_le() },
        };
        Ok(Some((frame, header_len)))
    }
}
