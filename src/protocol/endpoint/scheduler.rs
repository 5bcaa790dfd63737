//! Which flow of which path takes the next batch: the one on which it would arrive first (rule F6).
//! Data waits for a faster flow rather than arrive later by a slower one.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::Endpoint;
use crate::protocol::application::Application;
use crate::protocol::path::{Allowance, BATCH_BYTES, Demand, Flow, Path, SMALLEST_BATCH};
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant, micros, millis};

/// Large batches that meet on a cable leave others idle meanwhile. So a path with several flows sends this many packets
/// at a time, or what it carries in this time if that is more, which bounds the rate of system calls.
const SMOOTH_BATCH: u64 = 2 * SMALLEST_BATCH;
const BATCH_TIME: Duration = micros(12);
/// A path that carries nothing is timed until it has this many samples. Later its slowest probes do that.
const FIRST_SAMPLES: u8 = 4;

/// Where the next batch goes.
#[derive(Clone, Copy)]
pub struct Pick {
    pub path: usize,
    pub port: u8,
    /// The most packets that it may take beside the other flows.
    pub share: usize,
}

struct Candidate<'a> {
    index: usize,
    path: &'a Path,
    flow: &'a Flow,
    is_open: bool,
    /// How many packets it would like to take.
    batch: u64,
}

impl Candidate<'_> {
    /// When `packets` more would have been acknowledged.
    fn arrival(&self, packets: u64) -> Duration {
        let load = packets.saturating_mul(self.path.packet_cost().into());
        self.flow.forecast.time_for(load.saturating_add(self.flow.in_flight.into()))
    }

    /// One that is shut is worth waiting for only while ACKs come that will open it.
    fn is_awaited(&self) -> bool {
        self.path.prober.count <= 1
            && !self.flow.forecast.latency().is_zero()
            && (self.is_open || !self.path.hotel.is_empty())
    }

    /// How many packets it may take, if the best flow would have delivered all by `deadline`.
    fn share(&self, deadline: Duration) -> u64 {
        let (forecast, packet) = (&self.flow.forecast, u64::from(self.path.packet_cost()));
        // A rate that was seen at one load is trusted for twice that.
        let trusted = (2 * u64::from(forecast.largest_load)).max(SMOOTH_BATCH * packet);
        let load = if self.arrival(self.batch) <= deadline {
            trusted
        } else {
            trusted.min(forecast.load_in(deadline))
        };
        (load.saturating_sub(self.flow.in_flight.into()) / packet).min(self.batch)
    }

    fn pick(&self, share: u64) -> Pick {
        Pick { path: self.index, port: self.flow.port, share: share as usize }
    }
}

impl<A: Application> Endpoint<A> {
    /// How much of what waits may leave by `pick` now, if its link has room for so many packets.
    #[inline]
    pub(super) fn allowance(&self, pick: Pick, link_room: usize, now: Instant) -> Allowance {
        let patient_bytes = if self.outbound.has_lost() { 0 } else { self.outbound.sendable() };
        self.paths[pick.path].allowance(Demand { patient_bytes, share: pick.share, link_room }, now)
    }

    /// `link_room` tells how many packets a rail takes.
    #[inline]
    pub(super) fn schedule(&self, now: Instant, mut link_room: impl FnMut(usize) -> usize) -> Option<Pick> {
        let mut chosen = self.paths.iter().enumerate().filter(|(_, path)| path.chosen);
        let whole =
            |index: usize| Pick { path: index, port: self.paths[index].flows.main_port(), share: usize::MAX };
        match (chosen.next()?, chosen.next()) {
            ((index, only), None) if !only.flows.is_spread() => Some(whole(index)),
            _ => self.choose(|index| {
                self.allowance(whole(index), link_room(self.paths[index].local.into()), now).packets > 0
            }),
        }
    }

    #[inline(never)]
    fn choose(&self, mut is_open: impl FnMut(usize) -> bool) -> Option<Pick> {
        let (waiting, mut all) = (self.outbound.sendable(), SmallVec::<[Candidate<'_>; 16]>::new());
        for (index, path) in self.paths.iter().enumerate().filter(|(_, path)| path.chosen) {
            let (is_open, batch) = (is_open(index), batch_sizes(path));
            let waiting =
                if self.outbound.has_lost() { SMALLEST_BATCH } else { 1 }.max(path.packets_for(waiting));
            all.extend(path.flows.active().map(|flow| Candidate {
                index,
                path,
                flow,
                is_open,
                batch: batch(flow).min(waiting),
            }));
        }
        let rest = self.outbound.rest_of_message();
        let finish = |it: &Candidate<'_>| it.arrival(it.batch.max(it.path.packets_for(rest)));
        let deadline = all.iter().filter(|it| it.is_awaited()).map(finish).min().unwrap_or(Duration::MAX);
        let open = all.iter().filter(|it| it.is_open);
        if all.iter().all(|it| it.batch == 1) {
            // One packet goes the way that the peer was last heard: that way works, and an ACK is owed there. The tolerance
            // keeps noise from moving small messages to and fro.
            let in_time = open.filter(|it| it.arrival(1) <= deadline + deadline / 4 + micros(10));
            return in_time
                .min_by_key(|it| (it.path.prober.count > 1, Reverse(it.path.heard_at())))
                .map(|it| it.pick(SMALLEST_BATCH));
        }
        let offers = open
            .map(|it| (it, it.share(deadline)))
            .filter(|(it, share)| *share >= it.batch.min(SMALLEST_BATCH));
        offers
            .min_by_key(|&(it, share)| (it.path.prober.count > 1, it.arrival(share)))
            .map(|(it, share)| it.pick(share))
    }

    /// Keeps what is known of the other flows from going stale, as `pick` takes a batch.
    pub(super) fn pass_over_others(&mut self, pick: Pick) {
        let has_more = self.paths[pick.path].packets_for(self.outbound.sendable()) > pick.share as u64;
        for (index, path) in self.paths.iter_mut().enumerate().filter(|(_, path)| path.chosen) {
            if has_more {
                path.flows.pass_over_all_but((index == pick.path).then_some(pick.port));
            }
            path.prober.is_due |=
                path.rtt.samples() < FIRST_SAMPLES && index != pick.path && path.hotel.is_empty();
        }
    }

    /// A fragment of `len` bytes would leave at once, and whole.
    pub fn could_post(&self, len: u64, shared: &Shared<A>, now: Instant) -> bool {
        // Twice its length allows for more headers than there ever are.
        let by_datagrams = || self.paths.iter().any(|path| path.chosen && path.could_send(2 * len + 1, now));
        self.outbound.stream.unposted() == 0
            && !self.outbound.has_lost()
            && self.outbound.stream.has_window_for(len + 16)
            && self.could_write(len, shared, now).unwrap_or_else(by_datagrams)
    }
}

/// The batch for each flow of `path`. It is at most half of the flow's share of the window, so that a flow is refilled
/// before it runs dry.
fn batch_sizes(path: &Path) -> impl Fn(&Flow) -> u64 {
    let (packet, is_alone) = (u64::from(path.packet_cost()), path.flows.active().count() == 1);
    let total: u64 = path.flows.active().map(|flow| flow.forecast.rate.per_millisecond()).sum();
    let (smooth, window) =
        (SMOOTH_BATCH.max(total * BATCH_TIME / millis(1) / packet), u64::from(path.window()) / packet);
    move |flow| match is_alone {
        true => path.packets_for(BATCH_BYTES as u64),
        false => {
            (window * flow.forecast.rate.per_millisecond() / total.max(1) / 2).clamp(SMALLEST_BATCH, smooth)
        }
    }
}
