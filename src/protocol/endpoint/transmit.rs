//! What an endpoint sends: batches of segments, ACKs and probes.

use std::ops::Range;

use super::Endpoint;
use super::tcp::Way;
use crate::link::{Features, Handling};
use crate::protocol::application::{Application, Links};
use crate::protocol::connection::Trial;
use crate::protocol::lane::Gather;
use crate::protocol::path::{
    Allowance, BATCH_BYTES, Health, LARGEST_PACKET, Limit, Load, Path, SMALLEST_PACKET, SentPacket,
};
use crate::protocol::shared::Shared;
use crate::seal::Keyring;
use crate::time::{Instant, NEVER};
use crate::wire::{Ack, HeadWriter, Header, Kind, Offset, Receipt, pair_id};

/// A tail this short rides in its probe, which saves the recovery a round trip.
pub const LARGEST_PROBE_CHUNK: u64 = 160;

static PADDING: [u8; LARGEST_PACKET as usize] = [0; LARGEST_PACKET as usize];

enum Body {
    Chunk(Range<Offset>),
    Padding(usize),
    Address,
    /// Padding that asks for no answer.
    Scout(usize),
}

const NO_BODY: Body = Body::Chunk(Offset(0)..Offset(0));

/// The packets of a batch so far.
struct Batch {
    port: u8,
    beside: Load,
    features: Features,
    /// How many full packets the next can join.
    run: u8,
}

/// Whether a packet carries an ACK.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Acking {
    Never,
    IfOwed,
    Always,
}

impl<A: Application> Endpoint<A> {
    pub fn can_send_data(&mut self, shared: &Shared<A>, now: Instant) -> bool {
        let has_open_path = |this: &mut Self| {
            this.outbound.has_work()
                && this.schedule(now, |_| 1).is_some_and(|pick| this.allowance(pick, 1, now).packets > 0)
        };
        self.outbound.has_work()
            && match self.way(shared, now) {
                Way::Datagrams => has_open_path(self),
                Way::Connection => self.can_write(),
                Way::Both => self.can_write() || self.without_bulk(has_open_path),
            }
    }

    #[inline]
    pub fn can_rest(&self, now: Instant) -> bool {
        !self.outbound.has_work()
            && self.paths.iter().all(|path| !path.prober.is_due && path.acks.due_at() > now)
            && self
                .connection()
                .is_none_or(|connection| !connection.owes_record(now) && connection.writer.is_empty())
    }

    /// Sends one batch, on one path or on the connection. Returns about how many packets that is.
    #[inline]
    pub fn send_data(&mut self, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) -> usize {
        if !self.outbound.has_work() {
            return 0;
        }
        self.follow_lanes(now);
        self.push_offer(now, shared);
        self.weigh_costs(self.outbound.unposted(), shared);
        match self.way(shared, now) {
            Way::Datagrams => {
                self.note_choice(false, now, shared, links);
                self.send_batch(now, shared, links)
            }
            Way::Connection => self.write_data(Way::Connection, now, shared, links),
            Way::Both => match self.without_bulk(|this| this.send_batch(now, shared, links)) {
                0 => self.write_data(Way::Both, now, shared, links),
                sent => sent,
            },
        }
    }

    /// Hides the bulk data from `work`, since that is the connection's.
    fn without_bulk<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let bulk = self.outbound.bulk.take();
        let outcome = work(self);
        self.outbound.bulk = bulk;
        outcome
    }

    fn send_batch(&mut self, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) -> usize {
        if !self.outbound.has_work() {
            return 0;
        }
        let Some(pick) = self.schedule(now, |rail| links.room(rail)) else { return 0 };
        let (index, port, room) = (pick.path, pick.port, self.room(pick.path, links));
        let path = &mut self.paths[index];
        let (rail, size) = (usize::from(path.local), path.mtu.size());
        path.begin_batch(self.outbound.unposted(), &mut shared.rails[rail].credits, now);
        let may_probe = room > 1 && path.mtu.wants_probe(now);
        let Allowance { packets: most @ 1.., limit } =
            self.allowance(pick, room - usize::from(may_probe), now)
        else {
            return 0;
        };
        if pick.share != usize::MAX {
            self.pass_over_others(pick);
        }
        let path = &self.paths[index];
        let beside = path.load_beside(port);
        let mut batch =
            Batch { port, beside, features: path.trials.in_use(shared.rails[rail].features), run: 0 };
        let (mut sent, mut has_resent) = (0, false);
        let is_long = self.outbound.unposted() >= BATCH_BYTES as u64;
        // The stream goes first, but not for two batches in a row.
        let prefers_bulk = self.is_bulk_next;
        while sent < most && self.outbound.has_work() {
            let has_bulk = self.outbound.has_bulk_work();
            let is_bulk = has_bulk && (prefers_bulk || !self.outbound.stream.has_work());
            self.is_bulk_next = has_bulk && !is_bulk;
            // An ACK would cut a resent chunk in two and end the run, so it waits if new data is to follow.
            let lane = self.outbound.lane(is_bulk);
            let defers_ack = lane.has_lost() && lane.sendable() > 0;
            self.begin_packet(index, if defers_ack { Acking::Never } else { Acking::IfOwed }, now, shared);
            // A stretch is consecutive chunks. Only its first packet may have an ACK.
            let (first, others) =
                (usize::from(size) - shared.head.size(), usize::from(size) - shared.head.bare_size());
            let (stretch, is_resend) = self.outbound.lane(is_bulk).cut(first + (most - sent - 1) * others);
            let len = (stretch.end - stretch.start) as usize;
            let packets = if len <= first { 1 } else { 1 + (len - first).div_ceil(others) };
            (sent, has_resent) = (sent + packets, has_resent || is_resend);
            self.tally.count(packets, is_resend);
            let counters = &mut shared.rails[rail].counters;
            counters.segments_sent += packets as u64;
            counters.segments_resent += if is_resend { packets as u64 } else { 0 };
            counters.bytes_sent += len as u64;

            let path = &mut self.paths[index];
            let charged = packets as u32 * path.cost.of(size);
            path.since_ack_request = path.since_ack_request.min(path.hotel.in_flight()) + charged;
            path.has_backlog = self.outbound.unposted() > 0;
            let is_last = sent == most || !self.outbound.has_work();
            let is_held_up =
                sent == most && (limit == Limit::Window || (limit == Limit::Share && path.has_backlog));
            let is_awaited = !self.outbound.has_work()
                && (has_resent || !self.pending.lent.is_empty() || path.has_backlog);
            let demand =
                u64::from(path.hotel.in_flight() + charged - path.cost.of(size)) + self.outbound.unposted();
            let ack_now = is_last && (is_held_up || is_awaited || path.wants_ack(demand, sent));
            shared.has_backlog |= path.has_backlog;
            let header = Header { ack_now, ..self.header(index, Kind::Segment, stretch.start, shared) };
            self.post_stretch(index, header, stretch.end, &mut batch, now, shared, links);
        }
        self.complete_sends(shared);
        let path = &mut self.paths[index];
        if is_long && sent > 0 {
            links.time(Trial::of_long(rail, sent as u64 * u64::from(size), false));
        }
        // Only a path that fills its packets needs to know how large they may be.
        let fills_packets = sent > 1 || (sent == 1 && self.outbound.has_work());
        if fills_packets && may_probe {
            let size = usize::from(path.mtu.start_probe());
            self.begin_packet(index, Acking::IfOwed, now, shared);
            let padding = Body::Padding(size - shared.head.size());
            self.post_control((index, port), Kind::Padding, padding, now, shared, links);
            shared.rails[rail].counters.probes_sent += 1;
        } else if fills_packets
            && sent < room
            && !shared.is_starved()
            && let Some(port) = path.scout_port(now)
        {
            self.begin_packet(index, Acking::Never, now, shared);
            let scout = Body::Scout(usize::from(size) - shared.head.size());
            self.post_control((index, port), Kind::Padding, scout, now, shared, links);
            shared.rails[rail].counters.probes_sent += 1;
        }
        sent
    }

    /// Sends the probes and ACKs that are due, which need no window. Returns false if a rail was full.
    pub fn send_control(&mut self, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) -> bool {
        if !self.has_begun_search && self.is_waiting() {
            self.begin_search(shared);
        }
        if self.is_sending_close() && !self.has_sent_close {
            self.begin_sending_close(now, shared);
        }
        self.tend_connection(now, shared, links);
        let mut is_done = true;
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            if !path.prober.is_due && path.acks.due_at() > now {
                continue;
            }
            if self.room(index, links) == 0 {
                is_done = false;
                self.paths[index].note_jam(now);
            } else if self.paths[index].prober.is_due {
                self.send_probe(index, now, shared, links);
            } else {
                self.begin_packet(index, Acking::IfOwed, now, shared);
                self.post_control(
                    (index, self.paths[index].reply_port()),
                    Kind::Ack,
                    NO_BODY,
                    now,
                    shared,
                    links,
                );
                shared.rails[usize::from(self.paths[index].local)].counters.acks_sent += 1;
            }
        }
        is_done
    }

    fn send_probe(&mut self, index: usize, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) {
        let tail = self.outbound.stream.acked()..self.outbound.stream.posted();
        let is_close = self.is_sending_close();
        // The peer may be silent because our last ACK was lost, so every probe repeats it.
        self.begin_packet(index, Acking::Always, now, shared);
        let path = &mut self.paths[index];
        if path.hotel.is_full() {
            path.abandon_oldest(|chunk| self.outbound.mark_lost(chunk));
        }
        let port = if is_close { path.reply_port() } else { path.probe_port(now) };
        let counters = &mut shared.rails[usize::from(path.local)].counters;
        counters.probes_sent += 1;
        let (kind, body) = if is_close {
            (Kind::Close, NO_BODY)
        } else if path.health == Health::Unproven {
            (Kind::Hello, Body::Address)
        // A path that passes nothing but bare probes must look as dead as it is.
        } else if path.mtu.is_black_holed() {
            (Kind::Padding, Body::Padding(usize::from(SMALLEST_PACKET) - shared.head.size()))
        // On a clean path silence means a busy peer, and the copy would be wasted.
        } else if path.chosen
            && path.history.is_lossy(now)
            && path.flows.get(port).is_some()
            && (1..=LARGEST_PROBE_CHUNK).contains(&(tail.end - tail.start))
        {
            counters.segments_sent += 1;
            counters.segments_resent += 1;
            counters.bytes_sent += tail.end - tail.start;
            (Kind::Segment, Body::Chunk(tail))
        } else {
            (Kind::Segment, NO_BODY)
        };
        path.prober.note_probe(now);
        self.post_control((index, port), kind, body, now, shared, links);
    }

    /// How many packets the path's rail takes. One that cannot address the peer swallows them.
    fn room(&mut self, index: usize, links: &mut impl Links) -> usize {
        let path = &mut self.paths[index];
        if path.route.is_none() {
            path.route = links.resolve(path.local.into(), &self.address.rails[usize::from(path.remote)].name);
        }
        links.room(path.local.into())
    }

    #[inline(always)]
    fn begin_packet(&mut self, index: usize, acking: Acking, now: Instant, shared: &mut Shared<A>) {
        shared.head.begin(self.is_checksummed(shared));
        let is_owed = || {
            self.paths[index].acks.owes_ack()
                || self.connection().is_some_and(|it| it.receipt_due_at != NEVER)
        };
        if (acking == Acking::Always || (acking == Acking::IfOwed && is_owed()))
            && !self.paths[index].acks.is_empty()
        {
            self.add_ack(index, now, shared);
        }
    }

    /// Its receipt speaks for the connection too.
    #[inline(always)]
    pub(super) fn add_ack(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) {
        let Receipt { received, bulk_received, window } = self.receipt(shared);
        let path = &mut self.paths[index];
        let credits = &mut shared.rails[usize::from(path.local)].credits;
        let (credit, crowd) = (credits.grant(&path.claim, now), credits.crowd());
        let ack = Ack { received, bulk_received, window, credit, crowd, ..Ack::default() };
        path.acks.write_ack(ack, &mut shared.head, now);
        if path.chosen
            && let Some(connection) = self.connection_mut()
        {
            connection.receipt_due_at = NEVER;
        }
    }

    /// Posts a lane from `header.offset` to `end` in full segments, the first of which has been
    /// begun. Only the last may ask for an ACK.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "they are the state of one loop in its only caller")]
    fn post_stretch(
        &mut self,
        index: usize,
        mut header: Header,
        end: Offset,
        batch: &mut Batch,
        now: Instant,
        shared: &mut Shared<A>,
        links: &mut impl Links,
    ) {
        let (peer, path, head) = (self.address.id, &mut self.paths[index], &mut shared.head);
        let lane = self.outbound.lane(header.offset.is_bulk());
        let (Header { ack_now, backlog: has_backlog, .. }, in_flight) = (header, path.hotel.in_flight());
        let (size, checksummed) =
            (usize::from(path.mtu.size()), shared.address.checksum || self.address.checksum);
        loop {
            let full = header.offset + (size - head.size()) as u64;
            let chunk = header.offset..end.min(full);
            header.ack_now = ack_now && chunk.end == end;
            header.backlog = has_backlog || chunk.end < end;
            post(
                path,
                head,
                sealing(&mut shared.keyring, peer),
                header,
                &lane.gather(chunk.clone()),
                batch,
                now,
                links,
            );
            batch.run = if batch.features.gso && chunk.end == full { batch.run + 1 } else { 0 };
            if chunk.end == end {
                return path.note_sent(batch.port, path.hotel.in_flight() - in_flight, now);
            }
            header.offset = chunk.end;
            head.begin(checksummed);
        }
    }

    /// Posts the packet that has been begun. Every one but a bare ACK or a scout asks for an answer.
    fn post_control(
        &mut self,
        (index, port): (usize, u8),
        kind: Kind,
        body: Body,
        now: Instant,
        shared: &mut Shared<A>,
        links: &mut impl Links,
    ) {
        let ack_now = kind != Kind::Ack && !matches!(body, Body::Scout(_));
        let header = Header { ack_now, ..self.header(index, kind, Offset(0), shared) };
        let has_data = matches!(&body, Body::Chunk(chunk) if !chunk.is_empty());
        let (offset, slices) = match body {
            Body::Chunk(chunk) => (chunk.start, self.outbound.stream.gather(chunk)),
            Body::Padding(len) | Body::Scout(len) => (Offset(0), Gather::from_slice(&[&PADDING[..len]])),
            Body::Address => {
                (Offset(self.has_answered().into()), Gather::from_slice(&[&shared.address_bytes]))
            }
        };
        let path = &mut self.paths[index];
        let batch = Batch { port, beside: path.load_beside(port), features: Features::default(), run: 0 };
        let in_flight = path.hotel.in_flight();
        post(
            path,
            &mut shared.head,
            sealing(&mut shared.keyring, self.address.id),
            Header { offset, ..header },
            &slices,
            &batch,
            now,
            links,
        );
        if ack_now {
            path.note_sent(port, if has_data { path.hotel.in_flight() - in_flight } else { 0 }, now);
        }
    }

    /// A header that `post` has yet to number.
    #[inline(always)]
    fn header(&self, index: usize, kind: Kind, offset: Offset, shared: &Shared<A>) -> Header {
        let (rail, id) = (self.paths[index].local, pair_id(shared.address.id, self.address.id));
        Header {
            kind,
            rail,
            ack_now: false,
            backlog: self.outbound.unposted() > 0,
            behind: 0,
            number: 0,
            id,
            offset,
        }
    }
}

/// The keyring, if there is one, with the id of the peer to seal for.
#[inline(always)]
fn sealing(keyring: &mut Option<Box<Keyring>>, peer: u64) -> Option<(&mut Keyring, u64)> {
    keyring.as_deref_mut().map(|keyring| (keyring, peer))
}

/// Numbers a packet, sends it, and checks it into the hotel.
#[inline(always)]
#[expect(clippy::too_many_arguments, reason = "they are parts of the caller's own, borrowed apart")]
fn post(
    path: &mut Path,
    head: &mut HeadWriter,
    sealing: Option<(&mut Keyring, u64)>,
    header: Header,
    body: &[&[u8]],
    batch: &Batch,
    now: Instant,
    links: &mut impl Links,
) {
    let Header { kind, offset, .. } = header;
    let len = body.iter().map(|slice| slice.len()).sum::<usize>() as u16;
    let size = head.size() as u16 + len;
    let head = head.finish(
        &Header { behind: path.hotel.span(), number: path.hotel.next_number().low_bits(), ..header },
        body,
    );
    let is_ect = batch.features.ecn;
    if let Some(route) = path.route {
        let (rail, handling) =
            (path.local.into(), Handling { is_ect, joins_run: batch.run > 0, source_port: batch.port });
        match sealing {
            None => links.post(rail, route, handling, head, body),
            Some((keyring, peer)) => links.post_with(rail, route, handling, size.into(), |staging| {
                keyring.seal_packet(peer, (path.local, path.remote), head, body, staging)
            }),
        }
    }
    if header.ack_now {
        path.since_ack_request = 0;
    }
    let chunk_len = if kind == Kind::Segment { len } else { 0 };
    if chunk_len > 0 || header.ack_now {
        let (place_in_run, beside) = (batch.run + 1, batch.beside);
        let bare = SentPacket::bare(batch.port, now);
        path.hotel.check_in(SentPacket {
            kind,
            offset,
            chunk_len,
            size,
            is_ect,
            place_in_run,
            beside,
            ..bare
        });
    } else if kind != Kind::Ack {
        path.hotel.skip();
    }
}
