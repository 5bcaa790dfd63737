//! What the engine's lock guards: the protocol, joined to the rails.

use super::Platform;
use super::coalescing::Burst;
use super::rails::Rails;
use super::waiting::Waiters;
use crate::link::Link;
use crate::protocol::Transport;
use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

/// Timers wait for the links to be empty, as an ACK may be in there, but for no more polls than this.
const BUSY_POLLS_BEFORE_TIMERS: u32 = 8;
/// How often a run of sends to one peer stops to serve all.
const SERVICE_INTERVAL: Duration = millis(1);
/// How soon to try again when a link is full.
const RETRY_AFTER: Duration = micros(100);

pub struct State<P: Platform> {
    pub transport: Transport<P>,
    pub rails: Rails<P::Link>,
    pub burst: Burst,
    pub waiters: Waiters,
    /// How many polls in a row have read something.
    busy_polls: u32,
    served_at: Instant,
}

impl<P: Platform> State<P> {
    pub fn new(transport: Transport<P>, links: Vec<P::Link>) -> Self {
        State {
            transport,
            rails: Rails::new(links),
            burst: Burst::default(),
            waiters: Waiters::default(),
            busy_polls: 0,
            served_at: LONG_AGO,
        }
    }

    /// Reads a bounded amount from each rail, then runs the timers.
    #[inline]
    pub fn poll(&mut self, all_rails: bool, platform: &P) {
        let has_read = self.rails.receive(all_rails, &mut self.transport, platform);
        self.busy_polls = if has_read { self.busy_polls % BUSY_POLLS_BEFORE_TIMERS + 1 } else { 0 };
        if self.busy_polls.is_multiple_of(BUSY_POLLS_BEFORE_TIMERS) {
            self.transport.on_timers(self.rails.polled_at);
        }
        if !self.transport.warnings().is_empty() {
            self.transport.warnings().drain(..).for_each(|warning| platform.warn(&warning));
        }
    }

    /// Stands in for a poll amid sends. It serves the other peers only now and then, because that also
    /// flushes the sends that are being held.
    pub fn catch_up(&mut self, platform: &P) {
        self.poll(false, platform);
        if self.rails.polled_at >= self.served_at + SERVICE_INTERVAL {
            self.served_at = self.rails.polled_at;
            self.transmit(platform);
        }
    }

    /// Sends what is due, up to a few batches.
    #[inline]
    pub fn transmit(&mut self, platform: &P) {
        if self.transport.wants_to_transmit() {
            let began = platform.now();
            self.rails.send_batches(began, platform, |now, rails| {
                self.transport.transmit(now, rails);
                self.transport.wants_to_transmit()
            });
            self.rails.report_sends(began, self.transport.rails_mut());
        }
    }

    /// Spares a waiter the read that would show it, unless a timer is waiting for that read.
    pub fn assume_links_empty(&mut self) {
        if self.transport.next_deadline() > self.rails.polled_at {
            self.busy_polls = 0;
        }
    }

    /// When there will next be work, if no packet comes first.
    pub fn next_deadline(&mut self) -> Instant {
        if self.busy_polls > 0 {
            LONG_AGO
        } else if self.rails.links().any(|link| link.room() == 0) {
            self.rails.polled_at + RETRY_AFTER
        } else if self.transport.wants_to_transmit() {
            LONG_AGO
        } else {
            self.transport.next_deadline().min(self.rails.sweeps_at)
        }
    }
}
