//! Writes records to a socket that may take any part of one.

use std::ops::Range;

use smallvec::SmallVec;

use crate::link::{Ending, MOST_PARTS, Socket};
use crate::protocol::application::Memory;
use crate::protocol::outbound::Outbound;
use crate::seal::{Keyring, RecordSealer};
use crate::wire::{Offset, PathAck, RecordBody, RecordHeader};

static FILLER: [u8; 16 << 10] = [0; 16 << 10];

/// How much is sealed for one write. It is still in the cache when the kernel copies it.
const SEALED_AT_ONCE: usize = 128 << 10;

pub struct Writer {
    sealer: Option<Box<RecordSealer>>,
    /// Sealed records that the socket has not taken. They go first.
    sealed: Vec<u8>,
    /// What is yet to be written: these bytes, and then this much of a lane.
    bytes: Vec<u8>,
    chunk: Range<Offset>,
    /// The socket takes nothing until it is reported ready.
    pub is_blocked: bool,
}

impl Writer {
    pub fn new(sealer: Option<RecordSealer>) -> Self {
        let (sealed, bytes, chunk, is_blocked) = Default::default();
        Writer { sealer: sealer.map(Box::new), sealed, bytes, chunk, is_blocked }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.chunk.is_empty() && self.sealed.is_empty()
    }

    /// Only while no chunk is unfinished.
    #[inline]
    pub fn push(&mut self, header: &RecordHeader, path_ack: Option<PathAck<&[u8]>>, body: RecordBody<'_>) {
        debug_assert!(self.chunk.is_empty());
        if let RecordBody::Streamed(len) = body {
            self.chunk = header.offset..header.offset + u64::from(len);
        }
        header.write(path_ack, body, &mut self.bytes);
    }

    /// Returns whether the socket took anything.
    #[inline]
    pub fn flush<M: Memory>(
        &mut self,
        socket: &mut impl Socket<M>,
        outbound: &mut Outbound<M>,
        mut keyring: Option<&mut Keyring>,
    ) -> Result<bool, Ending> {
        let mut has_written = false;
        while !self.is_blocked && !self.is_empty() {
            if !self.sealed.is_empty() {
                let written = socket.write(&[&self.sealed])?;
                self.sealed = self.sealed.split_off(written);
                (self.is_blocked, has_written) = (!self.sealed.is_empty(), has_written || written > 0);
                continue;
            }
            // The lane has let go of what datagrams have delivered meanwhile. The peer skips those offsets too.
            let lane = outbound.lane(self.chunk.start.is_bulk());
            let kept = lane.acked().clamp(self.chunk.start, self.chunk.end)..self.chunk.end;
            let skipped = (1..=(kept.start - self.chunk.start) as usize).rev().step_by(FILLER.len());
            let filler = skipped.map(|rest| &FILLER[..FILLER.len().min(rest)]);
            let mut parts = SmallVec::<[&[u8]; MOST_PARTS]>::new();
            parts.push(&self.bytes);
            parts.extend(filler.chain(lane.slices(kept.clone())).take(MOST_PARTS - 1));
            let (taken, written) = if let Some(sealer) = &mut self.sealer {
                let keyring = keyring.as_deref_mut().expect("a sealer comes from a keyring");
                let (taken, records) = sealer.seal(keyring, &parts, SEALED_AT_ONCE);
                let written = socket.write(&[records])?;
                self.sealed = records[written..].to_vec();
                self.is_blocked = !self.sealed.is_empty();
                (taken, written)
            } else {
                let written = socket.write(&parts)?;
                self.is_blocked = written < parts.iter().map(|part| part.len()).sum();
                (written, written)
            };
            drop(parts);
            let of_bytes = taken.min(self.bytes.len());
            self.bytes.drain(..of_bytes);
            self.chunk.start += (taken - of_bytes) as u64;
            has_written |= written > 0;
        }
        Ok(has_written)
    }
}
