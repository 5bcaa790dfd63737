//! Measures pairs of hosts in rounds, in each of which a host has one partner at most.

use std::thread;
use std::time::Duration;

use super::faults::{Doubt, Fault};
use super::host::Host;
use super::link::{self, Leg};
use crate::output::Progress;

/// This many measurements of one pair at a time take some 8 seconds.
const MOST_RETRIES: usize = 16;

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

/// Keeps a doubtful fault only if it shows twice more while nothing else runs. The worst are tried first.
pub fn confirm(faults: Vec<Fault>, hosts: &mut [Host], length: Duration) -> Vec<Fault> {
    let (mut doubtful, mut sure): (Vec<_>, Vec<_>) =
        faults.into_iter().partition(|fault| fault.doubt.is_some());
    let factor = |fault: &Fault| fault.doubt.as_ref().map_or(0.0, |doubt| doubt.factor);
    doubtful.sort_by(|a, b| factor(b).total_cmp(&factor(a)));
    let (progress, mut retries) = (Progress::new("measuring again"), 0);
    let mut shows_again = |doubt: &Doubt| {
        retries += 1;
        progress.show(retries as f64 / MOST_RETRIES as f64);
        let ends = [&doubt.leg.from, &doubt.leg.to].map(|name| place(hosts, name));
        let pair = hosts.get_disjoint_mut(ends).ok().filter(|_| retries <= MOST_RETRIES);
        let again = pair.map(|pair| link::measure(pair, Some(&doubt.leg.from_interface), length));
        again.is_some_and(|legs| legs.first().is_some_and(|leg| !doubt.is_cleared_by(leg)))
    };
    doubtful.retain(|fault| fault.doubt.iter().all(|doubt| shows_again(doubt) && shows_again(doubt)));
    sure.extend(doubtful);
    sure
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
