//! What the endpoint puts in the engine's fragments. A fragment's tag says which fields it has.
//!
//! A message is `[tag] [data] [receipt]`, then its bytes or, in an offer, `key len` for each region
//! that holds them. A receipt is the number that its message asked to have back. `data len`
//! follows a remote write that has CQ data. An ask for credit, and a check
//! on the peer, say nothing more. A grant holds its amount. Each field is a little-endian 64-bit word.
#![forbid(unsafe_code)]

use std::borrow::Cow;

use bytes::Buf;

use super::IOV_LIMIT;

const HAS_TAG: u8 = 1;
const HAS_DATA: u8 = 2;
const WANTS_RECEIPT: u8 = 4;
const IS_OFFER: u8 = 8;
pub const RECEIPT: u8 = 16;
pub const WRITTEN: u8 = 17;
pub const ASK: u8 = 18;
pub const GRANT: u8 = 19;
pub const CHECK: u8 = 20;
const NEEDS_MATCH: u8 = 32;

/// Part of a large message, registered by its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RmaIov {
    pub key: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageHeader {
    /// Absent in `FI_MSG`.
    pub tag: Option<u64>,
    pub data: Option<u64>,
    pub receipt: Option<u64>,
    /// The receipt must wait for a receive.
    pub needs_match: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum MessageBody<'a> {
    Bytes(Cow<'a, [u8]>),
    Offer(Vec<RmaIov>),
    /// An offer that the receiver reads, or has read, into its own memory.
    Stored {
        slot: usize,
        len: usize,
    },
}

/// A header as it travels, with the regions if it is an offer's.
pub struct Encoded {
    pub kind: u8,
    words: [[u8; 8]; 3 + 2 * IOV_LIMIT],
    count: usize,
}

impl Encoded {
    #[inline(always)]
    pub fn new(head: MessageHeader, offer: Option<&[RmaIov]>) -> Encoded {
        let kind = if head.needs_match { NEEDS_MATCH } else { 0 };
        let mut encoded = Encoded { kind, words: Default::default(), count: 0 };
        encoded.push_field(HAS_TAG, head.tag);
        encoded.push_field(HAS_DATA, head.data);
        encoded.push_field(WANTS_RECEIPT, head.receipt);
        if let Some(regions) = offer {
            encoded.kind |= IS_OFFER;
            regions
                .iter()
                .flat_map(|region| [region.key, region.len as u64])
                .for_each(|word| encoded.push(word));
        }
        encoded
    }

    #[inline(always)]
    fn push_field(&mut self, bit: u8, field: Option<u64>) {
        if let Some(word) = field {
            self.kind |= bit;
            self.push(word);
        }
    }

    #[inline(always)]
    fn push(&mut self, word: u64) {
        self.words[self.count] = word.to_le_bytes();
        self.count += 1;
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.words[..self.count].as_flattened()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    Message(MessageHeader, &'a [u8]),
    Offer(MessageHeader, Vec<RmaIov>),
    Receipt(u64),
    Written { data: u64, len: usize },
    Ask,
    Grant(u64),
    Check,
}

impl Payload<'_> {
    #[inline(always)]
    pub fn parse(kind: u8, mut input: &[u8]) -> Option<Payload<'_>> {
        let mut word = || input.try_get_u64_le().ok();
        match kind {
            _ if kind & !NEEDS_MATCH < RECEIPT => {}
            RECEIPT => return word().map(Payload::Receipt),
            WRITTEN => return Some(Payload::Written { data: word()?, len: word()? as usize }),
            ASK => return Some(Payload::Ask),
            GRANT => return word().map(Payload::Grant),
            CHECK => return Some(Payload::Check),
            _ => return None,
        }
        let mut field = |bit| if kind & bit == 0 { Some(None) } else { word().map(Some) };
        let head = MessageHeader {
            tag: field(HAS_TAG)?,
            data: field(HAS_DATA)?,
            receipt: field(WANTS_RECEIPT)?,
            needs_match: kind & NEEDS_MATCH != 0,
        };
        Some(if kind & IS_OFFER == 0 {
            Payload::Message(head, input)
        } else {
            Payload::Offer(head, regions(input)?)
        })
    }
}

fn regions(mut input: &[u8]) -> Option<Vec<RmaIov>> {
    let (mut regions, mut total) = (Vec::new(), 0usize);
    while !input.is_empty() && regions.len() < IOV_LIMIT {
        let (key, len) = (input.try_get_u64_le().ok()?, input.try_get_u64_le().ok()?.try_into().ok()?);
        total = total.checked_add(len)?;
        regions.push(RmaIov { key, len });
    }
    input.is_empty().then_some(regions)
}

impl MessageBody<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            MessageBody::Bytes(bytes) => bytes.len(),
            MessageBody::Offer(regions) => regions.iter().map(|region| region.len).sum(),
            MessageBody::Stored { len, .. } => *len,
        }
    }

    pub fn into_owned(self) -> MessageBody<'static> {
        match self {
            MessageBody::Bytes(bytes) => MessageBody::Bytes(bytes.into_owned().into()),
            MessageBody::Offer(regions) => MessageBody::Offer(regions),
            MessageBody::Stored { slot, len } => MessageBody::Stored { slot, len },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_comes_back_and_no_cut_one_does() {
        let regions = [RmaIov { key: u64::MAX, len: 1 << 40 }; IOV_LIMIT];
        for fields in 0..16 {
            let field = |bit: u64| (fields & bit != 0).then_some(!bit);
            let head = MessageHeader {
                tag: field(1),
                data: field(2),
                receipt: field(4),
                needs_match: fields & 8 != 0,
            };
            let (eager, offer) = (Encoded::new(head, None), Encoded::new(head, Some(&regions)));
            let whole = [eager.bytes(), b"body"].concat();
            assert_eq!(Payload::parse(eager.kind, &whole), Some(Payload::Message(head, b"body")));
            assert_eq!(Payload::parse(offer.kind, offer.bytes()), Some(Payload::Offer(head, regions.into())));
            assert_eq!(Payload::parse(offer.kind, &offer.bytes()[1..]), None);
            assert!((0..eager.bytes().len()).all(|len| Payload::parse(eager.kind, &whole[..len]).is_none()));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        assert_eq!(Payload::parse(IS_OFFER, &[0xff; 32]), None, "the lengths overflow");
        assert_eq!(Payload::parse(IS_OFFER, &[0; 16 * (IOV_LIMIT + 1)]), None);
        assert_eq!(Payload::parse(CHECK + 1, &[0; 16]), None);
    }
}
