//! Waiting for a peer: which paths are probed, when traffic leaves one, and when the peer is warned of or given up
//! (rules P4 to P8).

use super::{Endpoint, Phase};
use crate::protocol::application::{Application, Failure};
use crate::protocol::path::{Health, Path, SLOWEST_PROBES};
use crate::protocol::shared::{Config, Shared};
use crate::protocol::silence::{Alarm, Wait};
use crate::protocol::watch::REPORT_AFTER;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis, seconds};
use crate::wire::Offset;

/// How often to ask whether a shut receive window has opened, in case the news was lost.
const WINDOW_PROBES: Duration = millis(10);
/// How often to ask after a peer whose silence has been warned of and does no harm.
pub const ACCEPTED_PROBES: Duration = seconds(5);
/// A path on which nothing depends is left alone once it has ignored this many probes.
const SPARE_PROBES: u8 = 8;
/// A Close only repeats our last ACK, so it is not worth a long wait.
const CLOSE_ATTEMPTS: u8 = 6;
/// Long, because a peer that computes while its receive window is full does nothing wrong.
const WARN_OF_BLOCK_AFTER: Duration = seconds(120);

impl<A: Application> Endpoint<A> {
    /// We need something from the peer, so its silence counts.
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_drained() || self.is_checking
    }

    /// The peer has what we sent, and no room for more until its application reads.
    pub(super) fn is_blocked(&self) -> bool {
        self.outbound.stream.unposted() > 0 && self.outbound.stream.sendable() == 0
    }

    pub fn is_idle(&self) -> bool {
        let is_done = |path: &Path| !path.acks.owes_ack() && self.probe_at(path, LONG_AGO) == NEVER;
        self.has_ended()
            || self.silence.is_accepted()
            || (!self.is_waiting()
                && self.paths.iter().all(is_done)
                && self.connection().is_none_or(|it| it.receipt_due_at == NEVER && it.writer.is_empty()))
    }

    /// Starts and stops the clocks that run while we wait.
    #[inline]
    pub(super) fn note_waits(&mut self, now: Instant, config: &Config) {
        // Reading ahead is our own idea, so a stopped peer does not owe its answers.
        let is_unowed = || !self.removed && !self.would_lose() && self.outbound.is_bulk_acked();
        let wait = if !self.is_waiting() {
            Wait::Nothing
        } else if config.keeps_silent_peers && (self.is_drained() || is_unowed()) {
            Wait::SignOfLife
        } else {
            Wait::Answer
        };
        self.silence.watch(wait, now);
        self.blocked_since = if self.is_blocked() { self.blocked_since.min(now) } else { NEVER };
    }

    /// A process that cannot end for that reason says so sooner.
    #[inline]
    pub(super) fn block_warning_at(&self) -> Instant {
        let patience =
            if self.phase == Phase::Closing { WARN_OF_BLOCK_AFTER / 6 } else { WARN_OF_BLOCK_AFTER };
        if self.has_warned_of_block { NEVER } else { self.blocked_since + patience }
    }

    pub(super) fn warn_of_block(&mut self, shared: &mut Shared<A>) {
        self.has_warned_of_block = true;
        shared.warnings.push(format!("{} Still waiting.", self.explain_block(shared)));
    }

    #[inline]
    pub(super) fn keep_alive_at(&self, config: &Config) -> Instant {
        let is_watched = !self.is_waiting() && self.phase == Phase::Open && !self.removed;
        match config.keep_alive.filter(|_| is_watched && (self.has_path() || self.has_connected())) {
            // Up to a quarter early, so that peers that fell quiet together are not checked together.
            Some(interval) => self.heard_at + interval - interval / 1024 * (self.address.id & 0xff),
            None => NEVER,
        }
    }

    /// The probes follow, as the budget allows.
    pub(super) fn begin_keep_alive(&mut self, now: Instant) {
        self.is_checking = true;
        self.paths
            .iter_mut()
            .filter(|path| path.hotel.is_empty())
            .for_each(|path| path.prober.timer_start = now);
    }

    fn has_working_path(&self, now: Instant) -> bool {
        self.paths.iter().any(|path| path.chosen && path.outage_since(now).is_none())
    }

    #[inline]
    pub(super) fn probe_at(&self, path: &Path, now: Instant) -> Instant {
        let prober = &path.prober;
        let is_spare = || {
            !self.is_waiting() || (path.fallback && path.health != Health::Up && self.has_working_path(now))
        };
        let wanted_at = if !path.hotel.is_empty() {
            // A few tries complete a search that a short message outran.
            if prober.count >= SPARE_PROBES && !self.has_sent_close && is_spare() {
                NEVER
            } else {
                path.probe_at()
            }
        } else if prober.is_due || !path.chosen || self.has_sent_close || !self.is_waiting() {
            NEVER
        } else if self.is_drained() {
            // A keep-alive, whose silence counts from now.
            prober.timer_start
        } else if self.is_blocked() || (self.outbound.unposted() > 0 && self.paths.len() > 1) {
            // By the peer's receive window, or by a jammed rail that another path could relieve.
            prober.answered_at + WINDOW_PROBES.max(prober.spacing())
        } else {
            // A connection whose chunks keep being acknowledged needs no help.
            prober.answered_at.max(self.connection().map_or(LONG_AGO, |it| it.flight.moved_at))
                + SLOWEST_PROBES
        };
        let least = if self.silence.is_accepted() { prober.timer_start + ACCEPTED_PROBES } else { LONG_AGO };
        wanted_at.max(prober.unaffordable_until).max(least)
    }

    pub(super) fn on_probe_timer(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) {
        let prober = &mut self.paths[index].prober;
        let waited = now - prober.timer_start;
        // Closes are few, and the process waits for them.
        if self.has_sent_close && prober.count >= CLOSE_ATTEMPTS {
            return self.close_by_connection(now, shared);
        } else if !self.has_sent_close
            && let Err(affordable_at) = shared.budget.spend(now)
            && waited < SLOWEST_PROBES
        {
            // For as long again as it has waited, so that the timers of many paths do not crowd round each new token.
            prober.unaffordable_until =
                (now + waited).max(affordable_at).min(prober.timer_start + SLOWEST_PROBES);
            return;
        }
        // A probe that a jammed rail has not taken is as good as lost.
        if prober.is_due {
            prober.note_probe(now);
        }
        prober.is_due = true;
        if !self.has_sent_close && self.is_waiting() {
            self.look_past_outage(index, now, shared);
        }
    }

    /// Moves a silent path's traffic once another path or the connection has answered. Without that proof the peer
    /// may only be paused, and resending everything elsewhere would be a waste.
    fn look_past_outage(&mut self, index: usize, now: Instant, shared: &mut Shared<A>) {
        let Some(since) = self.paths[index].outage_since(now) else { return };
        let is_up = self.paths[index].health == Health::Up;
        if index == 0 {
            self.note_ignored_probe(shared);
        }
        let has_answered = |other: &Path| other.health == Health::Up && other.prober.answered_at > since;
        if is_up && (self.paths.iter().any(has_answered) || self.is_outrun_by_connection(index, since)) {
            let path = &mut self.paths[index];
            path.mark_down(|chunk| self.outbound.mark_lost(chunk));
            shared.rails[usize::from(path.local)].counters.path_failures += 1;
            return self.choose_paths(shared);
        }
        if is_up {
            self.paths.iter_mut().for_each(|other| other.prober.is_due |= other.hotel.is_empty());
        }
        let is_covered = is_up && self.has_working_path(now);
        if !self.has_tried_fallbacks && !is_covered {
            self.try_fallbacks(shared);
        }
    }

    pub(super) fn count_silence(&mut self, now: Instant, shared: &mut Shared<A>) {
        let alarm = self.silence.count(shared.config.peer_timeout, now);
        if let Some(silent) = shared.silent.as_mut().filter(|_| self.silence.length() >= REPORT_AFTER) {
            silent.insert(self.peer());
        }
        match alarm {
            Some(Alarm::GiveUp) => {
                self.heed_host(now);
                if self.silence.has_outlasted(shared.config.peer_timeout) {
                    self.end(Failure::Unreachable, shared);
                }
            }
            Some(Alarm::Warn(wait)) => shared.warnings.push(self.explain_wait(wait, shared)),
            None => {}
        }
    }

    /// Sends a Close on every path that the peer has used, as it may be waiting for an ACK on any.
    pub(super) fn begin_sending_close(&mut self, now: Instant, shared: &mut Shared<A>) {
        self.has_sent_close = true;
        self.connection_mut().into_iter().for_each(|connection| connection.owes_close = true);
        // One without an ACK could arrive first, and make delivered data look lost.
        let has_heard = self.paths.iter().any(|path| !path.acks.is_empty());
        if self.has_connected() && (!self.has_path() || (!has_heard && self.reorder.received() > Offset(0))) {
            return self.close_by_connection(now, shared);
        }
        for path in &mut self.paths {
            path.abandon_all(|_| {});
            path.prober.is_due = if has_heard { !path.acks.is_empty() } else { path.health == Health::Up };
            (path.prober.count, path.prober.unaffordable_until) = (0, LONG_AGO);
        }
        if !self.paths.iter().any(|path| path.prober.is_due) {
            self.end(Failure::Cancelled, shared);
        }
    }
}
