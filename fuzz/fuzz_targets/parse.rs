//! Any bytes into every parser. What parses must survive being written and parsed again.
#![no_main]

use seqlane::wire::{Ack, Address, Frame, HeadWriter, MAX_FRAME_HEADER, Packet};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(packet) = Packet::parse(bytes) {
        let mut head = HeadWriter::default();
        head.begin(true);
        if let Some(ack) = &packet.ack {
            let mut above = u64::from(ack.largest) + 1;
            for numbers in ack.ranges(ack.largest.into()) {
                assert!(numbers.start <= numbers.end && numbers.end <= above);
                above = numbers.start;
            }
            head.add_ack(ack, std::iter::empty());
        }
        let again = [head.finish(&packet.header, &[packet.body]), packet.body].concat();
        let ack = packet.ack.map(|ack| Ack { encoded_ranges: &[], ..ack });
        assert_eq!(Packet::parse(&again), Ok(Packet { checksummed: true, ack, ..packet }));
    }
    if let Ok(Some((frame, len))) = Frame::parse(bytes) {
        let mut buffer = [0; MAX_FRAME_HEADER];
        let again = frame.write(&mut buffer);
        assert!(again.len() <= len && len <= bytes.len());
        assert_eq!(Frame::parse(again), Ok(Some((frame, again.len()))));
    }
    if let Ok(address) = Address::parse(bytes) {
        assert_eq!(Address::parse(&address.to_bytes()), Ok(address));
    }
});
