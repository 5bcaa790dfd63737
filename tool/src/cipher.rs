//! The hidden `seqlane cipher`, for `make bench`: how fast one core seals and opens a large message, with no I/O.

use std::time::{Duration, Instant};

use anyhow::Result;
use seqlane::seal::{Keyring, RecordOpener, Secret};
use seqlane::wire::SealedRecord;

const MESSAGE: usize = 1 << 20;
/// What the TCP link seals for one write.
const BATCH: usize = 8 * SealedRecord::LONGEST_TEXT;
const LENGTH: Duration = Duration::from_millis(200);

pub fn measure() -> Result<String> {
    let [mut sender, mut receiver] = [1, 2].map(|id| Keyring::new(Secret::new(&[0; Secret::LEN]), id, 0));
    let (mut sealer, _) = sender.call(2);
    let (.., mut opener) = receiver.answer(&mut sealer.seal(&mut sender, &[b"hello"], BATCH).1.to_vec())?;

    let (message, mut buffer) = (vec![7; MESSAGE], Vec::new());
    let (mut bytes, mut sealing, mut opening) = (0, Duration::ZERO, Duration::ZERO);
    for batch in message.chunks(BATCH).cycle() {
        let start = Instant::now();
        let (taken, records) = sealer.seal(&mut sender, &[batch], BATCH);
        sealing += start.elapsed();
        buffer.resize(RecordOpener::HEADROOM, 0);
        buffer.extend_from_slice(records);
        let start = Instant::now();
        opener.open(&receiver, &mut buffer, RecordOpener::HEADROOM).1?;
        opening += start.elapsed();
        bytes += taken;
        if sealing + opening > LENGTH {
            break;
        }
    }
    let [seal, open] = [sealing, opening].map(|time| bytes as f64 / time.as_secs_f64() / 1e6);
    Ok(format!("seal_mb_per_s {seal:.1}\nopen_mb_per_s {open:.1}\n"))
}
