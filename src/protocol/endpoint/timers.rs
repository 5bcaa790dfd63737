//! An endpoint's one deadline, and what happens when it passes: losses, probes, failover, giving up.

use super::{Endpoint, Phase};
use crate::protocol::application::{Application, Failure};
use crate::protocol::path::{Health, Path, SLOWEST_PROBES};
use crate::protocol::shared::{Config, Shared};
use crate::protocol::silence::{Alarm, Wait};
use crate::protocol::watch::REPORT_AFTER;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis, seconds};

/// How often to ask whether a closed window has opened, in case the news was lost.
const WINDOW_PROBES: Duration = millis(10);
/// How often to ask a peer whose silence has been warned of and does no harm.
const ACCEPTED_PROBES: Duration = seconds(5);
/// A fallback that has ignored this many probes is left alone while another path works.
const FALLBACK_PROBES: u8 = 8;
/// A Close only repeats our last ACK, so it is not worth a long wait.
const CLOSE_ATTEMPTS: u8 = 6;
/// Long, because a peer that computes while its window is full does nothing wrong.
const WARN_OF_BLOCK_AFTER: Duration = seconds(120);
/// A process that cannot end for that reason says so sooner.
const WARN_OF_BLOCKED_CLOSE_AFTER: Duration = seconds(20);
const SHRINK_AFTER: Duration = seconds(1);

impl<A: Application> Endpoint<A> {
    /// We need something from the peer, so its silence counts.
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_drained() || self.is_checking
    }

    #[inline]
    fn wait(&self, config: &Config) -> Wait {
        // Reading ahead is our own idea, so a stopped peer does not owe its answers.
        let is_unowed = || !self.removed && !self.would_lose() && self.outbound.is_bulk_acked();
        if !self.is_waiting() {
            Wait::Nothing
        } else if config.keeps_silent_peers && (self.is_drained() || is_unowed()) {
            Wait::SignOfLife
        } else {
            Wait::Answer
        }
    }

    /// The peer has what we sent, and no room for more until its application reads.
    pub(super) fn is_blocked(&self) -> bool {
        self.outbound.stream.unposted() > 0 && self.outbound.stream.sendable() == 0
    }

    fn check_at(&self, config: &Config) -> Instant {
        let is_watched = !self.is_waiting() && self.phase == Phase::Open && !self.removed;
        let Some(interval) = config.keep_alive.filter(|_| is_watched) else { return NEVER };
        // A little early, so that peers that fell quiet together are not checked together.
        match self.paths.iter().find(|path| path.chosen) {
            Some(path) => self.heard_at + interval / 4 * 3 + path.jittered(interval / 4),
            None if self.has_connected() => self.heard_at + interval - self.address.key % (interval / 4),
            None => NEVER,
        }
    }

    fn has_working_path(&self, now: Instant) -> bool {
        self.paths.iter().any(|path| path.chosen && path.outage_since(now).is_none())
    }

    fn probe_at(&self, path: &Path, now: Instant) -> Instant {
        let wanted_at = self.probe_wanted_at(path, now).max(path.unaffordable_until);
        if self.silence.is_accepted() { wanted_at.max(path.timer_start + ACCEPTED_PROBES) } else { wanted_at }
    }

    fn probe_wanted_at(&self, path: &Path, now: Instant) -> Instant {
        if path.probe_due && path.hotel.is_empty() {
            NEVER
        } else if self.has_sent_close {
            path.probe_at()
        } else if !self.is_waiting() {
            // Nothing depends on the answer. A few tries complete a search that a short message outran.
            if path.probes < FALLBACK_PROBES { path.probe_at() } else { NEVER }
        } else if path.chosen && path.hotel.is_empty() && self.is_drained() {
            // A check on an idle peer, whose silence counts from now.
            path.timer_start
        } else if path.chosen && path.hotel.is_empty() {
            // By the peer's window, or by a jammed rail that another path could relieve.
            let is_blocked = self.is_blocked() || (self.outbound.unposted() > 0 && self.paths.len() > 1);
            if is_blocked {
                return path.answered_at + path.spaced(WINDOW_PROBES);
            }
            // A connection whose chunks keep being acknowledged needs no help.
            path.answered_at.max(self.connection().map_or(LONG_AGO, |it| it.flight.moved_at)) + SLOWEST_PROBES
        } else if path.fallback
            && path.health != Health::Up
            && path.probes >= FALLBACK_PROBES
            && self.has_working_path(now)
        {
            NEVER
        } else {
            path.probe_at()
        }
    }

    pub fn is_idle(&self) -> bool {
        let is_done = |path: &Path| !path.acks.owes_ack() && self.probe_at(path, LONG_AGO) == NEVER;
        self.has_ended()
            || self.silence.is_accepted()
            || (!self.is_waiting()
                && self.paths.iter().all(is_done)
                && self.connection().is_none_or(|it| it.receipt_due_at == NEVER && it.writer.is_empty()))
    }

    /// Call after anything that may have moved the deadline.
    pub fn next_deadline(&mut self, now: Instant, config: &Config) -> Instant {
        if self.has_ended() {
            return NEVER;
        }
        let count_at = self.silence.watch(self.wait(config), config.peer_timeout, now);
        self.blocked_since = if self.is_blocked() { self.blocked_since.min(now) } else { NEVER };
        let deadline = |path: &Path| {
            let is_paced = path.chosen && self.outbound.has_work() && path.paced_until() > now;
            let pacing = if is_paced { path.paced_until() } else { NEVER };
            // An overdue ACK waits for room in the link, not for time to pass.
            let ack = if path.acks.due_at() > now { path.acks.due_at() } else { NEVER };
            self.probe_at(path, now).min(path.loss_at()).min(ack).min(pacing).min(path.claim.expires_at())
        };
        let of_paths = self.paths.iter().map(deadline).min().unwrap_or(NEVER);
        if of_paths != NEVER
            || self.connection().is_some_and(|it| !it.is_settled() || it.receipt_due_at != NEVER)
        {
            self.shrink_at = now + SHRINK_AFTER;
        }
        of_paths
            .min(self.shrink_at)
            .min(count_at)
            .min(self.check_at(config))
            .min(self.tcp.as_ref().map_or(NEVER, |tcp| tcp.due_at))
    }

    pub fn on_timer(&mut self, now: Instant, shared: &mut Shared<A>) {
        if now >= self.check_at(&shared.config) {
            // The probes follow below, as the budget allows.
            self.is_checking = true;
            self.paths
                .iter_mut()
                .filter(|path| path.hotel.is_empty())
                .for_each(|path| path.timer_start = now);
        }
        let patience =
            if self.phase == Phase::Closing { WARN_OF_BLOCKED_CLOSE_AFTER } else { WARN_OF_BLOCK_AFTER };
        if (now - self.blocked_since) >= patience && !std::mem::replace(&mut self.has_warned_of_block, true) {
            let warning = format!("{} Still waiting.", self.explain_block(shared));
            shared.warnings.push(warning);
        }
        for index in 0..self.paths.len() {
            let Path { claim, local, .. } = &mut self.paths[index];
            if claim.expires_at() <= now {
                shared.rails[usize::from(*local)].credits.end_turn(claim);
            }
            if self.paths[index].loss_at() <= now {
                let outcome = self.paths[index]
                    .on_loss_timer(now, shared.failed_features, |chunk| self.outbound.mark_lost(chunk));
                self.note_outcome(index, &outcome, shared);
            }
            if self.probe_at(&self.paths[index], now) <= now && self.pay_for_probe(index, now, shared) {
                if self.has_sent_close && self.paths[index].probes >= CLOSE_ATTEMPTS {
                    return self.close_by_connection(now, shared);
                }
                // A probe that a jammed rail has not taken is as good as lost.
                if self.paths[index].probe_due {
                    self.paths[index].note_probe(now);
                }
                self.paths[index].probe_due = true;
                if !self.has_sent_close && self.is_waiting() {
                    self.look_past_outage(index, now, shared);
                }
            }
        }
        if now >= self.shrink_at {
            self.shrink();
        }
        self.count_silence(now, shared);
        self.follow_lanes(now);
    }

    /// If the budget cannot pay, the probe is put off: for as long again as it has waited, so that
    /// the timers of many paths do not crowd round each new token. None waits longer than TCP would.
    fn pay_for_probe(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) -> bool {
        let path = &mut self.paths[index];
        // Closes are few, and the process waits for them.
        let Err(affordable_at) = (if self.has_sent_close { Ok(()) } else { shared.budget.spend(now) }) else {
            return true;
        };
        let waited = now - path.timer_start;
        path.unaffordable_until = (now + waited).max(affordable_at).min(path.timer_start + SLOWEST_PROBES);
        waited >= SLOWEST_PROBES
    }

    /// Moves a silent path's traffic once another path or the connection has answered. Without that proof the peer
    /// may only be paused, and resending everything elsewhere would be a waste.
    fn look_past_outage(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) {
        let Some(since) = self.paths[index].outage_since(now) else { return };
        let is_up = self.paths[index].health == Health::Up;
        if index == 0 {
            self.note_ignored_probe(shared);
        }
        let has_answered = |other: &Path| other.health == Health::Up && other.answered_at > since;
        if is_up && (self.paths.iter().any(has_answered) || self.is_outrun_by_connection(index, since)) {
            let path = &mut self.paths[index];
            path.mark_down(|chunk| self.outbound.mark_lost(chunk));
            shared.rails[usize::from(path.local)].counters.path_failures += 1;
            self.choose_paths(shared);
            return;
        }
        if is_up {
            for other in &mut self.paths {
                other.probe_due |= other.hotel.is_empty();
            }
        }
        let is_covered = is_up && self.has_working_path(now);
        if !self.has_tried_fallbacks && !is_covered {
            self.try_fallbacks(shared);
        }
    }

    fn count_silence(&mut self, now: Instant, shared: &mut Shared<A>) {
        let wait = self.wait(&shared.config);
        if let Some(silent) = shared.silent.as_mut().filter(|_| self.silence.length() >= REPORT_AFTER) {
            silent.insert(self.peer());
        }
        match self.silence.count(wait, shared.config.peer_timeout, now) {
            Some(Alarm::GiveUp) => {
                self.heed_host(now);
                if self.silence.has_outlasted(shared.config.peer_timeout) {
                    self.end(Failure::Unreachable, shared);
                }
            }
            Some(Alarm::Warn) => {
                let warning = self.explain_wait(wait, shared);
                shared.warnings.push(warning);
            }
            None => {}
        }
    }

    /// Sends a Close on every path that the peer has used, as it may be waiting for an ACK on any.
    pub(super) fn begin_sending_close(&mut self, now: Instant, shared: &mut Shared<A>) {
        self.has_sent_close = true;
        self.connection_mut().into_iter().for_each(|connection| connection.owes_close = true);
        // One without an ACK could arrive first, and make delivered data look lost.
        let has_heard = self.paths.iter().any(|path| !path.acks.is_empty());
        if self.has_connected() && (!self.has_path() || (!has_heard && self.reorder.received() > 0)) {
            return self.close_by_connection(now, shared);
        }
        for path in &mut self.paths {
            path.evict(u16::MAX, |_| {});
            path.probe_due = if has_heard { !path.acks.is_empty() } else { path.health == Health::Up };
            (path.probes, path.unaffordable_until) = (0, LONG_AGO);
        }
        if !self.paths.iter().any(|path| path.probe_due) {
            self.end(Failure::Cancelled, shared);
        }
    }
}
