//! Each endpoint's next deadline, earliest first.

use std::collections::BTreeSet;

use crate::time::{Instant, NEVER};

/// The time under which an endpoint stands in [`Deadlines`].
pub struct Armed(Instant);

impl Default for Armed {
    fn default() -> Self {
        Armed(NEVER)
    }
}

#[derive(Default)]
pub struct Deadlines(BTreeSet<(Instant, usize)>);

impl Deadlines {
    /// The earliest, and the index of its endpoint.
    #[inline]
    pub fn first(&self) -> Option<(Instant, usize)> {
        self.0.first().copied()
    }

    /// A deadline that has moved later keeps its entry, so steady traffic rarely touches the set.
    #[inline]
    pub fn bring_forward(&mut self, index: usize, armed: &mut Armed, at: Instant) {
        if at < armed.0 {
            self.set(index, armed, at);
        }
    }

    pub fn set(&mut self, index: usize, armed: &mut Armed, at: Instant) {
        self.0.remove(&(std::mem::replace(&mut armed.0, at), index));
        if at != NEVER {
            self.0.insert((at, index));
        }
    }
}
