//! Whatever is written parses back the same, and no other input makes a parser panic.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

prop_compose! {
    fn header()(
        kind in select(&[Kind::Segment, Kind::Ack, Kind::Padding, Kind::Hello, Kind::Close]),
        rail in 0..MAX_RAILS as u8,
        (ack_now, backlog, behind, number, id, offset) in any::<(bool, bool, u16, u32, u64, u64)>(),
    ) -> Header {
        Header { kind, rail, ack_now, backlog, behind, number, id, offset: Offset(offset) }
    }
}

prop_compose! {
    fn ack()(
        (largest, delay, received, window, credit, marks, reordered) in any::<(u32, u32, u64, u32, u32, u16, bool)>(),
        crowd in 0..128u8,
        bulk_received: Option<u64>,
        (arrived_at, latest_below) in any::<(u32, u16)>(),
    ) -> Ack<'static> {
        Ack { largest, latest_below, delay, arrived_at, received: Offset(received), bulk_received: bulk_received.map(Offset), window, credit, marks, reordered, crowd, encoded_ranges: &[] }
    }
}

prop_compose! {
    fn record_header()(
        kind in select(&[RecordKind::Chunk, RecordKind::Hello, RecordKind::Welcome, RecordKind::Decline, RecordKind::Close]),
        (ack_now, ping, pong, received, window) in any::<(bool, bool, bool, u64, u32)>(),
        offset in 0..u64::MAX - u64::from(u32::MAX),
        bulk_received in prop::option::of(Offset::BULK_START.0..),
    ) -> RecordHeader {
        let receipt = Receipt { received: Offset(received), bulk_received: bulk_received.map(Offset), window };
        RecordHeader { kind, ack_now, ping, pong, offset: Offset(offset), receipt }
    }
}

fn frame() -> impl Strategy<Value = Frame> {
    let refusals = &[Refusal::UnknownRegion, Refusal::Forbidden, Refusal::OutOfBounds, Refusal::Misaligned];
    let words = any::<[u64; 4]>;
    prop_oneof![
        (any::<u8>(), prop_oneof![0xfff0..0x1_0010u64, any::<u64>()])
            .prop_map(|(tag, len)| Frame::Fragment { tag, len }),
        words().prop_map(|[key, offset, len, _]| Frame::Put { key, offset, len }),
        words().prop_map(|[key, offset, len, coin]| Frame::Get { key, offset, len, is_ahead: coin % 2 == 0 }),
        words().prop_map(|[key, offset, compare, value]| {
            Frame::Update { key, offset, update: Update::compare_swap(compare, value) }
        }),
        words().prop_map(|[key, len, ..]| Frame::Push { key, len }),
        words().prop_map(|[key, ..]| Frame::Taken { key }),
        words().prop_map(|[value, ..]| Frame::Done { value }),
        (words(), select(refusals)).prop_map(|([start, end, ..], refusal)| Frame::Withheld {
            start: Offset(start),
            end: Offset(end),
            refusal
        }),
        words().prop_map(|[key, len, ..]| Frame::Offer { key, len }),
        words().prop_map(|[key, ..]| Frame::Retract { key }),
        select(refusals).prop_map(Frame::Refused),
    ]
}

fn rail() -> impl Strategy<Value = RailAddress> {
    let name = prop_oneof![
        any::<([u8; 4], u16)>().prop_map(|socket| RailName::Socket(socket.into())),
        any::<([u8; 16], u16)>().prop_map(|socket| RailName::Socket(socket.into())),
        vec(any::<u8>(), 0..=MAX_RAIL_NAME).prop_map(|name| RailName::Opaque(name.into())),
    ];
    (any::<(u8, u16)>(), name).prop_map(|((interface, max_datagram), name)| RailAddress {
        interface,
        max_datagram,
        name,
    })
}

prop_compose! {
    fn address()(
        (id, fingerprint) in (1u64.., any::<Option<u32>>()),
        (host, rank, checksum) in any::<(u64, u32, bool)>(),
        (release, udp, tcp) in any::<(Option<[u8; 3]>, bool, bool)>(),
        label in "\\PC{0,24}",
        rails in vec(rail(), 1..=MAX_RAILS),
    ) -> Address {
        Address { id, host, rank, checksum, label, release: release.map(Release), fingerprint, links: LinkKinds { udp, tcp }, rails }
    }
}

fn datagram(
    header: &Header,
    checksummed: bool,
    ack: Option<&Ack>,
    ranges: &[(u64, u64)],
    body: &[u8],
) -> Vec<u8> {
    let mut head = HeadWriter::default();
    head.begin(checksummed);
    if let Some(ack) = ack {
        head.add_ack(ack, ranges.iter().map(|&(first, last)| PacketNumber(first)..PacketNumber(last + 1)));
    }
    let (front, back) = body.split_at(body.len() / 2);
    [head.finish(header, &[front, back]), body].concat()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_packet_parses_back(
        header in header(),
        checksummed: bool,
        ack in prop::option::of(ack()),
        body in vec(any::<u8>(), 0..100),
    ) {
        let bytes = datagram(&header, checksummed, ack.as_ref(), &[], &body);
        prop_assert_eq!(Packet::parse(&bytes), Ok(Packet { header, checksummed, ack, body: &body }));
        for len in 0..bytes.len() {
            prop_assert!(Packet::parse(&bytes[..len]).is_err());
        }
    }

    #[test]
    fn no_flipped_bit_passes_for_a_checksummed_packet(header in header(), ack in ack(), body: [u8; 20], bit: Index) {
        let mut bytes = datagram(&header, true, Some(&ack), &[(5, 9)], &body);
        let bit = bit.index(8 * bytes.len());
        bytes[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(!Packet::parse(&bytes).is_ok_and(|packet| packet.checksummed));
    }

    /// What does not fit may be left out, but an ACK never names a number that did not arrive.
    #[test]
    fn ack_ranges_parse_back(
        header in header(),
        runs in vec((prop_oneof![60 => 1..50u64, 1 => 65_530..65_540u64], 1..50u64), 1..80),
        is_first_long: bool,
    ) {
        const LARGEST: u64 = 1 << 40;
        let (mut ranges, mut last) = (Vec::new(), LARGEST);
        for (gap, len) in runs {
            let len = if is_first_long && last == LARGEST { 70_000 } else { len };
            ranges.push((last + 1 - len, last));
            last -= len + gap;
        }
        let bytes = datagram(&header, false, Some(&Ack::default()), &ranges, &[]);
        let parsed: Vec<_> = Packet::parse(&bytes).unwrap().ack.unwrap().ranges(PacketNumber(LARGEST)).map(|run| run.start.0..run.end.0).collect();
        for (parsed, &(first, last)) in parsed.iter().zip(&ranges) {
            prop_assert_eq!(parsed, &(first.max(last - 65_534)..last + 1));
        }
        let fit = 1 + parsed.iter().zip(&ranges[1..]).take_while(|(above, (_, last))| above.start - last <= 65_536).count();
        prop_assert_eq!(parsed.len(), fit.min(MAX_ACK_RANGES));
    }

    #[test]
    fn a_record_parses_back_and_says_how_much_of_it_is_needed(
        header in record_header(),
        checksummed: bool,
        path_ack in prop::option::of((0..MAX_RAILS as u8, 0..MAX_RAILS as u8, ack())),
        body in vec(any::<u8>(), 0..100),
    ) {
        let path_ack = path_ack.map(|(senders_rail, receivers_rail, ack)| PathAck { senders_rail, receivers_rail, ack });
        let (mut head, mut bytes) = (HeadWriter::default(), Vec::new());
        let encoded = path_ack.map(|PathAck { senders_rail, receivers_rail, ack }| {
            head.add_ack(&ack, std::iter::empty());
            PathAck { senders_rail, receivers_rail, ack: head.ack_bytes() }
        });
        let (front, back) = body.split_at(body.len() / 2);
        header.write(encoded, RecordBody::Whole { parts: &[front, back], checksummed }, &mut bytes);

        let streamed = if header.kind == RecordKind::Chunk && !checksummed { body.len() } else { 0 };
        let needed = bytes.len() - streamed;
        for len in 0..=bytes.len() {
            let so_far = Record::needed(&bytes[..len]).unwrap();
            prop_assert!(so_far == needed || (len < so_far && so_far < needed));
        }
        let (body, streamed_len) = (&body[streamed..], streamed as u32);
        prop_assert_eq!(Record::parse(&bytes[..needed]), Ok(Record { header, checksummed, path_ack, body, streamed_len }));
    }

    #[test]
    fn a_streamed_chunk_of_any_length_needs_only_its_header(header in record_header(), streamed_len: u32) {
        let (header, mut bytes) = (RecordHeader { kind: RecordKind::Chunk, ..header }, Vec::new());
        header.write(None, RecordBody::Streamed(streamed_len), &mut bytes);
        prop_assert_eq!(Record::needed(&bytes), Ok(bytes.len()));
        prop_assert_eq!(Record::parse(&bytes), Ok(Record { header, checksummed: false, path_ack: None, body: &[], streamed_len }));
    }

    #[test]
    fn a_greeting_parses_back_but_not_cut_before_its_address(
        (id, was_answered, is_needed) in any::<(u64, bool, bool)>(),
        address in address(),
    ) {
        let greeting = Greeting { id, was_answered, is_needed, address: &address.to_bytes() };
        let bytes = greeting.to_bytes();
        prop_assert_eq!(Greeting::parse(&bytes), Ok(greeting));
        for len in 0..bytes.len() - greeting.address.len() {
            prop_assert_eq!(Greeting::parse(&bytes[..len]), Err(Error::Malformed));
        }
    }

    #[test]
    fn a_frame_parses_back_once_its_header_is_whole(frame in frame(), rest: [u8; 3]) {
        let header = frame.write(&mut [0; MAX_FRAME_HEADER]).to_vec();
        prop_assert_eq!(Frame::parse(&[&header, &rest[..]].concat()), Ok(Some((frame, header.len()))));
        for len in 0..header.len() {
            prop_assert_eq!(Frame::parse(&header[..len]), Ok(None));
        }
    }

    #[test]
    fn an_address_parses_back_padded_but_not_cut(address in address(), padding in 0..9usize) {
        let bytes = address.to_bytes();
        prop_assert_eq!(Address::peek_id(&bytes), Ok(address.id));
        prop_assert_eq!(Address::parse(&[bytes.clone(), vec![0; padding]].concat()), Ok(address));
        for len in 0..bytes.len() {
            prop_assert_eq!(Address::parse(&bytes[..len]), Err(Error::Malformed));
        }
    }

    #[test]
    fn a_number_expands_across_any_wrap(near in 1u64 << 31..1 << 62, distance: i32) {
        let number = near.wrapping_add_signed(distance.into());
        prop_assert_eq!(PacketNumber(near).nearest(number as u32), PacketNumber(number));
    }

    #[test]
    fn a_pair_id_names_its_sender_and_its_direction(a: u64, b: u64) {
        prop_assert_eq!(sender_id(pair_id(a, b), b), a);
        prop_assert_eq!(BTreeSet::from([pair_id(a, b), pair_id(b, a), pair_id(a, a), 0]).len(), 4);
    }
}
