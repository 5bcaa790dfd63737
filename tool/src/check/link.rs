//! Finds the links between two hosts, and measures one.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use seqlane::wire::Address;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::Host;
use super::messages::{Counts, Interface, Kind, Opened, Reached, Request, Test, Transport};

/// The network of two addresses that share no subnet.
pub const ROUTED: &str = "routed";
/// The turns that each transport gets for its latency.
const TURNS: u32 = 5;

/// One direction of a link.
#[derive(Clone, Default, Serialize)]
pub struct Leg {
    pub from: String,
    pub to: String,
    pub from_interface: String,
    pub to_interface: String,
    /// A subnet, or [`ROUTED`].
    pub network: String,
    /// Whether the sender's NIC cuts up UDP super-packets.
    pub udp_offload: Option<bool>,
    /// With the links that a job would use.
    pub seqlane: Figures,
    /// A plain connection, for comparison.
    pub tcp: Figures,
    /// Whether `from` gets an answer by that link of seqlane's alone. `None` if the settings rule the link out.
    pub udp_link: Option<bool>,
    pub tcp_link: Option<bool>,
    /// The largest that passes, and the largest that the sender's interface allows.
    pub packet_size: Option<u16>,
    pub packet_limit: Option<u16>,
    /// Of light traffic on the UDP link.
    pub packets_sent: u64,
    pub packets_lost: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub reached: bool,
    pub latency_us: Option<f64>,
    pub gbit_per_second: Option<f64>,
    /// Why the measuring stopped.
    pub error: Option<String>,
}

impl Leg {
    fn figures(&mut self, transport: Transport) -> &mut Figures {
        match transport {
            Transport::Seqlane => &mut self.seqlane,
            Transport::Tcp => &mut self.tcp,
        }
    }
}

/// A link for each subnet that both are on, one to an interface. With none, their best addresses.
pub fn between<'a>(ours: &'a [Interface], theirs: &'a [Interface]) -> Vec<[&'a Interface; 2]> {
    let all = || ours.iter().flat_map(|a| theirs.iter().map(move |b| [a, b]));
    // An address that both have, such as Docker's, leads nowhere; unless the two are one machine.
    let is_own = |interface: &Interface, others: &[Interface]| {
        let ip = interface.net.addr();
        !ip.is_loopback() && others.iter().all(|other| other.net.addr() != ip)
    };
    let distinct = || all().filter(|[a, b]| is_own(a, theirs) && is_own(b, ours));
    let mut links: Vec<[&Interface; 2]> = Vec::new();
    for [a, b] in distinct().filter(|[a, b]| a.net.trunc() == b.net.trunc()) {
        if links.iter().all(|[c, d]| c.name != a.name && d.name != b.name) {
            links.push([a, b]);
        }
    }
    if links.is_empty() {
        let is_one_family = |[a, b]: &[&Interface; 2]| a.net.addr().is_ipv4() == b.net.addr().is_ipv4();
        links.extend(distinct().chain(all()).find(is_one_family));
    }
    links
}

/// Measures the links between two hosts: all, or `only` that of an interface of the first.
/// Those of a host that fails meanwhile are left out.
pub fn measure(mut hosts: [&mut Host; 2], only: Option<&str>, length: Duration) -> Vec<Leg> {
    let [ours, theirs] = [0, 1].map(|end| hosts[end].interfaces.clone());
    let mut ends: Vec<_> = between(&ours, &theirs).into_iter().map(Some).collect();
    ends.retain(|ends| only.is_none_or(|only| ends.is_some_and(|[own, _]| own.name == only)));
    if ends.is_empty() {
        ends.push(None);
    }
    let mut found = Vec::new();
    for ends in ends {
        let legs = [(0, 1), (1, 0)].map(|(from, to)| {
            let name = |end: usize| ends.map_or("-".into(), |ends| ends[end].name.clone());
            let subnet = ends.filter(|[a, b]| a.net.trunc() == b.net.trunc()).map(|[a, _]| a.net.trunc());
            Leg {
                from: hosts[from].name.clone(),
                to: hosts[to].name.clone(),
                from_interface: name(from),
                to_interface: name(to),
                network: subnet.map_or(ROUTED.into(), |subnet| subnet.to_string()),
                udp_offload: ends.and_then(|ends| ends[from].offloads_udp),
                ..Leg::default()
            }
        });
        let mut link = Link { hosts: hosts.each_mut().map(|host| &mut **host), legs };
        let ips =
            ends.map(|ends| ends.map(|end| end.net.addr())).context("no kind of address is common to both");
        if let Err(error) = ips.and_then(|ips| link.measure(ips, length)) {
            link.legs.iter_mut().for_each(|leg| leg.seqlane.error = Some(format!("{error:#}")));
        }
        if link.hosts.iter().all(|host| host.failure().is_none()) {
            found.extend(link.legs);
        }
    }
    found
}

struct Link<'a> {
    hosts: [&'a mut Host; 2],
    /// Each starts at the host of the same index.
    legs: [Leg; 2],
}

impl Link<'_> {
    fn ask_both<T: DeserializeOwned>(&mut self, request: impl Fn(usize) -> Request) -> Result<[T; 2]> {
        self.hosts.iter_mut().enumerate().for_each(|(end, host)| host.ask(request(end)));
        let [first, second] = self.hosts.each_mut().map(|host| host.answer());
        Ok([first?, second?])
    }

    fn test(&mut self, leader: usize, transport: Transport, test: Test) -> Result<f64> {
        let request =
            |end| if end == leader { Request::Lead(transport, test) } else { Request::Follow(transport) };
        self.ask_both::<Option<f64>>(request)?[leader].context("the figure is missing")
    }

    fn open(&mut self, ips: [IpAddr; 2], only: Option<Kind>) -> Result<[Opened; 2]> {
        self.ask_both(|end| Request::Open { ip: ips[end], only })
    }

    fn measure(&mut self, ips: [IpAddr; 2], length: Duration) -> Result<()> {
        let opened = self.open(ips, None)?;
        let allowed = Address::parse(&opened[0].address)?.links;
        let reached: [Reached; 2] =
            self.ask_both(|end| Request::Reach { other: opened[1 - end].clone(), dials: end == 0 })?;
        for (leg, opened) in self.legs.iter_mut().zip(&opened) {
            leg.seqlane.reached = reached.iter().all(|end| end.seqlane);
            leg.tcp.reached = reached.iter().all(|end| end.tcp);
            (leg.udp_link, leg.tcp_link) = (allowed.udp.then_some(false), allowed.tcp.then_some(false));
            leg.packet_limit = Some(opened.packet_size);
        }
        self.time(length)?;
        if !self.legs[0].seqlane.reached {
            return Ok(());
        }
        // A firewall may let only one end begin. Fresh endpoints keep one call from opening the way for the other.
        for end in (0..2).filter(|_| allowed.tcp) {
            self.legs[end].tcp_link = Some(self.call(ips, Kind::Tcp, end)?);
        }
        let mut is_counted = false;
        for end in (0..2).filter(|_| allowed.udp) {
            let has_answered = self.call(ips, Kind::Udp, end)?;
            self.legs[end].udp_link = Some(has_answered);
            if has_answered && !std::mem::replace(&mut is_counted, true) {
                self.count_losses(end, length).context("on the UDP link")?;
            }
        }
        Ok(())
    }

    /// Whether `caller` gets an answer by one link alone.
    fn call(&mut self, ips: [IpAddr; 2], kind: Kind, caller: usize) -> Result<bool> {
        let opened = self.open(ips, Some(kind))?;
        let answers: [bool; 2] =
            self.ask_both(|end| Request::Meet { other: opened[1 - end].clone(), calls: end == caller })?;
        Ok(answers[caller])
    }

    /// One figure, unless that transport does not work. Plain TCP's failure is noted, and seqlane's ends the measuring.
    fn turn(&mut self, leader: usize, transport: Transport, test: Test) -> Result<Option<f64>> {
        let figures = self.legs[leader].figures(transport);
        if !figures.reached || figures.error.is_some() {
            return Ok(None);
        }
        match self.test(leader, transport, test) {
            Err(error) if transport == Transport::Tcp => {
                self.legs.iter_mut().for_each(|leg| leg.tcp.error = Some(format!("{error:#}")));
                Ok(None)
            }
            figure => figure.map(Some),
        }
    }

    /// The transports take turns, so that both meet the same state of the hosts.
    fn time(&mut self, length: Duration) -> Result<()> {
        const BOTH: [Transport; 2] = [Transport::Seqlane, Transport::Tcp];
        let mut latencies = [Vec::new(), Vec::new()];
        for _ in 0..TURNS {
            for (transport, samples) in BOTH.into_iter().zip(&mut latencies) {
                samples.extend(self.turn(0, transport, Test::Latency(length / 4 / TURNS))?);
            }
        }
        for (transport, samples) in BOTH.into_iter().zip(latencies) {
            // A turn is short enough to be spoilt whole by another program on the core.
            let best = samples.into_iter().reduce(f64::min);
            self.legs.iter_mut().for_each(|leg| leg.figures(transport).latency_us = best);
        }
        for end in 0..2 {
            for transport in [BOTH[end], BOTH[1 - end]] {
                // Untimed: windows and buffers grow, and seqlane opens its connection.
                self.turn(end, transport, Test::Bandwidth(length / 4))?;
                self.legs[end].figures(transport).gbit_per_second =
                    self.turn(end, transport, Test::Bandwidth(length))?;
            }
        }
        Ok(())
    }

    /// Resends would also count needless ones, and those for lost ACKs. What one end sent and the other never
    /// got is the loss of that direction alone.
    fn count_losses(&mut self, caller: usize, length: Duration) -> Result<()> {
        // Bulk data settles the packet size.
        for end in [caller, 1 - caller] {
            self.test(end, Transport::Seqlane, Test::Bandwidth(length / 2))?;
        }
        let before: [Counts; 2] = self.ask_both(|_| Request::Count)?;
        self.test(0, Transport::Seqlane, Test::Trickle)?;
        let after: [Counts; 2] = self.ask_both(|_| Request::Count)?;
        for (end, leg) in self.legs.iter_mut().enumerate() {
            leg.packet_size = Some(after[end].packet_size);
            leg.packets_sent = after[end].sent.saturating_sub(before[end].sent);
            let received = after[1 - end].received.saturating_sub(before[1 - end].received);
            leg.packets_lost = leg.packets_sent.saturating_sub(received);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(ours: &str, theirs: &str) -> Vec<String> {
        let [ours, theirs] = [ours, theirs].map(|list| {
            let pairs = list.split(' ').filter_map(|word| word.split_once('='));
            Vec::from_iter(pairs.map(|(name, net)| Interface {
                name: name.into(),
                net: net.parse().unwrap(),
                offloads_udp: None,
            }))
        });
        between(&ours, &theirs).iter().map(|[a, b]| format!("{}-{}", a.name, b.name)).collect()
    }

    #[test]
    fn each_shared_subnet_is_a_link_once() {
        let ours = "a=10.0.0.1/24 b=10.0.1.1/24 a=fd00::1/64 docker=172.17.0.1/16 lo=127.0.0.1/8";
        let theirs = "y=10.0.1.2/24 x=10.0.0.2/24 x=fd00::2/64 docker=172.17.0.1/16 lo=127.0.0.1/8";
        assert_eq!(links(ours, theirs), ["a-x", "b-y"]);
    }

    #[test]
    fn without_one_the_best_addresses_are_tried() {
        assert_eq!(links("d=172.17.0.1/16 a=10.0.0.1/32", "d=172.17.0.1/16 x=10.0.0.2/32"), ["a-x"]);
        assert_eq!(links("lo=127.0.0.1/8", "lo=127.0.0.1/8"), ["lo-lo"]);
        assert!(links("a=10.0.0.1/24", "x=fd00::2/64").is_empty());
    }
}
