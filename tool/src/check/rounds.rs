//! Measures pairs of hosts in rounds, in each of which a host has one partner at most.

use std::thread;
use std::time::Duration;

use super::faults::Fault;
use super::host::Host;
use super::link::{self, Leg};
use super::speed::{self, MOST_RETRIES};
use crate::output::Progress;

/// Every pair once, in the fewest rounds: a round-robin tournament.
fn all_pairs(hosts: usize) -> Vec<Vec<[usize; 2]>> {
    // In round r, a meets the b for which a + b = r, modulo an odd number. The one who would meet itself
    // meets the odd one out, if there is one.
    let odd = (hosts - 1) | 1;
    let round = |round| {
        let partner = |a| Some((round + odd - a) % odd).filter(|&b| b != a).unwrap_or(odd);
        (0..odd).map(|a| [a, partner(a)]).filter(|&[a, b]| a < b && b < hosts).collect()
    };
    (0..odd).map(round).collect()
}

pub fn measure_all(hosts: &mut [Host], length: Duration) -> Vec<Leg> {
    let (progress, mut legs) = (Progress::new("measuring"), Vec::new());
    let rounds = all_pairs(hosts.len());
    for (number, round) in rounds.iter().enumerate() {
        let mut idle: Vec<_> =
            hosts.iter_mut().map(|host| Some(host).filter(|it| it.failure().is_none())).collect();
        thread::scope(|scope| {
            let pairs = round.iter().filter_map(|&[a, b]| Some([idle[a].take()?, idle[b].take()?]));
            let running: Vec<_> =
                pairs.map(|pair| scope.spawn(move || link::measure(pair, None, length))).collect();
            progress.follow(&running, |share| (number as f64 + share) / rounds.len() as f64);
            legs.extend(running.into_iter().flat_map(|pair| pair.join().expect("measuring does not panic")));
        });
    }
    legs.sort_by_cached_key(|leg| [&leg.from, &leg.to].map(|name| place(hosts, name)));
    legs
}

fn place(hosts: &[Host], name: &str) -> usize {
    hosts.iter().position(|host| host.name == name).expect("a leg's ends are among the hosts")
}

pub fn judge(legs: &[Leg], hosts: &mut [Host], length: Duration) -> Vec<Fault> {
    let (progress, mut retries) = (Progress::new("measuring again"), 0);
    speed::confirmed_faults(legs, |leg| {
        progress.show(f64::from(retries) / MOST_RETRIES as f64);
        retries += 1;
        let ends = [&leg.from, &leg.to].map(|name| place(hosts, name));
        link::measure(hosts.get_disjoint_mut(ends).ok()?, Some(&leg.from_interface), length)
            .into_iter()
            .next()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
