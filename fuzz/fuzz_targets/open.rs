//! The opening of packets and records, and key files. Sealed bytes are copied, cut and altered at will, and nothing
//! may open but what was sealed, once and in its place.
#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use seqlane::seal::{Keyring, RecordOpener, Secret};
use seqlane::wire::{HeadWriter, Header, Kind, Offset, SealedPacket, pair_id};

const SENDER: u64 = 1;
const RECEIVER: u64 = 7;

/// Something that was sent, by its number, and what becomes of it on the way.
#[derive(Arbitrary, Debug)]
struct Delivery<'a> {
    which: u8,
    flips: Vec<(u16, u8)>,
    cut_at: Option<u16>,
    added: &'a [u8],
}

impl Delivery<'_> {
    fn of(&self, sent: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = sent[usize::from(self.which) % sent.len()].clone();
        let len = bytes.len();
        self.flips.iter().for_each(|&(at, bits)| bytes[usize::from(at) % len] ^= bits);
        bytes.truncate(self.cut_at.map_or(len, usize::from));
        [&bytes, self.added].concat()
    }
}

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    uses_of_a_key: u8,
    lengths: [u16; 6],
    deliveries: Vec<Delivery<'a>>,
    key_file: &'a [u8],
}

fn packets(input: &Input<'_>, bodies: &[Vec<u8>], mut sender: Keyring, mut receiver: Keyring) {
    let (mut unopened, mut head) = (Vec::new(), HeadWriter::for_sealing());
    let mut seal = |body: &Vec<u8>| {
        let (id, body) = (pair_id(SENDER, RECEIVER), &body[..body.len() % 2000]);
        let header = Header {
            kind: Kind::Segment,
            rail: 0,
            ack_now: false,
            backlog: false,
            behind: 0,
            number: 0,
            id,
            offset: Offset(0),
        };
        head.begin(false);
        let mut sealed = vec![0; head.size() + body.len()];
        let head = head.finish(&header, &[body]);
        sender.seal_packet(RECEIVER, (0, 0), head, &[body], &mut sealed);
        unopened.push((sealed.clone(), [head, body].concat()));
        sealed
    };
    let sent: Vec<_> = bodies.iter().map(&mut seal).collect();
    for datagram in input.deliveries.iter().map(|delivery| delivery.of(&sent)) {
        let mut text = vec![0; datagram.len()];
        if let Ok(len) =
            SealedPacket::parse(&datagram).and_then(|it| receiver.open_packet(&it, 0, true, &mut text))
        {
            let index =
                unopened.iter().position(|(sealed, _)| *sealed == datagram).expect("it was sent, and is new");
            assert_eq!(unopened.swap_remove(index).1, text[..len]);
        }
    }
}

fn records(input: &Input<'_>, bodies: &[Vec<u8>], mut sender: Keyring, mut receiver: Keyring) {
    let (mut sealer, _) = sender.call(RECEIVER);
    let mut seal = |text: &[u8]| sealer.seal(&mut sender, &[text], usize::MAX).1.to_vec();
    let (hello, sent) = ([seal(b"hello")], bodies.iter().map(|body| seal(body)).collect::<Vec<_>>());
    let mut deliveries = input.deliveries.iter();
    let Some(first) = deliveries.next().map(|delivery| delivery.of(&hello)) else { return };
    let Ok((_, _, mut opener)) = receiver.answer(&mut first.clone()) else {
        return assert_ne!(first, hello[0]);
    };
    assert_eq!(first, hello[0]);
    let mut unread = &bodies.concat()[..];
    for delivery in deliveries {
        let mut buffer = [&[0; RecordOpener::HEADROOM][..], &delivery.of(&sent)].concat();
        let (texts, outcome) = opener.open(&receiver, &mut buffer, RecordOpener::HEADROOM);
        texts
            .into_iter()
            .for_each(|text| unread = unread.strip_prefix(&buffer[text]).expect("it comes next"));
        if outcome.is_err() {
            return;
        }
    }
}

fuzz_target!(|input: Input<'_>| {
    let keyring =
        |id| Keyring::new(Secret::new(&[3; 32]), id, 0).with_uses_of_a_key(input.uses_of_a_key.into());
    let bodies: Vec<_> =
        (1..).zip(input.lengths).map(|(byte, len)| vec![byte; 1 + usize::from(len) / 3]).collect();
    packets(&input, &bodies, keyring(SENDER), keyring(RECEIVER));
    records(&input, &bodies, keyring(SENDER), keyring(RECEIVER));
    for start in [&b""[..], b"seqlane-key-v1:"] {
        let _ = seqlane::system::parse_key(&[start, input.key_file].concat());
    }
});
