//! First-in, first-out lists of slots, found by key. Every operation takes constant time.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Each list is a ring, so its first slot also gives its last.
#[derive(Clone, Copy, Default)]
struct Neighbours {
    previous: usize,
    next: usize,
}

pub struct Chains<K> {
    firsts: FxHashMap<K, usize>,
    links: Vec<Neighbours>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Chains { firsts: FxHashMap::default(), links: Vec::new() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    #[inline]
    pub fn first(&self, key: K) -> Option<usize> {
        step();
        self.firsts.get(&key).copied()
    }

    /// `slot` must not be in any list.
    #[inline]
    pub fn push(&mut self, key: K, slot: usize) {
        step();
        if slot >= self.links.len() {
            self.links.resize(slot + 1, Neighbours::default());
        }
        let next = *self.firsts.entry(key).or_insert(slot);
        let previous = if next == slot { slot } else { self.links[next].previous };
        self.links[slot] = Neighbours { previous, next };
        self.links[previous].next = slot;
        self.links[next].previous = slot;
    }

    /// `slot` must be in the list of `key`.
    #[inline]
    pub fn remove(&mut self, key: K, slot: usize) {
        step();
        let Neighbours { previous, next } = self.links[slot];
        self.links[previous].next = next;
        self.links[next].previous = previous;
        if next == slot {
            self.firsts.remove(&key);
        } else if let Some(first) = self.firsts.get_mut(&key).filter(|first| **first == slot) {
            *first = next;
        }
    }
}

#[cfg(test)]
thread_local! {
    /// How many operations this thread has made, for the tests of cost.
    pub static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[inline]
fn step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}
