//! The one table of an endpoint's timers: when each is due, and what then happens.
//!
//! No deadline is stored here. Each follows from the state that it concerns, and so cannot go stale.

use super::Endpoint;
use crate::protocol::application::Application;
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant, NEVER, seconds};

/// How long an endpoint keeps its spare capacity after its last traffic.
const SHRINK_AFTER: Duration = seconds(1);

#[derive(Clone, Copy)]
enum Timer {
    /// An idle peer must show that it is there.
    KeepAlive,
    /// The peer's receive window has been shut for long.
    Blocked,
    Silence,
    Shrink,

    /// Each path has these. A sender whose turn it is has fallen silent.
    Turn,
    /// An overtaken packet has had its time.
    Loss,
    Probe,
    Ack,
    Pace,

    /// Only an endpoint that has needed TCP has these.
    Dial,
    /// The connection may be dead, or idle.
    Connection,
    /// Its chunks stand still.
    Inquiry,
    Receipt,
    /// Our Close may have reached the peer's host.
    Close,
}

/// Runs `$visit` for each timer of `$endpoint`, with its path's index. It is a macro so that each use sees a constant.
macro_rules! for_each_timer {
    ($endpoint:ident, |$timer:ident, $path:ident| $visit:expr) => {
        for_each_timer!(@ [KeepAlive Blocked] 0, $timer, $path, $visit);
        for index in 0..$endpoint.paths.len() {
            for_each_timer!(@ [Turn Loss Probe Ack Pace] index, $timer, $path, $visit);
        }
        if $endpoint.tcp.is_some() {
            for_each_timer!(@ [Dial Connection Inquiry Receipt Close] 0, $timer, $path, $visit);
        }
        for_each_timer!(@ [Silence Shrink] 0, $timer, $path, $visit);
    };
    (@ [$($name:ident)*] $index:expr, $timer:ident, $path:ident, $visit:expr) => {$({
        let ($timer, $path) = (Timer::$name, $index);
        $visit
    })*};
}

impl<A: Application> Endpoint<A> {
    #[inline(always)]
    fn due_at(&self, timer: Timer, path: usize, now: Instant, shared: &Shared<A>) -> Instant {
        // What is overdue to be sent waits for room in its link, not for time to pass.
        let unless_overdue = |at: Instant| if at > now { at } else { NEVER };
        match timer {
            Timer::KeepAlive => self.keep_alive_at(&shared.config),
            Timer::Blocked => self.block_warning_at(),
            Timer::Silence => self.silence.count_at(shared.config.peer_timeout),
            Timer::Shrink if self.heard_at <= self.shrunk_at => NEVER,
            Timer::Shrink => self.heard_at + SHRINK_AFTER,
            Timer::Turn => self.paths[path].claim.expires_at(),
            Timer::Loss => self.paths[path].loss_at(),
            Timer::Probe => self.probe_at(&self.paths[path], now),
            Timer::Ack => unless_overdue(self.paths[path].acks.due_at()),
            Timer::Pace if !self.paths[path].chosen || !self.outbound.has_work() => NEVER,
            Timer::Pace => unless_overdue(self.paths[path].paced_until()),
            Timer::Dial => self.dial_at(shared),
            Timer::Connection => self.connection_check_at(shared),
            Timer::Inquiry => self.inquiry_at(shared),
            Timer::Receipt => self.connection().map_or(NEVER, |it| unless_overdue(it.receipt_due_at)),
            Timer::Close => self.close_check_at(now),
        }
    }

    fn fire(&mut self, timer: Timer, path: usize, now: Instant, shared: &mut Shared<A>) {
        match timer {
            Timer::KeepAlive => self.begin_keep_alive(now),
            Timer::Blocked => self.warn_of_block(shared),
            Timer::Shrink => self.shrink(),
            Timer::Turn => self.end_turn(path, shared),
            Timer::Loss => self.on_loss_timer(path, now, shared),
            Timer::Probe => self.on_probe_timer(path, now, shared),
            Timer::Connection => self.check_connection(now, shared),
            Timer::Inquiry => self.inquire(now, shared),
            // After any timer the silence is counted, and the endpoint gets a turn to send. That is all that these need.
            Timer::Silence | Timer::Ack | Timer::Pace | Timer::Dial | Timer::Receipt | Timer::Close => {}
        }
    }

    /// Call after anything that may have moved it.
    pub fn next_deadline(&mut self, now: Instant, shared: &Shared<A>) -> Instant {
        if self.has_ended() {
            return NEVER;
        }
        self.note_waits(now, &shared.config);
        let mut deadline = NEVER;
        for_each_timer!(self, |timer, path| deadline = deadline.min(self.due_at(timer, path, now, shared)));
        deadline
    }

    pub fn on_timers(&mut self, now: Instant, shared: &mut Shared<A>) {
        for_each_timer!(self, |timer, path| if !self.has_ended()
            && self.due_at(timer, path, now, shared) <= now
        {
            self.fire(timer, path, now, shared)
        });
        if !self.has_ended() {
            self.note_waits(now, &shared.config);
            self.count_silence(now, shared);
            self.follow_lanes(now);
        }
    }
}
