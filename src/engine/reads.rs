//! Splits a read into its datagrams. A link may merge several, as the kernel's GRO does, and the length
//! that the first one states is all that says where the others are.

use std::slice::Chunks;

use crate::wire::Packet;

#[inline]
pub fn datagrams(read: &[u8]) -> Chunks<'_, u8> {
    let Some(len) = Packet::stated_len(read).filter(|len| (Packet::SHORTEST..read.len()).contains(len))
    else {
        return read.chunks(read.len().max(1));
    };
    let (first, second) = (&read[..len], &read[len..read.len().min(2 * len)]);
    // If neither bears the length out, the rest would be cut in the wrong places.
    let is_borne_out = Packet::stated_len(second) == Some(second.len()) || Packet::parse(first).is_ok();
    (if is_borne_out { read } else { first }).chunks(len)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Error, HeadWriter, Header, Kind};

    fn datagram(body_len: usize) -> Vec<u8> {
        let (kind, mut head, body) = (Kind::Segment, HeadWriter::default(), vec![7; body_len]);
        let header = Header {
            kind,
            rail: 0,
            ack_now: false,
            backlog: false,
            behind: 0,
            number: 0,
            id: 1,
            offset: Default::default(),
        };
        head.begin(true);
        [head.finish(&header, &[&body]), &body].concat()
    }

    #[test]
    fn a_read_splits_as_it_was_merged() {
        for (len, last_len) in (0..40).flat_map(|len| (0..=len).map(move |last_len| (len, last_len))) {
            for full in 0..4 {
                let sent = [vec![datagram(len); full], vec![datagram(last_len)]].concat();
                assert_eq!(datagrams(&sent.concat()).collect::<Vec<_>>(), sent);
            }
        }
    }

    #[test]
    fn a_flipped_bit_costs_a_merged_read_one_packet_unless_it_is_in_the_first_length() {
        for (byte, kept) in [(700, 2), (1472 + 25, 2), (24, 0)] {
            let mut read = [1442, 1442, 1000].map(datagram).concat();
            read[byte] ^= 1;
            let (sound, unsound): (Vec<_>, Vec<_>) =
                datagrams(&read).map(Packet::parse).partition(Result::is_ok);
            assert_eq!((sound.len(), unsound), (kept, vec![Err(Error::Checksum)]));
        }
    }
}
