//! What an endpoint does with a packet from its peer.

use super::{Endpoint, Life};
use crate::protocol::assembler::Effects;
use crate::protocol::host::{Arrival, Failure, Host};
use crate::protocol::path::{Health, Outcome};
use crate::protocol::reorder::{Verdict, WINDOW};
use crate::protocol::shared::Shared;
use crate::protocol::sizing::SMALLEST_PACKET;
use crate::protocol::time::{NEVER, Nanos};
use crate::wire::{Ack, Kind, Packet};

impl<H: Host> Endpoint<H> {
    #[inline]
    pub fn on_packet(&mut self, packet: &Packet<'_>, arrival: Arrival, now: Nanos, shared: &mut Shared<H>) {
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
        // A failed endpoint stays silent, so that the peer fails too. A goodbye is always answered.
        if self.has_ended() && header.kind != Kind::Close {
            counters.dropped_stray += u64::from(header.kind != Kind::Ack);
            return;
        }
        counters.ecn_marks += u64::from(arrival.congested);
        self.heard_at = now;
        let index = self.path_index((arrival.rail as u8, header.rail), shared);
        if let Some(ack) = packet.ack.as_ref().filter(|_| !self.has_ended())
            && !self.on_ack(index, ack, arrival.at, shared)
        {
            shared.rails[arrival.rail].counters.dropped_malformed += 1;
            return;
        }
        match header.kind {
            Kind::Ack => return,
            Kind::Segment if !packet.body.is_empty() => {
                if !self.on_chunk(index, packet, now, shared) {
                    return;
                }
            }
            Kind::Close => self.end(Failure::PeerClosed, shared),
            Kind::Hello => {
                let claim = &mut self.paths[index].claim;
                shared.rails[arrival.rail].credits.note_sender(claim, header.backlog, now);
            }
            Kind::Segment | Kind::Padding => {}
        }
        self.paths[index].receipts.record(header, arrival.at, arrival.congested, now);
    }

    /// Returns false if the ACK tells of something that was never sent.
    fn on_ack(&mut self, index: usize, ack: &Ack<'_>, at: Nanos, shared: &mut Shared<H>) -> bool {
        if ack.received > self.outbound.posted() {
            return false;
        }
        let Some(outcome) = self.paths[index].on_ack(ack, at, |chunk| self.outbound.mark_lost(chunk)) else {
            return false;
        };
        let was_saying_goodbye = self.is_saying_goodbye() && self.has_said_goodbye;
        let advanced = ack.received > self.outbound.acked();
        self.outbound.acknowledge(ack.received, &mut shared.pool);
        self.outbound.open_window(ack.received + u64::from(ack.window).min(WINDOW));
        self.complete_sends(shared);
        if outcome.answered {
            self.mark_up(index, shared);
        }
        // Answered probes are not enough while data is out: a path may pass only those.
        if advanced
            || outcome.delivered_data
            || (outcome.answered && self.outbound.acked() == self.outbound.posted())
        {
            (self.silence, self.silence_counted_at, self.has_warned_of_silence) = (0, NEVER, false);
            self.is_checking = false;
        }
        self.note_outcome(index, &outcome, shared);
        if was_saying_goodbye && outcome.answered && self.paths[index].hotel.is_empty() {
            self.end(Failure::Cancelled, shared);
        }
        true
    }

    pub(super) fn note_outcome(&mut self, index: usize, outcome: &Outcome, shared: &mut Shared<H>) {
        let path = &self.paths[index];
        let rail = &mut shared.rails[usize::from(path.local)];
        rail.counters.window_cuts += u64::from(outcome.cut_window);
        rail.rtt = path.rtt.smoothed();
        if path.sizing.size() > SMALLEST_PACKET || outcome.settled_small {
            rail.packet_size = path.sizing.size();
        }
        if outcome.settled_small && !std::mem::replace(&mut rail.has_warned_of_size, true) {
            let warning = self.explain_small_path(path, shared);
            shared.warnings.push(warning);
        }
    }

    /// Returns whether the chunk may be acknowledged.
    #[inline]
    fn on_chunk(&mut self, index: usize, packet: &Packet<'_>, now: Nanos, shared: &mut Shared<H>) -> bool {
        // The peer sends data only where it has heard us. A path that lost our data needs better proof.
        if self.paths[index].health == Health::Unproven {
            self.mark_up(index, shared);
        }
        let peer = self.peer();
        let Shared { pool, regions, events, rails, .. } = shared;
        let (outbound, pending) = (&mut self.outbound, &mut self.pending);
        let mut result = Ok(());
        let verdict = self.reorder.accept(packet.header.offset, packet.body, pool, |bytes, pool| {
            if result.is_ok() {
                let mut effects = Effects { peer, pool, regions, events, outbound, pending };
                result = self.assembler.consume(bytes, &mut effects);
            }
        });
        let path = &mut self.paths[index];
        let rail = &mut rails[usize::from(path.local)];
        rail.credits.note_segment(&mut path.claim, packet.header.backlog, now);
        rail.counters.segments_received += 1;
        rail.counters.bytes_received += packet.body.len() as u64;
        match verdict {
            // Its handler is about to be given the peer, which must then be usable.
            Verdict::New => self.removed &= self.life != Life::Open || self.assembler.undelivered() == 0,
            Verdict::Duplicate => rail.counters.duplicates += 1,
            Verdict::NoRoom => rail.counters.dropped_window += 1,
        }
        if let Err(failure) = result {
            self.end(failure, shared);
        }
        result.is_ok() && verdict != Verdict::NoRoom
    }
}
