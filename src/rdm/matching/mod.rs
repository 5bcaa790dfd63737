//! Tag matching: a message takes the oldest receive that it fits, and a receive the oldest message.
//!
//! Both MPIs ignore some tag bits even in an exact receive, so a hash of whole tags would not serve.
//! Entries are hashed for each *shape* of receive in use instead, of which an MPI has about four.
//! The cost of a match grows with the number of shapes, and not with the number of entries.
//! Most messages come in the order of their receives, so a receive is hashed only once one has passed it over.
#![forbid(unsafe_code)]

mod chains;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use slab::Slab;

use self::chains::Chains;
use crate::protocol::Peer;

/// Each index costs every unexpected message an insertion. One more replaces the least recently used.
const MOST_INDEXES: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: Peer,
    pub tag: u64,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    pub source: Option<Peer>,
    pub tag: u64,
    pub ignore: u64,
}

/// Which parts of an envelope a selector looks at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    is_directed: bool,
    ignore: u64,
}

/// An envelope, less what a shape does not look at.
type Key = (u64, u64);

impl Shape {
    #[inline]
    fn key(self, envelope: Envelope) -> Key {
        (if self.is_directed { envelope.source.0 } else { 0 }, envelope.tag & !self.ignore)
    }
}

impl Selector {
    #[inline]
    fn shape(self) -> Shape {
        Shape { is_directed: self.source.is_some(), ignore: self.ignore }
    }

    #[inline]
    fn key(self) -> Key {
        self.shape().key(Envelope { source: self.source.unwrap_or(Peer(0)), tag: self.tag })
    }

    #[inline]
    fn accepts(self, envelope: Envelope) -> bool {
        self.source.is_none_or(|source| source == envelope.source)
            && (self.tag ^ envelope.tag) & !self.ignore == 0
    }
}

struct Entry<K, T> {
    by: K,
    serial: u64,
    item: T,
}

/// A receive has a name by which it can be cancelled. Several may share one.
pub trait Named {
    fn name(&self) -> usize;
}

/// Where a posted receive is.
#[derive(Clone, Copy)]
pub enum Position {
    /// Valid until the next call.
    FirstInLine,
    /// Valid until the receive is removed.
    PassedOver(usize),
}

/// Receives that wait for a message.
pub struct Posted<T> {
    /// These are older than any in the line.
    passed_over: Hashed<T>,
    line: VecDeque<(Selector, T)>,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Posted { passed_over: Hashed::default(), line: VecDeque::new() }
    }
}

impl<T: Named> Posted<T> {
    #[inline]
    pub fn push(&mut self, selector: Selector, item: T) {
        self.line.push_back((selector, item));
    }

    /// The oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn find(&mut self, envelope: Envelope) -> Option<(Position, &mut T)> {
        if !self.passed_over.entries.is_empty()
            && let Some(slot) = self.passed_over.find(envelope)
        {
            return Some((Position::PassedOver(slot), &mut self.passed_over.entries[slot].item));
        }
        while !self.line.front()?.0.accepts(envelope) {
            self.pass_over();
        }
        self.line.front_mut().map(|(_, item)| (Position::FirstInLine, item))
    }

    #[inline(always)]
    pub fn remove(&mut self, position: Position) -> T {
        match position {
            Position::FirstInLine => self.line.pop_front().expect("`find` saw it there").1,
            Position::PassedOver(slot) => self.passed_over.remove(slot),
        }
    }

    /// The oldest receive of that name. It passes all over.
    pub fn find_named(&mut self, name: usize) -> Option<Position> {
        (0..self.line.len()).for_each(|_| self.pass_over());
        let Hashed { entries, by_name, .. } = &mut self.passed_over;
        let index = || {
            let mut chains = Chains::default();
            oldest_first(in_use(entries))
                .into_iter()
                .for_each(|slot| chains.push(entries[slot].item.name(), slot));
            chains
        };
        by_name.get_or_insert_with(index).first(name).map(Position::PassedOver)
    }

    /// The receives that only `peer` can match, oldest first. It passes all over.
    pub fn naming(&mut self, peer: Peer) -> Vec<Position> {
        (0..self.line.len()).for_each(|_| self.pass_over());
        let wanted = in_use(&self.passed_over.entries).filter(|(_, entry)| entry.by.source == Some(peer));
        oldest_first(wanted).into_iter().map(Position::PassedOver).collect()
    }

    /// Whether there is any such receive.
    pub fn names(&self, peer: Peer) -> bool {
        let passed_over = in_use(&self.passed_over.entries).map(|(_, entry)| &entry.by);
        passed_over.chain(self.line.iter().map(|(by, _)| by)).any(|by| by.source == Some(peer))
    }

    #[inline(never)]
    fn pass_over(&mut self) {
        if let Some((selector, item)) = self.line.pop_front() {
            self.passed_over.push(selector, item);
        }
    }
}

/// Receives by shape and key. A slot names one until it is removed.
struct Hashed<T> {
    entries: Slab<Entry<Selector, T>>,
    chains: Chains<(Shape, Key)>,
    /// Kept from the first cancel on, so that a program without any does not pay for it.
    by_name: Option<Chains<usize>>,
    /// Those in use, each with its number of receives.
    shapes: Vec<(Shape, usize)>,
    serial: u64,
}

impl<T> Default for Hashed<T> {
    fn default() -> Self {
        Hashed {
            entries: Slab::new(),
            chains: Chains::default(),
            by_name: None,
            shapes: Vec::new(),
            serial: 0,
        }
    }
}

impl<T: Named> Hashed<T> {
    fn push(&mut self, selector: Selector, item: T) {
        self.serial += 1;
        self.by_name.iter_mut().for_each(|chains| chains.push(item.name(), self.entries.vacant_key()));
        let slot = self.entries.insert(Entry { by: selector, serial: self.serial, item });
        self.chains.push((selector.shape(), selector.key()), slot);
        match self.shapes.iter_mut().find(|(shape, _)| *shape == selector.shape()) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((selector.shape(), 1)),
        }
    }

    #[inline(never)]
    fn find(&self, envelope: Envelope) -> Option<usize> {
        let first = |&(shape, _): &(Shape, usize)| self.chains.first((shape, shape.key(envelope)));
        match &self.shapes[..] {
            [only] => first(only),
            several => several.iter().filter_map(first).min_by_key(|&slot| self.entries[slot].serial),
        }
    }

    #[inline(never)]
    fn remove(&mut self, slot: usize) -> T {
        let Entry { by: selector, item, .. } = self.entries.remove(slot);
        self.chains.remove((selector.shape(), selector.key()), slot);
        self.by_name.iter_mut().for_each(|chains| chains.remove(item.name(), slot));
        if let Some(position) = self.shapes.iter().position(|(shape, _)| *shape == selector.shape()) {
            self.shapes[position].1 -= 1;
            if self.shapes[position].1 == 0 {
                self.shapes.swap_remove(position);
            }
        }
        item
    }
}

/// A slab never shrinks, and its own iterator goes on past the last entry.
fn in_use<T>(slab: &Slab<T>) -> impl Iterator<Item = (usize, &T)> {
    slab.iter().take(slab.len())
}

fn oldest_first<'a, K: 'a, T: 'a>(entries: impl Iterator<Item = (usize, &'a Entry<K, T>)>) -> Vec<usize> {
    let mut slots: Vec<_> = entries.map(|(slot, entry)| (entry.serial, slot)).collect();
    slots.sort_unstable();
    slots.into_iter().map(|(_, slot)| slot).collect()
}

/// Messages that wait for a receive. A slot names one until it is removed.
pub struct Unexpected<T> {
    entries: Slab<Entry<Envelope, T>>,
    /// Each holds every message. The one used last comes first.
    indexes: Vec<(Shape, Chains<Key>)>,
    serial: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Unexpected { entries: Slab::new(), indexes: Vec::new(), serial: 0 }
    }
}

impl<T> Unexpected<T> {
    /// Returns the slot, and a serial that grows with each message.
    pub fn push(&mut self, envelope: Envelope, item: T) -> (usize, u64) {
        self.serial += 1;
        let slot = self.entries.insert(Entry { by: envelope, serial: self.serial, item });
        self.indexes.iter_mut().for_each(|(shape, chains)| chains.push(shape.key(envelope), slot));
        (slot, self.serial)
    }

    /// The oldest message that `selector` accepts.
    #[inline(always)]
    pub fn find(&mut self, selector: Selector) -> Option<(usize, &T)> {
        if self.entries.is_empty() {
            return None;
        }
        let slot = self.index(selector.shape()).first(selector.key())?;
        Some((slot, &self.entries[slot].item))
    }

    /// Also returns the serial.
    pub fn remove(&mut self, slot: usize) -> (u64, T) {
        let Entry { by: envelope, item, serial } = self.entries.remove(slot);
        self.indexes.iter_mut().for_each(|(shape, chains)| chains.remove(shape.key(envelope), slot));
        (serial, item)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        in_use(&self.entries).map(|(_, entry)| &entry.item)
    }

    pub fn get_mut(&mut self, slot: usize) -> &mut T {
        &mut self.entries[slot].item
    }

    fn index(&mut self, shape: Shape) -> &Chains<Key> {
        match self.indexes.iter().position(|(indexed, _)| *indexed == shape) {
            Some(position) => self.indexes[..=position].rotate_right(1),
            None => {
                let mut chains = Chains::default();
                for slot in oldest_first(self.entries.iter()) {
                    chains.push(shape.key(self.entries[slot].by), slot);
                }
                self.indexes.truncate(MOST_INDEXES - 1);
                self.indexes.insert(0, (shape, chains));
            }
        }
        &self.indexes[0].1
    }
}
