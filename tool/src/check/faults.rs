//! From what is wrong with single links to the host, link or network that explains it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::link::{Leg, ROUTED};
use super::speed::{Doubt, Good, Way, gbits, latency, way_of};

/// A packet or two may be in flight while the counters are read.
const FEWEST_LOST: u64 = 5;
const LEAST_LOSS: f64 = 0.003;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    /// The host took no part.
    Absent,
    /// Likewise, because its key is missing, unusable or not the others'.
    Key,
    Unreachable,
    UdpBlocked,
    TcpBlocked,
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
    #[serde(skip)]
    pub doubt: Option<Doubt>,
}

struct Network<'a> {
    legs: Vec<&'a Leg>,
    good: Good,
    excused: &'a BTreeSet<Way>,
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

fn networks<'a>(legs: &'a [Leg], excused: &'a BTreeSet<Way>) -> impl Iterator<Item = Network<'a>> {
    BTreeSet::from_iter(legs.iter().map(|leg| &leg.network)).into_iter().map(move |name| {
        let legs: Vec<_> = legs.iter().filter(|leg| leg.network == *name).collect();
        Network { good: Good::among(&legs), legs, excused }
    })
}

/// The `excused` legs do not count as slow or late.
pub fn find(legs: &[Leg], excused: &BTreeSet<Way>) -> Vec<Fault> {
    let mut faults = Vec::new();
    for network in networks(legs, excused) {
        let mut bad = BTreeMap::<_, Vec<_>>::new();
        for &leg in &network.legs {
            for symptom in network.symptoms(leg) {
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
    /// A blocked link, and the gravest of the rest, which often brings the others about.
    fn symptoms(&self, leg: &Leg) -> Vec<Symptom> {
        if leg.seqlane.error.is_some() {
            return vec![Symptom::Failed];
        }
        let blocked = match (leg.udp_link, leg.tcp_link) {
            (Some(false) | None, Some(false) | None) => return vec![Symptom::Unreachable],
            (Some(false), _) => Some(Symptom::UdpBlocked),
            (_, Some(false)) => Some(Symptom::TcpBlocked),
            _ => None,
        };
        let is_lossy = leg.packets_lost >= FEWEST_LOST
            && leg.packets_lost as f64 >= LEAST_LOSS * leg.packets_sent as f64;
        let shows = |symptom| self.good.shows(symptom, leg) && !self.excused.contains(&way_of(leg));
        let checks = [
            (leg.packet_size.is_some() && leg.packet_size < leg.packet_limit, Symptom::SmallPackets),
            (is_lossy, Symptom::Loss),
            (shows(Symptom::Slow), Symptom::Slow),
            (shows(Symptom::Late), Symptom::Late),
        ];
        blocked
            .into_iter()
            .chain(checks.into_iter().find_map(|(holds, symptom)| holds.then_some(symptom)))
            .collect()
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
            [one, other] => format!("the path between {one} and {other}{on}"),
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
        Fault {
            scope,
            hosts,
            network: Some(network.clone()),
            symptom,
            what,
            doubt: self.good.doubt(symptom, &legs),
        }
    }

    fn describe(&self, symptom: Symptom, legs: &[&Leg], way: &str) -> String {
        let median = |figure: fn(&Leg) -> Option<f64>| quantile(legs.iter().copied().filter_map(figure), 0.5);
        let or_zero = Option::unwrap_or_default;
        match symptom {
            Symptom::Absent | Symptom::Key | Symptom::Failed => {
                legs[0].seqlane.error.clone().unwrap_or_default()
            }
            Symptom::Unreachable => {
                let cause = match (legs[0].udp_link, legs[0].tcp_link) {
                    (_, None) => {
                        format!("UDP does not get through{way}, and the settings allow no other link")
                    }
                    (None, _) => {
                        format!("TCP does not get through{way}, and the settings allow no other link")
                    }
                    _ => format!("neither UDP nor TCP gets through{way}"),
                };
                format!(
                    "{cause}, so a job cannot rely on it. Look at cables, routes and firewalls; or, if jobs are \
                     not meant to use it, name it in SEQLANE_IF_EXCLUDE"
                )
            }
            Symptom::UdpBlocked => blocked("UDP", "TCP", way),
            Symptom::TcpBlocked => blocked("TCP", "UDP", way),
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
                "the bandwidth{way} is {:.2} Gbit/s, where others have {:.2}. Look at the ports' speeds and other load",
                or_zero(median(gbits)),
                self.good.gbits
            ),
            Symptom::Late => format!(
                "the latency is {:.0} µs, where others have {:.0}. Run `seqlane info` there, and look at other load",
                or_zero(median(latency)),
                self.good.latency
            ),
        }
    }
}

fn blocked(link: &str, other: &str, way: &str) -> String {
    format!(
        "{link} is blocked{way}. A job would still run, on {other} alone, and may be slower. Allow {link} in the \
         firewall, for which SEQLANE_PORT_RANGE confines the ports; or set SEQLANE_LINKS={}",
        other.to_lowercase()
    )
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
            (leg.udp_link, leg.tcp_link) = (Some(true), Some(true));
            spoil(&name, &mut leg);
            legs.push(leg);
        }
        find(&legs, &BTreeSet::new())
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
