//! Which path takes the next batch. Data waits for a faster path rather than arrive later by a slower one.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::{BATCH_BYTES, Endpoint};
use crate::protocol::application::Application;
use crate::protocol::flows::SMALLEST_BATCH;
use crate::protocol::pace::with_tolerance;
use crate::protocol::path::Path;
use crate::protocol::shared::Shared;
use crate::time::{Duration, Instant};

/// A path may have this many packets in flight before anything is known of its speed.
const FIRST_PACKETS: u64 = 8;

/// When `packets` more would have been acknowledged.
fn arrival(path: &Path, packets: u64) -> Duration {
    path.pace.time_for(
        packets.saturating_mul(path.packet_cost().into()).saturating_add(path.hotel.in_flight().into()),
    )
}

impl<A: Application> Endpoint<A> {
    /// The path for the next batch, and the most packets that it may take beside the others.
    #[inline]
    pub(super) fn pick_path(
        &self,
        now: Instant,
        mut has_room: impl FnMut(usize) -> bool,
    ) -> Option<(usize, usize)> {
        let mut is_usable = |path: &Path| self.is_open(path, now) && has_room(path.local.into());
        let mut chosen = self.paths.iter().enumerate().filter(|(_, path)| path.chosen);
        match (chosen.next()?, chosen.next()) {
            ((index, only), None) => is_usable(only).then_some((index, usize::MAX)),
            _ => self.pick_among_several(is_usable),
        }
    }

    fn pick_among_several(&self, mut is_usable: impl FnMut(&Path) -> bool) -> Option<(usize, usize)> {
        let chosen = || self.paths.iter().enumerate().filter(|(_, path)| path.chosen);
        let usable: SmallVec<[_; 16]> =
            self.paths.iter().map(|path| path.chosen && is_usable(path)).collect();
        let (sendable, rest) = (self.outbound.sendable(), self.outbound.rest_of_message());
        let batch = |path: &Path| path.packets_for(sendable.clamp(1, BATCH_BYTES as u64));
        // One that is shut is worth waiting for only while ACKs come that will open it.
        let awaited = chosen().filter(|&(index, path)| {
            path.probes <= 1
                && path.pace.latency() > Duration::ZERO
                && (usable[index] || !path.hotel.is_empty())
        });
        let deadline = awaited.map(|(_, path)| arrival(path, batch(path).max(path.packets_for(rest)))).min();
        let candidates = chosen().filter(|&(index, _)| usable[index]);
        if self.is_short() {
            // It goes the way that the peer was last heard: that way works, and an ACK is owed there.
            let in_time = candidates
                .filter(|(_, path)| deadline.is_none_or(|at| arrival(path, 1) <= with_tolerance(at)));
            let best = in_time.min_by_key(|(_, path)| (path.probes > 1, Reverse(path.heard_at())));
            return best.map(|(index, _)| (index, usize::MAX));
        }
        let offers = candidates.filter_map(|(index, path)| {
            let (packet, in_flight) = (u64::from(path.packet_cost()), u64::from(path.hotel.in_flight()));
            // A rate that was seen at one load is trusted for twice that.
            let trusted = (2 * u64::from(path.largest_load)).max(FIRST_PACKETS * packet);
            let is_best = deadline.is_none_or(|at| arrival(path, batch(path)) <= at);
            let load = if is_best { trusted } else { trusted.min(path.pace.load_in(deadline?)) };
            let most = load.saturating_sub(in_flight) / packet;
            (most >= batch(path).min(SMALLEST_BATCH.into())).then_some((index, path, most))
        });
        let best =
            offers.min_by_key(|&(_, path, most)| (path.probes > 1, arrival(path, batch(path).min(most))));
        best.map(|(index, _, most)| (index, most as usize))
    }

    /// What waits fits any packet.
    fn is_short(&self) -> bool {
        self.paths.iter().all(|path| !path.chosen || self.outbound.unposted() < path.mtu.size().into())
    }

    /// Keeps what is known of the other paths from going stale, as `index` takes a batch.
    pub(super) fn pass_over_others(&mut self, index: usize, now: Instant) {
        let is_short = self.is_short();
        for (other, path) in self.paths.iter_mut().enumerate().filter(|(_, path)| path.chosen) {
            if other == index {
                path.passed_over = 0;
            } else if is_short {
                path.keep_timed(now);
            } else {
                path.passed_over = path.passed_over.wrapping_add(1);
                if path.passed_over == 0 {
                    path.pace.hope();
                    path.keep_timed(now);
                }
            }
        }
    }

    /// A sliver of window is left to grow, since a batch costs little more than one packet.
    fn is_open(&self, path: &Path, now: Instant) -> bool {
        let allowance = path.allowance(now) as u64;
        let bytes = allowance * u64::from(path.mtu.size());
        let worthwhile = self.outbound.sendable().min(u64::from(path.window() / 8)).min(BATCH_BYTES as u64);
        allowance > 0 && (bytes >= worthwhile || path.hotel.is_empty() || self.outbound.has_lost())
    }

    /// A fragment of `len` bytes would leave at once, and whole.
    pub fn could_post(&self, len: u64, shared: &Shared<A>, now: Instant) -> bool {
        // Half of each packet is allowed for headers, which is more than they ever take.
        let fits = |path: &Path| path.allowance(now) as u64 * u64::from(path.mtu.size() / 2) > len;
        self.outbound.stream.unposted() == 0
            && self.outbound.stream.has_window_for(len + 16)
            && self
                .could_write(len, shared, now)
                .unwrap_or_else(|| self.paths.iter().any(|path| path.chosen && fits(path)))
    }
}
