//! One datagram: a header, then an optional checksum, an optional ACK, and a body.

use bytes::Buf;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Ack, Error, Offset, PacketNumber, SealedPacket, VERSION};

pub(super) const HEADER_LEN: usize = size_of::<RawHeader>();
const CHECKSUM_LEN: usize = 4;

const HAS_ACK: u8 = 0x10;
const ACK_NOW: u8 = 0x20;
const BACKLOG: u8 = 0x40;
const HAS_CHECKSUM: u8 = 0x80;
pub(super) const RAIL_MASK: u8 = 0x0f;

/// What a packet's body is. Every kind but `Ack` is numbered, and acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A chunk of the stream or of bulk data; an empty one is a probe.
    Segment = 0,
    /// Nothing: the packet is there for its ACK.
    Ack = 1,
    /// Filler, to prove that the path carries this size.
    Padding = 2,
    /// The sender's address, to prove a path.
    Hello = 3,
    /// Nothing: the sender is closing.
    Close = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    /// The sender's rail.
    pub rail: u8,
    /// The sender is waiting for the ACK.
    pub ack_now: bool,
    /// The sender has more queued, and asks for a share of the receiver's buffer.
    pub backlog: bool,
    /// How far below `number` the sender still wants to hear about.
    pub behind: u16,
    pub number: u32,
    /// See [`pair_id`].
    pub id: u64,
    /// Where the chunk starts.
    pub offset: Offset,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct RawHeader {
    pub version_and_kind: u8,
    pub flags_and_rail: u8,
    pub behind: U16,
    pub number: U32,
    pub id: U64,
    pub offset: U64,
    pub len: U16,
}

/// The id in packets from `sender` to `receiver`. It names the one and proves knowledge of the other.
pub fn pair_id(sender: u64, receiver: u64) -> u64 {
    receiver ^ sender.rotate_left(1)
}

/// The inverse of [`pair_id`].
pub fn sender_id(pair: u64, receiver: u64) -> u64 {
    (pair ^ receiver).rotate_right(1)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub header: Header,
    pub checksummed: bool,
    pub ack: Option<Ack<'a>>,
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    pub const SHORTEST: usize = HEADER_LEN;

    /// The length that the packet at the start of `bytes` claims to have.
    #[inline]
    pub fn stated_len(bytes: &[u8]) -> Option<usize> {
        RawHeader::ref_from_prefix(bytes).ok().map(|(raw, _)| raw.len.get().into())
    }

    #[inline(always)]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Error> {
        let (raw, mut rest) = RawHeader::ref_from_prefix(datagram).map_err(|_| Error::Malformed)?;
        let (version, flags) = (raw.version_and_kind >> 4, raw.flags_and_rail);
        if version != VERSION {
            return Err(Error::Version(version));
        }
        let checksummed = flags & HAS_CHECKSUM != 0;
        if checksummed && rest.try_get_u32_le()? != checksum(raw.as_bytes(), rest, &[]) {
            return Err(Error::Checksum);
        }
        if usize::from(raw.len.get()) != datagram.len() {
            return Err(Error::Malformed);
        }
        let kind = match raw.version_and_kind & 0x0f {
            0 => Kind::Segment,
            1 => Kind::Ack,
            2 => Kind::Padding,
            3 => Kind::Hello,
            4 => Kind::Close,
            _ => return Err(Error::Malformed),
        };
        let header = Header {
            kind,
            rail: flags & RAIL_MASK,
            ack_now: flags & ACK_NOW != 0,
            backlog: flags & BACKLOG != 0,
            behind: raw.behind.get(),
            number: raw.number.get(),
            id: raw.id.get(),
            offset: Offset(raw.offset.get()),
        };
        let ack = if flags & HAS_ACK != 0 { Some(Ack::parse(&mut rest)?) } else { None };
        Ok(Packet { header, checksummed, ack, body: rest })
    }
}

fn checksum(header: &[u8], rest: &[u8], body: &[&[u8]]) -> u32 {
    let head = crc32c::crc32c_append(crc32c::crc32c(header), rest);
    body.iter().fold(head, |sum, part| crc32c::crc32c_append(sum, part))
}

/// Builds all of a packet that precedes its body. The ACK goes in first, because its size decides
/// how much body fits, and that decides the header.
pub struct HeadWriter {
    bytes: [u8; HEADER_LEN + CHECKSUM_LEN + Ack::MAX_LEN],
    len: usize,
    flags: u8,
    /// What sealing will add.
    reserved: usize,
}

impl Default for HeadWriter {
    fn default() -> Self {
        HeadWriter {
            bytes: [0; HEADER_LEN + CHECKSUM_LEN + Ack::MAX_LEN],
            len: HEADER_LEN,
            flags: 0,
            reserved: 0,
        }
    }
}

impl HeadWriter {
    /// Its sizes leave room for the seal.
    pub fn for_sealing() -> Self {
        HeadWriter { reserved: SealedPacket::OVERHEAD, ..HeadWriter::default() }
    }

    /// Starts the next packet.
    #[inline]
    pub fn begin(&mut self, checksummed: bool) {
        (self.len, self.flags) =
            if checksummed { (HEADER_LEN + CHECKSUM_LEN, HAS_CHECKSUM) } else { (HEADER_LEN, 0) };
    }

    /// `ranges` are the runs of numbers received, newest first.
    pub fn add_ack(&mut self, ack: &Ack<'_>, ranges: impl Iterator<Item = std::ops::Range<PacketNumber>>) {
        self.len += ack.write(ranges, &mut self.bytes[self.len..]);
        self.flags |= HAS_ACK;
    }

    /// How much of the datagram is not the body's.
    #[inline]
    pub fn size(&self) -> usize {
        self.len + self.reserved
    }

    /// The ACK alone; empty if there is none.
    pub fn ack_bytes(&self) -> &[u8] {
        &self.bytes[self.bare_size() - self.reserved..self.len]
    }

    /// What `size` is for a packet without an ACK.
    #[inline]
    pub fn bare_size(&self) -> usize {
        self.reserved + if self.flags & HAS_CHECKSUM == 0 { HEADER_LEN } else { HEADER_LEN + CHECKSUM_LEN }
    }

    #[inline(always)]
    pub fn finish(&mut self, header: &Header, body: &[&[u8]]) -> &[u8] {
        let len = self.len + body.iter().map(|part| part.len()).sum::<usize>();
        let (fixed, rest) = self.bytes[..self.len].split_at_mut(HEADER_LEN);
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let raw = RawHeader {
            version_and_kind: VERSION << 4 | header.kind as u8,
            flags_and_rail: self.flags
                | flag(header.ack_now, ACK_NOW)
                | flag(header.backlog, BACKLOG)
                | header.rail,
            behind: header.behind.into(),
            number: header.number.into(),
            id: header.id.into(),
            offset: header.offset.0.into(),
            len: (len as u16).into(),
        };
        fixed.copy_from_slice(raw.as_bytes());
        if self.flags & HAS_CHECKSUM != 0 {
            let (sum, rest) = rest.split_at_mut(CHECKSUM_LEN);
            sum.copy_from_slice(&checksum(fixed, rest, body).to_le_bytes());
        }
        &self.bytes[..self.len]
    }
}
