//! Memory that peers may read and write, and the checks on each access.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::application::{Memory, Peer};
use crate::wire::{Offset, Operator, Refusal, Update};

/// What a region lets peers do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    pub const GET: Access = Access(1);
    pub const PUT: Access = Access(2);
    /// Any update of a number that is aligned, and so atomic for the target's own processor too.
    pub const ATOMIC: Access = Access(4);
    /// The rights above, which are the C API's.
    pub const ALL: Access = Access(7);
    /// libfabric's rule in place of `ATOMIC`: an update needs the rights of the get and the put that it stands
    /// for, and no alignment.
    pub const UPDATE_AS_GET_AND_PUT: Access = Access(8);
}

/// Peers whose bulk lanes may still point into a region, each with the offsets from its first loan to its last.
pub type Readers = SmallVec<[(Peer, Range<Offset>); 2]>;

pub struct Region<M> {
    pub memory: M,
    /// The offset by which peers name its first byte.
    base: u64,
    access: Access,
    pub readers: Readers,
    /// The peer that has been offered the region, until its get comes.
    pub offered_to: Option<Peer>,
    /// The offsets at which a peer's stream borrows it.
    pub pushed: Option<(Peer, Range<Offset>)>,
    is_offer: bool,
}

pub struct Regions<M> {
    by_key: FxHashMap<u64, Region<M>>,
    offers: usize,
}

impl<M> Default for Regions<M> {
    fn default() -> Self {
        Regions { by_key: FxHashMap::default(), offers: 0 }
    }
}

impl<M: Memory> Regions<M> {
    pub fn contains(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn insert(&mut self, key: u64, base: u64, memory: M, access: Access, offered_to: Option<Peer>) {
        let is_offer = offered_to.is_some();
        self.offers += usize::from(is_offer);
        self.by_key.insert(
            key,
            Region { memory, base, access, readers: SmallVec::new(), offered_to, pushed: None, is_offer },
        );
    }

    pub fn remove(&mut self, key: u64) -> Option<Region<M>> {
        self.by_key.remove(&key).inspect(|region| self.offers -= usize::from(region.is_offer))
    }

    /// The region, if it is an offer whose get has yet to come.
    pub fn standing_offer(&mut self, key: u64) -> Option<&mut Region<M>> {
        self.by_key.get_mut(&key).filter(|region| region.offered_to.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn has_offers(&self) -> bool {
        self.offers > 0
    }

    /// The only way to a region's memory: checks the key, the rights and the bounds.
    #[inline]
    pub fn check(
        &mut self,
        key: u64,
        wanted: Access,
        offset: u64,
        len: u64,
    ) -> Result<(&mut Region<M>, Range<usize>), Refusal> {
        let region = self.by_key.get_mut(&key).ok_or(Refusal::UnknownRegion)?;
        if region.access.0 & wanted.0 != wanted.0 {
            return Err(Refusal::Forbidden);
        }
        let offset = offset.checked_sub(region.base).ok_or(Refusal::OutOfBounds)?;
        match offset.checked_add(len) {
            Some(end) if end <= region.memory.len() as u64 => Ok((region, offset as usize..end as usize)),
            _ => Err(Refusal::OutOfBounds),
        }
    }

    /// As `check`, for the number that `update` acts on.
    pub fn check_update(
        &mut self,
        key: u64,
        offset: u64,
        update: &Update,
    ) -> Result<(&mut Region<M>, Range<usize>), Refusal> {
        let access = self.by_key.get(&key).ok_or(Refusal::UnknownRegion)?.access;
        let wanted = match (update.operator, update.fetches) {
            _ if access.0 & Access::UPDATE_AS_GET_AND_PUT.0 == 0 => Access::ATOMIC,
            (Operator::Read, _) => Access::GET,
            (_, false) => Access::PUT,
            (_, true) => Access(Access::GET.0 | Access::PUT.0),
        };
        let (region, range) = self.check(key, wanted, offset, update.datatype.size() as u64)?;
        if wanted == Access::ATOMIC && !region.memory.is_aligned(range.clone()) {
            return Err(Refusal::Misaligned);
        }
        Ok((region, range))
    }
}
