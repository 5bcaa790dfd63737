//! Sealed datagrams. Each path has keys of its own, so a packet cannot be moved to another, and a slow path's
//! packets do not look like replays beside a fast one's.

use super::keys::{Key, Purpose, Scope};
use super::replay::ReplayFilter;
use super::{Keyring, PeerKeys, Sealer};
use crate::wire::{Error, Packet, SealedPacket, Serial, sender_id};

pub struct PathKeys {
    /// Ours, and the peer's.
    rails: (u8, u8),
    sealer: Option<Sealer>,
    /// The two newest keys that have opened a packet. The older is for packets that were overtaken.
    openers: [Option<(Key, ReplayFilter)>; 2],
}

impl PeerKeys {
    #[inline]
    fn find(&mut self, rails: (u8, u8)) -> Option<&mut PathKeys> {
        self.paths.iter_mut().find(|path| path.rails == rails)
    }

    #[inline]
    fn find_or_add(&mut self, rails: (u8, u8)) -> &mut PathKeys {
        let index = self.paths.iter().position(|path| path.rails == rails).unwrap_or_else(|| {
            self.paths.reserve_exact(1);
            self.paths.push(PathKeys { rails, sealer: None, openers: [None, None] });
            self.paths.len() - 1
        });
        &mut self.paths[index]
    }
}

fn scope((sender, senders_rail): (u64, u8), (receiver, receivers_rail): (u64, u8)) -> Scope {
    let context = u16::from_le_bytes([senders_rail, receivers_rail]).into();
    Scope { purpose: Purpose::Packets, sender, receiver, context }
}

impl Keyring {
    /// Writes the packet of `head` and `body` to `out`, which is longer by [`SealedPacket::OVERHEAD`].
    /// `rails` are ours and the peer's.
    pub fn seal_packet(&mut self, peer: u64, rails: (u8, u8), head: &[u8], body: &[&[u8]], out: &mut [u8]) {
        let (source, path) = (&mut self.source, self.peers.entry(peer).or_default().find_or_add(rails));
        let new = || Sealer::new(scope((source.id, rails.0), (peer, rails.1)), source.new_number(), source);
        let (key, count) = path.sealer.get_or_insert_with(new).next(source);
        let (header, ack) = head.split_first_chunk().expect("a packet has a header");
        let (head, rest) = out.split_at_mut(SealedPacket::HEAD_LEN);
        head.copy_from_slice(&SealedPacket::head_for(header, Serial { key_number: key.number, count }));
        key.seal(count.into(), head, std::iter::once(ack).chain(body.iter().copied()), rest);
    }

    /// Writes the plain packet to the start of `out`, and returns its length. One that is refused changes nothing else.
    /// Deriving a key costs more than the rest, so a packet for a new one is refused unless `may_derive`.
    pub fn open_packet(
        &mut self,
        packet: &SealedPacket<'_>,
        rail: u8,
        may_derive: bool,
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (peer, rails) = (sender_id(packet.pair_id(), self.source.id), (rail, packet.rail()));
        let (Serial { key_number, count }, len) =
            (packet.serial(), Packet::SHORTEST + packet.ciphertext.len());
        let (header, text) = out[..len].split_at_mut(Packet::SHORTEST);
        header.copy_from_slice(&packet.plain_header());
        let mut open = |key: &Key| key.open(count.into(), packet.head(), packet.ciphertext, packet.tag, text);

        let known = self.peers.get_mut(&peer).and_then(|peer| peer.find(rails));
        let known = known
            .and_then(|path| path.openers.iter_mut().flatten().find(|(key, _)| key.number == key_number));
        if let Some((key, filter)) = known {
            open(key)?;
            return if filter.admit(count) { Ok(len) } else { Err(Error::Replayed) };
        } else if !may_derive {
            return Err(Error::Unauthentic);
        }
        let key = self.source.secret.derive(scope((peer, rails.1), (self.source.id, rails.0)), key_number);
        open(&key)?;
        // The oldest key makes way. So one that is older than both may have been seen before.
        let openers = &mut self.peers.entry(peer).or_default().find_or_add(rails).openers;
        let number_of = |opener: &Option<(Key, _)>| opener.as_ref().map(|(key, _)| key.number);
        let oldest = &mut openers[usize::from(number_of(&openers[1]) < number_of(&openers[0]))];
        if number_of(oldest) > Some(key_number) {
            return Err(Error::Replayed);
        }
        oldest.insert((key, ReplayFilter::default())).1.admit(count);
        Ok(len)
    }
}
