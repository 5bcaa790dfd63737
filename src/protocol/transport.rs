//! The transport: finds the endpoint for each packet, and decides which endpoint acts next.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::application::{Application, Arrival, Datagrams, Event, Failure, Links, Peer};
use super::deadlines::Deadlines;
use super::endpoint::{Endpoint, Phase};
use super::pairing;
use super::shared::{Config, RailState, Shared};
use crate::link::Capabilities;
use crate::seal::Keyring;
use crate::time::{Duration, Instant, NEVER, seconds};
use crate::wire::{Address, Header, Kind, Offset, Packet, sender_id};

/// How many endpoints one call serves, so that a poll's work is bounded.
const ENDPOINTS_IN_A_CALL: usize = 32;
/// A peer that is gone is remembered until this many have followed it, and its packets have left the network.
const DEPARTED_REMEMBERED: usize = 1024;
const PACKET_LIFETIME: Duration = seconds(1);

pub(super) enum Stranger {
    Unknown,
    Departed,
    Malformed,
}

/// One process's end of the protocol. The engine loops over [`receive`](Self::receive),
/// [`on_timers`](Self::on_timers), [`events`](Self::events) and [`transmit`](Self::transmit), in that
/// order, so that it reads before it resends.
pub struct Transport<A: Application> {
    pub(super) shared: Shared<A>,
    pub(super) endpoints: Slab<Endpoint<A>>,
    /// `None` marks a peer that is gone, so that its delayed packets are not taken for a new one.
    by_id: FxHashMap<u64, Option<usize>>,
    /// The ids of those, and when each went.
    departed: VecDeque<(u64, Instant)>,
    /// Endpoints that may owe an ACK or a probe, or need a new deadline. They go before any data.
    dirty: VecDeque<usize>,
    /// Endpoints with data, credit and an open window. They take turns, a batch each.
    ready: VecDeque<usize>,
    deadlines: Deadlines,
    is_closing: bool,
    pub(super) worst_departed: super::WorstPeer,
}

impl<A: Application> Transport<A> {
    /// `links` describe the rails of `address`. There is a connector if that uses TCP, and a keyring if it has a fingerprint.
    pub fn new(
        config: Config,
        address: Address,
        links: &[Capabilities],
        connector: Option<A::Connector>,
        keyring: Option<Keyring>,
    ) -> Self {
        assert_eq!(address.links.tcp, connector.is_some());
        assert_eq!(address.fingerprint.is_some(), keyring.is_some());
        assert_eq!(address.rails.len(), links.len());
        Transport {
            shared: Shared::new(config, address, links, connector, keyring),
            endpoints: Slab::new(),
            by_id: FxHashMap::default(),
            departed: VecDeque::new(),
            dirty: VecDeque::new(),
            ready: VecDeque::new(),
            deadlines: Deadlines::default(),
            is_closing: false,
            worst_departed: Default::default(),
        }
    }

    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    pub fn rails(&self) -> &[RailState] {
        &self.shared.rails
    }

    pub fn rails_mut(&mut self) -> &mut [RailState] {
        &mut self.shared.rails
    }

    /// Whether, since the last call, a read has stopped for events that may give a push its place, and they still wait.
    #[inline]
    pub fn take_push_to_claim(&mut self) -> bool {
        std::mem::take(&mut self.shared.has_push_to_claim) && !self.shared.events.is_empty()
    }

    /// Whether a transfer may stall if nobody polls: there has been a backlog since the last call, or there is a region or an offer.
    #[inline]
    pub fn take_unfinished(&mut self) -> bool {
        std::mem::take(&mut self.shared.has_backlog)
            || self.has_offers_to_read()
            || !self.shared.regions.is_empty()
    }

    /// What has happened, oldest first. The engine takes them out.
    pub fn events(&mut self) -> &mut VecDeque<Event<A::Token>> {
        &mut self.shared.events
    }

    /// Things that a user should be told. The engine takes them out.
    pub fn warnings(&mut self) -> &mut Vec<String> {
        &mut self.shared.warnings
    }

    /// Sends nothing. Adding a peer again, or one that has already written to us, gives the same peer.
    pub fn add_peer(&mut self, address: Address) -> Result<Peer, Failure> {
        let index = match self.by_id.get(&address.id) {
            Some(known) => known.ok_or(Failure::PeerClosed)?,
            None if !address.links.overlaps(self.address().links)
                || pairing::candidates(self.address(), &address).is_empty() =>
            {
                return Err(Failure::Unreachable);
            }
            None => self.insert(address),
        };
        self.endpoints[index].removed = false;
        Ok(self.endpoints[index].peer())
    }

    /// What is queued for the peer is still sent. A later fragment from it adds it again.
    pub fn remove_peer(&mut self, peer: Peer) -> Result<(), Failure> {
        let index = self.find(peer)?;
        (self.endpoints[index].removed, self.endpoints[index].is_checking) = (true, false);
        self.mark_dirty(index);
        Ok(())
    }

    fn insert(&mut self, address: Address) -> usize {
        let id = address.id;
        let index = self.endpoints.insert(Endpoint::new(address));
        self.by_id.insert(id, Some(index));
        self.shared.live_endpoints += 1;
        index
    }

    #[inline]
    pub(super) fn index_of(&self, peer: Peer) -> Option<usize> {
        *self.by_id.get(&peer.0)?
    }

    #[inline(always)]
    pub(super) fn find(&self, peer: Peer) -> Result<usize, Failure> {
        match self.index_of(peer) {
            Some(index) if !self.endpoints[index].removed => Ok(index),
            _ => Err(Failure::UnknownPeer),
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, index: usize) {
        if !std::mem::replace(&mut self.endpoints[index].is_dirty, true) {
            self.dirty.push_back(index);
        }
    }

    /// Takes any datagrams at all that arrived together.
    #[inline]
    pub fn receive<'a>(&mut self, datagrams: impl Datagrams<'a>, arrival: Arrival, now: Instant) {
        if self.shared.keyring.is_some() {
            self.receive_sealed(datagrams, arrival, now)
        } else {
            self.receive_plain(datagrams, arrival, now)
        }
    }

    #[inline]
    pub(super) fn receive_plain<'a>(
        &mut self,
        mut datagrams: impl Datagrams<'a>,
        arrival: Arrival,
        now: Instant,
    ) {
        while let Some(datagram) = datagrams.next() {
            let counters = &mut self.shared.rails[arrival.rail].counters;
            match Packet::parse(datagram) {
                Ok(packet) if packet.checksummed || !self.shared.address.checksum => {
                    self.on_packet(&packet, &mut datagrams, arrival, now)
                }
                Ok(_) => counters.dropped_checksum += 1,
                Err(error) => counters.count_unsound(error),
            }
        }
    }

    #[inline]
    fn on_packet<'a>(
        &mut self,
        packet: &Packet<'a>,
        rest: &mut impl Datagrams<'a>,
        arrival: Arrival,
        now: Instant,
    ) {
        let Header { kind, id, offset, .. } = packet.header;
        // One who has had an answer from us before is a peer that we have forgotten, not a new one.
        let index = match self
            .find_or_meet(id, (kind == Kind::Hello && offset == Offset(0)).then_some(packet.body))
        {
            Ok(index) => index,
            Err(stranger) => {
                return self.turn_away(stranger, matches!(kind, Kind::Ack | Kind::Close), arrival.rail);
            }
        };
        self.endpoints[index].on_packet(packet, rest, arrival, now, &mut self.shared);
        self.mark_dirty(index);
        self.fill_turns(arrival.rail, now);
    }

    #[cold]
    pub(super) fn turn_away(&mut self, stranger: Stranger, is_ack_or_close: bool, rail: usize) {
        let counters = &mut self.shared.rails[rail].counters;
        match stranger {
            // The last words of a peer that has left are nothing to alarm a user with.
            Stranger::Departed if is_ack_or_close => {}
            Stranger::Malformed => counters.dropped_malformed += 1,
            _ => counters.dropped_stray += 1,
        }
    }

    /// The endpoint of whoever sent the pair's `id`.
    #[inline]
    pub(super) fn find_sender(&self, id: u64) -> Result<usize, Stranger> {
        self.by_id
            .get(&sender_id(id, self.shared.address.id))
            .ok_or(Stranger::Unknown)?
            .ok_or(Stranger::Departed)
    }

    /// A newcomer gets an endpoint if its `address` agrees with the pair's `id`.
    #[inline]
    pub(super) fn find_or_meet(&mut self, id: u64, address: Option<&[u8]>) -> Result<usize, Stranger> {
        match (self.find_sender(id), address) {
            (Err(Stranger::Unknown), Some(address))
                if !self.is_closing
                    && Address::peek_id(address) == Ok(sender_id(id, self.shared.address.id)) =>
            {
                Ok(self.insert(Address::parse(address).map_err(|_| Stranger::Malformed)?))
            }
            (found, _) => found,
        }
    }

    #[inline(always)]
    fn fill_turns(&mut self, rail: usize, now: Instant) {
        while let Some((peer, remote)) = self.shared.rails[rail].credits.next_in_queue() {
            if let Some(index) = self.index_of(peer) {
                self.endpoints[index].call((rail as u8, remote), now, &mut self.shared);
                self.mark_dirty(index);
            }
        }
    }

    /// Whether an ECN mark on this rail could tell a sender anything: one of them has lately had
    /// more to send than its window took, or much in flight.
    #[inline]
    pub fn needs_marks(&self, rail: usize, now: Instant) -> bool {
        now < self.shared.rails[rail].loaded_until
    }

    #[inline]
    pub fn is_starved(&self) -> bool {
        self.shared.is_starved()
    }

    /// How long this process may have to wait for a core. Ranks that share one share its rate of probes.
    #[inline]
    pub fn set_scheduling_delay(&mut self, delay: Duration) {
        if std::mem::replace(&mut self.shared.scheduling_delay, delay) != delay {
            self.shared.budget.set_interval(delay);
            let is_starved = self.shared.is_starved();
            self.shared.rails.iter_mut().for_each(|rail| rail.credits.set_starved(is_starved));
        }
    }

    /// When [`on_timers`](Self::on_timers) next has work, at the earliest. It is up to date once
    /// [`wants_to_transmit`](Self::wants_to_transmit) is false.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.deadlines.first().map_or(NEVER, |(at, _)| at).min(self.lobby_due_at())
    }

    /// Makes [`next_deadline`](Self::next_deadline) exact if it is past `after`, for a caller that is to sleep.
    pub fn drop_stale_timers(&mut self, after: Instant, now: Instant) {
        while let Some((at, index)) = self.deadlines.first().filter(|&(at, _)| at > after) {
            let endpoint = &mut self.endpoints[index];
            let deadline = endpoint.next_deadline(now, &self.shared);
            if deadline <= at {
                return;
            }
            self.deadlines.set(index, &mut endpoint.armed, deadline);
        }
    }

    #[inline]
    pub fn on_timers(&mut self, now: Instant) {
        for _ in 0..ENDPOINTS_IN_A_CALL {
            let Some((_, index)) = self.deadlines.first().filter(|&(at, _)| at <= now) else { break };
            self.deadlines.set(index, &mut self.endpoints[index].armed, NEVER);
            self.endpoints[index].on_timers(now, &mut self.shared);
            self.mark_dirty(index);
        }
        (0..self.shared.rails.len()).for_each(|rail| self.fill_turns(rail, now));
        if now >= self.lobby_due_at() {
            self.serve_lobby(now);
        }
    }

    /// Nothing is owed to any peer, or awaited from one. Only keep-alives are still to come.
    pub fn is_idle(&self) -> bool {
        !self.wants_to_transmit() && self.endpoints.iter().all(|(_, endpoint)| endpoint.is_idle())
    }

    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        !self.dirty.is_empty() || !self.ready.is_empty()
    }

    /// Nothing is due to leave at `now`, so `transmit` would only set timers, and can wait a little.
    #[inline]
    pub fn can_rest(&self, now: Instant) -> bool {
        self.ready.is_empty() && self.dirty.iter().all(|&index| self.endpoints[index].can_rest(now))
    }

    /// Sends the ACKs and probes that are due, and about one batch of data. Call it again, with a
    /// fresh `now`, while [`wants_to_transmit`](Self::wants_to_transmit) and the links have room.
    pub fn transmit(&mut self, now: Instant, links: &mut impl Links) {
        let mut has_sent_batch = false;
        for _ in 0..self.dirty.len().min(ENDPOINTS_IN_A_CALL) {
            let Some(index) = self.dirty.pop_front() else { break };
            let endpoint = &mut self.endpoints[index];
            endpoint.is_dirty = false;
            // Data that can carry the ACK goes with it, unless that would jump a queue of batches.
            let has_turn = !has_sent_batch && self.ready.len() == usize::from(endpoint.is_ready);
            let is_short = endpoint.outbound.unposted() < 1024 && !endpoint.outbound.has_lost();
            has_sent_batch |= self.serve(index, has_turn || is_short, now, links) > 1;
        }
        if !has_sent_batch && let Some(index) = self.ready.pop_front() {
            self.endpoints[index].is_ready = false;
            self.serve(index, true, now, links);
        }
    }

    /// Lets one endpoint send, and files it for its next turn. Returns the number of data packets.
    pub(super) fn serve(
        &mut self,
        index: usize,
        with_data: bool,
        now: Instant,
        links: &mut impl Links,
    ) -> usize {
        let endpoint = &mut self.endpoints[index];
        let sent = if with_data { endpoint.send_data(now, &mut self.shared, links) } else { 0 };
        let is_done = endpoint.send_control(now, &mut self.shared, links);
        if endpoint.can_send_data(&self.shared, now) && !std::mem::replace(&mut endpoint.is_ready, true) {
            self.ready.push_back(index);
        }
        let deadline = endpoint.next_deadline(now, &self.shared);
        self.deadlines.bring_forward(index, &mut endpoint.armed, deadline);
        if !is_done {
            self.mark_dirty(index);
        } else if endpoint.is_disposable() {
            self.dispose(index, now, links);
        }
        self.make_room(now);
        sent
    }

    #[cold]
    fn dispose(&mut self, index: usize, now: Instant, links: &mut impl Links) {
        let mut endpoint = self.endpoints.remove(index);
        self.deadlines.set(index, &mut endpoint.armed, NEVER);
        self.worst_departed.consider(&endpoint.address.label, endpoint.tally);
        let id = endpoint.address.id;
        if !endpoint.has_ended() {
            self.shared.live_endpoints -= 1;
            self.by_id.remove(&id);
            return;
        }
        for path in &endpoint.paths {
            path.route.into_iter().for_each(|route| links.forget(path.local.into(), route));
        }
        self.by_id.insert(id, None);
        // With a key it is remembered for good, or a replay of all that it ever sent would be delivered again.
        if let Some(keyring) = &mut self.shared.keyring {
            return keyring.forget(id);
        }
        self.departed.push_back((id, now));
        while let Some(&(oldest, at)) = self.departed.front()
            && self.departed.len() > DEPARTED_REMEMBERED
            && now > at + PACKET_LIFETIME
        {
            self.by_id.remove(&oldest);
            self.departed.pop_front();
        }
    }

    /// Refuses new work, sends what is queued, and then sends each peer a Close.
    pub fn begin_close(&mut self) {
        self.is_closing = true;
        for (index, endpoint) in &mut self.endpoints {
            if endpoint.phase == Phase::Open {
                (endpoint.phase, endpoint.is_checking) = (Phase::Closing, false);
                if !std::mem::replace(&mut endpoint.is_dirty, true) {
                    self.dirty.push_back(index);
                }
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closing && self.shared.live_endpoints == 0 && !self.wants_to_transmit()
    }

    /// Cancels whatever closing has left. Returns whether every peer that is still there has
    /// acknowledged everything.
    pub fn finish_close(&mut self) -> bool {
        for (_, endpoint) in &mut self.endpoints {
            let failure = if endpoint.is_drained() { Failure::Cancelled } else { Failure::Unreachable };
            endpoint.end(failure, &mut self.shared);
        }
        !self.shared.abandoned_data
    }

    pub(super) fn is_closing(&self) -> bool {
        self.is_closing
    }
}
