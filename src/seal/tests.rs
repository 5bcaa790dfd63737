use super::*;
use crate::wire::{Error, HeadWriter, Header, Kind, Offset, SealedPacket, SealedRecord, pair_id};

const ALICE: u64 = 0x1111_1111_1111_1111;
const BOB: u64 = 0x2222_2222_2222_2223;
const CAROL: u64 = 0x5555_0000_5555_0000;

/// Its first key has the number 5.
fn keyring(id: u64) -> Keyring {
    Keyring::new(Secret::new(&std::array::from_fn(|index| index as u8)), id, 5)
}

/// From rail 1 to rail 2. Gives the plain packet too.
fn packet(from: &mut Keyring, to: u64, body: &[&[u8]]) -> (Vec<u8>, Vec<u8>) {
    let (mut head, id) = (HeadWriter::for_sealing(), pair_id(from.source.id, to));
    let header = Header {
        kind: Kind::Segment,
        rail: 1,
        ack_now: true,
        backlog: false,
        behind: 0,
        number: 7,
        id,
        offset: Offset(9),
    };
    head.begin(false);
    let mut sealed = vec![0; head.size() + body.concat().len()];
    let head = head.finish(&header, body);
    from.seal_packet(to, (1, 2), head, body, &mut sealed);
    ([head, &body.concat()].concat(), sealed)
}

fn open(at: &mut Keyring, rail: u8, datagram: &[u8]) -> Result<Vec<u8>, Error> {
    let mut text = vec![0; datagram.len()];
    let len = at.open_packet(&SealedPacket::parse(datagram)?, rail, true, &mut text)?;
    Ok(text[..len].into())
}

fn record(sealer: &mut RecordSealer, keyring: &mut Keyring, text: &[u8]) -> Vec<u8> {
    sealer.seal(keyring, &[text], usize::MAX).1.into()
}

fn read(opener: &mut RecordOpener, keyring: &Keyring, bytes: &[u8]) -> (Vec<u8>, Result<(), Error>) {
    let mut buffer = [&[0; RecordOpener::HEADROOM][..], bytes].concat();
    let (texts, outcome) = opener.open(keyring, &mut buffer, RecordOpener::HEADROOM);
    (texts.into_iter().flat_map(|text| buffer[text].to_vec()).collect(), outcome)
}

/// `tool/tests/test_vectors.py` computes the same table from the page's rules, with another library.
#[test]
fn the_manuals_vectors_are_what_is_sent() {
    let page = include_str!("../../docs/internals/encryption.md");
    let (mut alice, mut bob) = (keyring(ALICE), keyring(BOB));
    let packets = [(); 2].map(|()| packet(&mut alice, BOB, &[b"ping"]));
    let mut hello = record(&mut alice.call(BOB).0, &mut alice, b"ping");
    let sent = hello.clone();
    let answer = record(&mut bob.answer(&mut hello).unwrap().1, &mut bob, b"pong");
    for (name, bytes) in [
        ("Alice's fingerprint", &alice.fingerprint(ALICE).to_le_bytes()[..]),
        ("plain packet", &packets[0].0),
        ("sealed as the path's first", &packets[0].1),
        ("sealed as its second", &packets[1].1),
        ("call", &sent),
        ("answer", &answer),
    ] {
        let row =
            format!("| {name} | `{}` |", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
        assert!(page.contains(&row), "{row}");
    }
}

#[test]
fn a_packet_opens_however_its_body_was_cut() {
    let (mut rng, mut alice, mut bob) = (fastrand::Rng::with_seed(1), keyring(ALICE), keyring(BOB));
    for _ in 0..500 {
        let mut part = |_| vec![rng.u8(..); [0, 1, 15, 17, 511, 512, 1400][rng.usize(..7)]];
        let parts = [0, 1, 2].map(&mut part);
        let (plain, sealed) = packet(&mut alice, BOB, &[&parts[0], &parts[1], &parts[2]]);
        assert_eq!(open(&mut bob, 2, &sealed), Ok(plain));
    }
}

#[test]
fn an_altered_packet_is_refused_and_changes_nothing() {
    let (mut alice, mut bob) = (keyring(ALICE), keyring(BOB));
    for is_first in [true, false] {
        let (plain, sealed) = packet(&mut alice, BOB, &[b"a payload"]);
        for bit in 0..8 * sealed.len() {
            let mut altered = sealed.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(
                matches!(open(&mut bob, 2, &altered), Err(Error::Unauthentic | Error::Version(_))),
                "bit {bit}"
            );
        }
        assert!((0..sealed.len()).all(|len| open(&mut bob, 2, &sealed[..len]) == Err(Error::Unauthentic)));
        assert_eq!(open(&mut bob, 2, &plain), Err(Error::Unauthentic));
        assert_eq!(bob.peers.is_empty(), is_first);
        assert_eq!(open(&mut bob, 2, &sealed), Ok(plain));
    }
}

#[test]
fn a_packet_opens_only_once_and_only_where_it_was_sent() {
    let (mut alice, mut bob) = (keyring(ALICE), keyring(BOB));
    let (plain, sealed) = packet(&mut alice, BOB, &[b"a payload"]);
    let stranger = Keyring::new(Secret::new(&[9; 32]), BOB, 5);
    // Its sender, another rank or a later run, and another user.
    for mut other in [alice, keyring(CAROL), stranger] {
        assert!((1..3).all(|rail| open(&mut other, rail, &sealed) == Err(Error::Unauthentic)));
    }
    assert_eq!(
        [1, 2, 2].map(|rail| open(&mut bob, rail, &sealed)),
        [Err(Error::Unauthentic), Ok(plain), Err(Error::Replayed)]
    );
}

#[test]
fn no_order_of_arrival_lets_a_packet_in_twice_as_keys_change() {
    for mut rng in (0..200).map(fastrand::Rng::with_seed) {
        let (mut alice, mut bob) = (keyring(ALICE).with_uses_of_a_key(rng.u32(1..8)), keyring(BOB));
        let mut sent: Vec<_> = (0..30).map(|_| (packet(&mut alice, BOB, &[]).1, 0)).collect();
        for turn in 0..120usize {
            let (sealed, opened) = &mut sent[(turn / 4).saturating_sub(rng.usize(..10))];
            *opened += usize::from(open(&mut bob, 2, sealed).is_ok());
        }
        assert_eq!(sent.iter().map(|&(_, opened)| opened).max(), Some(1));
    }
}

#[test]
fn a_peer_that_is_met_again_gets_new_keys() {
    let mut alice = keyring(ALICE);
    let serials = [(); 2].map(|()| {
        alice.forget(BOB);
        SealedPacket::parse(&packet(&mut alice, BOB, &[]).1).unwrap().serial()
    });
    assert_ne!(serials[0].key_number, serials[1].key_number);
}

#[test]
fn records_cut_anywhere_give_the_same_bytes() {
    for mut rng in (0..100).map(fastrand::Rng::with_seed) {
        let (mut alice, mut bob) = (keyring(ALICE).with_uses_of_a_key(rng.u32(1..4)), keyring(BOB));
        let (mut sealer, _) = alice.call(BOB);
        let (_, _, mut opener) = bob.answer(&mut record(&mut sealer, &mut alice, b"hello")).unwrap();
        let (mut sent, mut wire, mut heard) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..3 {
            let parts = [(); 4]
                .map(|()| vec![rng.u8(..); [0, 44, 600, SealedRecord::LONGEST_TEXT, 20_000][rng.usize(..5)]]);
            let (taken, records) =
                sealer.seal(&mut alice, &parts.each_ref().map(Vec::as_slice), rng.usize(..60_000));
            sent.extend_from_slice(&parts.concat()[..taken]);
            wire.extend_from_slice(records);
        }
        for bytes in wire.chunks([23, 1000, 40_000][rng.usize(..3)]) {
            let (text, outcome) = read(&mut opener, &bob, bytes);
            heard.extend(outcome.map(|()| text).unwrap());
        }
        assert!(heard == sent);
    }
}

#[test]
fn a_record_opens_only_in_its_own_place() {
    let connect = || {
        let (mut alice, mut bob) = (keyring(ALICE).with_uses_of_a_key(2), keyring(BOB));
        let mut connections = [(); 2].map(|()| {
            let (mut sealer, _) = alice.call(BOB);
            let calls = [(); 4].map(|()| record(&mut sealer, &mut alice, b"call"));
            let (_, mut sealer, opener) = bob.answer(&mut calls[0].clone()).unwrap();
            (calls, [(); 2].map(|()| record(&mut sealer, &mut bob, b"answer")), Some(opener))
        });
        let opener = connections[1].2.take().unwrap();
        (connections.map(|(calls, answers, _)| (calls, answers)), opener, bob)
    };
    let ([(earlier, _), (calls, answers)], mut opener, mut bob) = connect();
    assert_eq!(read(&mut opener, &bob, &calls[1..].concat()), (b"callcallcall".into(), Ok(())));
    for hello in [&earlier[0], &calls[0]] {
        assert_eq!(bob.answer(&mut hello.clone()).err(), Some(Error::Replayed));
    }
    for later in [&calls[1], &calls[2]] {
        assert_eq!(bob.answer(&mut later.clone()).err(), Some(Error::Unauthentic));
    }
    // Repeated, skipped to the next key, from another connection, and reflected.
    for wrong in [&calls[0], &calls[2], &earlier[1], &answers[1]] {
        assert_eq!(read(&mut connect().1, &bob, wrong), (Vec::new(), Err(Error::Unauthentic)));
    }
    for bit in 0..8 * calls[2].len() {
        let mut altered = calls[2].clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        let (text, outcome) = read(&mut connect().1, &bob, &[&calls[1][..], &altered].concat());
        assert!(text == b"call" && outcome.is_err(), "bit {bit}");
    }
}
