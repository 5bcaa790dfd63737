//! Reads offered messages: straight into the receive that has matched one, or into our own memory until one does.

use libc::iovec;
use slab::Slab;

use super::{MatchedReceive, Message};
use crate::protocol::{Peer, Target};
use crate::rdm::buffer::Buffer;
use crate::rdm::message::{MessageBody, RmaIov};
use crate::rdm::{Errno, Host, RdmEndpoint, Token};

pub(super) enum Taker {
    NotYet,
    /// The message is discarded.
    Nobody,
    Receive(Buffer, MatchedReceive),
}

struct Fetch {
    source: Peer,
    receipt: Option<u64>,
    gets_left: usize,
    error: Option<Errno>,
    /// A stored message, and its length. The gets fill its spare capacity.
    copy: Option<(Vec<u8>, usize)>,
    taker: Taker,
}

/// The messages that are being read, or are stored.
#[derive(Default)]
pub struct Fetches {
    all: Slab<Fetch>,
    running: usize,
}

impl Fetches {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.running > 0
    }

    pub fn sources(&self) -> impl Iterator<Item = Peer> {
        self.all.iter().take(self.all.len()).map(|(_, fetch)| fetch.source)
    }

    /// How many receives wait for gets from `peer`.
    pub fn count_receives(&self, peer: Peer) -> usize {
        self.all.iter().filter(|(_, it)| it.source == peer && matches!(it.taker, Taker::Receive(..))).count()
    }
}

impl<H: Host> RdmEndpoint<H> {
    #[inline(never)]
    pub(super) fn fetch(
        &self,
        fetches: &mut Fetches,
        message: Message<'_>,
        buffer: Buffer,
        outcome: MatchedReceive,
    ) {
        match message.body {
            MessageBody::Offer(regions) => {
                let (source, receipt, taker) =
                    (message.source, message.head.receipt, Taker::Receive(buffer.clone(), outcome));
                self.get(
                    fetches,
                    Fetch { source, receipt, gets_left: 1, error: None, copy: None, taker },
                    &regions,
                    buffer,
                );
            }
            body => self.take_stored(fetches, &body, Taker::Receive(buffer, outcome)),
        }
    }

    /// Begins to read an unexpected offer. Returns false if there is no memory for it.
    pub(super) fn store(&self, fetches: &mut Fetches, message: &mut Message<'_>) -> bool {
        let (source, len, mut bytes) = (message.source, message.body.len(), Vec::<u8>::new());
        let (MessageBody::Offer(regions), Ok(())) = (&message.body, bytes.try_reserve_exact(len)) else {
            return false;
        };
        // SAFETY: the fetch keeps the bytes, and leaves them alone, until its last get has ended.
        let buffer = unsafe { Buffer::new(&[iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: len }]) };
        let Ok(buffer) = buffer else { return false };
        let (receipt, copy) = (message.head.receipt.take(), Some((bytes, len)));
        let fetch = Fetch { source, receipt, gets_left: 1, error: None, copy, taker: Taker::NotYet };
        message.body = MessageBody::Stored { slot: self.get(fetches, fetch, regions, buffer), len };
        true
    }

    /// Does nothing unless `body` is stored.
    pub(super) fn take_stored(&self, fetches: &mut Fetches, body: &MessageBody<'_>, taker: Taker) {
        if let &MessageBody::Stored { slot, .. } = body {
            fetches.all[slot].taker = taker;
            self.hand_over(fetches, slot);
        }
    }

    /// Gets what fits of `regions`, with one get for each stretch that lies together on both sides. Returns the slot.
    /// This call counts as a get, so that a fetch with no others ends too.
    fn get(&self, fetches: &mut Fetches, fetch: Fetch, regions: &[RmaIov], mut buffer: Buffer) -> usize {
        let (peer, slot, mut refusal) = (fetch.source, fetches.all.insert(fetch), None);
        fetches.running += 1;
        for region in regions {
            let mut offset = 0;
            while offset < region.len && buffer.len() > 0 {
                let (span, len) = buffer.span(region.len - offset);
                let target = Target { peer, key: region.key, offset: offset as u64 };
                match self.engine.get(target, span, Token::Fetch(slot)) {
                    Ok(()) => fetches.all[slot].gets_left += 1,
                    Err(error) => refusal = Some(error.into()),
                }
                offset += len;
            }
        }
        self.end_get(fetches, slot, refusal);
        slot
    }

    pub(in crate::rdm) fn end_get(&self, fetches: &mut Fetches, slot: usize, error: Option<Errno>) {
        let fetch = &mut fetches.all[slot];
        (fetch.gets_left, fetch.error) = (fetch.gets_left - 1, fetch.error.or(error));
        if fetch.gets_left == 0 {
            fetches.running -= 1;
            self.send_receipt(fetch.source, fetch.receipt);
            self.hand_over(fetches, slot);
        }
    }

    /// Does nothing until the message has been both read and taken.
    fn hand_over(&self, fetches: &mut Fetches, slot: usize) {
        if let Fetch { gets_left: 0, taker: Taker::Nobody | Taker::Receive(..), .. } = fetches.all[slot]
            && let Fetch { copy, error, taker: Taker::Receive(mut buffer, outcome), .. } =
                fetches.all.remove(slot)
        {
            if let (Some((mut bytes, len)), None) = (copy, error) {
                // SAFETY: every get has succeeded, so they have written that much.
                unsafe { bytes.set_len(len) };
                buffer.fill(&bytes);
            }
            self.complete(MatchedReceive { error, ..outcome });
        }
    }
}
