//! What someone on the network can do to sealed packets, and a watch on the nonces that they show.

use rustc_hash::{FxHashMap, FxHashSet};
use seqlane::time::{micros, millis, nanos, seconds};
use seqlane::wire::{SealedPacket, SealedRecord, Serial};

use crate::agenda::Due;
use crate::network::{Network, Packet};
use crate::tcp::{EndId, HEADER};

impl Network {
    /// Alters the packet that has reached the port `index`, or sends a copy where it does not belong.
    pub(crate) fn tamper(&mut self, index: usize, packet: &mut Packet) {
        let rng = &mut self.rng;
        // TCP's checksum is made right again.
        let first = if packet.segment.is_some() { HEADER } else { 0 };
        if packet.bytes.len() <= first {
            return;
        }
        self.ports[index].counters.errors += 1;
        let at = rng.usize(first..packet.bytes.len());
        let to = match rng.u8(..if packet.segment.is_some() { 1 } else { 5 }) {
            0 => return packet.bytes[at] ^= 1 << rng.u8(..8),
            1 => return packet.bytes.truncate(at.max(1)),
            2 => packet.to,
            3 => packet.from,
            _ => rng.usize(..self.ports.len()),
        };
        let longest = [micros(10), millis(10), seconds(2)][rng.usize(..3)];
        let copy = Packet { to, is_forged: true, is_released: true, ..packet.clone() };
        if self.ports[to].rail.is_some() {
            self.agenda
                .add(self.agenda.now + nanos(rng.u64(..=longest.as_nanos())), Due::Arrival(to, copy.into()));
        }
    }
}

/// What a key has sealed for. A record's nonce is its place in the connection, and so cannot repeat within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Use {
    Path { pair_id: u64, to: usize },
    Connection(EndId),
}

/// Sees all that one process sends. It panics at plain text, at a nonce that repeats, and at a key that is overused.
#[derive(Default)]
pub struct NonceWatch {
    keys: FxHashMap<u64, (Use, u32)>,
    serials: FxHashSet<Serial>,
    /// The start of each connection's unfinished record.
    written: FxHashMap<EndId, Vec<u8>>,
}

impl NonceWatch {
    pub fn keys(&self) -> usize {
        self.keys.len()
    }

    fn note_use(&mut self, key_number: u64, purpose: Use, limit: u32) {
        let (first, uses) = self.keys.entry(key_number).or_insert((purpose, 0));
        *uses += 1;
        assert!(
            *first == purpose && *uses <= limit,
            "key {key_number}, of {first:?}, has its use {uses} on {purpose:?}"
        );
    }

    pub fn note_packet(&mut self, datagram: &[u8], to: usize, limit: u32) {
        let packet = SealedPacket::parse(datagram).expect("every packet is sealed");
        assert!(self.serials.insert(packet.serial()), "{:?} is used twice", packet.serial());
        self.note_use(packet.serial().key_number, Use::Path { pair_id: packet.pair_id(), to }, limit);
    }

    pub fn note_written<'a>(&mut self, end: EndId, bytes: impl Iterator<Item = &'a u8>, limit: u32) {
        let mut written = self.written.remove(&end).unwrap_or_default();
        written.extend(bytes);
        let mut rest = &written[..];
        while let Some(head) = SealedRecord::peek(rest).expect("every record is sealed")
            && let Some(after) = rest.get(head.len()..)
        {
            self.note_use(head.key_number(), Use::Connection(end), limit);
            rest = after;
        }
        self.written.insert(end, rest.to_vec());
    }
}
