//! What goes by the connection, and the records that carry it.

use super::Tcp;
use crate::link::{Ending, Socket};
use crate::protocol::application::{Application, Links};
use crate::protocol::connection::{Outcome, Stage, Trial};
use crate::protocol::endpoint::Endpoint;
use crate::protocol::operations::LARGEST_LATE_COPY;
use crate::protocol::path::{BATCH_BYTES, ETHERNET_PACKET, Path, USUAL_HEAD};
use crate::protocol::pushes;
use crate::protocol::shared::Shared;
use crate::time::{Instant, LONG_AGO, NEVER};
use crate::wire::{LARGEST_WHOLE_BODY, Offset, PathAck, Receipt, RecordBody, RecordHeader, RecordKind};

/// A peer gets a connection once this many batches would have gone by one, or as many bytes as they hold.
const BATCHES_TO_CONNECT: u8 = 4;

/// Which link takes the data that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Datagrams,
    Connection,
    /// The connection takes the bulk data, and the stream passes it in datagrams.
    Both,
}

impl<A: Application> Endpoint<A> {
    /// The first path that works, if `len` bytes are more than one of its packets can carry.
    #[inline]
    fn path_overfilled_by(&self, len: u64) -> Option<&Path> {
        let path = self.paths.iter().find(|path| path.chosen)?;
        (len + USUAL_HEAD > path.mtu.ceiling().into()).then_some(path)
    }

    /// Whether TCP is the better link for `len` bytes, on a network that is not the limit.
    #[inline]
    fn suits_tcp(&self, len: u64, shared: &Shared<A>, now: Instant) -> bool {
        self.path_overfilled_by(len).is_some_and(|path| {
            // A path learns its packet size only from data.
            let fits = || path.could_send(len, now) || path.mtu.wants_probe(now);
            // Credit and turns cost round trips, which are long where processes wait for cores.
            shared.is_starved()
                || shared.rails[usize::from(path.local)].send_costs.wants_tcp(len)
                || path.history.is_lossy(now)
                || !fits()
        })
    }

    #[inline]
    pub(in crate::protocol::endpoint) fn way(&self, shared: &Shared<A>, now: Instant) -> Way {
        let bulk_due = || self.outbound.bulk.as_ref().map_or(0, |bulk| bulk.due());
        self.way_for(self.outbound.stream.due(), bulk_due, shared, now)
    }

    #[inline]
    fn way_for(&self, stream_due: u64, bulk_due: impl Fn() -> u64, shared: &Shared<A>, now: Instant) -> Way {
        let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref() else {
            return Way::Datagrams;
        };
        // Its rail may have failed, or the path policy may have this direction take another.
        let is_on_path = || self.paths.iter().any(|path| path.chosen && path.local == connection.rail);
        // A resend that waited behind a dead connection would hide the stall, which shows only at the first missing byte.
        let holds_up_resend = || connection.writer.is_blocked && self.outbound.has_lost();
        let has_bulk = connection.flight.has_bulk();
        if connection.stage != Stage::Open {
            Way::Datagrams
        } else if !self.has_path() {
            Way::Connection
        } else if connection.is_stalled || holds_up_resend() || choice.prefers_datagrams(now) || !is_on_path()
        {
            Way::Datagrams
        } else if (self.suits_tcp(stream_due, shared, now) && !(has_bulk && connection.writer.is_blocked))
            || (now < connection.answers_until && !has_bulk && connection.writer.is_empty())
        {
            Way::Connection
        } else if (has_bulk && bulk_due() > 0) || self.suits_tcp(bulk_due(), shared, now) {
            Way::Both
        } else {
            Way::Datagrams
        }
    }

    /// Pushes the latest offer, if the connection would take that at once and has little else to carry.
    #[inline]
    pub(in crate::protocol::endpoint) fn push_offer(&mut self, now: Instant, shared: &mut Shared<A>) {
        let Some(key) = self.outbound.new_offer.take() else { return };
        self.weigh_costs(BATCH_BYTES as u64, shared);
        let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref() else { return };
        // A starved process's rate is mostly its waits, and a round trip costs it most.
        let most = if shared.is_starved() { choice.largest_chunk() } else { choice.longest_push() };
        let (rail, most) = (usize::from(connection.rail), most.min(shared.config.read_ahead));
        if self.outbound.unacked() < BATCH_BYTES as u64
            && self.can_write()
            && self.way_for(BATCH_BYTES as u64, || 0, shared, now) == Way::Connection
            && let Some(len) =
                pushes::push(key, most, &mut self.outbound, &mut shared.regions, &mut shared.pool)
        {
            shared.rails[rail].counters.bytes_pushed += len as u64;
        }
    }

    /// Call before `way`, when a batch is to leave. A starved process's times are mostly its waits for a core.
    #[inline]
    pub(in crate::protocol::endpoint) fn weigh_costs(&mut self, waiting: u64, shared: &Shared<A>) {
        if let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref_mut() {
            // A tail that went by TCP would leave the loss of the last datagrams to a timer.
            let is_long = choice.datagrams_cost_less || waiting >= BATCH_BYTES as u64;
            choice.datagrams_cost_less = is_long
                && shared.rails[usize::from(connection.rail)].send_costs.long.favours_datagrams()
                && !shared.is_starved();
        }
    }

    /// The connection would take a fragment of `len` bytes at once. `None` if that is for datagrams.
    pub(in crate::protocol::endpoint) fn could_write(
        &self,
        len: u64,
        shared: &Shared<A>,
        now: Instant,
    ) -> Option<bool> {
        let has_room = || self.can_write() && self.outbound.unacked() + len <= BATCH_BYTES as u64;
        (self.way_for(len, || 0, shared, now) == Way::Connection).then(has_room)
    }

    #[inline]
    pub fn can_write(&self) -> bool {
        self.connection().is_some_and(|connection| !connection.writer.is_blocked)
    }

    pub fn unblock_connection(&mut self) {
        self.connection_mut().into_iter().for_each(|connection| connection.writer.is_blocked = false);
    }

    /// A batch is about to leave, by TCP or not. If it is more than a packet, it may earn a connection or be timed.
    #[inline]
    pub(in crate::protocol::endpoint) fn note_choice(
        &mut self,
        by_tcp: bool,
        now: Instant,
        shared: &mut Shared<A>,
        links: &mut impl Links,
    ) {
        let waiting = self.outbound.unposted();
        let Some(rail) = self.path_overfilled_by(waiting).map(|path| usize::from(path.local)) else { return };
        if !by_tcp && self.suits_tcp(waiting, shared, now) {
            let batches = u8::try_from(1 + waiting / BATCH_BYTES as u64).unwrap_or(u8::MAX);
            self.demand = self.demand.saturating_add(batches);
        } else if let Some(trial) = shared.rails[rail].send_costs.note_send(rail, waiting, by_tcp) {
            links.time(trial);
        }
    }

    #[inline]
    pub(super) fn has_demand(&self, shared: &Shared<A>) -> bool {
        self.demand >= BATCHES_TO_CONNECT
            || (shared.is_starved() && self.outbound.unposted() > ETHERNET_PACKET.into())
    }

    /// Writes one chunk, and returns about how many packets that is worth.
    pub(in crate::protocol::endpoint) fn write_data(
        &mut self,
        way: Way,
        now: Instant,
        shared: &mut Shared<A>,
        links: &mut impl Links,
    ) -> usize {
        if !self.flush(now, shared, || links.note_write()) {
            return 0;
        }
        self.note_choice(true, now, shared, links);
        let has_bulk = self.outbound.has_bulk_work();
        let is_bulk = has_bulk && (way == Way::Both || self.is_bulk_next || !self.outbound.stream.has_work());
        self.is_bulk_next = has_bulk && !is_bulk;
        let checksummed = self.is_checksummed(shared);
        let most = self
            .tcp
            .as_ref()
            .filter(|_| !checksummed)
            .map_or(LARGEST_WHOLE_BODY, |tcp| tcp.choice.largest_chunk());
        let lane = self.outbound.lane(is_bulk);
        let (chunk, is_resend) = lane.cut(most);
        let len = chunk.end - chunk.start;
        // A send that is still in its call is not among the pending ones yet.
        let is_lent = !self.pending.lent.is_empty() || lane.last_loan() >= LARGEST_LATE_COPY;
        let is_awaited = is_bulk || is_resend || is_lent || lane.unposted() > 0;
        let ack_now = is_awaited && !lane.has_work();
        let header = RecordHeader { ack_now, ..self.record_header(RecordKind::Chunk, chunk.start, shared) };
        let path = self.encode_path_ack(now, shared);
        let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref_mut() else {
            return 0;
        };
        let path_ack = path.map(|(senders_rail, receivers_rail)| PathAck {
            senders_rail,
            receivers_rail,
            ack: shared.head.ack_bytes(),
        });
        if checksummed {
            let parts = self.outbound.lane(is_bulk).gather(chunk.clone());
            connection.writer.push(&header, path_ack, RecordBody::Whole { parts: &parts, checksummed });
        } else {
            connection.writer.push(&header, path_ack, RecordBody::Streamed(len as u32));
        }
        connection.flight.check_in(chunk, now);
        choice.note_written(len, || connection.socket.status(), now);

        self.tally.count(1, is_resend);
        let counters = &mut shared.rails[usize::from(connection.rail)].counters;
        counters.segments_sent += 1;
        counters.segments_resent += u64::from(is_resend);
        counters.bytes_sent += len;
        counters.tcp_bytes_sent += len;
        let trial = Trial::of_long(connection.rail.into(), len, true);
        let is_written = self.flush(now, shared, || links.note_write());
        if is_written && len >= BATCH_BYTES as u64 {
            links.time(trial);
        }
        shared.has_backlog |= !is_written || self.outbound.unposted() > 0;
        self.paths.iter_mut().for_each(|path| path.has_backlog = false);
        self.follow_lanes(now);
        self.complete_sends(shared);
        len.div_ceil(ETHERNET_PACKET.into()) as usize
    }

    /// Writes what is left over, and a record without data if one is owed.
    pub(super) fn write_control(&mut self, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) {
        let owes_record = self.connection().is_some_and(|connection| connection.owes_record(now));
        if self.flush(now, shared, || links.note_write()) && owes_record {
            let is_close = self.connection_mut().is_some_and(|it| std::mem::take(&mut it.owes_close));
            self.push_record(if is_close { RecordKind::Close } else { RecordKind::Chunk }, 0, &[], shared);
            self.flush(now, shared, || links.note_write());
        }
    }

    /// A record without a chunk. Only a Hello has a `generation`, which stands in the offset's place.
    pub(super) fn push_record(&mut self, kind: RecordKind, generation: u64, body: &[u8], shared: &Shared<A>) {
        let (header, checksummed) =
            (self.record_header(kind, Offset(generation), shared), self.is_checksummed(shared));
        if let Some(connection) = self.connection_mut() {
            connection.writer.push(&header, None, RecordBody::Whole { parts: &[body], checksummed });
        }
    }

    /// Returns whether the connection has taken everything, and so may be given more.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant, shared: &mut Shared<A>, note_write: impl FnOnce()) -> bool {
        let Some(Tcp { connection: Some(connection), .. }) = self.tcp.as_deref_mut() else { return false };
        match connection.writer.flush(
            &mut connection.socket,
            &mut self.outbound,
            shared.keyring.as_deref_mut(),
        ) {
            Ok(false) => {}
            Ok(true) => {
                note_write();
                (connection.used_at, connection.answers_until) = (now, LONG_AGO);
                if connection.stage == Stage::Connecting {
                    connection.stage = Stage::Greeted;
                }
            }
            Err(ending) => {
                // What the peer wrote before that may be its Close. A refusal is reported only once.
                while ending == Ending::Closed && self.read_connection(now, shared) {}
                self.lose_connection(Outcome::Ended(ending), now, shared);
                return false;
            }
        }
        connection.writer.is_empty()
    }

    /// It pays what the connection owes, but for a Close.
    #[inline]
    fn record_header(&mut self, kind: RecordKind, offset: Offset, shared: &Shared<A>) -> RecordHeader {
        let receipt = self.receipt(shared);
        let (ping, pong) = self.connection_mut().map_or((false, false), |connection| {
            connection.receipt_due_at = NEVER;
            connection.is_pinged |= connection.owes_ping;
            (std::mem::take(&mut connection.owes_ping), std::mem::take(&mut connection.owes_pong))
        });
        RecordHeader { kind, ack_now: false, ping, pong, offset, receipt }
    }

    #[inline(always)]
    pub(in crate::protocol::endpoint) fn receipt(&mut self, shared: &Shared<A>) -> Receipt {
        Receipt {
            received: self.reorder.received(),
            bulk_received: self.gets.as_ref().map(|gets| gets.fetches.received()),
            window: self.reorder.advertise(shared.full_window(), self.assembler.undelivered()),
        }
    }

    /// Puts into `shared.head` an ACK that only waits for data to travel with, and returns its path's rails.
    #[inline]
    fn encode_path_ack(&mut self, now: Instant, shared: &mut Shared<A>) -> Option<(u8, u8)> {
        let index = self
            .paths
            .iter()
            .position(|path| path.chosen && ![LONG_AGO, NEVER].contains(&path.acks.due_at()))?;
        shared.head.begin(false);
        self.add_ack(index, now, shared);
        Some((self.paths[index].local, self.paths[index].remote))
            .filter(|_| !shared.head.ack_bytes().is_empty())
    }
}
