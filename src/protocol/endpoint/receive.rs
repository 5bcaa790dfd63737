//! What an endpoint does with a packet from its peer.

use super::Endpoint;
use super::transmit::LARGEST_PROBE_CHUNK;
use crate::link::Features;
use crate::protocol::application::{Application, Arrival, Datagrams, Failure};
use crate::protocol::assembler::Effects;
use crate::protocol::lane::Lane;
use crate::protocol::outbound::Outbound;
use crate::protocol::pairing::Pair;
use crate::protocol::path::{Health, Outcome, SMALLEST_PACKET};
use crate::protocol::reorder::Verdict;
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant, millis};
use crate::wire::{Ack, Header, Kind, Offset, Packet, Receipt};

/// A sender with fewer bytes in flight, and none waiting, has no window worth cutting.
const HEAVY_FLIGHT: usize = 12_000;
/// How long a rail counts as loaded after the last sign of it.
const LOAD_MEMORY: Duration = millis(10);

/// Takes the next datagram if it only continues `first`: a chunk on the same path, with no ACK.
#[inline(always)]
fn next_chunk<'a>(first: &Packet<'a>, rest: &mut impl Datagrams<'a>) -> Option<(Header, &'a [u8])> {
    let mut after = rest.clone();
    let Packet { header, checksummed, ack, body } = Packet::parse(after.next()?).ok()?;
    let is_like = (header.kind, header.id, header.rail, checksummed)
        == (Kind::Segment, first.header.id, first.header.rail, first.checksummed);
    (is_like && ack.is_none() && !body.is_empty()).then(|| {
        *rest = after;
        (header, body)
    })
}

impl<A: Application> Endpoint<A> {
    /// Also takes the plain segments that follow `packet` in `rest`.
    #[inline]
    pub fn on_packet<'a>(
        &mut self,
        packet: &Packet<'a>,
        rest: &mut impl Datagrams<'a>,
        arrival: Arrival,
        now: Instant,
        shared: &mut Shared<A>,
    ) {
        let header = &packet.header;
        let counters = &mut shared.rails[arrival.rail].counters;
        if self.address.checksum && !packet.checksummed {
            counters.dropped_checksum += 1;
            return;
        }
        if usize::from(header.rail) >= self.address.rails.len() {
            counters.dropped_malformed += 1;
            return;
        }
        // A failed endpoint stays silent, so that the peer fails too. A Close is always answered.
        if self.has_ended() && header.kind != Kind::Close {
            counters.dropped_stray += u64::from(header.kind != Kind::Ack);
            return;
        }
        counters.ecn_marks += u64::from(arrival.congested);
        self.heard_at = now;
        let index = self.path_index((arrival.rail as u8, header.rail), shared);
        if let Some(ack) = packet.ack.as_ref().filter(|_| !self.has_ended()) {
            self.paths[index].history.acks_ride_on_replies =
                header.kind == Kind::Segment && !packet.body.is_empty();
            if !self.on_ack(index, ack, arrival.at, shared) {
                shared.rails[arrival.rail].counters.dropped_malformed += 1;
                return;
            }
        }
        match header.kind {
            Kind::Ack => return,
            Kind::Segment if !packet.body.is_empty() => {
                return self.on_chunks(index, packet, rest, arrival, now, shared);
            }
            Kind::Close => self.end(Failure::PeerClosed, shared),
            Kind::Hello => {
                let claim = &mut self.paths[index].claim;
                shared.rails[arrival.rail].credits.note_greeting(
                    claim,
                    header.backlog && self.backlog_ended_at == [Offset(0); 2],
                    now,
                );
            }
            Kind::Segment | Kind::Padding => {}
        }
        let path = &mut self.paths[index];
        path.acks.record(header, arrival.at, arrival.congested, shared.budget.ack_by(now));
        if header.ack_now {
            path.note_probed();
        }
    }

    /// Returns false if the ACK tells of something that was never sent.
    pub(super) fn on_ack(
        &mut self,
        index: usize,
        ack: &Ack<'_>,
        at: Instant,
        shared: &mut Shared<A>,
    ) -> bool {
        if !self.outbound.could_have_sent(&ack.receipt()) {
            return false;
        }
        let path = &mut self.paths[index];
        let rail = &mut shared.rails[usize::from(path.local)];
        let Some(outcome) = path.on_ack(ack, at, rail, |chunk| self.outbound.mark_lost(chunk)) else {
            return false;
        };
        let was_sending_close = self.is_sending_close() && self.has_sent_close;
        let advanced = self.on_receipt(&ack.receipt(), at, shared);
        self.judge_flight(at, shared);
        let Outbound { stream, bulk, .. } = &self.outbound;
        // The peer may have all the bulk data, and yet be short of a refusal that waits for the window.
        let is_out =
            |bulk: &Lane<_>| bulk.has_lost() || (!bulk.is_acked() && !self.paths[index].hotel.is_empty());
        let is_data_out = stream.acked() < stream.posted() || bulk.as_deref().is_some_and(is_out);
        if outcome.answered {
            self.mark_up(index, shared);
        }
        // Answered probes are not enough while data is out: a path may pass only those.
        if advanced || outcome.delivered_data || (outcome.answered && !is_data_out) {
            self.note_progress();
        }
        self.note_outcome(index, &outcome, shared);
        if was_sending_close && outcome.answered && self.paths[index].hotel.is_empty() {
            self.end(Failure::Cancelled, shared);
        }
        true
    }

    /// Returns whether it tells of bytes that had not been acknowledged.
    #[inline]
    pub(super) fn on_receipt(&mut self, receipt: &Receipt, at: Instant, shared: &mut Shared<A>) -> bool {
        let before = self.outbound.acked();
        let Outbound { stream, bulk, .. } = &mut self.outbound;
        stream.acknowledge(receipt.received, &mut shared.pool);
        stream.set_window(receipt.received, receipt.window.into());
        if let Some(bulk) = bulk {
            bulk.acknowledge(receipt.bulk_received.unwrap_or(Offset(0)), &mut shared.pool);
        }
        self.complete_sends(shared);
        self.follow_lanes(at);
        self.outbound.acked() != before
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.silence.end();
        self.is_checking = false;
    }

    pub(super) fn on_loss_timer(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) {
        let path = &mut self.paths[index];
        let rail = &mut shared.rails[usize::from(path.local)];
        let outcome = path.on_loss_timer(now, rail, |chunk| self.outbound.mark_lost(chunk));
        self.note_outcome(index, &outcome, shared);
    }

    fn note_outcome(&mut self, index: usize, outcome: &Outcome, shared: &mut Shared<A>) {
        let path = &self.paths[index];
        shared.budget.note_ack(outcome.delivered_data, outcome.found_loss);
        if outcome.dropped != Features::default() {
            self.warn_of_features(path, outcome.dropped, shared);
        }
        let rail = &mut shared.rails[usize::from(path.local)];
        rail.rtt = path.rtt.smoothed();
        if path.mtu.size() > SMALLEST_PACKET || outcome.settled_small {
            rail.packet_size = path.mtu.size();
        }
        if outcome.settled_small {
            self.warn_of_small_path(path, shared);
        }
    }

    #[inline]
    fn on_chunks<'a>(
        &mut self,
        index: usize,
        first: &Packet<'a>,
        rest: &mut impl Datagrams<'a>,
        arrival: Arrival,
        now: Instant,
        shared: &mut Shared<A>,
    ) {
        // The peer sends data only where it has heard us. A path that lost our data needs better proof.
        if self.paths[index].health == Health::Unproven {
            self.mark_up(index, shared);
        }
        let (peer, ack_by) = (self.peer(), shared.budget.ack_by(now));
        let Shared { pool, regions, events, unread, read_ahead, rails, has_backlog, .. } = shared;
        let (path, rail) = (&mut self.paths[index], &mut rails[arrival.rail]);
        let mut effects = Effects {
            peer,
            pool,
            regions,
            events,
            unread,
            outbound: &mut self.outbound,
            pending: &mut self.pending,
            gets: &mut self.gets,
            read_ahead,
        };
        rail.credits.note_data(&mut path.claim, now);
        let received_before = rail.counters.bytes_received;
        let (mut header, mut chunk, mut has_news) = (first.header, first.body, false);
        loop {
            rail.counters.segments_received += 1;
            rail.counters.bytes_received += chunk.len() as u64;
            let verdict = match effects.on_chunk(header.offset, chunk, &mut self.reorder, &mut self.assembler)
            {
                Ok(verdict) => verdict,
                Err(failure) => return self.end(failure, shared),
            };
            match verdict {
                Verdict::New => has_news = true,
                Verdict::Duplicate => rail.counters.duplicates += 1,
                Verdict::NoRoom => rail.counters.dropped_window += 1,
            }
            if verdict != Verdict::NoRoom {
                path.acks.record(&header, arrival.at, arrival.congested, ack_by);
            }
            let Some(next) = next_chunk(first, rest) else { break };
            (header, chunk) = next;
            rail.counters.ecn_marks += u64::from(arrival.congested);
        }
        effects.finish_fetches();
        self.removed = self.removed && (!has_news || self.stays_removed());
        let path = &mut self.paths[index];
        path.acks.note_peer_flight(header.behind);
        // On a lossy path a probe may carry a short tail.
        if header.ack_now && chunk.len() as u64 <= LARGEST_PROBE_CHUNK {
            path.note_probed();
        }
        *has_backlog |= header.backlog;
        if header.backlog
            || usize::from(header.behind) * first.body.len() >= HEAVY_FLIGHT
            || arrival.congested
        {
            rail.loaded_until = now + LOAD_MEMORY;
        }
        // What a chunk says of the backlog is old news if a later one, perhaps on another path, has ended it.
        let backlog_ended_at = &mut self.backlog_ended_at[usize::from(header.offset.is_bulk())];
        if header.offset < *backlog_ended_at {
            return;
        }
        if header.backlog {
            let bytes = (rail.counters.bytes_received - received_before) as u32;
            rail.credits.note_backlog(&mut path.claim, (peer, path.remote), bytes, now);
            // The ACK would only say to wait, and the peer's turn for credit may come first.
            if path.claim.is_waiting() {
                path.acks.put_off(ack_by);
            }
            return;
        }
        *backlog_ended_at = header.offset + chunk.len() as u64;
        for path in &mut self.paths {
            if rails[usize::from(path.local)].credits.end_turn(&mut path.claim) {
                path.acks.ack_at_once();
            }
        }
    }

    pub(super) fn end_turn(&mut self, index: usize, shared: &mut Shared<A>) {
        let path = &mut self.paths[index];
        shared.rails[usize::from(path.local)].credits.end_turn(&mut path.claim);
    }

    /// Tells the peer that its turn has come, on the path from its rail `remote` to our `local`.
    pub fn call(&mut self, (local, remote): Pair, now: Instant, shared: &mut Shared<A>) {
        if let Some(path) = self.paths.iter_mut().find(|path| (path.local, path.remote) == (local, remote))
            && shared.rails[usize::from(local)].credits.call(&mut path.claim, now)
        {
            path.acks.ack_at_once();
        }
    }
}
