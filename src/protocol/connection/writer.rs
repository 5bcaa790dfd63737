//! Writes records to a socket that may take any part of one.

use std::ops::Range;

use smallvec::SmallVec;

use crate::link::{Ending, MOST_PARTS, Socket};
use crate::protocol::application::Memory;
use crate::protocol::outbound::Outbound;
use crate::wire::{Offset, PathAck, RecordBody, RecordHeader};

static FILLER: [u8; 16 << 10] = [0; 16 << 10];

#[derive(Default)]
pub struct Writer {
    /// What is yet to be written: these bytes, and then this much of a lane.
    bytes: Vec<u8>,
    chunk: Range<Offset>,
    /// The socket takes nothing until it is reported ready.
    pub is_blocked: bool,
}

impl Writer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.chunk.is_empty()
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
    ) -> Result<bool, Ending> {
        let mut has_written = false;
        while !self.is_blocked && !self.is_empty() {
            // The lane has let go of what datagrams have delivered meanwhile. The peer skips those offsets too.
            let lane = outbound.lane(self.chunk.start.is_bulk());
            let kept = lane.acked().clamp(self.chunk.start, self.chunk.end)..self.chunk.end;
            let skipped = (1..=(kept.start - self.chunk.start) as usize).rev().step_by(FILLER.len());
            let filler = skipped.map(|rest| &FILLER[..FILLER.len().min(rest)]);
            let mut parts = SmallVec::<[&[u8]; MOST_PARTS]>::new();
            parts.push(&self.bytes);
            parts.extend(filler.chain(lane.slices(kept.clone())).take(MOST_PARTS - 1));
            let written = socket.write(&parts)?;
            self.is_blocked = written < parts.iter().map(|part| part.len()).sum();
            drop(parts);
            let of_bytes = written.min(self.bytes.len());
            self.bytes.drain(..of_bytes);
            self.chunk.start += (written - of_bytes) as u64;
            has_written |= written > 0;
        }
        Ok(has_written)
    }
}
