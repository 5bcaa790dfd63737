//! Any bytes into the tagged endpoint's parsers: of a fragment, whose kind is the first byte, and of a name.
#![no_main]

use seqlane::rdm::{Encoded, Payload, RdmName};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&kind, fragment)) = bytes.split_first() {
        let again = match Payload::parse(kind, fragment) {
            Some(Payload::Message(head, body)) => Some((Encoded::new(head, None), body)),
            Some(Payload::Offer(head, regions)) => Some((Encoded::new(head, Some(&regions)), &[][..])),
            _ => None,
        };
        if let Some((head, body)) = again {
            assert_eq!((head.kind, &[head.bytes(), body].concat()[..]), (kind, fragment));
        }
    }
    if let Some(name) = RdmName::parse(bytes) {
        let again = RdmName::of(&name.address()).expect("its rails fitted before");
        assert_eq!((again.address().id, again.to_string()), (name.address().id, name.to_string()));
    }
});
