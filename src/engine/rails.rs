//! The rails' links, and when each was last busy.

use super::connections::Connections;
use super::{Clock, reads};
use crate::link::{Handling, Link, Metadata, RailName, Route};
use crate::protocol::{Application, Arrival, Links, RailState, Transport, Trial};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis, seconds};

/// Sending stops for a read after this many batches, or after this long.
const BATCHES_BETWEEN_READS: usize = 4;
const TIME_BETWEEN_READS: Duration = micros(100);
/// A rail that has been quiet this long is read only now and then, to spare the others its system call.
const QUIET_AFTER: Duration = millis(100);
const QUIET_RAIL_INTERVAL: Duration = micros(50);
/// A packet on a rail that was empty this recently is as good as new, and needs no timestamp.
const FRESH_FOR: Duration = micros(10);
/// Many light senders can fill a switch together, so one read in this many always looks for ECN marks.
const READS_BETWEEN_LOOKS: u32 = 8;

/// A link's further sockets are closed after one to two of these without use.
const SWEEP_INTERVAL: Duration = seconds(1);
/// Fewer packets open none, unless they ask for another port. So keep-alives bring on no sweeps.
const POSTS_TO_SWEEP: u32 = 64;

struct Rail<L> {
    link: L,
    has_posted: bool,
    active_at: Instant,
    read_at: Instant,
    /// When a read last found nothing.
    empty_at: Instant,
    /// A wrapping count of those that found something.
    reads: u32,
}

pub struct Rails<L> {
    rails: Vec<Rail<L>>,
    connections: Connections,
    has_written: bool,
    /// The batch being sent is to be timed, and the last that was.
    trial: Option<Trial>,
    timed: Option<(Trial, Duration)>,
    posts_since_sweep: u32,
    pub sweeps_at: Instant,
    /// When they were last read.
    pub polled_at: Instant,
    /// When a packet last came or went.
    pub active_at: Instant,
    /// How long we have spent sending since `polled_at`.
    sending_time: Duration,
}

impl<L: Link> Rails<L> {
    pub fn new(links: Vec<L>) -> Self {
        let rail = |link| Rail {
            link,
            has_posted: false,
            active_at: LONG_AGO,
            read_at: LONG_AGO,
            empty_at: LONG_AGO,
            reads: 0,
        };
        Rails {
            rails: links.into_iter().map(rail).collect(),
            connections: Connections::default(),
            has_written: false,
            trial: None,
            timed: None,
            posts_since_sweep: 0,
            sweeps_at: NEVER,
            polled_at: LONG_AGO,
            active_at: LONG_AGO,
            sending_time: Duration::ZERO,
        }
    }

    pub fn links(&mut self) -> impl Iterator<Item = &mut L> {
        self.rails.iter_mut().map(|rail| &mut rail.link)
    }

    /// Reads a bounded amount from each rail and connection into `transport`. Returns whether anything came.
    #[inline]
    pub fn receive<A: Application>(
        &mut self,
        all_rails: bool,
        transport: &mut Transport<A>,
        clock: &impl Clock,
    ) -> bool {
        let (began, mut has_read) = (clock.now(), false);
        (self.polled_at, self.sending_time) = (began, Duration::ZERO);
        if began >= self.sweeps_at {
            self.sweep(began);
        }
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let is_quiet = began > rail.active_at + QUIET_AFTER;
            if is_quiet && !all_rails && began < rail.read_at + QUIET_RAIL_INTERVAL {
                continue;
            }
            let is_fresh = !has_read && began < rail.empty_at + FRESH_FOR;
            let needs_marks = rail.reads % READS_BETWEEN_LOOKS == 0 || transport.needs_marks(index, began);
            // The clock is read after the system call, once for all that it brought.
            let mut read_at = None;
            rail.link.receive(needs_marks || !is_fresh, |read, Metadata { congested, waited }| {
                let now = *read_at.get_or_insert_with(|| clock.now());
                let arrival = Arrival { rail: index, at: now - waited, congested };
                transport.receive(reads::datagrams(read), arrival, now);
            });
            (rail.read_at, rail.reads) = (began, rail.reads.wrapping_add(read_at.is_some().into()));
            match read_at {
                Some(at) => (rail.active_at, self.active_at, self.polled_at, has_read) = (at, at, at, true),
                None => rail.empty_at = began,
            }
        }
        if self.connections.receive(all_rails, has_read, transport, self.polled_at) {
            let now = clock.now();
            (self.active_at, self.polled_at, has_read) = (now, now, true);
        }
        has_read
    }

    #[inline(always)]
    fn link_to_post_on(&mut self, rail: usize, handling: Handling) -> &mut L {
        let rail = &mut self.rails[rail];
        rail.has_posted = true;
        if self.sweeps_at == NEVER {
            self.posts_since_sweep += 1;
            if self.posts_since_sweep >= POSTS_TO_SWEEP || handling.source_port > 0 {
                self.sweeps_at = self.polled_at + SWEEP_INTERVAL;
            }
        }
        &mut rail.link
    }

    #[cold]
    fn sweep(&mut self, now: Instant) {
        let has_more = self.links().map(Link::close_idle_sockets).filter(|&has_more| has_more).count() > 0;
        (self.posts_since_sweep, self.sweeps_at) = (0, if has_more { now + SWEEP_INTERVAL } else { NEVER });
    }

    /// Nothing had come by `at`.
    pub fn note_empty(&mut self, at: Instant) {
        self.rails.iter_mut().for_each(|rail| rail.empty_at = at);
    }

    #[inline]
    pub fn is_read_overdue(&self) -> bool {
        self.sending_time >= TIME_BETWEEN_READS
    }

    /// Sends up to a few batches. `post_batch` returns whether there is more.
    #[inline]
    pub fn send_batches(
        &mut self,
        mut now: Instant,
        clock: &impl Clock,
        mut post_batch: impl FnMut(Instant, &mut Self) -> bool,
    ) {
        for _ in 0..BATCHES_BETWEEN_READS {
            let has_more = post_batch(now, self);
            for rail in self.rails.iter_mut().filter(|rail| rail.has_posted) {
                rail.link.flush();
                (rail.has_posted, rail.active_at, self.active_at) = (false, now, now);
            }
            if std::mem::take(&mut self.has_written) {
                (self.connections.active_at, self.active_at) = (now, now);
            }
            let before = std::mem::replace(&mut now, clock.now());
            self.sending_time += now - before;
            if let Some(trial) = self.trial.take() {
                self.timed = Some((trial, now - before));
            }
            if !has_more || self.is_read_overdue() {
                break;
            }
        }
    }

    /// Tells the protocol how the sends since `since` have fared.
    #[inline]
    pub fn report_sends(&mut self, since: Instant, states: &mut [RailState]) {
        if let Some((trial, time)) = self.timed.take() {
            states[trial.rail].send_costs.note_time(trial, time);
        }
        for (rail, state) in self.rails.iter_mut().zip(states).filter(|(rail, _)| rail.active_at >= since) {
            let errors = rail.link.take_send_errors();
            state.counters.send_errors += errors.count;
            state.send_error = errors.latest;
        }
    }
}

impl<L: Link> Links for Rails<L> {
    fn resolve(&mut self, rail: usize, remote: &RailName) -> Option<Route> {
        self.rails[rail].link.resolve(remote)
    }

    #[inline]
    fn room(&mut self, rail: usize) -> usize {
        self.rails[rail].link.room()
    }

    #[inline(always)]
    fn post_with(
        &mut self,
        rail: usize,
        route: Route,
        handling: Handling,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.link_to_post_on(rail, handling).post_with(route, handling, len, fill);
    }

    #[inline(always)]
    fn post(&mut self, rail: usize, route: Route, handling: Handling, head: &[u8], body: &[&[u8]]) {
        self.link_to_post_on(rail, handling).post(route, handling, head, body);
    }

    fn forget(&mut self, rail: usize, route: Route) {
        self.rails[rail].link.forget(route);
    }

    #[inline]
    fn note_write(&mut self) {
        self.has_written = true;
    }

    fn time(&mut self, trial: Trial) {
        self.trial = Some(trial);
    }
}
