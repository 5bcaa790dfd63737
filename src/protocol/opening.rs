//! With a key, nothing reaches the rest of the protocol before it has been opened here.

use smallvec::SmallVec;

use super::application::{Application, Arrival, Datagrams};
use super::connection::{Caller, SocketOf};
use super::transport::{Stranger, Transport};
use crate::time::Instant;
use crate::wire::{Address, Kind, SealedPacket, SealedRecord};

/// Why a peer's address shows that the two could never open each other's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyMismatch {
    TheyHaveNone,
    WeHaveNone,
    Different,
}

impl<A: Application> Transport<A> {
    pub fn key_mismatch(&self, theirs: &Address) -> Option<KeyMismatch> {
        match (&self.shared.keyring, theirs.fingerprint) {
            (None, None) => None,
            (None, Some(_)) => Some(KeyMismatch::WeHaveNone),
            (Some(_), None) => Some(KeyMismatch::TheyHaveNone),
            (Some(keyring), Some(shown)) => {
                (shown != keyring.fingerprint(theirs.id)).then_some(KeyMismatch::Different)
            }
        }
    }

    /// The plain packets go to a buffer of ours, so that a forged one cannot touch the application's.
    #[inline(never)]
    pub(super) fn receive_sealed<'a>(
        &mut self,
        datagrams: impl Datagrams<'a>,
        arrival: Arrival,
        now: Instant,
    ) {
        let Some(mut keyring) = self.shared.keyring.take() else { return };
        let (mut text, mut end) = (std::mem::take(&mut keyring.scratch), 0);
        // One large datagram can pose as a thousand packets, each for another key.
        let (mut opened, mut may_derive) = (SmallVec::<[_; 64]>::new(), true);
        for datagram in datagrams {
            let outcome = SealedPacket::parse(datagram).and_then(|packet| {
                match self.find_sender(packet.pair_id()) {
                    Ok(_) => {}
                    Err(Stranger::Unknown) if packet.is(Kind::Hello) => {}
                    Err(stranger) => {
                        self.turn_away(
                            stranger,
                            packet.is(Kind::Ack) || packet.is(Kind::Close),
                            arrival.rail,
                        );
                        return Ok(());
                    }
                }
                text.resize(text.len().max(end + datagram.len()), 0);
                let len = keyring
                    .open_packet(&packet, arrival.rail as u8, may_derive, &mut text[end..])
                    .inspect_err(|_| may_derive = false)?;
                opened.push(end..end + len);
                end += len;
                Ok(())
            });
            outcome.unwrap_or_else(|error| self.shared.rails[arrival.rail].counters.count_unsound(error));
        }
        self.shared.keyring = Some(keyring);
        self.receive_plain(opened.iter().map(|range| &text[range.clone()]), arrival, now);
        self.shared.keyring.iter_mut().for_each(|keyring| std::mem::swap(&mut keyring.scratch, &mut text));
    }

    /// Puts the plain Hello in place of the sealed one, and gives the caller its keys. `None` if it is no live peer's.
    pub(super) fn open_hello(&mut self, caller: &mut Caller<SocketOf<A>>) -> Option<()> {
        if self.shared.keyring.is_none() {
            return Some(());
        }
        if let Err(Stranger::Departed) = self.find_sender(SealedRecord::peek(&caller.hello).ok()??.pair_id())
        {
            return None;
        }
        let answer = self.shared.keyring.as_mut()?.answer(&mut caller.hello);
        let counters = &mut self.shared.rails[caller.rail].counters;
        let (hello, sealer, opener) = answer.map_err(|error| counters.count_unsound(error)).ok()?;
        (caller.hello, caller.keys) = (hello.to_vec(), Some((sealer, opener)));
        Some(())
    }
}
