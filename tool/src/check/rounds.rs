//! Measures pairs of hosts in rounds, in each of which a host has one partner at most.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use super::host::Host;
use super::link::{self, Leg};
use crate::output::Progress;

pub type Round = Vec<[usize; 2]>;

/// Every pair once, in the fewest rounds: a round-robin tournament.
pub fn all_pairs(hosts: usize) -> Vec<Round> {
    // In round r, a meets the b for which a + b = r, modulo an odd number. The one who would meet itself
    // meets the odd one out, if there is one.
    let odd = (hosts - 1) | 1;
    let round = |round| {
        let partner = |a| Some((round + odd - a) % odd).filter(|&b| b != a).unwrap_or(odd);
        (0..odd).map(|a| [a, partner(a)]).filter(|&[a, b]| a < b && b < hosts).collect()
    };
    (0..odd).map(round).collect()
}

/// `rounds` with only the pairs that hold one of `legs`.
pub fn narrowed(rounds: &[Round], hosts: &[Host], legs: &[&Leg]) -> Vec<Round> {
    let wanted =
        BTreeSet::from_iter(legs.iter().flat_map(|leg| [[&leg.from, &leg.to], [&leg.to, &leg.from]]));
    let keep = |round: &Round| {
        Vec::from_iter(
            round.iter().copied().filter(|pair| wanted.contains(&pair.map(|end| &hosts[end].name))),
        )
    };
    rounds.iter().map(keep).filter(|round| !round.is_empty()).collect()
}

pub fn play(title: &str, rounds: &[Round], hosts: &mut [Host], length: Duration) -> Vec<Leg> {
    let (progress, mut legs) = (Progress::new(title), Vec::new());
    for (number, round) in rounds.iter().enumerate() {
        let mut idle: Vec<_> =
            hosts.iter_mut().map(|host| Some(host).filter(|it| it.failure().is_none())).collect();
        thread::scope(|scope| {
            let pairs = round.iter().filter_map(|&[a, b]| Some([idle[a].take()?, idle[b].take()?]));
            let running: Vec<_> =
                pairs.map(|pair| scope.spawn(move || link::measure_all(pair, length))).collect();
            progress.follow(&running, |share| (number as f64 + share) / rounds.len() as f64);
            legs.extend(running.into_iter().flat_map(|pair| pair.join().expect("measuring does not panic")));
        });
    }
    legs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_and_no_host_twice_in_a_round() {
        for hosts in 2..40 {
            let rounds = all_pairs(hosts);
            assert_eq!(rounds.len(), hosts - 1 + hosts % 2);
            for round in &rounds {
                assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), hosts / 2 * 2);
                assert_eq!(round.len(), hosts / 2);
            }
            assert_eq!(BTreeSet::from_iter(rounds.concat()).len(), hosts * (hosts - 1) / 2);
        }
    }
}
