//! The receiver's two records, checked against plain models.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::protocol::WINDOW;
use crate::protocol::path::AckTracker;
use crate::protocol::pool::Pool;
use crate::protocol::reorder::{Reorder, Verdict};
use crate::time::LONG_AGO;
use crate::wire::{Ack, HeadWriter, Header, Kind, Offset, Packet, PacketNumber};

fn stream(offsets: std::ops::Range<usize>) -> Vec<u8> {
    offsets.map(|offset| (offset % 251) as u8).collect()
}

fn header(number: u64, behind: u16) -> Header {
    let (kind, number) = (Kind::Segment, number as u32);
    Header { kind, rail: 0, ack_now: false, backlog: false, behind, number, id: 0, offset: Offset(0) }
}

/// The numbers that an ACK written now would name.
fn acknowledged(acks: &mut AckTracker, largest: u64) -> BTreeSet<u64> {
    let mut head = HeadWriter::default();
    acks.write_ack(Ack::default(), &mut head, LONG_AGO);
    let ack = Packet::parse(head.finish(&header(0, 0), &[])).unwrap().ack.unwrap();
    assert_eq!(ack.largest, largest as u32);
    ack.ranges(PacketNumber(largest)).flat_map(|run| run.start.0..run.end.0).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Chunks overlap, as they do when a resend is cut to another size.
    #[test]
    fn reorder_passes_each_byte_once_as_soon_as_it_can(chunks in vec((-200..2000isize, 1..300usize), 1..200)) {
        let (mut reorder, mut pool, mut passed) = (Reorder::default(), Pool::default(), Vec::new());
        let mut has_arrived = vec![false; 500_000];
        for (ahead, len) in chunks {
            let offset = passed.len().saturating_add_signed(ahead);
            let model = &mut has_arrived[offset..offset + len];
            let expected = if model.contains(&false) { Verdict::New } else { Verdict::Duplicate };
            model.fill(true);
            let chunk = stream(offset..offset + len);
            let verdict = reorder.accept(Offset(offset as u64), &chunk, &mut pool, |bytes, _| passed.extend_from_slice(bytes));
            prop_assert_eq!(verdict, expected);
            prop_assert_eq!(has_arrived.iter().position(|has| !has), Some(passed.len()));
            prop_assert_eq!(reorder.received().0, passed.len() as u64);
        }
        prop_assert_eq!(&passed, &stream(0..passed.len()));
    }

    #[test]
    fn reorder_takes_what_any_of_its_windows_allowed_and_no_more(steps in vec((1..2000usize, 0..2 * WINDOW), 1..30)) {
        let (mut reorder, mut pool, mut limit) = (Reorder::default(), Pool::default(), Offset(WINDOW));
        for (len, undelivered) in steps {
            reorder.accept(reorder.received(), &vec![0; len], &mut pool, |_, _| {});
            limit = limit.max(reorder.received() + WINDOW.saturating_sub(undelivered));
            prop_assert_eq!(u64::from(reorder.advertise(WINDOW, undelivered)), WINDOW.saturating_sub(undelivered));
            prop_assert_ne!(reorder.accept(limit - 1, &[0], &mut pool, |_, _| {}), Verdict::NoRoom);
            for offset in [limit - 1, limit, Offset::MAX] {
                prop_assert_eq!(reorder.accept(offset, &[0; 2], &mut pool, |_, _| {}), Verdict::NoRoom);
            }
        }
    }

    /// The numbers straddle the wrap of their 32 bits.
    #[test]
    fn receipts_name_all_that_the_sender_still_waits_for_and_nothing_false(
        arrivals in vec(0..128u64, 1..150),
        waits_from in 0..128u64,
    ) {
        let (mut acks, mut arrived) = (AckTracker::default(), BTreeSet::new());
        for arrival in arrivals {
            let number = PacketNumber::FIRST.0 + arrival;
            acks.record(&header(number, arrival.saturating_sub(waits_from) as u16), LONG_AGO, false, LONG_AGO);
            arrived.insert(number);
            prop_assert!(acks.owes_ack());
            let named = acknowledged(&mut acks, *arrived.last().unwrap());
            prop_assert!(named.is_subset(&arrived) && !acks.owes_ack());
            prop_assert!(arrived.range(PacketNumber::FIRST.0 + waits_from..).all(|number| named.contains(number)));
        }
    }
}
