//! Noticing that one link has stopped while the other works. Silence on both says nothing: the peer may only be busy.

use super::Tcp;
use super::receive::RECEIPT_DELAY;
use crate::protocol::application::Application;
use crate::protocol::endpoint::Endpoint;
use crate::protocol::path::{Path, SLOWEST_PROBES};
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant, NEVER, nanos};

/// One answer that shows no movement may have raced with the data.
const STRIKES_TO_STALL: u8 = 2;
/// Chance does not lose so many probes in a row.
const PROBES_TO_WARN: u8 = 8;
/// An inquiry that has been put off so often is made whatever the budget says.
const UNAFFORDABLE_INQUIRIES: u8 = 8;

impl<A: Application> Endpoint<A> {
    /// The path that is to ask after chunks which the connection is slow to deliver, and when.
    #[inline]
    fn next_inquiry(&self, shared: &Shared<A>) -> Option<(usize, Instant)> {
        let flight = &self.connection()?.flight;
        // A path repeats an unanswered probe by itself.
        if flight.is_empty() || flight.inquiry.is_some_and(|(index, _)| self.paths[index].chosen) {
            return None;
        }
        let paths = self.paths.iter().enumerate().filter(|(_, path)| path.chosen);
        let (index, path) = paths.min_by_key(|(_, path)| path.prober.count)?;
        let first = RECEIPT_DELAY + 2 * (path.rtt.probe_timeout() + shared.turn_time());
        let patience = (first << flight.inquiries.into()).min(SLOWEST_PROBES);
        Some((index, flight.inquired_at + patience.max(path.prober.spacing())))
    }

    #[inline]
    pub(in crate::protocol::endpoint) fn inquiry_at(&self, shared: &Shared<A>) -> Instant {
        self.next_inquiry(shared).map_or(NEVER, |(_, at)| at)
    }

    pub(in crate::protocol::endpoint) fn inquire(&mut self, now: Instant, shared: &mut Shared<A>) {
        let Some((index, _)) = self.next_inquiry(shared) else { return };
        let Some(Tcp { connection: Some(connection), .. }) = self.tcp.as_deref_mut() else { return };
        let (flight, path) = (&mut connection.flight, &mut self.paths[index]);
        (flight.inquiries, flight.inquired_at) = (flight.inquiries.saturating_add(1), now);
        if shared.budget.spend(now).is_ok() || flight.inquiries >= UNAFFORDABLE_INQUIRIES {
            (flight.inquiry, path.prober.is_due) = (Some((index, path.hotel.next_number())), true);
        }
    }

    /// Call after an ACK. One that answers an inquiry would have told of the chunks, had they arrived.
    #[inline]
    pub(in crate::protocol::endpoint) fn judge_flight(&mut self, now: Instant, shared: &mut Shared<A>) {
        let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref_mut() else { return };
        let flight = &mut connection.flight;
        let inquiry =
            flight.inquiry.take_if(|(index, number)| self.paths[*index].history.largest_acked >= *number);
        if inquiry.is_none() || !flight.holds_up(&self.outbound) {
            return;
        }
        (flight.strikes, flight.inquiries, flight.inquired_at) = (flight.strikes + 1, 0, now);
        if flight.strikes >= STRIKES_TO_STALL {
            flight.evict(&mut self.outbound);
            // The ping also shows the kernel what it has lost, without its timeout.
            (connection.is_stalled, connection.owes_ping) = (true, true);
            choice.note_trouble(now);
            shared.budget.note_ack(false, true);
            shared.rails[usize::from(connection.rail)].counters.tcp_stalls += 1;
        }
    }

    /// A Hello or a ping has been answered. Silent paths get one more chance to show that the peer was only busy.
    pub(super) fn note_answer(&mut self, now: Instant) {
        let Some(Tcp { connection: Some(connection), answered_at, .. }) = self.tcp.as_deref_mut() else {
            return;
        };
        (connection.is_stalled, connection.is_pinged, connection.has_answered) = (false, false, true);
        let outage = |path: &Path| path.outage_since(now).filter(|_| path.chosen);
        // Another chance with each answer would put off the verdict for ever.
        if !self.paths.iter().filter_map(outage).any(|since| since < *answered_at) {
            *answered_at = now;
            self.paths.iter_mut().for_each(|path| path.prober.is_due |= outage(path).is_some());
        }
    }

    /// Whether the path, in an outage since `since`, has ignored a probe that left after the connection's answer.
    pub(in crate::protocol::endpoint) fn is_outrun_by_connection(
        &mut self,
        index: usize,
        since: Instant,
    ) -> bool {
        // That answer counts even if the connection has since had to make room for another.
        let Some(Tcp { connection, answered_at, .. }) = self.tcp.as_deref_mut() else { return false };
        connection.iter_mut().for_each(|it| it.owes_ping |= *answered_at <= since && !it.is_pinged);
        (since + nanos(1)..=self.paths[index].prober.timer_start).contains(answered_at)
    }

    /// The likeliest path has ignored another probe.
    pub(in crate::protocol::endpoint) fn note_ignored_probe(&mut self, shared: &mut Shared<A>) {
        let is_evidence = !self.has_path() && self.heard_at >= self.paths[0].prober.timer_start;
        let Some(tcp) = self.tcp.as_mut().filter(|tcp| tcp.dialler.has_connected && is_evidence) else {
            return;
        };
        tcp.ignored_probes = tcp.ignored_probes.saturating_add(1);
        if tcp.ignored_probes == PROBES_TO_WARN {
            self.warn_of_blocked_udp(shared);
        }
    }

    /// A short job ends before `note_ignored_probe` has seen enough.
    pub(in crate::protocol::endpoint) fn note_last_probes(&mut self, shared: &mut Shared<A>) {
        let has_ignored = self.paths.iter().any(|path| path.prober.count >= PROBES_TO_WARN / 2);
        if self.has_connected() && !self.has_path() && has_ignored && self.silence.length() == Duration::ZERO
        {
            self.warn_of_blocked_udp(shared);
        }
    }

    pub(in crate::protocol::endpoint) fn note_working_path(&mut self, shared: &mut Shared<A>) {
        if let Some((tcp, link)) = self.tcp.as_mut().zip(shared.tcp.as_mut()) {
            (tcp.ignored_probes, link.suspects_firewall) = (0, false);
        }
    }
}
