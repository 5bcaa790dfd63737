//! One record on a TCP connection: a header, an optional ACK for a datagram path, optional padding, and a body.

use bytes::{Buf, BufMut};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Ack, Error, Offset, VERSION};

const HEADER_LEN: usize = size_of::<RawHeader>();
/// The longest body that must arrive whole before it is used, as one with a checksum must.
pub const LARGEST_WHOLE_BODY: usize = 64 << 10;

const ACK_NOW: u8 = 1;
const PING: u8 = 2;
const PONG: u8 = 4;
const HAS_CHECKSUM: u8 = 8;
const HAS_PATH_ACK: u8 = 16;

/// A long chunk starts this far into its record, and so mostly this far into a page of the kernel's. AMD's processors
/// copy ten times more slowly to a place 1 to 31 bytes further into its page than the source, and programs' large
/// buffers mostly start in the first 128 bytes of theirs.
const PADDED_HEAD: usize = 192;
const LEAST_PADDED_CHUNK: u32 = 16 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecordKind {
    /// A chunk of the stream or of bulk data. An empty one is there for its header.
    #[default]
    Chunk = 0,
    /// A [`Greeting`], from the end that connected.
    Hello = 1,
    /// The pair's id: the connection is accepted.
    Welcome = 2,
    /// Nothing: the peer is there, but does not want this connection. It also answers a sealed Close.
    Decline = 3,
    /// Nothing: the sender is closing.
    Close = 4,
}

/// What has arrived by either link, as in an [`Ack`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub received: Offset,
    pub bulk_received: Option<Offset>,
    pub window: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordHeader {
    pub kind: RecordKind,
    /// The sender is waiting for the receipt.
    pub ack_now: bool,
    /// The sender asks for a record with `pong`.
    pub ping: bool,
    pub pong: bool,
    /// Where the chunk starts. In a Hello, a number that grows with each connection of the pair.
    pub offset: Offset,
    pub receipt: Receipt,
}

/// An ACK that travels in a record, to save its path a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathAck<A> {
    pub senders_rail: u8,
    pub receivers_rail: u8,
    pub ack: A,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct RawHeader {
    version_and_kind: u8,
    flags: u8,
    /// That of the path's ACK and the padding.
    extra_len: U16,
    body_len: U32,
    offset: U64,
    received: U64,
    /// 0 for none.
    bulk_received: U64,
    window: U32,
    rest_checksum: U32,
    /// Apart from the other, so that a damaged length is never waited for.
    header_checksum: U32,
}

impl RawHeader {
    fn checksum(&self) -> u32 {
        crc32c::crc32c(&self.as_bytes()[..HEADER_LEN - size_of::<U32>()])
    }

    fn kind(&self) -> Result<RecordKind, Error> {
        use RecordKind::{Chunk, Close, Decline, Hello, Welcome};
        let kind = usize::from(self.version_and_kind & 0x0f);
        [Chunk, Hello, Welcome, Decline, Close].get(kind).copied().ok_or(Error::Malformed)
    }

    /// How much of the body must be there before the record is used.
    fn whole_body_len(&self) -> usize {
        let is_streamed = self.kind() == Ok(RecordKind::Chunk) && self.flags & HAS_CHECKSUM == 0;
        if is_streamed { 0 } else { self.body_len.get() as usize }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub header: RecordHeader,
    pub checksummed: bool,
    pub path_ack: Option<PathAck<Ack<'a>>>,
    pub body: &'a [u8],
    /// A chunk without a checksum is used as it comes. So `body` is empty, and this many bytes follow.
    pub streamed_len: u32,
}

impl<'a> Record<'a> {
    /// How many bytes `parse` needs of the record that begins with `start`, as far as that shows.
    #[inline]
    pub fn needed(start: &[u8]) -> Result<usize, Error> {
        match start.first().map(|byte| byte >> 4) {
            None | Some(VERSION) => {}
            Some(other) => return Err(Error::Version(other)),
        }
        let Ok((raw, _)) = RawHeader::ref_from_prefix(start) else { return Ok(HEADER_LEN) };
        if raw.flags & HAS_CHECKSUM != 0 && raw.header_checksum.get() != raw.checksum() {
            return Err(Error::Checksum);
        }
        let (extra_len, body_len) = (usize::from(raw.extra_len.get()), raw.whole_body_len());
        let is_sound = raw.kind().is_ok()
            && extra_len <= 1 + Ack::MAX_LEN
            && body_len <= LARGEST_WHOLE_BODY
            && raw.offset.get().checked_add(raw.body_len.get().into()).is_some();
        if is_sound { Ok(HEADER_LEN + extra_len + body_len) } else { Err(Error::Malformed) }
    }

    /// `bytes` are as many as [`needed`](Self::needed) says.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (raw, rest) = RawHeader::ref_from_prefix(bytes).map_err(|_| Error::Malformed)?;
        let (mut extra, body) = rest.split_at_checked(raw.extra_len.get().into()).ok_or(Error::Malformed)?;
        let checksummed = raw.flags & HAS_CHECKSUM != 0;
        if checksummed && raw.rest_checksum.get() != crc32c::crc32c(rest) {
            return Err(Error::Checksum);
        }
        let path_ack = if raw.flags & HAS_PATH_ACK != 0 {
            let (rails, ack) = (extra.try_get_u8()?, Ack::parse(&mut extra)?);
            Some(PathAck { senders_rail: rails >> 4, receivers_rail: rails & 0x0f, ack })
        } else {
            None
        };
        let header = RecordHeader {
            kind: raw.kind()?,
            ack_now: raw.flags & ACK_NOW != 0,
            ping: raw.flags & PING != 0,
            pong: raw.flags & PONG != 0,
            offset: Offset(raw.offset.get()),
            receipt: Receipt {
                received: Offset(raw.received.get()),
                bulk_received: Some(raw.bulk_received.get()).filter(|&offset| offset != 0).map(Offset),
                window: raw.window.get(),
            },
        };
        let streamed_len = raw.body_len.get().checked_sub(body.len() as u32).ok_or(Error::Malformed)?;
        Ok(Record { header, checksummed, path_ack, body, streamed_len })
    }
}

/// A record's body, as its writer has it.
pub enum RecordBody<'a> {
    Whole {
        parts: &'a [&'a [u8]],
        checksummed: bool,
    },
    /// A chunk of this length, whose bytes the caller writes next.
    Streamed(u32),
}

impl RecordHeader {
    /// Appends the record to `out`. The ACK is as [`HeadWriter`](super::HeadWriter) has encoded it.
    #[inline]
    pub fn write(&self, path_ack: Option<PathAck<&[u8]>>, body: RecordBody<'_>, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_bytes(0, HEADER_LEN);
        if let Some(PathAck { senders_rail, receivers_rail, ack }) = path_ack {
            out.put_u8(senders_rail << 4 | receivers_rail);
            out.put_slice(ack);
        }
        if let RecordBody::Streamed(LEAST_PADDED_CHUNK..) = body {
            out.resize(out.len().max(start + PADDED_HEAD), 0);
        }
        let head_end = out.len();
        let (body_len, checksummed) = match body {
            RecordBody::Whole { parts, checksummed } => {
                parts.iter().for_each(|part| out.put_slice(part));
                ((out.len() - head_end) as u32, checksummed)
            }
            RecordBody::Streamed(len) => (len, false),
        };
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let (fixed, rest) = out[start..].split_at_mut(HEADER_LEN);
        let mut raw = RawHeader {
            version_and_kind: VERSION << 4 | self.kind as u8,
            flags: flag(self.ack_now, ACK_NOW)
                | flag(self.ping, PING)
                | flag(self.pong, PONG)
                | flag(checksummed, HAS_CHECKSUM)
                | flag(path_ack.is_some(), HAS_PATH_ACK),
            extra_len: ((head_end - start - HEADER_LEN) as u16).into(),
            body_len: body_len.into(),
            offset: self.offset.0.into(),
            received: self.receipt.received.0.into(),
            bulk_received: self.receipt.bulk_received.unwrap_or_default().0.into(),
            window: self.receipt.window.into(),
            rest_checksum: 0.into(),
            header_checksum: 0.into(),
        };
        if checksummed {
            raw.rest_checksum = crc32c::crc32c(rest).into();
            raw.header_checksum = raw.checksum().into();
        }
        fixed.copy_from_slice(raw.as_bytes());
    }
}

const WAS_ANSWERED: u8 = 1;
const IS_NEEDED: u8 = 2;

/// The body of a Hello record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting<'a> {
    /// See [`pair_id`](super::pair_id).
    pub id: u64,
    /// The receiver has answered this sender before.
    pub was_answered: bool,
    /// The sender has no other way to the receiver.
    pub is_needed: bool,
    pub address: &'a [u8],
}

impl<'a> Greeting<'a> {
    pub fn parse(mut body: &'a [u8]) -> Result<Self, Error> {
        let (id, flags) = (body.try_get_u64_le()?, body.try_get_u8()?);
        let (was_answered, is_needed) = (flags & WAS_ANSWERED != 0, flags & IS_NEEDED != 0);
        Ok(Greeting { id, was_answered, is_needed, address: body })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let flags = u8::from(self.was_answered) * WAS_ANSWERED + u8::from(self.is_needed) * IS_NEEDED;
        [&self.id.to_le_bytes()[..], &[flags], self.address].concat()
    }
}
