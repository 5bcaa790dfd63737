//! What an endpoint does with the bytes that its connection brings.

use std::ops::Range;

use crate::link::{Place, Socket};
use crate::protocol::application::{Application, Failure};
use crate::protocol::connection::{Outcome, Part, Stage};
use crate::protocol::endpoint::Endpoint;
use crate::protocol::reorder::Verdict;
use crate::protocol::shared::Shared;
use crate::seal::RecordOpener;
use crate::time::{Duration, Instant, LONG_AGO, micros};
use crate::wire::{self, Ack, Offset, PathAck, Record, RecordKind, pair_id};

/// How far a read goes into records whose places are not known yet. Copying this much costs about a system call.
const BLIND_READ: usize = 32 << 10;
const LARGEST_READ: usize = 128 << 10;
/// Reads go to the start of a page. A little further in, where an allocator would put them, AMD's processors copy slowly.
const PAGE: usize = 4096;
/// What lies before a read, for the start of a sealed record that it completes.
const HEADROOM: usize = RecordOpener::HEADROOM.next_multiple_of(PAGE);
/// So that a poll's work is bounded.
const READS_IN_A_CALL: usize = 4;
/// How long a receipt that nobody waits for may wait for data to travel with. TCP needs none to keep going.
pub const RECEIPT_DELAY: Duration = micros(300);

/// Why a connection is read no further.
enum Fault {
    Wire(wire::Error),
    Connection(Outcome),
    Endpoint(Failure),
}

impl<A: Application> Endpoint<A> {
    /// Returns whether anything came.
    pub fn read_connection(&mut self, now: Instant, shared: &mut Shared<A>) -> bool {
        let Some(link) = &mut shared.tcp else { return false };
        let (mut scratch, mut has_read) = (std::mem::take(&mut link.scratch), false);
        scratch.resize(HEADROOM + LARGEST_READ + PAGE, 0);
        let start = scratch.as_ptr().addr().wrapping_neg() % PAGE;
        for _ in 0..READS_IN_A_CALL {
            let outcome = self.read_once(&mut scratch[start..], now, shared);
            has_read |= !matches!(outcome, Ok(None));
            match outcome {
                // The fragment that waits may bring on the get that gives a push its place.
                Ok(Some(true)) if !shared.events.is_empty() && self.has_unclaimed_push() => {
                    shared.has_push_to_claim = true;
                }
                Ok(Some(true)) => continue,
                Ok(_) => {}
                Err(Fault::Endpoint(failure)) => self.end(failure, shared),
                Err(Fault::Connection(outcome)) => self.lose_connection(outcome, now, shared),
                Err(Fault::Wire(error)) => {
                    let rail = self.connection().map_or(0, |connection| connection.rail);
                    shared.rails[usize::from(rail)].counters.count_unsound(error);
                    let is_peer = self.open_connection().is_some();
                    self.lose_connection(
                        if is_peer { Outcome::Unwanted } else { Outcome::Disowned },
                        now,
                        shared,
                    );
                }
            }
            break;
        }
        if let Some(link) = &mut shared.tcp {
            link.scratch = scratch;
        }
        has_read
    }

    #[inline]
    fn has_unclaimed_push(&self) -> bool {
        self.gets.as_ref().is_some_and(|gets| gets.has_unclaimed_push())
    }

    /// Returns whether more may be waiting, or `None` if nothing came.
    #[inline]
    fn read_once(
        &mut self,
        buffer: &mut [u8],
        now: Instant,
        shared: &mut Shared<A>,
    ) -> Result<Option<bool>, Fault> {
        let Some(mut connection) = self.tcp.as_mut().and_then(|tcp| tcp.connection.take()) else {
            return Ok(None);
        };
        let chunk = connection.reader.chunk();
        // Sealed bytes cannot be read into place, since they may be forged.
        let place = if connection.opener.is_some() { None } else { self.place_for(&chunk, shared) };
        let room = place.as_ref().map_or(0, Place::size);
        let most = LARGEST_READ.min((chunk.end - chunk.start) as usize - room + BLIND_READ);
        let scratch = &mut buffer[HEADROOM..][..most];
        let mut outcome =
            connection.other_end.as_mut().unwrap_or(&mut connection.socket).read(place, scratch);
        // Nothing is written to the end that connected, but it can be reset by itself.
        if outcome == Ok(0) && connection.other_end.is_some() {
            outcome = connection.socket.read(None, scratch).map(|_| 0);
        }
        let connection = self.tcp.get_or_insert_default().connection.insert(connection);
        let len @ 1.. = outcome.map_err(|ending| Fault::Connection(Outcome::Ended(ending)))? else {
            return Ok(None);
        };
        let (placed, mut result) = (len.min(room), Ok(()));
        let buffer = &mut buffer[..HEADROOM + len - placed];
        let (texts, opened) = match connection.opener.as_mut().zip(shared.keyring.as_ref()) {
            Some((opener, keyring)) => opener.open(keyring, buffer, HEADROOM),
            None => (std::iter::once(HEADROOM..buffer.len()).collect(), Ok(())),
        };
        let mut reader = std::mem::take(&mut connection.reader);
        if !texts.is_empty() {
            connection.used_at = now;
            connection.answers_until = if room > 0 { now + RECEIPT_DELAY } else { LONG_AGO };
            if connection.stage == Stage::Open {
                self.heard_at = now;
            }
        }

        if placed > 0 {
            self.on_placed(chunk.start..chunk.start + placed as u64, now, shared)?;
            if reader.advance(placed) {
                self.on_part(Part::AckNow, now, shared)?;
            }
        }
        for text in texts {
            let take = |part: Part<'_>| {
                result = self.on_part(part, now, shared);
                result.is_ok() && !self.has_ended()
            };
            reader.feed(&buffer[text], take).map_err(Fault::Wire)?;
            if result.is_err() || self.has_ended() {
                break;
            }
        }
        if let Some(connection) = self.connection_mut() {
            connection.reader = reader;
        }
        result.and(opened.map_err(Fault::Wire)).map(|()| Some(len == room + most))
    }

    /// Where the start of `chunk` belongs, if it can be read straight there.
    #[inline]
    fn place_for<'a>(
        &'a mut self,
        chunk: &Range<Offset>,
        shared: &'a mut Shared<A>,
    ) -> Option<Place<'a, A::Memory>> {
        let len @ 1.. = (chunk.end - chunk.start) as usize else { return None };
        if chunk.start.is_bulk() {
            self.gets.as_mut()?.place_for(chunk.start, len, &mut self.pending)
        } else if self.reorder.is_next(chunk) {
            let Endpoint { assembler, gets, pending, .. } = self;
            assembler.place_for(len, &mut shared.regions, |len| gets.as_mut()?.place_for_push(len, pending))
        } else {
            None
        }
    }

    fn on_placed(&mut self, chunk: Range<Offset>, now: Instant, shared: &mut Shared<A>) -> Result<(), Fault> {
        let ((mut effects, reorder, assembler), mut result) = (self.effects(shared), Ok(()));
        if chunk.start.is_bulk() {
            effects.on_bulk_placed(chunk.clone());
        } else {
            result = assembler.note_placed(chunk.end - chunk.start, &mut effects);
            reorder.advance(chunk.end, &mut effects, |bytes, effects| {
                result = result.and_then(|()| assembler.consume(bytes, effects));
            });
        }
        result.map_err(Fault::Endpoint)?;
        self.note_chunk(chunk, Verdict::New, now, shared)
    }

    #[inline]
    fn on_part(&mut self, part: Part<'_>, now: Instant, shared: &mut Shared<A>) -> Result<(), Fault> {
        match part {
            Part::Record(record) => self.on_record(record, now, shared),
            Part::Chunk { offset, bytes } => {
                let (mut effects, reorder, assembler) = self.effects(shared);
                let verdict = effects.on_chunk(offset, bytes, reorder, assembler).map_err(Fault::Endpoint)?;
                effects.finish_fetches();
                self.note_chunk(offset..offset + bytes.len() as u64, verdict, now, shared)
            }
            Part::AckNow => {
                self.connection_mut().into_iter().for_each(|connection| connection.receipt_due_at = LONG_AGO);
                Ok(())
            }
        }
    }

    #[inline]
    fn note_chunk(
        &mut self,
        chunk: Range<Offset>,
        verdict: Verdict,
        now: Instant,
        shared: &mut Shared<A>,
    ) -> Result<(), Fault> {
        let due_at = shared.budget.ack_by(now).max(now + RECEIPT_DELAY + shared.turn_time());
        self.removed = self.removed && (verdict != Verdict::New || self.stays_removed());
        let Some(connection) = self.connection_mut() else { return Ok(()) };
        let (counters, len) =
            (&mut shared.rails[usize::from(connection.rail)].counters, chunk.end - chunk.start);
        counters.bytes_received += len;
        counters.tcp_bytes_received += len;
        connection.receipt_due_at = connection.receipt_due_at.min(due_at);
        // Only the end of its connection has a chunk sent again.
        if verdict == Verdict::NoRoom {
            counters.dropped_window += 1;
            return Err(Fault::Connection(Outcome::Unwanted));
        }
        Ok(())
    }

    #[inline]
    fn on_record(&mut self, record: &Record<'_>, now: Instant, shared: &mut Shared<A>) -> Result<(), Fault> {
        const MALFORMED: Fault = Fault::Wire(wire::Error::Malformed);
        let (header, id) = (&record.header, pair_id(self.address.id, shared.address.id));
        if self.is_checksummed(shared) && !record.checksummed {
            return Err(Fault::Wire(wire::Error::Checksum));
        }
        let has_sent_close = self.has_sent_close;
        let Some(connection) = self.connection_mut() else { return Ok(()) };
        connection.owes_pong |= header.ping;
        match (header.kind, connection.stage == Stage::Open) {
            (RecordKind::Chunk, true) => {
                let has_data = record.streamed_len > 0 || !record.body.is_empty();
                shared.rails[usize::from(connection.rail)].counters.segments_received += u64::from(has_data);
            }
            (RecordKind::Close, true) => {}
            (RecordKind::Welcome, false) if record.body == id.to_le_bytes() => self.note_open(true, shared),
            (RecordKind::Decline, false) => return Err(Fault::Connection(Outcome::Unwanted)),
            (RecordKind::Decline, true) if has_sent_close => return Err(Fault::Endpoint(Failure::Cancelled)),
            _ => return Err(MALFORMED),
        }
        if let Some(PathAck { senders_rail, receivers_rail, ack }) = record.path_ack {
            let path =
                self.paths.iter().position(|it| (it.local, it.remote) == (receivers_rail, senders_rail));
            // It may have waited behind the connection's data, and so says nothing of the path's round trip.
            if !path.is_some_and(|index| self.on_ack(index, &Ack { delay: u32::MAX, ..ack }, now, shared)) {
                return Err(MALFORMED);
            }
        }
        if !self.outbound.could_have_sent(&header.receipt) {
            return Err(MALFORMED);
        }
        let is_answer = header.pong || header.kind == RecordKind::Welcome;
        let has_advanced = self.on_receipt(&header.receipt, now, shared);
        if is_answer {
            self.heard_at = now;
            self.note_answer(now);
        }
        // A pong shows that all has arrived that went before it, but nothing of what datagrams carry.
        if has_advanced || (header.pong && !self.has_path()) || (is_answer && self.outbound.is_posted_acked())
        {
            self.note_progress();
        }
        if header.kind != RecordKind::Close {
            return Ok(());
        } else if shared.keyring.is_some() {
            self.write_last_record(RecordKind::Decline, shared);
        }
        Err(Fault::Endpoint(Failure::PeerClosed))
    }
}
