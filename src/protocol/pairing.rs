//! Which of our rails to pair with which of a peer's. Addresses only set the order of trial: a pair
//! carries data because it answered, never because of how it looks.

use std::net::IpAddr;

use smallvec::SmallVec;

use crate::link::RailName;
use crate::wire::{Address, RailAddress};

/// One of our rails and one of the peer's, by index.
pub type Pair = (u8, u8);
pub type Pairs = SmallVec<[Pair; 8]>;

const PRIVATE_BRIDGE: u32 = u32::MAX;

/// Lower is likelier to be a direct link. `None` if the two cannot exchange packets at all.
fn distance(ours: &RailName, theirs: &RailName, same_host: bool) -> Option<u32> {
    let (ours, theirs) = match (ours, theirs) {
        (RailName::Socket(ours), RailName::Socket(theirs)) => (ours.ip(), theirs.ip()),
        (RailName::Opaque(ours), RailName::Opaque(theirs)) => {
            return (ours.len() == theirs.len()).then_some(1);
        }
        _ => return None,
    };
    let differing_bits = match (ours, theirs) {
        (IpAddr::V4(ours), IpAddr::V4(theirs)) => 32 - (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
        // After every IPv4 pair, whose headers are shorter.
        (IpAddr::V6(ours), IpAddr::V6(theirs)) => {
            33 + 128 - (ours.to_bits() ^ theirs.to_bits()).leading_zeros()
        }
        _ => return None,
    };
    match (ours.is_loopback(), theirs.is_loopback()) {
        (true, true) if same_host => Some(differing_bits),
        // The same address on another host is a private bridge, such as Docker's.
        (false, false) if ours == theirs && !same_host => Some(PRIVATE_BRIDGE),
        (false, false) => Some(200 + differing_bits),
        _ => None,
    }
}

/// Every pair that might work, likeliest first. Both ends arrive at the same order.
pub fn candidates(ours: &Address, theirs: &Address) -> Pairs {
    let mut ranked = Vec::new();
    for (local, our_rail) in (0u8..).zip(&ours.rails) {
        for (remote, their_rail) in (0u8..).zip(&theirs.rails) {
            if let Some(distance) = distance(&our_rail.name, &their_rail.name, ours.host == theirs.host) {
                let tie_break = if ours.id < theirs.id { (local, remote) } else { (remote, local) };
                ranked.push((distance, local.abs_diff(remote), tie_break, (local, remote)));
            }
        }
    }
    ranked.sort_unstable();
    ranked.into_iter().map(|(.., pair)| pair).collect()
}

/// The candidates among rails that are not on private bridges, or else the first of all.
pub fn likely(ours: &Address, theirs: &Address) -> Pairs {
    let is_private = |rail: &RailAddress, others: &Address| {
        let same_host = ours.host == theirs.host;
        others.rails.iter().any(|other| distance(&rail.name, &other.name, same_host) == Some(PRIVATE_BRIDGE))
    };
    let is_likely = |&(local, remote): &Pair| {
        !is_private(&ours.rails[usize::from(local)], theirs)
            && !is_private(&theirs.rails[usize::from(remote)], ours)
    };
    let all = candidates(ours, theirs);
    let likely: Pairs = all.iter().copied().filter(is_likely).collect();
    if likely.is_empty() { all.into_iter().take(1).collect() } else { likely }
}

/// The first of `pairs` that share no interface at either end, since only those add bandwidth.
pub fn disjoint(ours: &Address, theirs: &Address, pairs: impl Iterator<Item = Pair>) -> Pairs {
    let links = |(local, remote): Pair| {
        (ours.rails[usize::from(local)].interface, theirs.rails[usize::from(remote)].interface)
    };
    let mut picked = Pairs::new();
    for pair in pairs {
        // Within one host every pair is really the loopback interface.
        let clashes = |&other: &Pair| {
            ours.host == theirs.host || links(other).0 == links(pair).0 || links(other).1 == links(pair).1
        };
        if !picked.iter().any(clashes) {
            picked.push(pair);
        }
    }
    picked
}
