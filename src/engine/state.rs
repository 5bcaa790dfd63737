//! What the engine's lock guards: the protocol, joined to the rails and the clock.

use std::marker::PhantomData;
use std::os::fd::RawFd;

use super::setup::OpenRail;
use super::span::Span;
use crate::fabric::{self, Route};
use crate::protocol::time::{MICROSECOND, MILLISECOND, Nanos};
use crate::protocol::{Arrival, Handling, Host, Outlet, Peer, Transport};
use crate::wire::RailName;

/// Sending stops for a read after this many batches, or after this long.
const BATCHES_BETWEEN_READS: usize = 4;
const TIME_BETWEEN_READS: Nanos = 100 * MICROSECOND;
/// Timers wait for the sockets to be empty, as an ACK may be in there, but for no more polls than this.
const BUSY_POLLS_BEFORE_TIMERS: u32 = 8;
/// A rail that has been quiet this long is read only now and then, to spare the others its system call.
const QUIET_AFTER: Nanos = 100 * MILLISECOND;
const QUIET_RAIL_INTERVAL: Nanos = 50 * MICROSECOND;
/// A packet on a rail that was empty this recently is as good as new, and needs no timestamp.
const FRESH_FOR: Nanos = 10 * MICROSECOND;
/// Many light senders can fill a switch together, so one read in this many always looks for marks.
const READS_BETWEEN_LOOKS: u32 = 8;
/// How often a run of sends to one peer stops to serve all.
const SERVICE_INTERVAL: Nanos = MILLISECOND;
/// How soon to try again when a provider is full.
const RETRY_AFTER: Nanos = 100 * MICROSECOND;

pub fn clock() -> Nanos {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * 1_000_000_000 + time.tv_nsec as Nanos
}

pub struct Application<T>(PhantomData<T>);

impl<T> Host for Application<T> {
    type Memory = Span;
    type Token = T;
}

struct Lane {
    open: OpenRail,
    has_posted: bool,
    active_at: Nanos,
    read_at: Nanos,
    /// When a read last found nothing.
    empty_at: Nanos,
    /// A wrapping count of those that found something.
    reads: u32,
}

struct Lanes(Vec<Lane>);

impl Outlet for Lanes {
    fn resolve(&mut self, rail: usize, remote: &RailName) -> Option<u64> {
        let rail = &mut self.0[rail].open.rail;
        let route = match remote {
            RailName::Socket(socket) => rail.resolve(&fabric::socket_name(*socket)),
            RailName::Opaque(name) => rail.resolve(name),
        };
        route.ok().map(|route| route.0)
    }

    #[inline]
    fn room(&mut self, rail: usize) -> usize {
        self.0[rail].open.rail.room()
    }

    #[inline(always)]
    fn post(&mut self, rail: usize, route: u64, handling: Handling, head: &[u8], body: &[&[u8]]) {
        let lane = &mut self.0[rail];
        lane.has_posted = true;
        lane.open.rail.post_with(Route(route), handling, head, body);
    }

    fn forget(&mut self, rail: usize, route: u64) {
        self.0[rail].open.rail.forget(Route(route));
    }
}

pub struct State<T> {
    pub transport: Transport<Application<T>>,
    lanes: Lanes,
    /// When the rails were last read.
    pub polled_at: Nanos,
    /// When a packet last came or went.
    pub active_at: Nanos,
    busy_polls: u32,
    /// How long we have spent sending since `polled_at`.
    sending_time: Nanos,
    served_at: Nanos,
}

impl<T> State<T> {
    pub fn new(transport: Transport<Application<T>>, rails: Vec<OpenRail>) -> Self {
        let lane = |open| Lane { open, has_posted: false, active_at: 0, read_at: 0, empty_at: 0, reads: 0 };
        let lanes = Lanes(rails.into_iter().map(lane).collect());
        State { transport, lanes, polled_at: 0, active_at: 0, busy_polls: 0, sending_time: 0, served_at: 0 }
    }

    pub fn interfaces(&self) -> impl Iterator<Item = &str> {
        self.lanes.0.iter().map(|lane| lane.open.interface.as_str())
    }

    /// What to sleep on for each rail; `None` where its provider has nothing.
    pub fn wait_fds(&self) -> Vec<Option<RawFd>> {
        self.lanes.0.iter().map(|lane| lane.open.rail.wait_fd()).collect()
    }

    /// Reads a bounded amount from each rail, then runs the timers. Returns the number of reads.
    #[inline]
    pub fn poll(&mut self, all_rails: bool) -> usize {
        let (began, mut count) = (clock(), 0);
        (self.polled_at, self.sending_time) = (began, 0);
        for (rail, lane) in self.lanes.0.iter_mut().enumerate() {
            let is_quiet = began > lane.active_at + QUIET_AFTER;
            if is_quiet && !all_rails && began < lane.read_at + QUIET_RAIL_INTERVAL {
                continue;
            }
            let is_fresh = count == 0 && began < lane.empty_at + FRESH_FOR;
            let needs_marks =
                lane.reads % READS_BETWEEN_LOOKS == 0 || self.transport.needs_marks(rail, began);
            lane.open.rail.read_merged(is_fresh && !needs_marks);
            // The clock is read after the system call, once for all that it brought.
            let mut read_at = None;
            count += lane.open.rail.receive(|read, fabric::Arrival { congested, waited_ns }| {
                let now = *read_at.get_or_insert_with(clock);
                self.transport.receive(
                    read,
                    Arrival { rail, at: now.saturating_sub(waited_ns), congested },
                    now,
                );
            });
            (lane.read_at, lane.reads) = (began, lane.reads.wrapping_add(read_at.is_some().into()));
            match read_at {
                Some(at) => (lane.active_at, self.active_at, self.polled_at) = (at, at, at),
                None => lane.empty_at = began,
            }
        }
        self.busy_polls = if count == 0 { 0 } else { (self.busy_polls + 1) % BUSY_POLLS_BEFORE_TIMERS };
        if self.busy_polls == 0 {
            self.transport.on_timers(self.polled_at);
        }
        if !self.transport.warnings().is_empty() {
            self.transport.warnings().drain(..).for_each(|warning| log::warn!("{warning}"));
        }
        count
    }

    #[inline]
    pub fn is_read_overdue(&self) -> bool {
        self.sending_time >= TIME_BETWEEN_READS
    }

    /// Stands in for a poll amid sends. It serves the other peers only now and then, because that also
    /// flushes the sends that are waiting for company.
    pub fn catch_up(&mut self) {
        self.poll(false);
        if self.polled_at >= self.served_at + SERVICE_INTERVAL {
            self.served_at = self.polled_at;
            self.transmit();
        }
    }

    /// Sends what is due, up to a few batches.
    #[inline]
    pub fn transmit(&mut self) {
        if self.transport.wants_to_transmit() {
            self.send_batches(clock(), |transport, now, lanes| {
                transport.transmit(now, lanes);
                transport.wants_to_transmit()
            });
        }
    }

    /// Sends to `peer` alone, up to a few batches, while at least `least` bytes wait for it.
    pub fn transmit_to(&mut self, peer: Peer, least: u64, now: Nanos) {
        self.send_batches(now, |transport, now, lanes| {
            transport.transmit_to(peer, now, lanes)
                && transport.backlog(peer).is_ok_and(|backlog| backlog.unposted >= least)
        })
    }

    /// `post_batch` returns whether there is more.
    #[inline]
    fn send_batches(
        &mut self,
        mut now: Nanos,
        mut post_batch: impl FnMut(&mut Transport<Application<T>>, Nanos, &mut Lanes) -> bool,
    ) {
        for _ in 0..BATCHES_BETWEEN_READS {
            let has_more = post_batch(&mut self.transport, now, &mut self.lanes);
            self.flush(now);
            let before = std::mem::replace(&mut now, clock());
            self.sending_time += now - before;
            if !has_more || self.is_read_overdue() {
                break;
            }
        }
    }

    #[inline]
    fn flush(&mut self, now: Nanos) {
        for (lane, rail) in self.lanes.0.iter_mut().zip(self.transport.rails()) {
            if std::mem::take(&mut lane.has_posted) {
                lane.open.rail.flush();
                let (errors, latest) = lane.open.rail.take_send_errors();
                rail.counters.send_errors += errors;
                rail.send_error = latest;
                (lane.active_at, self.active_at) = (now, now);
            }
        }
    }

    /// When there will next be work, if no packet comes first.
    pub fn next_deadline(&mut self) -> Nanos {
        let is_full =
            self.lanes.0.iter_mut().any(|lane| lane.open.rail.is_backed_up() || lane.open.rail.room() == 0);
        match (is_full, self.transport.wants_to_transmit()) {
            (true, _) => self.polled_at + RETRY_AFTER,
            (false, true) => 0,
            (false, false) => self.transport.next_deadline(),
        }
    }
}
