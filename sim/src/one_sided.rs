//! A model of a registered region, against which one-sided operations are checked. Each region has
//! one origin, whose operations are applied in order, so the model knows every result.

use std::ops::Range;

use seqlane::protocol::{Access, Failure};
use seqlane::wire::{Refusal, Update};

use crate::memory::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Put {
        offset: u64,
        len: usize,
    },
    Get {
        offset: u64,
        len: usize,
    },
    /// Of a 64-bit word.
    Update {
        offset: u64,
        update: Update,
    },
}

pub struct Region {
    pub origin: usize,
    pub target: usize,
    pub memory: Buffer,
    pub is_registered: bool,
    pub is_offered: bool,
    access: Access,
    model: Vec<u8>,
    /// What operations that were cut short may have changed.
    doubtful: Vec<Range<usize>>,
}

impl Region {
    pub fn new(origin: usize, target: usize, memory: Buffer, access: Access) -> Self {
        let model = memory.contents().clone();
        Region {
            origin,
            target,
            memory,
            is_registered: true,
            is_offered: false,
            access,
            model,
            doubtful: Vec::new(),
        }
    }

    /// The bytes that `operation` acts on, or why the target must refuse it.
    fn admit(&self, operation: Operation) -> Result<Range<usize>, Refusal> {
        let (wanted, offset, len, alignment) = match operation {
            Operation::Put { offset, len } => (Access::PUT, offset, len, 1),
            Operation::Get { offset, len } => (Access::GET, offset, len, 1),
            Operation::Update { offset, .. } => (Access::ATOMIC, offset, 8, 8),
        };
        if self.access.0 & wanted.0 == 0 {
            Err(Refusal::Forbidden)
        } else if u128::from(offset) + len as u128 > self.model.len() as u128 {
            Err(Refusal::OutOfBounds)
        } else if !offset.is_multiple_of(alignment) {
            Err(Refusal::Misaligned)
        } else {
            Ok(offset as usize..offset as usize + len)
        }
    }

    /// Follows a completed operation, whose own memory is `local`. Returns whether `result` is right.
    pub fn complete(&mut self, operation: Operation, local: &Buffer, result: Result<u64, Failure>) -> bool {
        let admitted = self.admit(operation);
        match (result, admitted) {
            (Ok(value), Ok(range)) => match operation {
                Operation::Put { .. } => {
                    self.model[range].copy_from_slice(local.bytes());
                    true
                }
                // Its data can arrive although the answer to an earlier put never does.
                Operation::Get { .. } => range.zip(local.contents().iter()).all(|(at, &byte)| {
                    byte == self.model[at] || self.doubtful.iter().any(|range| range.contains(&at))
                }),
                Operation::Update { update, .. } => {
                    let word = self.model[range].first_chunk_mut().expect("a word was admitted");
                    let old = u64::from_ne_bytes(*word);
                    *word = update.apply(old).to_ne_bytes();
                    old == value
                }
            },
            (Ok(_), Err(_)) => false,
            (Err(Failure::Refused(refusal)), admitted) => {
                let is_get = matches!(operation, Operation::Get { .. });
                let is_untouched = !is_get || **local.contents() == *local.bytes();
                let is_gone = refusal == Refusal::UnknownRegion && !self.is_registered;
                // A put may have begun before its region went.
                if is_gone && matches!(operation, Operation::Put { .. }) {
                    self.doubtful.extend(admitted.clone());
                }
                // So may a long get, or one that was read ahead.
                let is_long_get = matches!(operation, Operation::Get { len, .. } if len > 1 << 20);
                (is_untouched || (is_gone && is_long_get) || self.is_offered)
                    && (is_gone || admitted == Err(refusal))
            }
            (Err(_), _) => {
                self.abandon(operation);
                true
            }
        }
    }

    /// The operation's fate will never be known.
    pub fn abandon(&mut self, operation: Operation) {
        if !matches!(operation, Operation::Get { .. }) {
            self.doubtful.extend(self.admit(operation));
        }
    }

    pub fn matches_model(&mut self) -> bool {
        let contents = self.memory.contents();
        for range in self.doubtful.drain(..) {
            self.model[range.clone()].copy_from_slice(&contents[range]);
        }
        self.model == *contents
    }
}
