//! From what is wrong with single links to the host, link or network that explains it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::link::{Leg, ROUTED};

/// A packet or two may be in flight while the counters are read.
const FEWEST_LOST: u64 = 5;
const LEAST_LOSS: f64 = 0.003;
/// How far a leg must fall behind the better quarter of its network. Hosts differ by less for harmless reasons.
const SLOW_FACTOR: f64 = 3.0;
const LATE_FACTOR: f64 = 5.0;
const LATE_MARGIN_US: f64 = 200.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    /// The host took no part.
    Absent,
    Unreachable,
    UdpBlocked,
    Failed,
    SmallPackets,
    Loss,
    Slow,
    Late,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Host,
    Link,
    Network,
}

#[derive(Serialize)]
pub struct Fault {
    pub scope: Scope,
    /// One for a host, two for a link, and none for a network.
    pub hosts: Vec<String>,
    pub network: Option<String>,
    pub symptom: Symptom,
    pub what: String,
}

/// The legs of one network, and what a good one of them does.
struct Network<'a> {
    legs: Vec<&'a Leg>,
    good_gbits: Option<f64>,
    good_latency: Option<f64>,
}

/// The better transport's figure is the link's.
fn gbits(leg: &Leg) -> Option<f64> {
    leg.seqlane.gbit_per_second.into_iter().chain(leg.tcp.gbit_per_second).reduce(f64::max)
}

fn latency(leg: &Leg) -> Option<f64> {
    leg.seqlane.latency_us.into_iter().chain(leg.tcp.latency_us).reduce(f64::min)
}

pub fn quantile(values: impl Iterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

pub fn loss_percent<'a>(legs: impl Iterator<Item = &'a Leg>) -> Option<f64> {
    let (lost, sent) =
        legs.fold((0, 0), |(lost, sent), leg| (lost + leg.packets_lost, sent + leg.packets_sent));
    (sent > 0).then(|| 100.0 * lost as f64 / sent as f64)
}

fn networks(legs: &[Leg]) -> impl Iterator<Item = Network<'_>> {
    BTreeSet::from_iter(legs.iter().map(|leg| &leg.network)).into_iter().map(|name| {
        let legs: Vec<_> = legs.iter().filter(|leg| leg.network == *name).collect();
        let good_gbits = quantile(legs.iter().copied().filter_map(gbits), 0.75);
        let good_latency = quantile(legs.iter().copied().filter_map(latency), 0.25);
        Network { legs, good_gbits, good_latency }
    })
}

/// The legs that are only slow or late, as they might be for sharing an uplink with others in their round.
pub fn doubtful(legs: &[Leg]) -> Vec<&Leg> {
    let of = |network: Network<'_>| {
        let is_doubtful = |leg| matches!(network.symptom(leg), Some(Symptom::Slow | Symptom::Late));
        let is_here = |leg: &Leg| leg.network == network.legs[0].network;
        legs.iter().filter(|leg| is_here(leg) && is_doubtful(leg)).collect::<Vec<_>>()
    };
    networks(legs).flat_map(of).collect()
}

pub fn find(legs: &[Leg]) -> Vec<Fault> {
    let mut faults = Vec::new();
    for network in networks(legs) {
        let mut bad = BTreeMap::<_, Vec<_>>::new();
        for &leg in &network.legs {
            if let Some(symptom) = network.symptom(leg) {
                bad.entry(symptom).or_default().push(leg);
            }
        }
        faults.extend(bad.into_iter().flat_map(|(symptom, legs)| network.blame(symptom, legs)));
    }
    faults
}

fn pair(leg: &Leg) -> [&str; 2] {
    [leg.from.as_str().min(&leg.to), leg.from.as_str().max(&leg.to)]
}

fn pairs<'a>(legs: &[&'a Leg]) -> BTreeSet<[&'a str; 2]> {
    legs.iter().copied().map(pair).collect()
}

impl Network<'_> {
    /// The gravest, which often brings the others about.
    fn symptom(&self, leg: &Leg) -> Option<Symptom> {
        let is_lossy = leg.packets_lost >= FEWEST_LOST
            && leg.packets_lost as f64 >= LEAST_LOSS * leg.packets_sent as f64;
        let is_slow = gbits(leg).zip(self.good_gbits).is_some_and(|(own, good)| own * SLOW_FACTOR < good);
        let is_late = (latency(leg).zip(self.good_latency))
            .is_some_and(|(own, good)| own > (good * LATE_FACTOR).max(good + LATE_MARGIN_US));
        let checks = [
            (leg.seqlane.error.is_some(), Symptom::Failed),
            (!leg.seqlane.reached && !leg.tcp.reached, Symptom::Unreachable),
            (!leg.seqlane.reached, Symptom::UdpBlocked),
            (leg.packet_size < leg.packet_limit, Symptom::SmallPackets),
            (is_lossy, Symptom::Loss),
            (is_slow, Symptom::Slow),
            (is_late, Symptom::Late),
        ];
        checks.into_iter().find_map(|(holds, symptom)| holds.then_some(symptom))
    }

    /// A host is at fault if most of its links are bad, and two at least. What no host explains is a link's own.
    fn blame(&self, symptom: Symptom, bad: Vec<&Leg>) -> Vec<Fault> {
        let all = pairs(&self.legs);
        let hosts = BTreeSet::from_iter(all.iter().flatten().copied());
        let count =
            |pairs: &BTreeSet<[&str; 2]>, host| pairs.iter().filter(|pair| pair.contains(&host)).count();
        let (mut left, mut faults) = (bad.clone(), Vec::new());
        loop {
            let unexplained = pairs(&left);
            let suspects = hosts.iter().map(|&host| (count(&unexplained, host), host));
            let suspects =
                suspects.filter(|&(own, host)| own >= 2 && 2 * count(&pairs(&bad), host) > count(&all, host));
            let Some((_, host)) = suspects.max() else { break };
            let (own, others) = left.iter().partition(|leg| pair(leg).contains(&host));
            left = others;
            faults.push(self.fault(Scope::Host, &[host], symptom, own));
        }
        if all.len() > 1 && (pairs(&bad) == all || 2 * faults.len() > hosts.len()) {
            return vec![self.fault(Scope::Network, &[], symptom, bad)];
        }
        for ends in pairs(&left) {
            let own = left.iter().copied().filter(|leg| pair(leg) == ends).collect();
            faults.push(self.fault(Scope::Link, &ends, symptom, own));
        }
        faults
    }

    fn fault(&self, scope: Scope, hosts: &[&str], symptom: Symptom, legs: Vec<&Leg>) -> Fault {
        let network = &legs[0].network;
        let on = if network == ROUTED { String::new() } else { format!(" on {network}") };
        let place = match *hosts {
            [host] => {
                let interface =
                    if legs[0].from == host { &legs[0].from_interface } else { &legs[0].to_interface };
                format!("host {host} ({interface})")
            }
            [one, other] => format!("the link between {one} and {other}{on}"),
            _ => format!("the whole network{on}"),
        };
        let way = match *hosts {
            [host, ..] if legs.iter().all(|leg| leg.to == host) => format!(" towards {host}"),
            [host] if legs.iter().all(|leg| leg.from == host) => format!(" from {host}"),
            [_, other] if legs.iter().all(|leg| leg.to == other) => format!(" towards {other}"),
            _ => String::new(),
        };
        let what = format!("{place}: {}", self.describe(symptom, &legs, &way));
        let hosts = hosts.iter().map(|&host| host.into()).collect();
        Fault { scope, hosts, network: Some(network.clone()), symptom, what }
    }

    fn describe(&self, symptom: Symptom, legs: &[&Leg], way: &str) -> String {
        let median = |figure: fn(&Leg) -> Option<f64>| quantile(legs.iter().copied().filter_map(figure), 0.5);
        let or_zero = Option::unwrap_or_default;
        match symptom {
            Symptom::Absent | Symptom::Failed => legs[0].seqlane.error.clone().unwrap_or_default(),
            Symptom::Unreachable => {
                "neither UDP nor TCP gets through. Look at cables, routes and firewalls; or, \
                                     if jobs are not meant to use it, name it in SEQLANE_IF_EXCLUDE"
                    .into()
            }
            Symptom::UdpBlocked => "TCP gets through, but UDP does not. Allow UDP in the firewall; \
                                    SEQLANE_PORT_RANGE confines the ports"
                .into(),
            Symptom::SmallPackets => format!(
                "packets{way} are limited to {} bytes, where the sender allows {}. Make the MTUs of the hosts \
                 and the switches agree",
                or_zero(median(|leg| leg.packet_size.map(f64::from))),
                or_zero(median(|leg| leg.packet_limit.map(f64::from))),
            ),
            Symptom::Loss => format!(
                "{:.1}% of the packets{way} are lost. Look at cables and the switch's error counters",
                or_zero(loss_percent(legs.iter().copied()))
            ),
            Symptom::Slow => format!(
                "the bandwidth{way} is {:.2} Gbit/s, where others have {:.2}. Look at link speeds and other load",
                or_zero(median(gbits)),
                or_zero(self.good_gbits)
            ),
            Symptom::Late => format!(
                "the latency is {:.0} µs, where others have {:.0}. Run `seqlane info` there, and look at other load",
                or_zero(median(latency)),
                or_zero(self.good_latency)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::link::Figures;
    use super::*;

    /// The faults among hosts a, b, c and so on, once `spoil` has had each leg by a name such as "ab".
    fn faults(hosts: usize, spoil: impl Fn(&str, &mut Leg)) -> Vec<String> {
        let names = || ('a'..).take(hosts).map(String::from);
        let good = Figures { reached: true, latency_us: Some(20.0), gbit_per_second: Some(9.0), error: None };
        let mut legs = Vec::new();
        for (from, to) in names().flat_map(|a| names().map(move |b| (a.clone(), b))).filter(|(a, b)| a != b) {
            let (name, seqlane, tcp) = (format!("{from}{to}"), good.clone(), good.clone());
            let mut leg = Leg { from, to, seqlane, tcp, packets_sent: 4000, ..Leg::default() };
            spoil(&name, &mut leg);
            legs.push(leg);
        }
        find(&legs)
            .iter()
            .map(|it| format!("{:?} {:?} {}", it.symptom, it.scope, it.hosts.concat()))
            .collect()
    }

    fn losing(hosts: usize, is_lossy: impl Fn(&str) -> bool) -> Vec<String> {
        faults(hosts, |name, leg| leg.packets_lost = if is_lossy(name) { 120 } else { 4 })
    }

    #[test]
    fn the_smallest_explanation_is_given() {
        assert!(losing(4, |_| false).is_empty());
        assert_eq!(losing(3, |leg| leg.ends_with('c')), ["Loss Host c"]);
        assert_eq!(losing(4, |leg| leg == "db"), ["Loss Link bd"]);
        assert_eq!(losing(2, |_| true), ["Loss Link ab"]);
        assert_eq!(losing(4, |leg| leg.contains(['a', 'c'])), ["Loss Host c", "Loss Host a"]);
        assert_eq!(losing(6, |leg| leg.starts_with('f') || leg == "ab"), ["Loss Host f", "Loss Link ab"]);
        assert_eq!(losing(8, |leg| leg != "ab" && leg != "ba"), ["Loss Network "]);
    }

    #[test]
    fn a_host_is_slow_or_late_only_if_both_transports_are() {
        let spoil = |both: bool, how: fn(&mut Figures)| {
            faults(3, |name, leg| {
                let spoilt = [&mut leg.tcp, &mut leg.seqlane].into_iter().take(1 + usize::from(both));
                spoilt.filter(|_| name.contains('b')).for_each(how)
            })
        };
        assert_eq!(spoil(true, |it| it.gbit_per_second = Some(0.9)), ["Slow Host b"]);
        assert_eq!(spoil(true, |it| it.latency_us = Some(300.0)), ["Late Host b"]);
        assert!(spoil(false, |it| it.gbit_per_second = Some(0.9)).is_empty());
        assert!(spoil(true, |it| it.latency_us = Some(150.0)).is_empty());
    }
}
