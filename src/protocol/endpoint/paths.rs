//! Finding an endpoint's paths, and settling which of them carry data.

use super::Endpoint;
use crate::protocol::application::Application;
use crate::protocol::pairing::{self, Pair};
use crate::protocol::path::{Health, Path};
use crate::protocol::shared::{PathPolicy, Shared};
use crate::wire::pair_id;

impl<A: Application> Endpoint<A> {
    /// The index of the path for `pair`, which is made if it is new.
    #[inline]
    pub(super) fn path_index(&mut self, pair: Pair, shared: &Shared<A>) -> usize {
        self.paths.iter().position(|path| (path.local, path.remote) == pair).unwrap_or_else(|| {
            let ours = shared.address.rails[usize::from(pair.0)].max_datagram;
            let theirs = self.address.rails[usize::from(pair.1)].max_datagram;
            let jitter = pair_id(shared.address.id, self.address.id) as u8;
            self.paths.reserve_exact(1);
            self.paths.push(Path::new(pair, &shared.rails[usize::from(pair.0)], ours.min(theirs), jitter));
            self.paths.len() - 1
        })
    }

    /// Tries the likeliest pair for each interface.
    pub(super) fn begin_search(&mut self, shared: &Shared<A>) {
        self.has_begun_search = true;
        if !self.shares_udp(shared) {
            return;
        }
        let likely = pairing::likely(&shared.address, &self.address).into_iter();
        for pair in pairing::disjoint(&shared.address, &self.address, likely) {
            let index = self.path_index(pair, shared);
            let path = &mut self.paths[index];
            (path.fallback, path.prober.is_due) = (false, path.health != Health::Up);
        }
    }

    /// Tries every other pair.
    pub(super) fn try_fallbacks(&mut self, shared: &Shared<A>) {
        self.has_tried_fallbacks = true;
        for pair in pairing::candidates(&shared.address, &self.address) {
            let index = self.path_index(pair, shared);
            let path = &mut self.paths[index];
            path.prober.is_due |= path.health != Health::Up && path.hotel.is_empty();
        }
    }

    pub(super) fn mark_up(&mut self, index: usize, shared: &mut Shared<A>) {
        if self.paths[index].health != Health::Up {
            self.note_working_path(shared);
            self.paths[index].health = Health::Up;
            self.choose_paths(shared);
        }
    }

    /// Settles which of the paths that are up carry data.
    pub(super) fn choose_paths(&mut self, shared: &Shared<A>) {
        let is_up = |pair: &Pair| {
            self.paths.iter().any(|path| (path.local, path.remote) == *pair && path.health == Health::Up)
        };
        let up = pairing::candidates(&shared.address, &self.address).into_iter().filter(is_up);
        let usable = pairing::disjoint(&shared.address, &self.address, up);
        let only = |rank: u32| usable.chunks(1).nth(rank as usize % usable.len().max(1)).unwrap_or_default();
        let chosen = match shared.config.path_policy {
            PathPolicy::Adaptive => &usable[..],
            PathPolicy::Source => only(shared.address.rank),
            PathPolicy::Destination => only(self.address.rank),
            PathPolicy::First => only(0),
        };
        for path in &mut self.paths {
            path.chosen = chosen.contains(&(path.local, path.remote));
        }
    }
}
