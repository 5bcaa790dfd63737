//! One datagram: a header, then an optional checksum, an optional ACK, and a body.

use bytes::{Buf, BufMut};

use super::{Ack, Error, VERSION};

const HEADER_LEN: usize = 26;
const CHECKSUM_LEN: usize = 4;

const HAS_ACK: u8 = 0x10;
const ACK_NOW: u8 = 0x20;
const BACKLOG: u8 = 0x40;
const HAS_CHECKSUM: u8 = 0x80;
const RAIL_MASK: u8 = 0x0f;

/// What a packet's body is. Every kind but `Ack` is numbered, and acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A chunk of the stream; an empty one is a probe.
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
    /// See [`pair_key`].
    pub key: u64,
    /// Where the chunk starts in the stream.
    pub offset: u64,
}

impl Header {
    #[inline(always)]
    fn parse(kind: Kind, [_, flags, fields @ ..]: &[u8; HEADER_LEN]) -> Header {
        let mut fields = &fields[..];
        Header {
            kind,
            rail: flags & RAIL_MASK,
            ack_now: flags & ACK_NOW != 0,
            backlog: flags & BACKLOG != 0,
            behind: fields.get_u16_le(),
            number: fields.get_u32_le(),
            key: fields.get_u64_le(),
            offset: fields.get_u64_le(),
        }
    }
}

/// The key in packets from `sender` to `receiver`. It names the one and proves knowledge of the other.
pub fn pair_key(sender: u64, receiver: u64) -> u64 {
    receiver ^ sender.rotate_left(1)
}

/// The inverse of [`pair_key`].
pub fn sender_key(pair: u64, receiver: u64) -> u64 {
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
    #[inline]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Error> {
        let (fixed, mut rest) = datagram.split_first_chunk::<HEADER_LEN>().ok_or(Error::Malformed)?;
        let [first, flags, ..] = *fixed;
        if first >> 4 != VERSION {
            return Err(Error::Version(first >> 4));
        }
        let checksummed = flags & HAS_CHECKSUM != 0;
        if checksummed && rest.try_get_u32_le()? != checksum(fixed, rest, &[]) {
            return Err(Error::Checksum);
        }
        if stated_len(fixed) != datagram.len() {
            return Err(Error::Malformed);
        }
        let kind = match first & 0x0f {
            0 => Kind::Segment,
            1 => Kind::Ack,
            2 => Kind::Padding,
            3 => Kind::Hello,
            4 => Kind::Close,
            _ => return Err(Error::Malformed),
        };
        let ack = if flags & HAS_ACK != 0 { Some(Ack::parse(&mut rest)?) } else { None };
        Ok(Packet { header: Header::parse(kind, fixed), checksummed, ack, body: rest })
    }
}

/// What one read brought: a datagram, or several that the kernel merged. They are all as long as the
/// first says it is, except that the last may be shorter.
#[derive(Clone)]
pub struct Datagrams<'a> {
    rest: &'a [u8],
    len: usize,
}

impl<'a> Datagrams<'a> {
    /// The first datagram, and the others.
    #[inline]
    pub fn split(read: &'a [u8]) -> (&'a [u8], Self) {
        let stated = read.first_chunk().map(stated_len);
        let len = stated.filter(|len| (HEADER_LEN..read.len()).contains(len)).unwrap_or(read.len());
        let (first, rest) = read.split_at(len);
        (first, Datagrams { rest, len })
    }

    /// Takes the next datagram if it is a header and a chunk alone, from the sender and rail of `like`.
    #[inline(always)]
    pub fn next_chunk(&mut self, like: &Header) -> Option<(Header, &'a [u8])> {
        let (datagram, rest) = self.rest.split_at(self.len.min(self.rest.len()));
        let (fixed, chunk) = datagram.split_first_chunk()?;
        let header = Header::parse(Kind::Segment, fixed);
        let is_like = fixed[0] == VERSION << 4 | Kind::Segment as u8
            && fixed[1] & !(ACK_NOW | BACKLOG) == like.rail
            && header.key == like.key
            && stated_len(fixed) == datagram.len()
            && !chunk.is_empty();
        is_like.then(|| {
            self.rest = rest;
            (header, chunk)
        })
    }
}

impl<'a> Iterator for Datagrams<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.rest.split_off(..self.len.min(self.rest.len())).filter(|datagram| !datagram.is_empty())
    }
}

#[inline]
fn stated_len(&[.., low, high]: &[u8; HEADER_LEN]) -> usize {
    u16::from_le_bytes([low, high]).into()
}

fn checksum(header: &[u8], rest: &[u8], body: &[&[u8]]) -> u32 {
    let head = crc32c::crc32c_append(crc32c::crc32c(header), rest);
    body.iter().fold(head, |sum, part| crc32c::crc32c_append(sum, part))
}

/// Builds all of a packet that precedes its body. The ACK goes in first, because its size decides
/// how much body fits, and that decides the header.
pub struct Head {
    bytes: [u8; HEADER_LEN + CHECKSUM_LEN + Ack::MAX_LEN],
    len: usize,
    flags: u8,
}

impl Default for Head {
    fn default() -> Self {
        Head { bytes: [0; HEADER_LEN + CHECKSUM_LEN + Ack::MAX_LEN], len: HEADER_LEN, flags: 0 }
    }
}

impl Head {
    /// Starts the next packet.
    #[inline]
    pub fn begin(&mut self, checksummed: bool) {
        (self.len, self.flags) =
            if checksummed { (HEADER_LEN + CHECKSUM_LEN, HAS_CHECKSUM) } else { (HEADER_LEN, 0) };
    }

    /// `ranges` are the runs of numbers received, newest first, as `(first, last)`.
    pub fn add_ack(&mut self, ack: &Ack<'_>, ranges: impl Iterator<Item = (u64, u64)>) {
        self.len += ack.write(ranges, &mut self.bytes[self.len..]);
        self.flags |= HAS_ACK;
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// What `size` is for a packet without an ACK.
    #[inline]
    pub fn plain_size(&self) -> usize {
        if self.flags & HAS_CHECKSUM == 0 { HEADER_LEN } else { HEADER_LEN + CHECKSUM_LEN }
    }

    #[inline(always)]
    pub fn finish(&mut self, header: &Header, body: &[&[u8]]) -> &[u8] {
        let len = self.len + body.iter().map(|part| part.len()).sum::<usize>();
        let (fixed, rest) = self.bytes[..self.len].split_at_mut(HEADER_LEN);
        let mut fields = &mut fixed[..];
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        fields.put_u8(VERSION << 4 | header.kind as u8);
        fields
            .put_u8(self.flags | flag(header.ack_now, ACK_NOW) | flag(header.backlog, BACKLOG) | header.rail);
        fields.put_u16_le(header.behind);
        fields.put_u32_le(header.number);
        fields.put_u64_le(header.key);
        fields.put_u64_le(header.offset);
        fields.put_u16_le(len as u16);
        if self.flags & HAS_CHECKSUM != 0 {
            let (sum, rest) = rest.split_at_mut(CHECKSUM_LEN);
            sum.copy_from_slice(&checksum(fixed, rest, body).to_le_bytes());
        }
        &self.bytes[..self.len]
    }
}
