//! Making, accepting, checking and closing an endpoint's connection.
//!
//! It is also how a stopped process is told from a dead one. The kernel of a stopped process still accepts a
//! connection and acknowledges its bytes. That of an exited one refuses it, and a dead host says nothing.

use super::Tcp;
use crate::link::{Call, Connector, Ending, RailName, Socket};
use crate::protocol::application::{Application, Failure, Links};
use crate::protocol::connection::{Caller, Connection, Need, Outcome, SocketOf, Stage, Writer};
use crate::protocol::endpoint::liveness::ACCEPTED_PROBES;
use crate::protocol::endpoint::{Endpoint, Phase};
use crate::protocol::pairing::{self, Pairs};
use crate::protocol::path::Health;
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis, seconds};
use crate::wire::{Greeting, Offset, RecordBody, RecordHeader, RecordKind, pair_id};

/// Datagrams get this long to bring an answer, and longer on a host whose processes wait for cores.
const HEAD_START: Duration = millis(40);
/// How often the kernel is asked whether the peer's host answers, while we wait for the peer.
const CHECK_INTERVAL: Duration = millis(250);
/// A new connection is then quicker than the kernel's next resend, and may take another rail.
const TIMEOUTS_TO_DROP: u8 = 3;
/// A connection that has lasted so long has proved itself.
const PROOF_TIME: Duration = seconds(1);
/// A connection gets this long to carry something, before it must make room for another.
const SHORTEST_TURN: Duration = millis(20);
const IDLE_TIME: Duration = seconds(5);
/// A Close only repeats our last ACK, so it is not worth a long wait.
const CLOSE_TIME: Duration = seconds(1);
const CLOSE_CHECKS: Duration = millis(2);
/// A refusal is believed as a sign of an exit only where a connection has passed, so one is tried this often.
const CALIBRATIONS: u32 = 3;
/// After so many failures in a row a user is told. Openings get lost by chance, and refusals do not.
const REFUSALS_TO_WARN: u32 = 2;
const FAILURES_TO_WARN: u32 = 4;

fn within_timeout<A: Application>(time: Duration, shared: &Shared<A>) -> Duration {
    time.min(shared.config.peer_timeout.unwrap_or(Duration::MAX) / 4)
}

impl<A: Application> Endpoint<A> {
    #[inline]
    fn need(&self, shared: &Shared<A>) -> Option<Need> {
        let link = shared.tcp.as_ref().filter(|_| self.address.links.tcp && !self.has_ended())?;
        let is_silent = || {
            let length = self.silence.length();
            length > Duration::ZERO
                && length >= within_timeout(HEAD_START + 2 * shared.scheduling_delay, shared)
        };
        let is_only_way = || {
            !self.has_path() && (!self.shares_udp(shared) || self.has_connected() || link.suspects_firewall)
        };
        if self.is_closing_by_connection() || (self.is_waiting() && (is_silent() || is_only_way())) {
            return Some(Need::Needed);
        }
        let is_uncalibrated = || {
            let is_tried = |tcp: &Tcp<A>| tcp.dialler.has_reached || tcp.dialler.failures >= CALIBRATIONS;
            !self.removed && self.has_answered() && !self.tcp.as_deref().is_some_and(is_tried)
        };
        let is_wanted = self.has_demand(shared) || (shared.config.detects_exits && is_uncalibrated());
        (is_wanted && self.phase == Phase::Open).then_some(Need::Spare)
    }

    /// Makes a connection if one is needed, and sends what it owes but data.
    #[inline]
    pub(in crate::protocol::endpoint) fn tend_connection(
        &mut self,
        now: Instant,
        shared: &mut Shared<A>,
        links: &mut impl Links,
    ) {
        let need = self.need(shared);
        if need.is_some() || self.tcp.is_some() {
            self.tend(need, now, shared, links);
        }
    }

    #[inline(never)]
    fn tend(&mut self, need: Option<Need>, now: Instant, shared: &mut Shared<A>, links: &mut impl Links) {
        let tcp = self.tcp.get_or_insert_default();
        if let Some(need) = need.filter(|&need| tcp.connection.is_none() && now >= tcp.dialler.retry_at(need))
        {
            self.dial(need, now, shared);
        }
        let is_checking_by_tcp = self.is_checking && !self.has_path();
        if let Some(Tcp { connection: Some(connection), dialler, .. }) = self.tcp.as_deref_mut()
            && connection.stage == Stage::Open
        {
            connection.owes_ping |= is_checking_by_tcp && !connection.is_pinged;
            if connection.is_settled() && need != Some(Need::Needed) && now >= connection.made_at + PROOF_TIME
            {
                dialler.failures = 0;
            }
        }
        self.write_control(now, shared, links);
        if self.is_closing_by_connection() {
            self.check_close(now, shared);
        }
    }

    #[inline]
    pub(in crate::protocol::endpoint) fn dial_at(&self, shared: &Shared<A>) -> Instant {
        let tcp = self.tcp.as_ref().filter(|tcp| tcp.connection.is_none());
        tcp.and_then(|tcp| Some(tcp.dialler.retry_at(self.need(shared)?))).unwrap_or(NEVER)
    }

    /// The pairs of rails to connect by, best first. They are tried in turn.
    fn ways(&self, shared: &Shared<A>) -> Pairs {
        let (ours, theirs) = (&shared.address, &self.address);
        let mut proven: Vec<_> = self.paths.iter().filter(|path| path.health != Health::Unproven).collect();
        proven.sort_by_key(|path| !path.chosen);
        if !proven.is_empty() {
            proven.iter().map(|path| (path.local, path.remote)).collect()
        } else if self.tcp.as_ref().is_some_and(|tcp| tcp.dialler.tries_all) {
            pairing::candidates(ours, theirs)
        } else {
            pairing::disjoint(ours, theirs, pairing::likely(ours, theirs).into_iter())
        }
    }

    #[cold]
    fn dial(&mut self, need: Need, now: Instant, shared: &mut Shared<A>) {
        self.warn_if_unconnectable(shared);
        let (ways, was_answered, is_closing) = (self.ways(shared), self.has_answered(), self.has_sent_close);
        let Some((tcp, link)) = self.tcp.as_mut().zip(shared.tcp.as_mut()) else { return };
        if tcp.dialler.last_outcome.take_if(|outcome| *outcome == Outcome::Unwanted).is_some() {
            self.silence.discount(now - tcp.dialler.failed_at);
        }
        let way = ways.get(tcp.dialler.failures as usize % ways.len().max(1));
        let to = |&(rail, remote): &(u8, u8)| match self.address.rails[usize::from(remote)].name {
            RailName::Socket(to) => Some((rail, to)),
            RailName::Opaque(_) => None,
        };
        let Some((rail, to)) = way.and_then(to).filter(|_| link.admits(need, now)) else {
            return self.note_failure(Outcome::Unwanted, now, shared);
        };
        let call = Call { rail: rail.into(), to, owner: self.address.id, is_narrow: tcp.dialler.is_narrow() };
        let socket = match link.connector.connect(call) {
            Ok(socket) => socket,
            // Another connection is about to close for this one. After a pause, it might have taken the descriptor back.
            Err(Ending::Failed(_)) if link.needs_room => return,
            // That wait is ours, and must not count as the peer's silence.
            Err(Ending::Failed(_)) if link.holds_the_last_descriptors() => {
                return self.note_failure(Outcome::Unwanted, now, shared);
            }
            Err(ending) => return self.note_failure(Outcome::Ended(ending), now, shared),
        };
        tcp.dialler.generation += 1;
        let generation = tcp.dialler.generation;
        let keys = shared.keyring.as_mut().map(|keyring| keyring.call(self.address.id));
        self.install(Connection::new(socket, keys, rail, generation, Stage::Connecting, now), shared);
        let id = pair_id(shared.address.id, self.address.id);
        let greeting =
            Greeting { id, was_answered, is_needed: need == Need::Needed, address: &shared.address_bytes };
        self.push_record(RecordKind::Hello, generation, &greeting.to_bytes(), shared);
        self.connection_mut().into_iter().for_each(|connection| connection.owes_close = is_closing);
    }

    fn install(&mut self, connection: Connection<SocketOf<A>>, shared: &mut Shared<A>) {
        self.drop_connection(shared);
        let yields_at = connection.made_at + SHORTEST_TURN + 4 * shared.scheduling_delay;
        shared.tcp.iter_mut().for_each(|link| link.peers.push((self.peer(), yields_at)));
        let tcp = self.tcp.get_or_insert_default();
        tcp.choice.note_new_connection();
        tcp.connection = Some(Box::new(connection));
    }

    /// Takes a connection whose Hello has shown it to be this peer's, unless we have a better one or no room.
    pub fn accept(
        &mut self,
        mut caller: Caller<SocketOf<A>>,
        generation: u64,
        need: Need,
        now: Instant,
        shared: &mut Shared<A>,
    ) {
        let (id, is_own) =
            (pair_id(shared.address.id, self.address.id), self.address.id == shared.address.id);
        self.silence.excuse(now);
        // When both ends connect at once, each must keep the same one.
        let is_welcome = match self.connection() {
            Some(ours) if is_own => ours.generation == generation && ours.stage != Stage::Open,
            Some(ours) => {
                ours.stage == Stage::Connecting
                    || (generation, shared.address.id) > (ours.generation, self.address.id)
            }
            None => !is_own && shared.tcp.as_mut().is_some_and(|link| link.admits(need, now)),
        };
        if !is_welcome {
            let (mut writer, checksummed) =
                (Writer::new(caller.keys.map(|(sealer, _)| sealer)), self.is_checksummed(shared));
            let header = RecordHeader { kind: RecordKind::Decline, ..RecordHeader::default() };
            writer.push(&header, None, RecordBody::Whole { parts: &[], checksummed });
            // If this is lost, the peer only tries again later.
            let _ = writer.flush(&mut caller.socket, &mut self.outbound, shared.keyring.as_deref_mut());
            return;
        }
        caller.socket.set_owner(self.address.id);
        if let Some(ours) = self.connection_mut().filter(|_| is_own) {
            ours.other_end = Some(caller.socket);
            ours.opener = caller.keys.map(|(_, opener)| opener.into());
            ours.owes_ping = true;
        } else {
            self.install(
                Connection::new(caller.socket, caller.keys, caller.rail as u8, generation, Stage::Open, now),
                shared,
            );
            self.connection_mut().into_iter().for_each(|it| it.owes_ping = it.opener.is_some());
            self.push_record(RecordKind::Welcome, 0, &id.to_le_bytes(), shared);
        }
        let is_closing = self.has_sent_close;
        if let Some(Tcp { connection: Some(connection), dialler, .. }) = self.tcp.as_deref_mut() {
            (connection.owes_close, dialler.generation) = (is_closing, generation.max(dialler.generation));
        }
        self.heard_at = now;
        self.note_open(is_own, shared);
    }

    pub(super) fn note_open(&mut self, is_ours: bool, shared: &mut Shared<A>) {
        let has_no_path = self.has_begun_search && !self.has_path() && self.shares_udp(shared);
        let Some(Tcp { connection: Some(connection), dialler, .. }) = self.tcp.as_deref_mut() else { return };
        connection.stage = Stage::Open;
        dialler.note_open(is_ours);
        shared.rails[usize::from(connection.rail)].counters.tcp_connections += 1;
        shared.tcp.iter_mut().for_each(|link| link.suspects_firewall |= has_no_path);
    }

    #[inline]
    fn has_idle_connection(&self, shared: &Shared<A>) -> bool {
        self.connection().is_some_and(|it| it.stage == Stage::Open && it.is_settled())
            && self.need(shared) != Some(Need::Needed)
    }

    #[inline]
    pub(in crate::protocol::endpoint) fn connection_check_at(&self, shared: &Shared<A>) -> Instant {
        let Some(Tcp { connection: Some(connection), dialler, .. }) = self.tcp.as_deref() else {
            return NEVER;
        };
        if connection.stage == Stage::Connecting {
            connection.made_at + dialler.connect_time()
        } else if self.has_idle_connection(shared) {
            // Where it is the only way, it would soon be made again.
            if self.has_path() || self.removed { connection.used_at + IDLE_TIME } else { NEVER }
        } else if self.silence.is_accepted() {
            connection.checked_at + ACCEPTED_PROBES
        } else {
            connection.checked_at + within_timeout(CHECK_INTERVAL, shared)
        }
    }

    /// Drops a connection that is unanswered, idle or dead.
    pub(in crate::protocol::endpoint) fn check_connection(&mut self, now: Instant, shared: &mut Shared<A>) {
        if self.has_idle_connection(shared) {
            self.demand = 0;
            self.drop_connection(shared);
            return;
        }
        let is_needed = self.need(shared) == Some(Need::Needed);
        let bulk_received = self.gets.as_ref().map_or(0, |gets| gets.fetches.received() - Offset::BULK_START);
        let Some(Tcp { connection: Some(connection), dialler, .. }) = self.tcp.as_deref_mut() else {
            return;
        };
        // Anyone may have kept a sealed Hello for later. Only a pong shows that the peer itself has called.
        let is_unproven =
            connection.opener.is_some() && connection.stage == Stage::Open && !connection.has_answered;
        if is_unproven && is_needed && now >= connection.made_at + PROOF_TIME {
            return self.lose_connection(Outcome::Unanswered, now, shared);
        }
        if connection.stage == Stage::Connecting {
            // We may have been too busy to hear that it was accepted.
            connection.writer.is_blocked = false;
            self.flush(now, shared, || {});
            if self.connection().is_some_and(|connection| connection.stage == Stage::Connecting) {
                self.lose_connection(Outcome::Unanswered, now, shared);
            }
            return;
        }
        let status = connection.socket.status();
        if status.timeouts >= TIMEOUTS_TO_DROP {
            let moved = self.outbound.total_acked() + self.reorder.received().0 + bulk_received;
            if connection.stage == Stage::Open && dialler.note_jam(moved) && !self.has_path() {
                self.warn_of_narrow_tcp(shared);
            }
            return self.lose_connection(Outcome::Unanswered, now, shared);
        }
        self.silence.excuse(now - status.unanswered_for);
        // This gives the peer's kernel something to acknowledge.
        connection.owes_ping |= is_needed;
        connection.checked_at = now;
    }

    /// Silence does not count up to the time when the peer's host last answered on the connection.
    pub(in crate::protocol::endpoint) fn heed_host(&mut self, now: Instant) {
        if let Some(connection) = self.connection().filter(|it| it.stage != Stage::Connecting) {
            self.silence.excuse(now - connection.socket.status().unanswered_for);
        }
    }

    /// Closes the connection for another's sake. A Close or a receipt that went with it might never be repeated.
    pub(in crate::protocol) fn give_way(&mut self, now: Instant, shared: &mut Shared<A>) {
        self.read_connection(now, shared);
        if self.connection().is_some_and(|it| it.receipt_due_at != NEVER) {
            self.write_last_record(RecordKind::Chunk, shared);
        }
        self.lose_connection(Outcome::Unwanted, now, shared);
    }

    /// For a connection that is about to be dropped. If this fails, the peer asks again on its next.
    pub(super) fn write_last_record(&mut self, kind: RecordKind, shared: &mut Shared<A>) {
        if self.open_connection().is_some_and(|it| it.writer.is_empty()) {
            self.push_record(kind, 0, &[], shared);
            if let Some(Tcp { connection: Some(connection), .. }) = self.tcp.as_deref_mut() {
                let _ = connection.writer.flush(
                    &mut connection.socket,
                    &mut self.outbound,
                    shared.keyring.as_deref_mut(),
                );
            }
        }
    }

    /// What it had in flight is sent again.
    pub(in crate::protocol) fn drop_connection(&mut self, shared: &mut Shared<A>) -> Option<Stage> {
        let mut connection = self.tcp.as_mut()?.connection.take()?;
        connection.flight.evict(&mut self.outbound);
        shared.tcp.as_mut()?.peers.retain(|&(peer, _)| peer != self.peer());
        Some(connection.stage)
    }

    #[cold]
    pub(in crate::protocol) fn lose_connection(
        &mut self,
        outcome: Outcome,
        now: Instant,
        shared: &mut Shared<A>,
    ) {
        // Where descriptors are short, no connection may last until its first check.
        let is_open = self.open_connection().is_some();
        if outcome == Outcome::Unwanted || (is_open && outcome == Outcome::Ended(Ending::Closed)) {
            self.heed_host(now);
        }
        let has_written_close =
            self.has_sent_close && self.connection().is_some_and(|it| !it.owes_close && it.writer.is_empty());
        let outcome = match (self.drop_connection(shared), outcome) {
            (None, _) => return,
            (Some(Stage::Open), Outcome::Ended(Ending::Closed)) => {
                // The peer may have found it idle.
                self.demand = 0;
                Outcome::Closed
            }
            (_, Outcome::Ended(Ending::Closed)) => Outcome::Disowned,
            (_, other) => other,
        };
        self.note_failure(outcome, now, shared);
        // A peer that has read that Close may exit before it answers the one in a datagram. A new connection tells.
        if has_written_close && outcome == Outcome::Closed && !self.has_ended() {
            self.close_by_connection(now, shared);
        }
    }

    fn note_failure(&mut self, outcome: Outcome, now: Instant, shared: &mut Shared<A>) {
        let ways = self.ways(shared).len();
        let dialler = &mut self.tcp.get_or_insert_default().dialler;
        dialler.note_failure(outcome, self.heard_at, now);
        let has_exited =
            dialler.shows_exit(ways) && shared.config.detects_exits && self.silence.length() > Duration::ZERO;
        let has_ended =
            matches!(outcome, Outcome::Closed | Outcome::Disowned | Outcome::Ended(Ending::Refused));
        if has_ended && self.is_closing_by_connection() && shared.keyring.is_none() {
            self.end(Failure::Cancelled, shared);
        } else if has_exited {
            self.end(Failure::Unreachable, shared);
        }
    }

    pub(in crate::protocol::endpoint) fn has_exited(&self, shared: &Shared<A>) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.dialler.shows_exit(self.ways(shared).len()))
    }

    fn warn_if_unconnectable(&self, shared: &mut Shared<A>) {
        let Some(Tcp { dialler, .. }) = self.tcp.as_deref() else { return };
        let enough = match dialler.last_outcome {
            Some(Outcome::Ended(Ending::Refused)) => REFUSALS_TO_WARN,
            Some(Outcome::Ended(_) | Outcome::Unanswered) => FAILURES_TO_WARN,
            _ => return,
        };
        if dialler.failures >= enough
            && self.has_demand(shared)
            && self.heard_at > dialler.failed_at
            && self.has_path()
        {
            self.warn_of_blocked_tcp(shared);
        }
    }

    #[inline]
    pub(in crate::protocol::endpoint) fn is_closing_by_connection(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.closes_at != NEVER)
    }

    /// Datagrams have not delivered our Close. The peer may be short of its last ACK, and would then fail.
    pub(in crate::protocol::endpoint) fn close_by_connection(
        &mut self,
        now: Instant,
        shared: &mut Shared<A>,
    ) {
        let may_be_waiting = self.reorder.received() > Offset(0) || self.has_connected();
        if !may_be_waiting || shared.tcp.is_none() || !self.address.links.tcp {
            return self.end(Failure::Cancelled, shared);
        }
        for path in &mut self.paths {
            path.abandon_all(|_| {});
            path.prober.is_due = false;
        }
        let tcp = self.tcp.get_or_insert_default();
        (tcp.closes_at, tcp.dialler.failed_at) = (now + CLOSE_TIME, LONG_AGO);
    }

    /// Ends the endpoint once the peer's host has our Close. A sealed one may not open there, and so awaits its answer.
    fn check_close(&mut self, now: Instant, shared: &mut Shared<A>) {
        let has_arrived = |it: &Connection<SocketOf<A>>| {
            it.opener.is_none()
                && !it.owes_close
                && it.writer.is_empty()
                && it.socket.status().undelivered == 0
        };
        if self.tcp.as_ref().is_some_and(|tcp| now >= tcp.closes_at)
            || self.connection().is_some_and(has_arrived)
        {
            self.end(Failure::Cancelled, shared);
        }
    }

    /// The kernel does not say when it has, so it is asked.
    #[inline]
    pub(in crate::protocol::endpoint) fn close_check_at(&self, now: Instant) -> Instant {
        if self.is_closing_by_connection() { now + CLOSE_CHECKS } else { NEVER }
    }
}
