//! Which of a key's packets have been opened, after RFC 6479.

const WORDS: usize = 64;
/// A packet that so many have overtaken counts as a replay. One word is always being reused.
pub const REACH: u32 = (WORDS as u32 - 1) * 64;

pub struct ReplayFilter {
    largest: u32,
    seen: Box<[u64; WORDS]>,
}

impl Default for ReplayFilter {
    fn default() -> Self {
        ReplayFilter { largest: 0, seen: Box::new([0; WORDS]) }
    }
}

impl ReplayFilter {
    /// Notes `count`, and returns whether it is new. Only for a packet that has been authenticated.
    #[inline]
    pub fn admit(&mut self, count: u32) -> bool {
        if count + REACH <= self.largest {
            return false;
        }
        for word in (self.largest / 64 + 1..=count / 64).take(WORDS) {
            self.seen[word as usize % WORDS] = 0;
        }
        self.largest = self.largest.max(count);
        let (word, bit) = (&mut self.seen[count as usize / 64 % WORDS], 1 << (count % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_admits_exactly_the_unseen_counts_within_its_reach() {
        for mut rng in (0..50).map(fastrand::Rng::with_seed) {
            let (mut filter, mut seen) = (ReplayFilter::default(), BTreeSet::new());
            for _ in 0..5000 {
                let (largest, power) = (seen.last().copied().unwrap_or(0u32), rng.u32(..15));
                let step = if rng.u8(..20) == 0 { REACH - rng.u32(..2) } else { rng.u32(..1 << power) };
                let count = if rng.u8(..8) == 0 { largest + step } else { largest.saturating_sub(step) };
                assert_eq!(filter.admit(count), largest < count + REACH && seen.insert(count));
            }
        }
    }
}
