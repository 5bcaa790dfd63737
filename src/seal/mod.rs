//! Seals and opens packets and records, as `docs/internals/encryption.md` specifies.
//!
//! No nonce can repeat, because every key that seals has a number that this process uses only once. So it does not
//! matter how often a path, a connection or a peer's state is made anew.
#![forbid(unsafe_code)]

mod keys;
mod packets;
mod records;
mod replay;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

pub use self::keys::Secret;
use self::keys::{Key, Scope};
use self::packets::PathKeys;
pub use self::records::{RecordOpener, RecordSealer};
use crate::wire::Serial;

/// How many packets or records one key may seal (RFC 9001, section 6.6).
pub const USES_OF_A_KEY: u32 = 1 << Serial::COUNT_BITS;

/// A child adds one as it is forked. It has a copy of its parent's counts, and would repeat its nonces.
pub static FORKS: AtomicU64 = AtomicU64::new(0);

/// One process's keys, for all of its peers.
pub struct Keyring {
    source: KeySource,
    peers: FxHashMap<u64, PeerKeys>,
    /// What was last opened, or sealed for a connection.
    pub scratch: Vec<u8>,
}

struct KeySource {
    secret: Secret,
    id: u64,
    next_number: u64,
    uses_of_a_key: u32,
    forks: u64,
}

#[derive(Default)]
struct PeerKeys {
    paths: Vec<PathKeys>,
    /// The first key's number in the last connection that the peer made.
    latest_call: Option<u64>,
}

impl Keyring {
    /// `id` is the process's. With `random` too, its keys are unlike those of any process that happens to share that id.
    pub fn new(secret: Secret, id: u64, random: u64) -> Self {
        let (next_number, forks) = (random % (Serial::KEY_NUMBERS / 2), FORKS.load(Relaxed));
        let source = KeySource { secret, id, next_number, uses_of_a_key: USES_OF_A_KEY, forks };
        Keyring { source, peers: FxHashMap::default(), scratch: Vec::new() }
    }

    /// Changes keys sooner than it must. Peers need not agree.
    pub fn with_uses_of_a_key(mut self, uses: u32) -> Self {
        self.source.uses_of_a_key = uses.clamp(1, USES_OF_A_KEY);
        self
    }

    /// What the address of the process `id` holds, if it has our secret.
    pub fn fingerprint(&self, id: u64) -> u32 {
        self.source.secret.fingerprint(id)
    }

    /// Wipes the peer's keys. The caller must never open its packets again, since replays would pass.
    pub fn forget(&mut self, peer: u64) {
        self.peers.remove(&peer);
    }
}

impl KeySource {
    fn new_number(&mut self) -> u64 {
        assert!(self.next_number < Serial::KEY_NUMBERS, "this process has used up its keys");
        self.next_number += 1;
        self.next_number - 1
    }
}

/// The key that now seals for one path, or for one direction of a connection.
struct Sealer {
    scope: Scope,
    key: Key,
    uses: u32,
}

impl Sealer {
    /// `number` is new.
    fn new(scope: Scope, number: u64, source: &KeySource) -> Self {
        Sealer { scope, key: source.secret.derive(scope, number), uses: 0 }
    }

    /// Also gives how often the key had been used.
    #[inline]
    fn next(&mut self, source: &mut KeySource) -> (&Key, u32) {
        assert!(FORKS.load(Relaxed) == source.forks, "a forked child must not use its parent's seqlane");
        if self.uses == source.uses_of_a_key {
            *self = Sealer::new(self.scope, source.new_number(), source);
        }
        self.uses += 1;
        (&self.key, self.uses - 1)
    }
}
