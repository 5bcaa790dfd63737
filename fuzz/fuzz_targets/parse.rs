//! Any bytes into each parser of the wire's formats. What parses must survive being written and parsed again.
#![no_main]

use libfabric_sys::SocketName;
use seqlane::wire::{
    Ack, Address, Frame, Greeting, HeadWriter, MAX_FRAME_HEADER, Packet, PacketNumber, Record, RecordBody,
    explain_other_version,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(packet) = Packet::parse(bytes) {
        let mut head = HeadWriter::default();
        head.begin(true);
        if let Some(ack) = &packet.ack {
            let mut above = PacketNumber(ack.largest.into()) + 1;
            for numbers in ack.ranges(above - 1) {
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
    if let Some(Ok(record)) = Record::needed(bytes).ok().and_then(|len| bytes.get(..len)).map(Record::parse) {
        let (mut again, checksummed) = (Vec::new(), record.checksummed);
        let body = match record.streamed_len {
            0 => RecordBody::Whole { parts: &[record.body], checksummed },
            len => RecordBody::Streamed(len),
        };
        record.header.write(None, body, &mut again);
        assert_eq!(Record::needed(&again), Ok(again.len()));
        assert_eq!(Record::parse(&again), Ok(Record { path_ack: None, ..record }));
    }
    if let Ok(greeting) = Greeting::parse(bytes) {
        assert_eq!(Greeting::parse(&greeting.to_bytes()), Ok(greeting));
    }
    if let Ok(address) = Address::parse(bytes) {
        assert_eq!(Address::parse(&address.to_bytes()), Ok(address));
        assert_eq!(explain_other_version(bytes, "us"), None);
    } else {
        explain_other_version(bytes, "us");
    }
    if let Some(name) = SocketName::parse(bytes) {
        assert_eq!(name.as_bytes(), bytes);
        assert_eq!(SocketName::from(name.address()).address(), name.address());
    }
});
